"""Bundles of tensor-parallel ranks, built, run and verified in one process."""

import json
import shutil
from itertools import count

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

import archc
from archc.bundle import Bundle
from archc.errors import ArchcError, MismatchError
from archc.passes import ranks as splitting
from archc.testing import assert_verified
from archc.weights.recipes import Part
from tests.building import EXAMPLES, FLAGSHIPS, cli, tiny
from tests.checkpoints.test_adapter_branches import KINDS, ROUTED
from tests.checkpoints.test_adapters import IDS, assert_close, write_adapter
from tests.checkpoints.test_quantized_golden import STORED_AS, assert_matches
from tests.heads.test_heads import ASSISTANT, HEAD, head_error
from tests.heads.test_heads import GOLDEN as WITH_HEADS
from tests.oracle import GOLDEN, golden
from tests.runtime.test_scheduler import plainly
from tests.zoo import logits

sweep = pytest.mark.sweep
EXACT = {"dtype": "float32", "max_context": 128, "verify": False}
TWO_HEADS = ("local.heads = 4", "local.kv_heads = 2", "delta.key_heads = 2", "delta.value_heads = 2")
IN_CI = {("kimi_k3", "onnxruntime", 2, 2), ("minimax_m3", "onnx", 4, 1)}
CASES = [
    (name, target, *layout)
    for name in GOLDEN
    for target in ("onnxruntime", "onnx")
    for layout in ((2, 1), (4, 1), (2, 2))
]


def stored_bytes(bundle):
    return sum(file.bytes for name, file in bundle.files.items() if name.startswith("weights-"))


@pytest.mark.parametrize(
    ("name", "target", "ranks", "stages"), [pytest.param(*case, marks=() if case in IN_CI else sweep) for case in CASES]
)
def test_golden_checkpoints_match(name, target, ranks, stages, request, tmp_path):
    folder = golden(request, name)
    path = archc.build(folder, tmp_path / "out", target=target, tensor_parallel=ranks, stages=stages, **EXACT)
    assert_matches(archc.load(path, threads=1), folder, ["one-shot", "ragged"])


@sweep
@pytest.mark.parametrize("name", STORED_AS)
def test_a_quantised_checkpoint_stays_packed(name, shared, tmp_path):
    folder = shared / "golden/quantised" / name
    whole, split = (
        archc.build(folder, tmp_path / str(ranks), target="torch", tensor_parallel=ranks, **EXACT) for ranks in (1, 2)
    )
    assert stored_bytes(Bundle.open(split).rank(1)) < 0.7 * stored_bytes(Bundle.open(whole))
    assert_matches(archc.load(split, device="cpu"), folder, ["ragged"])


@pytest.mark.parametrize(
    "flags",
    [
        {"target": "onnx", "quantize": "int8"},
        pytest.param({"target": "onnxruntime", "quantize": "int4", "dtype": "bfloat16", "stages": 2}, marks=sweep),
        pytest.param({"target": "onnxruntime", "cache_dtype": "float8", "set": ["tied = true"]}, marks=sweep),
        pytest.param({"target": "torch", "tensor_parallel": 3, "device": "cpu"}, marks=sweep),
    ],
)
def test_ranks_verify_and_every_weight_is_read_back(flags, tmp_path):
    flags = {"tensor_parallel": 2} | flags | {"set": ["dense.width = 64", *TWO_HEADS, *flags.get("set", ())]}
    report = archc.verify(tiny(tmp_path, **flags), quick=True, device="cpu")
    assert report.passed and report.audit.rows and not report.audit.unread, report.summary()


@sweep
@pytest.mark.parametrize("name", [*FLAGSHIPS, "deepseek_v41"])
def test_a_miniature_verifies_in_bfloat16(name, tmp_path):
    """The build verifies, and mends what it has to."""
    archc.build(EXAMPLES / f"{name}.arch", tmp_path / "out", dtype="bfloat16", max_context=4096, tensor_parallel=2)


def found_wrong(path):
    """Ranks that disagree end the check at once."""
    try:
        return not archc.verify(path, quick=True, cases=["one-shot"]).passed
    except MismatchError as error:
        return "rank" in str(error)


@pytest.mark.parametrize("on_ranks", [(0, 1), pytest.param((1,), marks=sweep)])
@pytest.mark.parametrize("fault", ["dropped", "doubled"])
@pytest.mark.parametrize("which", [2, *(pytest.param(index, marks=sweep) for index in (0, 1, 3, 4))])
def test_a_wrong_collective_is_found(which, fault, on_ranks, tmp_path, monkeypatch):
    right, calls = splitting.all_reduce, count()

    def wrong(x, after):
        rank, index = divmod(next(calls), 5)
        if index != which or rank not in on_ranks:
            return right(x, after)
        return x if fault == "dropped" else right(right(x, after), None)

    with monkeypatch.context() as patch:
        patch.setattr(splitting, "all_reduce", wrong)
        path = tiny(tmp_path, tensor_parallel=2, set=["delta.value_heads = 2"])
    assert next(calls) == 10 and found_wrong(path)


def test_a_rank_with_another_part_of_a_matrix_is_found(tmp_path, monkeypatch):
    right = Part.of

    def wrong(whole, axis, indices):
        return right(whole, axis, np.arange(len(indices)) if whole.name == "layers.1.ffn.down" else indices)

    with monkeypatch.context() as patch:
        patch.setattr(Part, "of", wrong)
        path = tiny(tmp_path, tensor_parallel=2)
    report = archc.verify(path, quick=True, cases=["one-shot"])
    assert any((mismatch.weight or "").startswith("layers.1.ffn.down") for mismatch in report.mismatches)


@pytest.mark.parametrize(
    ("head", "target"), [(ASSISTANT, "onnx"), pytest.param(HEAD, "onnxruntime", marks=sweep)], ids=["assistant", "mtp"]
)
def test_a_prediction_head_is_split_too(head, target, tmp_path):
    changes = [head, *TWO_HEADS]
    model = archc.load(path := tiny(tmp_path, target=target, tensor_parallel=2, set=changes), threads=1)
    assert Bundle.open(path).head().rank(1).details["collectives"]
    answer = model.generate_ids([5, 6, 7], 12, session=model.new_session(guesses=2))
    assert list(answer) == plainly(model, [5, 6, 7], 12)
    assert_verified(path, quick=True, cases=["one-shot"])


@sweep
@pytest.mark.parametrize("name", WITH_HEADS)
def test_golden_heads_match(name, shared, tmp_path):
    folder = shared / "golden/heads" / name
    model = archc.load(archc.build(folder, tmp_path / "out", target="onnx", tensor_parallel=2, **EXACT), threads=1)
    assert head_error(model, model.head, folder) < 2e-4


@sweep
def test_a_split_head_guesses_well(shared, tmp_path):
    folder = shared / "golden/heads/qwen3_6_trained"
    model = archc.load(archc.build(folder, tmp_path / "out", tensor_parallel=2, **EXACT), threads=1)
    text = load_file(folder / "expected.safetensors")["input_ids"][0].tolist()
    answer = model.generate_ids(text[:20], 80, session=model.new_session(guesses=3))
    assert list(answer) == text[20:] and answer.usage["speculated_tokens"] > 40


@sweep
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning:peft")
@pytest.mark.parametrize(
    ("kind", "target"), [*((kind, "onnx") for kind in KINDS), (ROUTED, "onnxruntime"), ("the ends", "onnxruntime")]
)
def test_an_adapter_matches_peft(kind, target, tmp_path):
    expected = write_adapter(tmp_path, **KINDS[kind])
    flags = EXACT | {"max_context": IDS.shape[1]}  # a longer one would change longrope's frequencies
    path = archc.build(tmp_path / "adapter", tmp_path / "out", target=target, tensor_parallel=2, **flags)
    assert_close(logits(archc.load(path, threads=1), IDS), expected)


def test_each_rank_is_a_bundle_that_is_checked_and_replaced_with_the_whole(tmp_path):
    bundle = Bundle.open(path := tiny(tmp_path, tensor_parallel=2))
    onnx.checker.check_model(path / "rank-1" / "model.onnx")
    with pytest.raises(ArchcError, match="one rank of a model"):
        archc.load(path / "rank-1")
    shutil.copy(path / "rank-0" / "weights-00000.bin", path / "rank-1")
    with pytest.raises(ArchcError, match="does not match its hash"):
        bundle.check_hashes()
    assert not list(tiny(tmp_path).glob("rank-*"))


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ({"tensor_parallel": 0}, "--tensor-parallel"),
        ({"tensor_parallel": 257}, "--tensor-parallel"),
        ({"genai": True}, "does not go with --genai"),
        ({"target": "tensorrt", "triton_server": True}, "does not go with --triton-server"),
        ({"quantize": "int4", "calibrate": __file__}, "does not go with --calibrate"),
    ],
)
def test_refusals(flags, says, tmp_path):
    with pytest.raises(ArchcError, match=says):
        tiny(tmp_path, **{"tensor_parallel": 2} | flags)


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name == "qwen3_6" else sweep) for name in FLAGSHIPS])
def test_a_flagship_shares_its_weights_evenly_among_eight(name, capsys):
    status, out, _ = cli(capsys, "cost", EXAMPLES / f"{name}.arch", "--tensor-parallel", 8, "--json")
    (cost,) = json.loads(out)
    assert not status and 1 <= 8 * cost["rank"]["weight_bytes"] / cost["weight_bytes"] < 1.3


def test_cost_plans_stages_of_ranks(capsys):
    status, out, _ = cli(capsys, "cost", EXAMPLES / "llama3.arch", "--tensor-parallel", 4, "--fit", "6G")
    assert not status and "needs 2 stages of 4 ranks" in out and "all-reduces: 65, all-gathers: 1" in out


@sweep
@pytest.mark.parametrize("plugins", [True, False])
def test_engines_have_tensorrts_own_collectives(plugins, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    path = tiny(tmp_path, target="tensorrt", dtype="bfloat16", sm=89, tensor_parallel=2, plugins=plugins)
    details = Bundle.open(path).rank(1).details
    assert details["layers"]["comm_allreduce"] + details["layers"]["comm_allgather"] == details["collectives"]


@sweep
def test_a_graph_for_cuda_calls_its_host(tmp_path):
    path = tiny(tmp_path, target="onnxruntime", device="cuda", dtype="bfloat16", sm=89, tensor_parallel=2)
    rank = Bundle.open(path).rank(0)
    graph = onnx.load(rank.path / "model.onnx", load_external_data=False).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    exchanged = [types[node.input[2]] for node in graph.node if node.op_type == "Collective"]
    assert exchanged == [onnx.TensorProto.FLOAT] * rank.details["collectives"]
