"""What the CPU kernels promise beyond the table in `tests/operators`: integer products, and the digits of functions."""

import platform

import pytest
import torch
from torch import fx

from archc import blocks
from archc.codegen.cpu.processors import processor
from archc.graph.lower import GraphRecorder
from archc.ir import ops
from archc.ir.types import Type
from archc.options import Options
from archc.plugins.linear import linear
from archc.plugins.tokenwise import tokenwise
from archc.weights.quantize import Quantized, quantize, round_activations
from tests.operators.case import Case
from tests.operators.forms import CPU_KERNELS, OLD, OWN, Emulated
from tests.operators.operands import matrix, mixture

INTEGER_CPUS = [
    pytest.param(cpu, marks=[pytest.mark.sweep] * (cpu not in (OWN, OLD)))
    for cpu in dict.fromkeys([OWN, OLD, *["avx512"] * processor(None).avx512, *["avx512-vnni"] * processor(None).vnni])
]


def on_arm(*parameters):
    return pytest.param(*parameters, marks=Emulated.marks)


def run(case, node, shapes):
    cpu = case.options.cpu
    form = CPU_KERNELS if processor(cpu).machine == platform.machine() else Emulated(cpu, (), {"cpu": cpu})
    return form.run(case, node, shapes)


def integer_case(cpu, tokens, kind="int8"):
    return Case(Options(cpu=cpu, quantize="int8", activations=kind), (0, tokens))


@pytest.mark.parametrize("stored", ["int8", "int4"])
@pytest.mark.parametrize("cpu", [*INTEGER_CPUS, on_arm("aarch64-bf16"), on_arm("aarch64")])
def test_integer_products_are_those_of_rounded_activations(cpu, stored):
    """The first row and output are all of one size and sign, which would saturate a sum of 16 bits."""
    for tokens in (1, 2, 9, 23, 200):
        case = integer_case(cpu, tokens)
        x, weight = case.randn(1, tokens, 2, 1141) * case.randn(1, tokens, 1, 1).exp(), case.randn(2, 270, 1141)
        x[0, 0], x[0, -1, :, 64:128], weight[:, 0] = 3.0, 0.0, 1.0
        weight = quantize(weight, stored)
        (got,) = run(case, linear(case.given(x), case.weight(weight, stored)).node, [(1, tokens, 2, 270)])
        expected = torch.einsum("btgi,goi->btgo", round_activations(x).double(), weight.dequantize().double())
        assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 2e-6


@pytest.mark.parametrize(("cpu", "stored"), [(OWN, "int4"), (OLD, "int8"), on_arm("aarch64-bf16", "int4")])
def test_int16_activations_keep_fifteen_bits(cpu, stored):
    case = integer_case(cpu, 11, "int16")
    x, weight = case.randn(1, 11, 2, 1141), quantize(case.randn(2, 270, 1141), stored)
    (got,) = run(case, linear(case.given(x), case.weight(weight, stored)).node, [(1, 11, 2, 270)])
    for meant, limit in ((x, 1e-4), (round_activations(x, "int16"), 1e-5)):
        expected = torch.einsum("btgi,goi->btgo", meant.double(), weight.dequantize().double())
        assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < limit


def test_each_input_is_rounded_by_the_size_of_its_own_group():
    """Groups from 1e-20 to 1e20, and some of zeros."""
    case = integer_case(OWN, 5)
    sizes = 10.0 ** torch.tensor([20, -20, 0, -3, 7]).repeat_interleave(4) * 2.0 ** -torch.tensor([0, 3, 10, 1] * 5)
    x = case.randn(1, 5, 20, 32) * sizes[:, None]
    x[:, :, 8:12] = 0
    assert ((round_activations(x.flatten(2)).view_as(x) - x).abs() <= x.abs().amax(-1, keepdim=True) / 127).all()
    weight = quantize(case.randn(70, 640) / sizes.repeat_interleave(32), "int8")
    (got,) = run(case, linear(case.given(x.flatten(2)), case.weight(weight, "int8")).node, [(1, 5, 70)])
    expected = round_activations(x.flatten(2)).double() @ weight.dequantize().double().T
    assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 2e-6


def test_a_row_of_an_integer_product_does_not_depend_on_the_others():
    results = []
    for tokens in (1, 5, 300):
        case = integer_case(OWN, tokens)
        torch.manual_seed(0)
        weight, x = quantize(torch.randn(70, 2500), "int4"), torch.randn(1, 300, 2500)[:, :tokens]
        results += run(case, linear(case.given(x), case.weight(weight, "int4")).node, [(1, tokens, 70)])
    assert all(torch.equal(rows, results[-1][:, : rows.shape[1]]) for rows in results)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("cpu", [OWN, on_arm("aarch64-bf16")])
def test_an_integer_product_hides_no_input_that_is_not_finite(cpu, bad):
    case = integer_case(cpu, 2)
    x = case.activation(2, 70)
    case.values[x.node][0, 1, :, 37] = bad
    (got,) = run(case, linear(x, matrix(case, "int8", 2, 20, 70)).node, [(1, 2, 2, 20)])
    assert got[0, 0].isfinite().all() and not got[0, 1].isfinite().any()


@pytest.mark.parametrize("tokens", [1, 500])
@pytest.mark.parametrize(("cpu", "stored"), [(OWN, "int4"), (OLD, "int8"), on_arm("aarch64-bf16", "int4")])
def test_experts_round_the_inputs_of_every_product(cpu, stored, tokens):
    """The typical token is exact. At a few, a hidden value falls on the other side of a tie."""
    case = integer_case(cpu, tokens)
    node = mixture(case, blocks.SwiGlu(), stored, width=150, inner=70, bias=True).node
    meant = {key: x.dequantize() if isinstance(x, Quantized) else x for key, x in case.values.items()}
    expected = node.target.form("definition")(**fx.map_arg(node.kwargs, meant.get), rounded=round_activations)
    sizes = expected.norm(dim=-1).clamp(min=1e-30)  # a token whose shares are all 0 must give zeros
    errors = (run(case, node, [expected.shape])[0] - expected).norm(dim=-1) / sizes
    assert errors.median() < 2e-6 and errors.max() < 5e-3


@pytest.mark.parametrize("fn", ["exp", "log", "sqrt", "sin", "cos", "tanh", "sigmoid", "silu", "softplus", "gelu_tanh"])
@pytest.mark.parametrize("cpu", [OWN, OLD, on_arm("aarch64-bf16")])
def test_functions_keep_their_digits_at_every_size(fn, cpu):
    case = Case(Options(cpu=cpu), (0, 1))
    x = torch.logspace(-20, 1.8, 999)
    x = torch.cat([x, x * 1e5]) if fn in ("sin", "cos") else x
    x = torch.cat([x, torch.tensor([0, 1e-40, -1, torch.inf, torch.nan])]) if fn == "log" else x
    x = x if fn in ("log", "sqrt") else torch.cat([x, -x[x < 4]] if fn == "gelu_tanh" else [x, -x])
    body = GraphRecorder().trace(lambda x: ops.unary(x, fn), Type(x.shape))
    (y,) = tokenwise((case.given(x[None, None]),), body)
    (got,) = run(case, y.node.args[0], [(1, 1, len(x))])
    expected = ops.unary.form("definition")(x.double(), fn)
    torch.testing.assert_close(got[0, 0].double(), expected, rtol=1e-5, atol=2e-7 * (fn == "log"), equal_nan=True)
