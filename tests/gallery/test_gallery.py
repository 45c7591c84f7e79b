"""Every mixer of examples/gallery, on the miniature of its model in `models/NAME.arch`.

`references/NAME.py` has, for each block under test, a function that is named after the block's keyword:

    def gla(block, w, x, layer, shared): ...

It maps the normed stream x [batch, tokens, width] to the block's result, in float64 and without archc. `w` has the
block's weights by their names, `layer` is its layer's number, and `shared` is a dict that all layers see. The module
may also set `VARIANTS`, a list of other options to give the mixer, and `UNTRAINED`, the weights that get no gradient.
"""

from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, rms_norm

import archc
from archc import grammar
from archc.backends.tensorrt import limits
from archc.blocks.model import Layer
from archc.bundle import Bundle
from archc.compiler.eager_module import EagerModule
from archc.grammar.registry import registry
from archc.options import Options
from archc.testing import assert_verified
from archc.weights.source import Seeded
from tests.gpu.whole_graphs import check_plans
from tests.packages import GALLERY, installed_gallery
from tests.zoo import eager, logits, prompts

NAMES = sorted(path.stem for path in (GALLERY / "models").glob("*.arch"))
TOKENS = 150


def reference_of(name):
    return import_module(f"tests.gallery.references.{name}")


def cases():
    variants = ((name, [{}, *getattr(reference_of(name), "VARIANTS", ())]) for name in NAMES)
    return [
        pytest.param(name, options, id=f"{name}-{index}")
        for name, listed in variants
        for index, options in enumerate(listed)
    ]


every_member = pytest.mark.parametrize("name", NAMES)
every_variant = pytest.mark.parametrize(("name", "options"), cases())


@pytest.fixture(scope="module", autouse=True)
def gallery(tmp_path_factory):
    with installed_gallery(tmp_path_factory.mktemp("site")):
        yield


def source(name):
    return GALLERY / "models" / f"{name}.arch"


def alone(name, options):
    """Two layers of the miniature, with only the blocks that have a reference."""
    spec, reference = grammar.read(source(name)).miniature(), reference_of(name)
    layers = [
        Layer(
            replace(layer.mixer, **options), layer.ffn if layer.ffn and hasattr(reference, layer.ffn.keyword) else None
        )
        for layer in spec.layers
        if layer.mixer and hasattr(reference, layer.mixer.keyword)
    ]
    assert layers and not layers[0].mixer.problems()
    return replace(spec, layers=tuple(layers[:2]), vocab=97, tied=False)


def expected_logits(name, spec, ids):
    weights = {key: tensor.double() for key, tensor in EagerModule(spec, Seeded(0)).state_dict().items()}

    def normed(x, gain):
        return rms_norm(x, x.shape[-1:], weights[gain], spec.norm_eps)

    x, shared = weights["embedding"][ids], {}
    for index, layer in enumerate(spec.layers):
        for block in layer.sublayers():
            scope = f"layers.{index}.{block.category}."
            own = {key.removeprefix(scope): tensor for key, tensor in weights.items() if key.startswith(scope)}
            x = x + getattr(reference_of(name), block.keyword)(block, own, normed(x, f"{scope}pre_norm"), index, shared)
    return normed(x, "final.norm") @ weights["final.head"].T


def test_every_block_loads_and_is_listed():
    assert not registry().faults
    modules = {path.name for path in (GALLERY / "archc_gallery").glob("*.py")} - {"__init__.py"}
    assert modules == {f"{name}.py" for name in NAMES}
    assert all(f"(archc_gallery/{module})" in (GALLERY / "README.md").read_text() for module in modules)


@every_variant
def test_matches_its_reference(name, options):
    spec, ids = alone(name, options), prompts(length=TOKENS)
    expected, running = expected_logits(name, spec, torch.tensor(ids)), eager(spec)
    for schedule in ("one-shot", "ragged"):
        np.testing.assert_allclose(logits(running, ids, schedule), expected, atol=2e-4, rtol=0)


@pytest.mark.sweep
@every_variant
def test_trains(name, options):
    spec, ids = alone(name, options), torch.tensor(prompts(length=TOKENS))
    module, losses = EagerModule(spec, Seeded(0)).requires_grad_(), []
    np.testing.assert_allclose(module(ids).detach(), expected_logits(name, spec, ids), atol=2e-4, rtol=0)
    optimizer = torch.optim.Adam(module.parameters(), 3e-3)
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(cross_entropy(module(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten()))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]
    still = {key.split(".", 3)[-1] for key, x in module.named_parameters() if x.grad is None or not x.grad.any()}
    assert still <= set(getattr(reference_of(name), "UNTRAINED", ()))


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "gla" else pytest.mark.sweep) for name in NAMES]
)
def test_verifies_on_the_cpu(name, target, tmp_path):
    assert_verified(archc.build(source(name), tmp_path / "bundle", target=target, verify=False), quick=True)


@pytest.mark.sweep
@every_variant
def test_its_gpu_plans_match_the_definitions(name, options):
    check_plans(alone(name, options), Options(max_context=256), TOKENS)


@pytest.mark.sweep
@every_member
def test_builds_an_engine(name, tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr(limits, "local_sm", lambda: None)
    built = archc.build(source(name), tmp_path / "bundle", target="tensorrt", dtype="bfloat16", sm=89, verify=False)
    details = Bundle.read(built).details
    assert set(details["plugins"]) - {"tokenwise", "cache"} and details["layers"]["plugin tokenwise"]
