"""One operator on seeded operands, and the comparison of any of its forms with its definition."""

import torch
from torch import fx

from archc.codegen.gpu.nodes import result_types, storage
from archc.graph.eager import torch_dtype
from archc.graph.lower import GraphRecorder
from archc.ir.types import ROWS, TOKENS, State, Type
from archc.plugins.select import select
from archc.plugins.tokenwise import tokenwise
from archc.weights.quantize import Quantized
from archc.weights.recipes import Recipe

# Of the error's norm over the result's, for each token, by the dtype of the products.
TOLERANCE = {"float32": 2e-5, "float16": 3e-3, "bfloat16": 2e-2}


class Case:
    """Records operands and an operator's node, with a row of the batch for each (past, length)."""

    def __init__(self, options, *rows):
        self.options, self.recorder, self.values = options, GraphRecorder(), {}
        self.random = torch.Generator().manual_seed(0)
        past, lengths = torch.tensor(rows, dtype=torch.int32).T
        self.batch, self.tokens = len(rows), int(lengths.max())
        self.positions = past[:, None] + torch.arange(self.tokens)
        self.past, self.lengths = self.given(past, ROWS, name="past"), self.given(lengths, ROWS, name="lengths")

    def randn(self, *shape):
        return torch.randn(shape, generator=self.random)

    def given(self, tensor, lead=TOKENS, rate=1, name=None):
        dtype = "float8" if tensor.dtype == torch.float8_e4m3fn else str(tensor.dtype).removeprefix("torch.")
        shape = tuple(tensor.shape[len(lead) :])
        type = Type.entries(shape, rate, dtype) if rate > 1 else Type(shape, lead, dtype)
        value = self.recorder.input(name or f"x{len(self.values)}", type)
        self.values[value.node] = tensor
        return value

    def activation(self, *shape, then=lambda x: x):
        return self.given(then(self.randn(self.batch, self.tokens, *shape)))

    def ids(self, count, *shape):
        """An activation of whole numbers below `count`."""
        return self.given(torch.randint(count, (self.batch, self.tokens, *shape), generator=self.random).int())

    def state(self, *shape, dtype="float32", then=lambda x: x):
        value = self.given(then(self.randn(self.batch, *shape)).to(torch_dtype(dtype)), ROWS)
        value.node.meta["state"] = State(value.node.target, shape, "cache", dtype)
        return value

    def weight(self, content, stored="float32"):
        shape = tuple((content.codes if isinstance(content, Quantized) else content).shape)
        value = self.recorder.recipe(Recipe(f"w{len(self.values)}", shape, "ids" if stored == "int32" else "matrix"))
        value.node.meta["storage"] = stored
        self.values[value.node] = (
            content if isinstance(content, Quantized) else content.to(torch_dtype(storage(value.node)))
        )
        return value

    def check(self, result, form, tolerance=None):
        """Hold one of the forms in `forms.py` to the definition."""
        node, tolerance = node_of(result), tolerance or TOLERANCE[form.products(self.options.dtype)]
        lengths = self.values[self.lengths.node]
        return compare(node, self.values, lambda shapes: form.run(self, node, shapes), tolerance, lengths)


def node_of(result):
    return result[0].node.args[0] if isinstance(result, tuple) else result.node


def compare(node, values, run, tolerance, lengths=None):
    """`values` has each operand as it is stored, and `run` takes the results' shapes. Returns the definition's."""

    def meant(operand):
        value = values[operand]
        if isinstance(value, Quantized):
            return value.dequantize()
        return value.clone() if operand.meta["type"].lead == ROWS or not value.is_floating_point() else value.float()

    wanted = node.target.form("definition")(**fx.map_arg(node.kwargs, meant))
    expected = wanted if isinstance(wanted, tuple) else (wanted,)
    actual = run([result.shape for result in expected])
    for type, ours, theirs in zip(result_types(node), actual, expected, strict=True):
        assert ours.float().isfinite().all(), f"{node.name} is not finite"
        if type.dtype == "int32" and type.shape and node.target in (select, tokenwise):  # a choice is in any order
            assert torch.equal(ours.sort(-1).values, theirs.sort(-1).values)
        elif type.dtype == "int32":
            assert torch.equal(ours, theirs)
        elif node.target.traits.writes:
            assert torch.equal(ours.float(), theirs.float())
        else:
            if lengths is not None and type.lead == TOKENS:
                live = torch.arange(ours.shape[1]) < lengths[:, None]
                ours, theirs = ours[live], theirs[live]
            ours, theirs = (result.float().reshape(-1, type.size) for result in (ours, theirs))
            error = (ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp_min(1e-6)
            assert (error <= tolerance).all(), f"{node.name} is off by {error.max():.2g}"
    return wanted


def scattered_slots(batch):
    """Rows of a larger state, none of them in its own place."""
    return 2 * torch.arange(batch, 0, -1, dtype=torch.int32)


def scatter(tensor, operand, slots):
    """State with its rows moved to `slots`, and NaN in the others. Any other operand stays as it is."""
    if not operand.meta["type"].is_state:
        return tensor
    state = poison((int(slots.max()) + 2, *tensor.shape[1:]), tensor.dtype)
    state.view(torch.uint8)[slots] = tensor.contiguous().view(torch.uint8)
    return state


def gather(state, slots):
    """The inverse of `scatter`, if the other rows are untouched."""
    others = [row for row in range(len(state)) if row not in slots]
    assert (state.view(torch.uint8)[others] == 0xFF).all(), "a row outside `slots` was written"
    return state.view(torch.uint8)[slots].view(state.dtype)


def poison(shape, dtype, device="cpu"):
    """NaN, or -1."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    tensor.view(-1).view(torch.uint8).fill_(0xFF)
    return tensor
