"""Every CPU kernel against its definition, for this machine's processor and for AVX2."""

import platform
from functools import partial

import pytest
import torch
from torch import fx

from archc import blocks
from archc.codegen.cpu.processors import processor
from archc.graph.lower import GraphRecorder
from archc.ir import ops
from archc.ir.types import Type
from archc.options import Options
from archc.plugins.cache import append, write_ring
from archc.plugins.linear import linear
from archc.plugins.tokenwise import tokenwise
from archc.weights.quantize import Quantized, quantize, round_activations
from tests.backends.onnxruntime_cases import OnnxRuntimeCase
from tests.gpu.cases import QUANTIZED, attention, hashes, matrix, mixture, recurrence, selection

OWN = processor(None).name
OLD = "avx2" if platform.machine() == "x86_64" else OWN
BUILDS = dict.fromkeys([(OWN, "float32"), (OWN, "bfloat16"), (OLD, "bfloat16")])

# (past, length) of each row.
DECODE = (2900, 1), (7, 0), (0, 1)
PREFILL = (0, 19), (2590, 137)
steps = pytest.mark.parametrize("rows", [DECODE, PREFILL], ids=["decode", "prefill"])


@pytest.fixture(params=BUILDS, ids="-".join)
def new_case(request, tmp_path):
    cpu, dtype = request.param
    return partial(OnnxRuntimeCase, tmp_path, Options(cpu=cpu, dtype=dtype, max_context=3000))


ATTENTION = {
    "grouped": {"key_heads": 2},
    "one head each": {"heads": 3, "key_heads": 3, "width": 64},
    "wide": {"heads": 17, "width": 330, "value_dim": 262, "separate": False},
    "window": {"key_heads": 2, "rate": 0, "window": 21, "sinks": True},
    "chunk": {"rate": 0, "window": 900, "chunked": True, "width": 130},
    "capped": {"key_heads": 2, "window": 21, "rate": 0, "value_dim": 12, "sinks": True, "score_cap": 0.7},
    "compressed": {"rate": 10, "window": 7, "separate": False, "sinks": True},
    "tokens": {"heads": 70, "rate": 4, "top": 200, "window": 7, "separate": False, "width": 300},
    "blocks": {"key_heads": 2, "top": 5, "block": 50, "lists": 2},
}


@steps
@pytest.mark.parametrize("kind", ATTENTION)
def test_attend(kind, rows, new_case):
    case = new_case(*rows)
    case.check(attention(case, slots=3000, **ATTENTION[kind]))


@steps
def test_hash_ngrams(rows, tmp_path):
    case = OnnxRuntimeCase(tmp_path, Options(max_context=3000), *rows, (1, 2))
    case.check(hashes(case, order=5))


@steps
def test_attend_over_a_float8_cache(rows, tmp_path):
    case = OnnxRuntimeCase(tmp_path, Options(dtype="bfloat16", max_context=3000), *rows)
    case.check(attention(case, slots=3000, cache="float8", window=9, rate=2))


SELECTION = {
    "weighted": {"heads": 5, "top": 90, "weights": True},
    "many heads": {"heads": 100, "top": 5, "weights": True, "rate": 4, "width": 40},
    "all tied": {"heads": 2, "top": 30, "weights": True, "spread": 0},
    "blocks": {"heads": 3, "top": 4, "block": 6, "local": 2},
    "long blocks": {"heads": 1, "top": 2, "block": 700, "local": 1},
}


@steps
@pytest.mark.parametrize("kind", SELECTION)
def test_select(kind, rows, new_case):
    case = new_case(*rows)
    case.check(selection(case, slots=3000, **SELECTION[kind]))


@pytest.mark.parametrize("cache", ["bfloat16", "float16", "float8"])
@pytest.mark.parametrize("cpu", [OWN, OLD])
def test_cache_writes_round_and_saturate(cache, cpu, tmp_path):
    case = OnnxRuntimeCase(tmp_path, Options(cpu=cpu), (0, 19), (259, 37))
    new = case.activation(3, 21, then=lambda x: x * 10 ** (2 * x.roll(1)))
    case.check(append(case.state(3, 300, 21, dtype=cache), new, case.past, case.lengths))
    case = OnnxRuntimeCase(tmp_path, Options(cpu=cpu), (0, 3), (259, 37))
    new = case.activation(3, 21)
    case.check(write_ring(case.state(3, 7, 21, dtype=cache), new, case.past, case.lengths, new))


@pytest.mark.parametrize(("decays", "delta"), [(0, False), (1, True), (20, True), (20, False)])
def test_recur(decays, delta, new_case):
    case = new_case((0, 70), (0, 1), (0, 0))
    case.check(recurrence(case, decays, delta, values=83), tolerance=2e-5)


@pytest.mark.parametrize("stored", [None, *QUANTIZED])
def test_linear(stored, new_case, tmp_path):
    for tokens in (1, 2, 9, 200):
        case = new_case((0, tokens))
        case.folder = tmp_path / str(tokens)
        case.check(linear(case.activation(2, 1141), matrix(case, stored or case.options.dtype, 2, 270, 1141)))


@pytest.mark.parametrize("tokens", [1, 500])
@pytest.mark.parametrize(
    ("activation", "weigh_input"), [(blocks.SwiGlu(limit=1.5, shift=1.0), False), (blocks.SquaredRelu(), True)]
)
def test_experts(activation, weigh_input, tokens, new_case):
    case = new_case((0, tokens))
    sizes = {"width": 150, "inner": 70, "shuffled": weigh_input}
    case.check(mixture(case, case.options.dtype, activation, weigh_input, bias=True, **sizes))


INTEGER_CPUS = dict.fromkeys([OWN, OLD, *["avx512"] * processor(None).avx512, *["avx512-vnni"] * processor(None).vnni])


def integer_case(folder, cpu, tokens, kind="int8"):
    return OnnxRuntimeCase(folder, Options(cpu=cpu, quantize="int8", activations=kind), (0, tokens))


@pytest.mark.parametrize("stored", ["int8", "int4"])
@pytest.mark.parametrize("cpu", INTEGER_CPUS)
def test_integer_products_are_those_of_rounded_activations(cpu, stored, tmp_path):
    """The first row and output are all of one size and sign, which would saturate a sum of 16 bits."""
    for tokens in (1, 2, 9, 23, 200):
        case = integer_case(tmp_path / str(tokens), cpu, tokens)
        x, weight = case.randn(1, tokens, 2, 1141) * case.randn(1, tokens, 1, 1).exp(), case.randn(2, 270, 1141)
        x[0, 0], x[0, -1, :, 64:128], weight[:, 0] = 3.0, 0.0, 1.0
        weight = quantize(weight, stored)
        (got,) = case.run(linear(case.given(x), case.weight(weight, stored)).node, [(1, tokens, 2, 270)])
        expected = torch.einsum("btgi,goi->btgo", round_activations(x).double(), weight.dequantize().double())
        assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 2e-6


@pytest.mark.parametrize(("cpu", "stored"), [(OWN, "int4"), (OLD, "int8")])
def test_int16_activations_keep_fifteen_bits(cpu, stored, tmp_path):
    case = integer_case(tmp_path, cpu, 11, "int16")
    x, weight = case.randn(1, 11, 2, 1141), quantize(case.randn(2, 270, 1141), stored)
    (got,) = case.run(linear(case.given(x), case.weight(weight, stored)).node, [(1, 11, 2, 270)])
    for meant, limit in ((x, 1e-4), (round_activations(x, "int16"), 1e-5)):
        expected = torch.einsum("btgi,goi->btgo", meant.double(), weight.dequantize().double())
        assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < limit


def test_each_input_is_rounded_by_the_size_of_its_own_group(tmp_path):
    """Groups from 1e-20 to 1e20, and some of zeros."""
    case = integer_case(tmp_path, OWN, 5)
    sizes = 10.0 ** torch.tensor([20, -20, 0, -3, 7]).repeat_interleave(4) * 2.0 ** -torch.tensor([0, 3, 10, 1] * 5)
    x = case.randn(1, 5, 20, 32) * sizes[:, None]
    x[:, :, 8:12] = 0
    assert ((round_activations(x.flatten(2)).view_as(x) - x).abs() <= x.abs().amax(-1, keepdim=True) / 127).all()
    weight = quantize(case.randn(70, 640) / sizes.repeat_interleave(32), "int8")
    (got,) = case.run(linear(case.given(x.flatten(2)), case.weight(weight, "int8")).node, [(1, 5, 70)])
    expected = round_activations(x.flatten(2)).double() @ weight.dequantize().double().T
    assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 2e-6


def test_a_row_of_an_integer_product_does_not_depend_on_the_others(tmp_path):
    results = []
    for tokens in (1, 5, 300):
        case = integer_case(tmp_path / str(tokens), OWN, tokens)
        torch.manual_seed(0)
        weight, x = quantize(torch.randn(70, 2500), "int4"), torch.randn(1, 300, 2500)[:, :tokens]
        results += case.run(linear(case.given(x), case.weight(weight, "int4")).node, [(1, tokens, 70)])
    assert all(torch.equal(it, results[-1][:, : it.shape[1]]) for it in results)


@pytest.mark.parametrize("outputs", [4, 17, 40])
def test_a_narrow_float32_matrix(outputs, new_case, tmp_path):
    for tokens in (1, 7):
        case = new_case((0, tokens))
        case.folder = tmp_path / str(tokens)
        case.check(linear(case.activation(1141), matrix(case, "float32", outputs, 1141)), tolerance=2e-6)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_integer_product_hides_no_input_that_is_not_finite(bad, tmp_path):
    case = integer_case(tmp_path, OWN, 2)
    x = case.activation(2, 70)
    case.values[x.node][0, 1, :, 37] = bad
    (got,) = case.run(linear(x, matrix(case, "int8", 2, 20, 70)).node, [(1, 2, 2, 20)])
    assert got[0, 0].isfinite().all() and not got[0, 1].isfinite().any()


@pytest.mark.parametrize("tokens", [1, 500])
@pytest.mark.parametrize(("cpu", "stored"), [(OWN, "int4"), (OLD, "int8")])
def test_experts_round_the_inputs_of_every_product(cpu, stored, tokens, tmp_path):
    """The typical token is exact. At a few, a hidden value falls on the other side of a tie."""
    case = integer_case(tmp_path, cpu, tokens)
    node = mixture(case, stored, blocks.SwiGlu(), width=150, inner=70, bias=True).node
    meant = {key: it.dequantize() if isinstance(it, Quantized) else it for key, it in case.values.items()}
    expected = node.target.form("definition")(**fx.map_arg(node.kwargs, meant.get), rounded=round_activations)
    errors = (case.run(node, [expected.shape])[0] - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < 2e-6 and errors.max() < 5e-3


@pytest.mark.parametrize("fn", ["exp", "log", "sqrt", "tanh", "sigmoid", "silu", "softplus", "gelu_tanh"])
@pytest.mark.parametrize("cpu", [OWN, OLD])
def test_functions_keep_their_digits_at_every_size(fn, cpu, tmp_path):
    case = OnnxRuntimeCase(tmp_path, Options(cpu=cpu), (0, 1))
    x = torch.logspace(-20, 1.8, 999)
    x = x if fn in ("log", "sqrt") else torch.cat([x, -x[x < 4]] if fn == "gelu_tanh" else [x, -x])
    body = GraphRecorder().trace(lambda x: ops.unary(x, fn), Type(x.shape))
    (y,) = tokenwise((case.given(x[None, None]),), body)
    (got,) = case.run(y.node.args[0], [(1, 1, len(x))])
    expected = ops.unary.form("definition")(x.double(), fn)
    torch.testing.assert_close(got[0, 0].double(), expected, rtol=1e-5, atol=2e-7 * (fn == "log"))
