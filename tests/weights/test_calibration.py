"""`--calibrate`: what it gains, the files that it takes, and how its bundles are verified."""

from dataclasses import replace
from importlib.resources import files
from tempfile import TemporaryFile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import archc
from archc import blocks as b
from archc import grammar
from archc.bundle import Bundle
from archc.bundle.manifest import IMPORTANCE
from archc.calibration.feedback import Feedback
from archc.calibration.layers import Calibration
from archc.calibration.text import MOST_TOKENS, read_rows
from archc.errors import ArchcError, MismatchError
from archc.graph.eager import Eager
from archc.graph.lower import lower
from archc.options import Options
from archc.runtime.runners.batching import feed
from archc.sources import reference
from archc.verification.judge.quality import LARGEST_TEXT
from archc.weights import recipes
from archc.weights.calibrated import FARTHEST, distances
from archc.weights.quantize import quantize
from archc.weights.source import Seeded
from tests.building import cli, contents
from tests.texts import byte_tokenizer
from tests.zoo import ZOO, model

sweep = pytest.mark.sweep
TEXT = files("archc.verification.judge").joinpath("sample.txt").read_text(encoding="utf-8")
HYBRID = replace(
    model(
        (b.Gqa(heads=2, kv_heads=1, head_dim=16, rope=b.Rope()), b.Mlp(width=48)),
        (b.GatedDeltaNet(key_heads=1, value_heads=1, head_dim=16), b.Moe(experts=3, active=2, width=20)),
        tied=True,
    ),
    vocab=260,
    context=32,
)


def correlated(tokens, inputs, random):
    mixing = torch.randn(inputs, inputs, generator=random) * torch.logspace(0, -2, inputs)[:, None]
    return torch.randn(tokens, inputs, generator=random) @ mixing


def test_carrying_errors_forward_halves_the_error_on_unseen_inputs():
    random = torch.Generator().manual_seed(0)
    (seen, unseen), matrix = correlated(8000, 150, random).chunk(2), torch.randn(70, 150, generator=random)
    rounded, plain = Feedback(seen).rounded(matrix), quantize(matrix, "int4")
    ours, theirs = ((unseen @ (rows.dequantize() - matrix).T).square().sum() for rows in (rounded, plain))
    assert ours < theirs / 2
    assert torch.equal(rounded.scales, rounded.scales.bfloat16().float())
    assert distances(rounded, plain, matrix).max() <= FARTHEST


@pytest.mark.parametrize("inputs", [torch.zeros(5, 40), torch.ones(1, 40), torch.eye(40)[:3] * 1e12])
def test_degenerate_inputs_and_rows_stay_near_the_source(inputs):
    matrix = torch.randn(4, 40, generator=torch.Generator().manual_seed(0))
    matrix[0], matrix[1] = 0, torch.arange(40) % 16 - 8
    rounded = Feedback(inputs).rounded(matrix).dequantize()
    assert torch.equal(rounded[:2], matrix[:2])
    assert (rounded - matrix).norm() < 0.15 * matrix[2:].norm()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in ("compressed", "hybrid") else sweep) for name in ZOO]
)
def test_every_matrix_of_every_kind_of_block_is_calibrated_and_loses_less(name):
    graph, rows = lower(ZOO[name], Options(max_context=32)), np.random.default_rng(0).integers(12, size=(16, 32))

    def logits(runner):
        inputs = feed(list(rows), np.zeros(len(rows), np.int32), all_logits=True)
        return runner.step(inputs, runner.allocate(len(rows)))["logits"]

    with TemporaryFile() as spool:
        calibration = Calibration(graph, Seeded(0), spool)
        calibration.read_through(rows, lambda _: None)
        sources, exact = (calibration.source, Seeded(0)), logits(Eager(graph, Seeded(0)))
        ours, plain = (np.median(np.abs(logits(Eager(graph, source, quantize="int4")) - exact)) for source in sources)
    weights = graph.find_nodes(op="get_attr")
    assert set(calibration.digests) == {node.target for node in weights if node.meta["recipe"].role == "matrix"}
    assert ours < 0.9 * plain


def rows_of(folder, content, context=4096):
    (path := folder / "text.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_rows(path, lambda text: [256, *text.encode()], 260, context)


def test_a_file_gives_the_same_tokens_however_it_was_saved(tmp_path):
    rows = rows_of(tmp_path, TEXT)
    assert np.array_equal(rows, rows_of(tmp_path, "\ufeff" + TEXT.replace("\n", "\r\n")))
    assert (rows[:, 0] == 256).all() and bytes(rows[-1, 1:].tolist()) == TEXT.encode()[-511:]


def test_a_long_file_is_sampled_from_its_start_to_its_end(tmp_path):
    rows = rows_of(tmp_path, "<" + TEXT * 3000 + ">")
    assert rows.size == MOST_TOKENS and (rows[0, 1], rows[-1, -1]) == tuple(b"<>")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: "", "it has 0 tokens"),
        (lambda: TEXT[:200], "needs at least 256"),
        (lambda: "la \n" * 500, "only 4 different tokens"),
        (lambda: TEXT.encode("utf-16"), "is not UTF-8"),
        (lambda: "x" * (LARGEST_TEXT + 1), "--calibrate takes up to"),
    ],
)
def test_a_file_that_cannot_serve_is_refused(tmp_path, content, message):
    with pytest.raises(ArchcError, match=message):
        rows_of(tmp_path, content())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrated")
    (folder / "m.arch").write_text(grammar.render(HYBRID))
    save_file(archc.module(folder / "m.arch", size="full").state_dict(), folder / "model.safetensors")
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    return folder


def build(folder, output, **flags):
    given = {"weights": folder / "model.safetensors", "size": "full", "target": "torch", "quantize": "int4"}
    return archc.build(folder / "m.arch", output, **given | {"calibrate": folder / "text.txt"} | flags)


@pytest.mark.parametrize(
    "flags",
    [
        {"target": "torch"},
        pytest.param({"target": "onnx", "stages": 2}, marks=sweep),
        pytest.param({"target": "onnxruntime", "dtype": "bfloat16"}, marks=sweep),
        pytest.param({"target": "onnxruntime", "activations": "int8"}, marks=sweep),
    ],
    ids=str,
)
def test_a_calibrated_bundle_is_packed_repeatable_and_verifies(folder, tmp_path, flags):
    first = build(folder, tmp_path / "first", **flags)
    again = build(folder, tmp_path / "again", verify=False, **flags)
    plain = build(folder, tmp_path / "plain", verify=False, calibrate=None, **flags)
    first, again, plain = (
        {name: content for name, content in contents(path).items() if "weights-" in name}
        for path in (first, again, plain)
    )
    assert first == again != plain
    assert sum(map(len, first.values())) == sum(map(len, plain.values()))


def test_a_code_that_changes_after_calibration_fails(folder, tmp_path, monkeypatch):
    stored = recipes.Recipe.pieces

    def pieces(recipe, source, storage, multiple=1):
        for piece in stored(recipe, source, storage, multiple):
            if recipe.name == "layers.1.ffn.experts.down" and storage == "int4":
                piece.codes[2, 7, 3] ^= 1
            yield piece

    with monkeypatch.context() as patch:
        patch.setattr(recipes.Recipe, "pieces", pieces)
        path = build(folder, tmp_path / "out", verify=False)
    report = archc.verify(path, cases=["repeated"])
    assert [found.weight.partition("[")[0] for found in report.mismatches if found.weight] == [
        "layers.1.ffn.experts.down"
    ]


@sweep
def test_a_row_that_calibration_itself_spoils_fails(folder, tmp_path, monkeypatch):
    """The digest then agrees with the bundle, so only the source can show the fault."""
    rounded = Feedback.rounded

    def spoiled(feedback, matrix):
        rows = rounded(feedback, matrix)
        if matrix.shape == (40, 48):
            rows.scales[5] = (1.4 * rows.scales[5]).bfloat16()
        return rows

    monkeypatch.setattr(Feedback, "rounded", spoiled)
    with pytest.raises(MismatchError, match=r"layers\.0\.ffn\.down\[5\]"):
        build(folder, tmp_path / "out")


def test_a_bundle_holds_nothing_of_the_text(folder, tmp_path):
    path = build(folder, tmp_path / "out", verify=False)
    plain = build(folder, tmp_path / "plain", verify=False, calibrate=None)
    assert contents(path).keys() == contents(plain).keys() - {IMPORTANCE}
    assert replace(Bundle.open(path).options, calibrated={}) == Bundle.open(plain).options


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "needs --quantize int4"),
        (["--quantize", "int8"], "needs --quantize int4"),
        (["--quantize", "int4", "--graph-only"], "writes no weights"),
        (["--quantize", "int4"], "needs a tokenizer"),
    ],
)
def test_flags_that_do_not_go_with_it_are_refused(folder, tmp_path, capsys, flags, message):
    given = "--target", "onnx", "--calibrate", folder / "text.txt", "-o", tmp_path / "out"
    status, _, error = cli(capsys, "build", folder / "m.arch", *given, *flags)
    assert status == 2 and message in error and not (tmp_path / "out").exists()


def test_without_a_text_the_probe_finds_the_large_inputs_and_verify_rounds_alike(folder, tmp_path):
    tensors = load_file(folder / "model.safetensors")
    (gain,) = (tensor for name, tensor in tensors.items() if name.startswith("layers.0.ffn") and "norm" in name)
    gain[[3, 35]] *= 30
    save_file(tensors, weights := tmp_path / "model.safetensors")
    bundle = Bundle.open(build(folder, tmp_path / "out", weights=weights, calibrate=None))
    source, matrix = reference(bundle)[1], tensors["layers.0.ffn.up"]
    octaves = source.importance["layers.0.ffn.up"]
    assert sorted(octaves.topk(2).indices.tolist()) == [3, 35]
    ours, plain = ((quantize(matrix, "int4", given).dequantize() - matrix)[:, 3].norm() for given in (octaves, None))
    assert ours < plain / 2
