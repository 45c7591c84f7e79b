import copy
import io

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.export import Dim
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import archc
from archc.compiler.eager_module import EagerModule
from archc.weights.source import Seeded
from tests import oracle, zoo
from tests.building import EXAMPLES, TINY, TWO_FLAGSHIPS

QWEN3 = {"model_type": "qwen3", "vocab_size": 97, "hidden_size": 48, "intermediate_size": 56, "num_hidden_layers": 3}
QWEN3 |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 24, "tie_word_embeddings": True}


def seeded(name):
    return EagerModule(zoo.ZOO[name], Seeded(0))


def tokens(batch, length, vocab=97):
    return torch.randint(vocab, (batch, length), generator=torch.Generator().manual_seed(length))


def loss(logits, ids):
    return cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def gradients(module, ids, run=None):
    module.requires_grad_(True).zero_grad()
    loss((module if run is None else run)(ids), ids).backward()
    return {name: weight.grad for name, weight in module.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize("name", zoo.ZOO)
def test_it_matches_eager_and_starts_frozen(name):
    ids = zoo.prompts(length=150)
    logits = seeded(name)(ids)
    assert not logits.requires_grad
    np.testing.assert_allclose(logits, zoo.logits(zoo.eager(zoo.ZOO[name]), ids, "split"), atol=1e-4)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_gradients_match_finite_differences_and_miss_only_the_documented_weights(name):
    module, ids, random = seeded(name).double(), tokens(2, 37), torch.Generator().manual_seed(0)
    found, weights = gradients(module, ids), dict(module.named_parameters())
    missing = {key for key in weights if ".index." in key or key.startswith("layers.0.mixer.recall_")}
    assert {key for key, gradient in found.items() if gradient.any()} == set(weights) - missing
    for layer in range(len(module.spec.layers)):
        keys = [key for key in found if key.startswith((f"layers.{layer}.", "embedding"))]
        direction = {key: torch.randn(weights[key].shape, generator=random).double() for key in keys}

        def moved(step, direction=direction):
            shifted = {key: weights[key].detach() + step * towards for key, towards in direction.items()}
            return loss(torch.func.functional_call(module, shifted, (ids,)), ids)

        slope = sum((found[key] * towards).sum() for key, towards in direction.items())
        assert_close(slope, (moved(1e-8) - moved(-1e-8)) / 2e-8, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6"])
def test_gradients_match_transformers(name, tmp_path):
    model = oracle.write_checkpoint(tmp_path / "weights", QWEN3 if name == "qwen3" else name)
    ids = 1 + tokens(2, 90, model.config.vocab_size - 1)  # transformers freezes the embedding of 0, the padding
    found = gradients(archc.module(tmp_path / "weights"), ids)
    loss(model(ids, use_cache=False).logits, ids).backward()
    for weight in model.parameters():  # saved as a checkpoint, the gradients are read under archc's names
        weight.data = weight.grad
    model.save_pretrained(tmp_path / "gradients")
    expected = archc.module(tmp_path / "gradients").state_dict()
    assert found.keys() == expected.keys()
    for key, gradient in expected.items():
        # In float32, transformers' own gradients of Qwen3.6 are 3e-4 from those in float64.
        assert (found[key] - gradient).norm() < 1e-3 * gradient.norm(), key


def test_its_tensors_keep_their_names_through_saving_and_loading():
    trained, fresh = seeded("state_space"), seeded("state_space")
    trained.state_dict()["layers.0.mixer.in"].mul_(2)
    assert not torch.allclose(fresh([[1, 2]]), trained([[1, 2]]))
    fresh.load_state_dict(trained.state_dict(), assign=True)
    assert torch.equal(fresh([[1, 2]]), trained([[1, 2]]))


def test_gradients_are_the_same_under_a_dispatch_mode():
    module, ids = seeded("compressed"), tokens(2, 23)
    expected = gradients(module, ids)
    with FlopCounterMode(display=False):
        assert_close(gradients(module, ids), expected)


@pytest.mark.parametrize("name", TWO_FLAGSHIPS)
def test_a_flagship_learns_a_sequence_and_its_bundle_generates_it(name, tmp_path):
    source = EXAMPLES / f"{name}.arch"
    module = archc.module(source).requires_grad_(True)
    ids, optimizer = tokens(1, 40, module.spec.vocab), torch.optim.Adam(module.parameters(), 2e-3, fused=True)
    for _ in range(100):
        optimizer.zero_grad()
        if (error := loss(module(ids), ids)) < 0.05:
            break
        error.backward()
        optimizer.step()
    save_file(module.state_dict(), tmp_path / "own.safetensors")
    model = archc.load(archc.build(source, tmp_path / "out", weights=tmp_path / "own.safetensors"), threads=1)
    assert list(model.generate_ids(ids[0, :3].tolist(), max_tokens=37, temperature=0)) == ids[0, 3:].tolist()


@pytest.mark.parametrize("name", zoo.ZOO)
def test_it_moves_and_casts(name):
    module, ids = seeded(name), tokens(2, 6)
    expected = module(ids)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = module.requires_grad_(True)(ids)
    mixed.sum().backward()
    assert module.embedding.grad.isfinite().all()
    for narrow in (mixed, copy.deepcopy(module).to(torch.bfloat16)(ids)):
        assert narrow.dtype == torch.bfloat16
        assert (narrow - expected).abs().median() < 0.05
    assert_close(module.to(torch.float64)(ids), expected.double(), rtol=1e-4, atol=1e-4)
    moved = module.to("meta")(ids)
    assert (moved.device.type, moved.shape) == ("meta", expected.shape)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("compressed", "aot_eager"),
        ("state_space", "aot_eager"),
        *(pytest.param(name, "inductor", marks=pytest.mark.sweep) for name in zoo.ZOO),
    ],
)
def test_it_compiles_as_one_graph(name, backend):
    module, ids = seeded(name), tokens(2, 23)
    compiled = torch.compile(module, fullgraph=True, backend=backend)
    assert_close(gradients(module, ids, compiled), gradients(module, ids), rtol=1e-4, atol=1e-5)
    torch.compiler.reset()


@pytest.mark.parametrize("name", zoo.ZOO)
def test_it_exports_with_free_batch_and_length(name):
    module = seeded(name)
    program = torch.export.export(module, (tokens(2, 9),), dynamic_shapes=({0: Dim("batch"), 1: Dim("length")},))
    if name == "compressed":
        torch.export.save(program, file := io.BytesIO())
        program = torch.export.load(io.BytesIO(file.getvalue()))
    if name == "dense":
        program = program.run_decompositions()
    exported = program.module()
    for ids in (tokens(1, 1), tokens(3, 2), tokens(1, 70)):
        assert_close(exported(ids), module(ids))


@pytest.mark.parametrize(
    "ids", [[], [[]], [1, 2], [[1, 2], [3]], [[1.5]], [[True]], "text", None, [[97]], [[-1]], [[2**70]]]
)
def test_wrong_ids_are_refused(ids):
    with pytest.raises(archc.ArchcError, match="ids"):
        seeded("dense")(ids)


def test_it_has_the_context_of_the_build_where_that_changes_the_model(tmp_path):
    scaling = "longrope(factor = 4, original = 256, short = [1, 1], long = [3, 9])"
    (source := tmp_path / "own.arch").write_text(TINY.replace("rope = full", f"rope = full(scaling = {scaling})"))
    ids, results = tokens(1, 20), []
    for max_context in (None, "1K"):
        bundle = archc.build(
            source, tmp_path / "out", target="onnx", size="full", max_context=max_context, verify=False
        )
        results.append(archc.module(source, size="full", max_context=max_context)(ids))
        np.testing.assert_allclose(results[-1], archc.load(bundle)(ids, all_logits=True), atol=1e-4)
    assert not torch.allclose(*results, atol=1e-2)
    with pytest.raises(archc.ArchcError, match="max_context"):
        archc.module(source, size="full")(tokens(1, 257))
