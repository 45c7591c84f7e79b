"""Each config of tests/data/next and tests/data/newest, from a checkpoint that transformers writes to every target.

Engines and most GPU plans are checked only with `--sweep`, and without it the newest families run only in eager.
"""

from dataclasses import replace
from pathlib import Path
from runpy import run_path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import fx
from torch.utils._pytree import tree_leaves

import archc
from archc import grammar
from archc.backends.tensorrt import limits
from archc.checkpoints.config.importer import import_config
from archc.codegen.gpu.nodes import storage
from archc.cost.ledger import Ledger
from archc.graph.eager import Eager, torch_dtype
from archc.graph.lower import lower
from archc.ir.types import ROWS
from archc.options import Options
from archc.passes import Context, optimize
from archc.runtime.model import Model
from tests.gpu.harness import check_node
from tests.oracle import NEWEST, NEXT, config_path, opened, reference_logits, skip_unless_known, tiny, write_checkpoint
from tests.stacks import problems
from tests.zoo import eager, logits, prompts

TOKENS = 120  # past every boundary of every config
NEWEST_IN_SWEEP = [*NEXT, *(pytest.param(name, marks=pytest.mark.sweep) for name in NEWEST)]
ALWAYS_ON_GPU = "falcon_h1", "gpt_oss", "mamba", "qwen4_exp"


class Saved(NamedTuple):
    folder: Path
    ids: np.ndarray
    logits: np.ndarray  # transformers', in one pass
    parameters: int


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A family's checkpoint by its name, written once."""
    written = {}

    def checkpoint(name):
        if name not in written:
            reference = write_checkpoint(folder := tmp_path_factory.mktemp(name), name)
            text = reference.config.get_text_config()
            ids = prompts(vocab := getattr(text, "unpadded_vocab_size", text.vocab_size), TOKENS)
            ids[0, 50] = ids[1, 90:92] = np.ravel(text.eos_token_id)[0]  # hashed n-grams start afresh here
            parts = {reference.get_decoder(), reference.get_output_embeddings()}
            learned = {tensor for part in parts for tensor in part.parameters() if tensor.requires_grad}
            tables = reference.get_input_embeddings(), reference.get_output_embeddings()
            padding = sum(table.weight[vocab:].numel() for table in tables)
            parameters = sum(tensor.numel() for tensor in learned) - padding
            written[name] = Saved(folder, ids, reference_logits(reference, ids), parameters)
        return written[name]

    return checkpoint


def assert_matches(running, ids, expected, schedules=("one-shot", "split", "ragged")):
    for schedule in schedules:
        np.testing.assert_allclose(logits(running, ids, schedule), expected, atol=2e-4, rtol=0, err_msg=schedule)


def built(checkpoint, folder, **flags):
    return archc.build(checkpoint.folder, folder / "bundle", max_context=TOKENS, verify=False, **flags)


@pytest.mark.parametrize("name", NEXT + NEWEST)
def test_eager_matches_transformers(name, saved):
    folder, ids, expected, _ = saved(name)
    assert_matches(eager(*opened(folder), Options(max_context=TOKENS)), ids, expected, ["ragged"])


@pytest.mark.parametrize("name", NEXT + NEWEST)
def test_both_spellings_are_one_model_that_round_trips_and_shrinks(name, saved):
    model = import_config(config_path(name)).model
    assert model == import_config(saved(name).folder / "config.json").model
    assert model == grammar.parse(grammar.render(model))
    assert Ledger(model, Options()).total().parameters == saved(name).parameters
    assert problems(model.miniature()) == []


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize("name", NEWEST_IN_SWEEP)
def test_cpu_target_matches_transformers(name, target, saved, tmp_path):
    bundle = built(checkpoint := saved(name), tmp_path, target=target)
    assert_matches(archc.load(bundle), checkpoint.ids, checkpoint.logits)


@pytest.mark.sweep
@pytest.mark.parametrize("name", NEXT + NEWEST)
def test_stages_match_transformers(name, saved, tmp_path):
    bundle = built(checkpoint := saved(name), tmp_path, target="onnx", stages=3)
    assert_matches(archc.load(bundle), checkpoint.ids, checkpoint.logits, ["ragged"])


@pytest.mark.sweep
@pytest.mark.parametrize("name", NEXT + NEWEST)
def test_eager_matches_on_the_weights_of_the_shared_oracle(name, shared, tmp_path):
    skip_unless_known(tiny(name))
    make = run_path(shared / "models" / "next" / "make.py")["make"]
    ids, expected = make(config_path(name), tmp_path, seed=1)
    assert_matches(eager(*opened(tmp_path), Options(max_context=TOKENS)), ids, expected, ["one-shot"])


@pytest.mark.sweep
@pytest.mark.parametrize("name", NEXT + NEWEST)
def test_engine_builds(name, saved, tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr(limits, "local_sm", lambda: None)
    bundle = built(saved(name), tmp_path, target="tensorrt", dtype="bfloat16", sm=89)
    assert (bundle / "model.engine").stat().st_size > 0


def as_declared(operand, value):
    """Eager leaves out the slots of a cache that no row has reached, and a kernel expects them all."""
    type = operand.meta["type"]
    if type.lead == ROWS and len(type.shape) == 3:
        value = torch.nn.functional.pad(value, (0, 0, 0, type.shape[1] - value.shape[2]))
    return value.to(torch_dtype(storage(operand)))


class Interpreted(Eager):
    """Holds the launch plan of each node to its definition, on the operands that the model gives it."""

    options = None
    checked = 0

    def call(self, node, arguments):
        if self.options and not node.target.traits.primitive:
            given = (value for value in tree_leaves(arguments) if isinstance(value, torch.Tensor))
            operands = (operand for operand in tree_leaves(node.kwargs) if isinstance(operand, fx.Node))
            stored = {operand: as_declared(operand, value) for operand, value in zip(operands, given, strict=True)}
            check_node(node, self.options, stored, self.lengths)
            self.checked += 1
        return super().call(node, arguments)

    def run(self, inputs, observe=None):
        self.lengths = inputs["lengths"]
        return super().run(inputs, observe)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.sweep] * (name not in ALWAYS_ON_GPU)) for name in NEXT + NEWEST]
)
def test_gpu_plans_match_their_definitions(name, saved):
    folder, ids, *_ = saved(name)
    spec, weights = opened(folder)
    last = max(spec.layers.index(layer) for layer in spec.layers)  # no later layer is of a new kind
    options = Options(target="tensorrt", max_context=TOKENS)
    graph = lower(replace(spec, layers=spec.layers[: last + 1]), options)
    runner = Interpreted(optimize(graph, Context(options, weights, fuses_tokenwise=True)), weights)
    model = Model(runner, TOKENS)
    model([ids[0, :70], ids[1, :3]], state := model.new_state(2))
    runner.options = options
    model.step([ids[0, 70:73], ids[1, 3:4]], state, all_logits=True)  # one call, with padding
    assert runner.checked > len(spec.blocks())
