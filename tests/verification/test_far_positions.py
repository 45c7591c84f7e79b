"""Faults that no short prompt shows, in models that have no boundary near them."""

import pytest

import archc
from archc import blocks as b
from archc.blocks.model import Layer
from archc.ir import ops
from tests.building import EXAMPLES
from tests.verification.faults import MLP, argument, build_with, source

LLAMA_3_1 = b.Rope(theta=5e5, scaling=b.Llama3Scaling(factor=8.0, original=8192))
DTYPES = [{"dtype": "float32"}, {"dtype": "bfloat16", "cache_dtype": "float8"}]


def mixers(rope):
    return {
        "gqa": b.Gqa(heads=4, kv_heads=2, head_dim=128, rope=rope),
        "mla": b.Mla(heads=4, head_dim=128, rope_dim=64, kv_rank=512, rope=rope),
    }


def unscaled(graph):
    for node in graph.find_nodes(op="call_function", target=ops.phases):
        pairs = len(node.kwargs["frequencies"])
        node.update_kwarg("frequencies", tuple(LLAMA_3_1.theta ** (-pair / pairs) for pair in range(pairs)))


@pytest.mark.parametrize("flags", DTYPES, ids=lambda it: it.get("cache_dtype", "float32"))
@pytest.mark.parametrize("mixer", ["gqa", "mla"])
def test_a_missing_scaling_is_found(mixer, flags, tmp_path):
    arch = source(tmp_path, Layer(mixers(LLAMA_3_1)[mixer], MLP), 32768)
    assert archc.verify(build_with(lambda _: None, arch, tmp_path, size="full", **flags), cases=["far"]).passed
    report = archc.verify(build_with(unscaled, arch, tmp_path, size="full", **flags), cases=["far"])
    assert {"residual", "state"} <= {it.check for it in report.mismatches if it.layer == 1}


@pytest.mark.parametrize("flags", DTYPES, ids=lambda it: it.get("cache_dtype", "float32"))
def test_rotary_tables_that_wrap_fail_a_default_build(flags, tmp_path, monkeypatch):
    monkeypatch.setattr("archc.passes.phases.isqrt", lambda _: 22)  # two tables of 23 rows reach position 529
    arch = source(tmp_path, Layer(mixers(b.Rope())["gqa"], MLP), 32768)
    with pytest.raises(archc.MismatchError, match=r"layer 1, position 18725: the layer's output.*case far"):
        archc.build(arch, tmp_path / "bundle", size="full", target="onnx", **flags)


def test_the_summary_says_what_was_fed_and_what_was_jumped_over(tmp_path):
    summary = archc.verify(
        archc.build(EXAMPLES / "llama3.arch", tmp_path / "out", target="onnx", verify=False)
    ).summary()
    assert "up to 525 in a row" in summary
    assert "crossed: call size at 512" in summary
    assert "jumped: from a made-up state, 8 tokens at 4,681, 8,184 and none between" in summary


def test_what_is_written_far_into_a_cache_is_read_back(tmp_path):
    """Among so many entries, the newest count for little in the block's output."""
    arch = source(tmp_path, Layer(mixers(b.Rope())["gqa"], MLP), 32768)
    bundle = build_with(argument("append", "new", lambda a: -a["new"]), arch, tmp_path, size="full", dtype="bfloat16")
    found = {(it.check, it.layer, it.position) for it in archc.verify(bundle, cases=["far"]).mismatches}
    assert ("state", 1, 32760) in found
