"""Importing this registers every operator with torch.library, as `torch.ops.archc.NAME`. A build never does.

The operators with the trait `traced` are composite: PyTorch traces, fuses and differentiates their
definitions. The others loop over rows and read lengths, so they are opaque. Their shapes come from their
declaration, and their gradients from `NAME_backward`, which runs them again under autograd. Both take one more
argument, `leading`: the number of leading axes of each tensor, which is 2 for an activation, 1 for state and 0 for a
weight.

Operators here never change their operands, and an axis of compressed entries is padded to the number of tokens.
So a graph has one symbolic length, and no broadcast depends on whether a row has just one entry.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial, reduce
from importlib import import_module
from itertools import count
from pkgutil import iter_modules
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from archc import plugins
from archc.errors import ArchcError
from archc.graph.lower import leaves
from archc.graph.schema import Schema
from archc.ir.builder import Recorder
from archc.ir.op import Op
from archc.ir.types import ROWS, TOKENS, Type
from archc.ir.value import Value
from archc.plugins.tokenwise import PRIMITIVES

LIBRARY = torch.library.Library("archc", "DEF")
NAMES: dict[Op, str] = {}  # that each has in PyTorch
SAVED = object()  # stands for a tensor among the arguments that a backward pass keeps


def as_torch_call(node: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The registered operator and the arguments that compute an operator's node."""
    schema = register(node.target)
    arguments = schema.encoded(node.kwargs)
    if not node.target.traits.traced:
        arguments["leading"] = [len(operand.meta["type"].lead) for operand in leaves(node.kwargs, fx.Node)]
    return getattr(getattr(torch.ops.archc, NAMES[node.target]), schema.overload(node.kwargs) or "default"), arguments


@cache
def register(op: Op) -> Schema:
    # A name can be registered only once, and a package that is imported again declares its operators again.
    candidates = (op.name + f"_{number}" * (number > 1) for number in count(1))
    NAMES[op] = next(name for name in candidates if name not in NAMES.values())
    schema = Schema(op)
    for overload, parameters in schema.overloads().items():
        name, backward = (f"{stem}.{overload}".rstrip(".") for stem in (NAMES[op], f"{NAMES[op]}_backward"))
        if op.traits.traced:
            LIBRARY.define(f"{name}({parameters}) -> {schema.returns}")
            LIBRARY.impl(name, lambda *args: op(**schema.decoded(args)), "CompositeImplicitAutograd")
            continue
        opaque, parameters = Opaque(op, schema, overload or "default"), f"{parameters}, int[] leading"
        LIBRARY.define(f"{name}({parameters}) -> {schema.returns}")
        LIBRARY.define(f"{backward}(Tensor[] gradients, int[] needed, {parameters}) -> Tensor[]")
        for kernel, compute, fake, derivative, keep in (
            (name, opaque.compute, opaque.fake, opaque.backward, opaque.keep),
            (backward, opaque.compute_gradients, opaque.fake_gradients, partial(_twice, op), None),
        ):
            LIBRARY.impl(kernel, compute, "CompositeExplicitAutograd")
            torch.library.register_fake(f"archc::{kernel}", fake, lib=LIBRARY)
            torch.library.register_autograd(f"archc::{kernel}", derivative, setup_context=keep, lib=LIBRARY)
    return schema


class Opaque:
    """The kernels of one operator. `args` are always the schema's, and so end with `leading`."""

    def __init__(self, op: Op, schema: Schema, overload: str) -> None:
        self.op, self.schema, self.overload = op, schema, overload

    def compute(self, *args: Any) -> Any:
        tensors, leading = leaves(args, Tensor), args[-1]
        state = [rank == 1 and x.is_floating_point() for x, rank in zip(tensors, leading, strict=True)]
        dtypes = [x.dtype for x, held in zip(tensors, state, strict=True) if x.is_floating_point() and not held]
        # What is summed along a sequence is summed in float32 at least.
        dtype = reduce(torch.promote_types, [*dtypes, torch.float32] if any(state) or not dtypes else dtypes)
        likes = self._results(args)
        writes_state = any(type.lead == ROWS for type, _, _ in likes)  # which a definition may do in place
        operands = (
            (x.clone() if writes_state else x) if held else x.to(dtype) if x.is_floating_point() else x
            for x, held in zip(tensors, state, strict=True)
        )
        with torch.autocast(tensors[0].device.type, enabled=False):
            results = _fastest(self.op)(**self.schema.decoded(_filled(args[:-1], Tensor, operands)))
        results = [results] if isinstance(results, Tensor) else results
        return self._packed([_fitted(x, shape, dtype) for x, (_, shape, dtype) in zip(results, likes, strict=True)])

    def fake(self, *args: Any) -> Any:
        like = leaves(args, Tensor)[0]
        return self._packed([like.new_empty(shape, dtype=dtype) for _, shape, dtype in self._results(args)])

    def keep(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        tensors = leaves(inputs, Tensor)
        ctx.save_for_backward(*tensors)
        ctx.args = _filled(inputs, Tensor, [SAVED] * len(tensors))
        ctx.needed = [index for index, x in enumerate(tensors) if x.requires_grad]

    def backward(self, ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        tensors = iter(ctx.saved_tensors)
        args = fx.node.map_aggregate(ctx.args, lambda x: next(tensors) if x is SAVED else x)
        kernel = getattr(getattr(torch.ops.archc, f"{NAMES[self.op]}_backward"), self.overload)
        found = dict(zip(ctx.needed, kernel(leaves(gradients, Tensor), ctx.needed, *args), strict=True))
        each = (found.get(index) for index in range(len(args[-1])))
        return tuple(_filled(arg, Tensor, each) if leaves(arg, Tensor) else None for arg in args)

    def compute_gradients(self, gradients: list[Tensor], needed: list[int], *args: Any) -> list[Tensor]:
        with _autograd():
            tensors = [x.detach().requires_grad_(index in needed) for index, x in enumerate(leaves(args, Tensor))]
            results = leaves(self.compute(*_filled(args, Tensor, tensors)), Tensor)
            inputs = [tensors[index] for index in needed]
            reached = [pair for pair in zip(results, gradients, strict=True) if pair[0].requires_grad]
            if not reached:  # as when a row is too short to fill one compressed entry
                return [x.new_zeros(x.shape) for x in inputs]
            outputs, seeds = zip(*reached, strict=True)
            found = torch.autograd.grad(outputs, inputs, seeds, materialize_grads=True)
        return [_fitted(gradient, x.shape, x.dtype) for gradient, x in zip(found, inputs, strict=True)]

    def fake_gradients(self, gradients: list[Tensor], needed: list[int], *args: Any) -> list[Tensor]:
        tensors = leaves(args, Tensor)
        return [tensors[index].new_empty(tensors[index].shape) for index in needed]

    def _results(self, args: tuple[Any, ...]) -> list[tuple[Type, tuple[int, ...], torch.dtype]]:
        """The declared type, the shape and the dtype of each result."""
        operands = list(zip(leaves(args, Tensor), args[-1], strict=True))
        values = (Value(Recorder(), None, _type(x, rank)) for x, rank in operands)
        types = self.op.infer(**self.schema.decoded(_filled(args[:-1], Tensor, values)))
        sizes = next(x.shape[:2] for x, rank in operands if rank == 2)
        # An activation follows the first activation among the operands or, if they are all integers, the weight.
        floats = (x.dtype for wanted in (2, 0) for x, rank in operands if rank == wanted and x.is_floating_point())
        activation = next(floats, torch.float32)
        return [
            (
                type,
                (*sizes[: len(type.lead)], *type.shape),
                activation if type.lead != ROWS and type.dtype == "float32" else getattr(torch, type.dtype),
            )
            for type in ([types] if isinstance(types, Type) else types)
        ]

    def _packed(self, results: list[Tensor]) -> Any:
        return results[0] if self.schema.returns == "Tensor" else tuple(results)


def _type(x: Tensor, leading: int) -> Type:
    if leading == 1:
        return Type(tuple(x.shape[1:]), ROWS, str(x.dtype).removeprefix("torch."))
    return Type(tuple(x.shape[leading:]), TOKENS[:leading], "float32" if x.is_floating_point() else "int32")


def _fitted(x: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A result as its fake one promises: padded, contiguous, and no view of an operand."""
    if x.shape != shape:
        x = functional.pad(x, (0, 0) * (x.ndim - 2) + (0, shape[1] - x.shape[1]))
    return x.to(dtype, memory_format=torch.contiguous_format, copy=True)


@cache
def _fastest(op: Op) -> Callable[..., Any]:
    return op.form("definition" if op.lacks("training") else "training")


@contextmanager
def _autograd() -> Iterator[None]:
    """Record gradients inside a kernel, where the dispatcher has turned off autograd and the tracking of views."""
    keys = torch.DispatchKey.AutogradFunctionality, torch.DispatchKey.AutogradOther, torch.DispatchKey.ADInplaceOrView
    with ExitStack() as stack:
        for key in keys:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        with torch.enable_grad():
            yield


def _twice(op: Op, *_: Any) -> None:
    raise ArchcError(f"the operator `{op.name}` has no second derivative")


def _filled(nested: Any, kind: type, replacements: Iterable[Any]) -> Any:
    """`nested` with the next replacement in the place of each leaf of this kind."""
    remaining = iter(replacements)
    return fx.node.map_aggregate(nested, lambda x: next(remaining) if isinstance(x, kind) else x)


for _plugin in iter_modules(plugins.__path__):
    for _op in (*PRIMITIVES, *vars(import_module(f"archc.plugins.{_plugin.name}")).values()):
        if isinstance(_op, Op):
            register(_op)
