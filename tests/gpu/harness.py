"""Holds a node's launch plan to its definition, in the interpreter or on a GPU."""

import pytest
import torch
from torch import fx

from archc.codegen.gpu.nodes import operands, result_types, storage
from archc.codegen.gpu.plan import compile_plans, draft_plan
from archc.graph.eager import torch_dtype
from archc.graph.lower import GraphRecorder
from archc.ir.types import ROWS, TOKENS, Type
from archc.weights.packing import pack
from archc.weights.quantize import Quantized
from archc.weights.recipes import Recipe
from tests.gpu.interpreter import interpret

GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
# The interpreter's bfloat16 arithmetic is wrong, so only a GPU runs it.
DTYPES = ("float32", "float16", "bfloat16") if GPU else ("float32", "float16")
TOLERANCE = {
    "float32": 2e-5,
    "float16": 3e-3,
    "bfloat16": 2e-2,
}  # of the error's norm over the result's, for each token


def run_plan(node, options, inputs, shapes):
    """The node's results, which start as NaN or -1. State is updated on a copy.

    In float16 the plan has no `slots`, as in an engine. Otherwise the rows are scattered among others.
    """
    plan = draft_plan(node, options, 90, slots=options.dtype != "float16")
    if scattered := len(plan.inputs) > len(inputs):
        slots = scattered_slots(len(inputs[plan.sized_by]))
        inputs = [scatter(x, it, slots) for x, (_, it) in zip(inputs, operands(node), strict=True)] + [slots]
    inputs = [tensor.to("cuda" if GPU else "cpu", copy=True).contiguous() for tensor in inputs]
    outputs = [
        _poison(shape, torch_dtype(it.dtype), inputs[0].device) if port.alias is None else inputs[port.alias]
        for port, it, shape in zip(plan.outputs, result_types(node), shapes, strict=True)
    ]
    batch, tokens = inputs[plan.sized_by].shape[:2]
    sizes = {"batch": batch, "tokens": tokens, "wanted": shapes[0][1]}
    if GPU:
        from archc.codegen.gpu.library import launchers
        from archc.runtime.cuda.device import current_sm

        (launcher,) = launchers(compile_plans([node], options, [current_sm()], slots=scattered))
        workspace = _poison((launcher.workspace(**sizes),), torch.uint8, "cuda")
        addresses = ([tensor.data_ptr() for tensor in side] for side in (inputs, outputs))
        launcher(*addresses, workspace.data_ptr(), torch.cuda.current_stream().cuda_stream, **sizes)
    else:
        interpret(plan, inputs, outputs, **sizes)
    return [
        gather(tensor.cpu(), slots) if scattered and port.alias is not None else tensor.cpu()
        for port, tensor in zip(plan.outputs, outputs, strict=True)
    ]


def scattered_slots(batch):
    """Rows of a larger state, none of them in its own place."""
    return 2 * torch.arange(batch, 0, -1, dtype=torch.int32)


def scatter(tensor, operand, slots):
    """State with its rows moved to `slots`, and NaN in the others. Any other operand stays as it is."""
    if not operand.meta["type"].is_state:
        return tensor
    state = _poison((int(slots.max()) + 2, *tensor.shape[1:]), tensor.dtype, "cpu")
    state.view(torch.uint8)[slots] = tensor.contiguous().view(torch.uint8)
    return state


def gather(state, slots):
    """The inverse of `scatter`, if the other rows are untouched."""
    others = [row for row in range(len(state)) if row not in slots]
    assert (state.view(torch.uint8)[others] == 0xFF).all(), "a row outside `slots` was written"
    return state.view(torch.uint8)[slots].view(state.dtype)


def _poison(shape, dtype, device):
    tensor = torch.empty(shape, dtype=dtype, device=device)
    tensor.view(-1).view(torch.uint8).fill_(0xFF)
    return tensor


def check_node(node, options, values, lengths=None, tolerance=None, run=None):
    """`values` has each operand as it is stored. Returns what the definition gives."""

    def meant(operand):
        value = values[operand]
        if isinstance(value, Quantized):
            return value.dequantize()
        return value.clone() if operand.meta["type"].lead == ROWS or not value.is_floating_point() else value.float()

    wanted = node.target.form("definition")(**fx.map_arg(node.kwargs, meant))
    expected = wanted if isinstance(wanted, tuple) else (wanted,)
    stored = [pack(it) if isinstance(it := values[operand], Quantized) else it for _, operand in operands(node)]
    shapes = [it.shape for it in expected]
    actual = run(node, shapes) if run else run_plan(node, options, stored, shapes)
    for type, ours, theirs in zip(result_types(node), actual, expected, strict=True):
        assert ours.float().isfinite().all(), f"{node.name} is not finite"
        if type.dtype == "int32":
            assert (
                torch.equal(ours.sort(-1).values, theirs.sort(-1).values) if type.shape else torch.equal(ours, theirs)
            )
        elif node.target.plugin == "cache":
            assert torch.equal(ours.float(), theirs.float())
        else:
            if lengths is not None and type.lead == TOKENS:
                live = torch.arange(ours.shape[1]) < lengths[:, None]
                ours, theirs = ours[live], theirs[live]
            ours, theirs = (it.float().reshape(-1, type.size) for it in (ours, theirs))
            error = (ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp_min(1e-6)
            assert (error <= (tolerance or TOLERANCE[options.dtype])).all(), f"{node.name} is off by {error.max():.2g}"
    return wanted


class Case:
    """One operator on seeded operands, with a row of the batch for each (past, length)."""

    run = None  # something other than the node's launch plan

    def __init__(self, options, *rows):
        self.options, self.recorder, self.values = options, GraphRecorder(), {}
        self.random = torch.Generator().manual_seed(0)
        past, lengths = torch.tensor(rows, dtype=torch.int32).T
        self.batch, self.tokens = len(rows), int(lengths.max())
        self.positions = past[:, None] + torch.arange(self.tokens)
        self.past, self.lengths = self.given(past, ROWS), self.given(lengths, ROWS)

    def randn(self, *shape):
        return torch.randn(shape, generator=self.random)

    def given(self, tensor, lead=TOKENS, rate=1):
        dtype = "float8" if tensor.dtype == torch.float8_e4m3fn else str(tensor.dtype).removeprefix("torch.")
        shape = tuple(tensor.shape[len(lead) :])
        type = Type.entries(shape, rate, dtype) if rate > 1 else Type(shape, lead, dtype)
        value = self.recorder.input(f"x{len(self.values)}", type)
        self.values[value.node] = tensor
        return value

    def activation(self, *shape, then=lambda x: x):
        return self.given(then(self.randn(self.batch, self.tokens, *shape)))

    def state(self, *shape, dtype="float32", then=lambda x: x):
        return self.given(then(self.randn(self.batch, *shape)).to(torch_dtype(dtype)), ROWS)

    def weight(self, content, stored="float32"):
        shape = tuple((content.codes if isinstance(content, Quantized) else content).shape)
        value = self.recorder.recipe(Recipe(f"w{len(self.values)}", shape, "ids" if stored == "int32" else "matrix"))
        value.node.meta["storage"] = stored
        self.values[value.node] = (
            content if isinstance(content, Quantized) else content.to(torch_dtype(storage(value.node)))
        )
        return value

    def check(self, result, tolerance=None):
        lengths = self.values[self.lengths.node]
        return check_node(node_of(result), self.options, self.values, lengths, tolerance, self.run)


def node_of(result):
    return result[0].node.args[0] if isinstance(result, tuple) else result.node


def kernels_of(case, result):
    """The names of those that the case launches."""
    calls = (
        draft_plan(node_of(result), case.options, 90).schedules[90].calls({"batch": case.batch, "tokens": case.tokens})
    )
    return [launch.kernel.function.__name__ for launch, _, _ in calls]
