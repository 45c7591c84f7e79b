"""Every kernel against its definition: on a GPU if there is one, and otherwise in the interpreter."""

import pytest
import torch

from archc import blocks
from archc.options import Options
from archc.plugins.attend import gpu as attend_gpu
from archc.plugins.cache import append, write_ring
from archc.plugins.compress import compress
from archc.plugins.linear import gpu as linear_gpu
from archc.plugins.linear import linear
from archc.plugins.recur import convolve, scan
from archc.plugins.select import gpu as select_gpu
from tests.gpu.cases import QUANTIZED, attention, hashes, latent_attention, matrix, mixture, recurrence, selection
from tests.gpu.harness import DTYPES, Case, kernels_of

# (past, length) of each row.
DECODE = (290, 1), (7, 0), (0, 1)
PREFILL = (0, 19), (259, 37)
steps = pytest.mark.parametrize("rows", [DECODE, PREFILL], ids=["decode", "prefill"])
dtypes = pytest.mark.parametrize("dtype", DTYPES)

ATTENTION = {
    "grouped": {"key_heads": 2},
    "float8": {"cache": "float8", "window": 9, "rate": 2},
    "latent": {"width": 38, "value_dim": 22, "separate": False},
    "window": {"key_heads": 2, "rate": 0, "window": 21, "sinks": True},
    "chunk": {"rate": 0, "window": 90, "chunked": True},
    "capped": {"key_heads": 2, "window": 21, "rate": 0, "value_dim": 12, "sinks": True, "score_cap": 0.7},
    "compressed": {"rate": 10, "window": 7, "separate": False, "sinks": True},
    "tokens": {"heads": 70, "rate": 4, "top": 9, "window": 7, "separate": False},
    "blocks": {"key_heads": 2, "top": 5, "block": 50, "lists": 2},
}


@steps
@dtypes
@pytest.mark.parametrize("kind", ATTENTION)
def test_attend(kind, dtype, rows):
    if rows is PREFILL and "top" in ATTENTION[kind]:
        rows = (2, 3), (259, 2)  # each token is a program of its own
    case = Case(Options(dtype=dtype), *rows)
    case.check(attention(case, **ATTENTION[kind]))


@steps
@pytest.mark.parametrize(
    ("dtype", "options"),
    [*((dtype, {}) for dtype in DTYPES), ("float16", {"cache": "float8"}), ("float32", {"shared": 0, "sinks": True})],
)
def test_attend_latent(dtype, options, rows, monkeypatch):
    monkeypatch.setattr(attend_gpu, "ABSORBED_TOKENS", 8)
    case = Case(Options(dtype=dtype), *[(past // 4, length // 2 or length) for past, length in rows])
    case.check(latent_attention(case, **options))


SELECTION = {
    "weighted": {"heads": 5, "top": 9, "weights": True},
    "entries": {"heads": 16, "top": 5, "weights": True, "rate": 4, "cache": "float8"},
    "blocks": {"heads": 3, "top": 4, "block": 6, "local": 2},
    "long blocks": {"heads": 1, "top": 2, "block": 130, "local": 1},
}


@pytest.mark.parametrize("rows", [DECODE, ((6, 5), (270, 3))], ids=["decode", "prefill"])
@dtypes
@pytest.mark.parametrize("kind", SELECTION)
def test_select(kind, dtype, rows):
    case = Case(Options(dtype=dtype), *rows)
    case.check(selection(case, **SELECTION[kind]))


@pytest.mark.parametrize("spread", [0, 0.4, 8], ids=["all tied", "many tied", "few tied"])
def test_select_among_more_runs_than_a_program_holds(spread):
    case = Case(Options(dtype="float16"), (2300, 1))
    case.check(selection(case, heads=2, weights=True, slots=2400, spread=spread, top=300))


def test_select_among_more_runs_than_a_lane_has_flags():
    case = Case(Options(dtype="float16"), (31000, 1))
    case.check(selection(case, heads=1, slots=31024, spread=8, top=20))


def test_select_takes_turns_when_its_scratch_is_full(monkeypatch):
    monkeypatch.setattr(select_gpu, "SLAB", 200)
    case = Case(Options(dtype="float16"), (20, 7), (3, 4))
    case.check(selection(case, heads=2, weights=True, slots=30, top=4))


@steps
@pytest.mark.parametrize(("rate", "overlap"), [(10, False), (3, True)])
def test_compress(rate, overlap, rows):
    case, wide = Case(Options(), *rows, (29, 1)), 11 * (1 + overlap)
    ring, bias = case.state(1, rate * (1 + overlap), 2 * wide), case.weight(case.randn(rate, wide))
    case.check(compress(case.activation(1, 2 * wide), ring, bias, case.past, case.lengths, rate=rate, overlap=overlap))


@steps
@pytest.mark.parametrize("cache", [*DTYPES, "float8"])
def test_cache_writes_round_and_saturate(cache, rows):
    def every_size(x):
        return x * 10 ** (3 * x.roll(1))

    case = Case(Options(), *rows)
    new = case.activation(3, 10, then=every_size)
    case.check(append(case.state(3, 300, 10, dtype=cache), new, case.past, case.lengths))
    case.check(write_ring(case.state(3, 7, 10, dtype=cache), new, case.past, case.lengths, new))
    pooled = case.given(case.randn(case.batch, -(-case.tokens // 3), 3, 10), rate=3)
    case.check(append(case.state(3, 100, 10, dtype=cache), pooled, case.past, case.lengths, 3))


@steps
@pytest.mark.parametrize(("bias", "dilation"), [(False, 1), (True, 1), (False, 7)])
def test_convolve(bias, dilation, rows):
    case = Case(Options(), *rows, (1, 1))
    weight, bias = case.weight(case.randn(4, 270)), case.weight(case.randn(270)) if bias else None
    new, ring = case.activation(1, 270), case.state(1, 3 * dilation, 270)
    case.check(convolve(new, ring, weight, case.past, case.lengths, bias, dilation=dilation))


@pytest.mark.parametrize("rows", [((0, 3), (0, 0)), ((0, 70), (0, 5))], ids=["decode", "prefill"])
@dtypes
@pytest.mark.parametrize(("decays", "delta"), [(0, False), (1, False), (1, True), (20, True), (20, False)])
def test_recur(decays, delta, dtype, rows):
    case = Case(Options(dtype=dtype), *rows)
    case.check(recurrence(case, decays, delta))


@steps
def test_hash_ngrams(rows):
    case = Case(Options(), *rows, (1, 2))
    case.check(hashes(case, order=5))


def test_scan():
    case = Case(Options(), (0, 9), (0, 4), (0, 0))
    q, k, v, step = case.activation(5), case.activation(5), case.activation(37), case.activation(37, then=torch.exp)
    case.check(scan(q, k, v, step, case.weight(-case.randn(5, 37).exp()), case.state(5, 37), case.lengths))


@pytest.mark.parametrize("tokens", [1, 67])
@pytest.mark.parametrize("stored", [*DTYPES, *QUANTIZED])
def test_linear(stored, tokens):
    case = Case(Options(dtype=stored if stored in DTYPES else "float16"), (0, tokens))
    case.check(linear(case.activation(141), matrix(case, stored, 70, 141)))


@pytest.mark.parametrize(
    ("stored", "tokens", "inputs"),
    [("float32", 1, 8300), ("int4", 2, 8300), ("float32", 3, 5000), *((it, 67, 700) for it in (DTYPES[-1], "int8"))],
)
def test_linear_with_its_inputs_split(stored, tokens, inputs):
    case = Case(Options(dtype=stored if stored in DTYPES else "float16"), (0, tokens))
    result = linear(case.activation(2, inputs), matrix(case, stored, 2, 5, inputs))
    assert kernels_of(case, result) == ["_multiply", "_add_splits"]
    case.check(result)


def test_linear_that_could_be_split_and_is_not():
    case = Case(Options(dtype="float16"), (0, 65))
    result = linear(case.activation(50, 520), matrix(case, "float16", 50, 3, 520))
    assert kernels_of(case, result) == ["_multiply"]
    case.check(result)


@pytest.mark.parametrize("stored", QUANTIZED)
def test_linear_with_its_matrix_unpacked_first(stored, monkeypatch):
    monkeypatch.setattr(linear_gpu, "PACKED_ROWS", 4)
    case = Case(Options(target="torch", dtype=DTYPES[-1]), (0, 5))
    result = linear(case.activation(2, 141), matrix(case, stored, 2, 35, 141))
    assert kernels_of(case, result) == ["_unpack", "_multiply"]
    case.check(result)


@pytest.mark.parametrize(("past", "splits"), [(500, 8), (600, 10), (2200, 35)])
def test_attend_merges_any_number_of_splits(past, splits):
    case = Case(Options(dtype="float16"), (past, 1))
    result = attention(case, heads=2, slots=64 * splits)
    assert kernels_of(case, result) == ["flash", "merge"]
    case.check(result)


def test_attend_to_a_prompt_in_half_tiles():
    case = Case(Options(dtype=DTYPES[-1]), (30, 257))
    result = attention(case, heads=1, slots=4096)
    assert kernels_of(case, result) == ["flash"]
    case.check(result)


@pytest.mark.parametrize("tokens", [1, 131])
def test_grouped_linear(tokens):
    case = Case(Options(dtype="float16"), (0, tokens))
    case.check(linear(case.activation(50, 9), matrix(case, "float16", 50, 7, 9)))


@pytest.mark.parametrize("tokens", [1, 19, 45])
@pytest.mark.parametrize(
    ("stored", "activation", "weigh_input"),
    [
        ("float32", blocks.SwiGlu(limit=1.5, alpha=1.7, shift=1.0), False),
        (DTYPES[-1], blocks.SquaredRelu(), True),
        ("int4", blocks.Situ(gate_cap=1.5, up_cap=2.5), False),
    ],
)
def test_experts(stored, activation, weigh_input, tokens):
    case = Case(Options(dtype=stored if stored in DTYPES else "float16"), (0, tokens))
    case.check(mixture(case, stored, activation, weigh_input, bias=stored != "int4", shuffled=stored == "int4"))
