"""The `onnx` target: standard operators only."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import onnx_graphsurgeon as gs
from torch import fx

from archc.backends.base import Backend, Job
from archc.backends.collectives import collective_library
from archc.backends.onnx_file import OnnxWriter
from archc.backends.onnx_matrices import declare_integers, declare_matrix
from archc.codegen.gpu.nodes import result_types, storage
from archc.codegen.onnx.storage import Matrix
from archc.codegen.onnx.tensor import Dialect, Scope, Tensor, concat, require, split
from archc.errors import ArchcError
from archc.graph.external import call_form, is_recurrent, updates
from archc.graph.lower import leaves, signature
from archc.ir import ops
from archc.ir.op import traits_of
from archc.ir.signature import SLOTS
from archc.ir.types import TOKENS
from archc.options import QUANTIZATIONS, Options
from archc.passes.context import Context
from archc.plugins.cache.portable import own_rows, with_rows
from archc.plugins.experts import expert_linear, experts
from archc.plugins.tokenwise.portable import rms
from archc.weights.formats import FORMATS
from archc.weights.recipes import AsStored, underlying
from archc.weights.source import Source

# How many terms of 8 bits make the activations of an integer product at least as fine as each type.
TERMS = {"int8": 1, "int16": 2, "bfloat16": 2, "float16": 2, "float32": 3}
BAD_SLOTS = "`slots` must name a different row of the state for each row of the batch"


class StandardWriter(OnnxWriter):
    """Writes every node in its portable form."""

    checks_inputs = True

    def __init__(self, job: Job, dialect: Dialect) -> None:
        super().__init__(job)
        self.scope, self._dialect = Scope(self.graph, dialect), dialect
        self._stored: dict[tuple[fx.Node, bool], Matrix] = {}
        self._first: dict[tuple[str, ...], Tensor] = {}  # the first activation with each pair of leading axes

    def held_as(self, dtype: str) -> str:
        return "uint8" if dtype == "float8" else dtype

    def translate(self, node: Any, arguments: dict[str, Any]) -> gs.Tensor | list[gs.Tensor]:
        block = re.sub(r"\.(?!\d)", "/", node.meta["place"].block)  # a viewer makes a folder of each part
        self.scope.label = f"{block}/{node.target.name}"
        self.scope.dialect = replace(self._dialect, products="float32") if node.meta["place"].wide else self._dialect
        operands: Any = fx.map_arg(node.kwargs, lambda operand: self.operand(operand, node))
        results = self.apply(node, dict(operands))
        if isinstance(results, Tensor):
            return results.variable
        return [result.variable for result in results]

    def apply(self, node: Any, operands: dict[str, Any]) -> Any:
        """A node's results from its operands, which may be in any scope."""
        counts: dict[str, Tensor] = {
            name: operands[name].to("int64") for name in ("past", "lengths") if name in operands
        }
        if node.target.external:
            return self._apply_external(node, operands, counts)
        return node.target.form("portable")(**operands | counts)

    def _apply_external(self, node: Any, operands: dict[str, Any], counts: dict[str, Tensor]) -> Any:
        """Its form sees operands as its definition does, whatever shapes and types the kernels around it use."""
        given: dict[fx.Node, Tensor] = dict(zip(leaves(node.kwargs, fx.Node), leaves(operands, Tensor), strict=True))

        def meant(operand: fx.Node) -> Any:
            x, type = given[operand], operand.meta["type"]
            if type.is_row_copy:
                return x.reshape(0, *type.shape).typed(type)
            if len(type.lead) == 2:
                return x.to(type.dtype).reshape(0, 0, *type.shape).typed(type)
            return own_rows(x).typed(type) if is_recurrent(operand) else x

        made = call_form(node, "portable", Tensor, dict(fx.map_arg(node.kwargs, meant)) | counts)
        replaced, results = updates(node), []
        for index, (x, stored) in enumerate(zip(made, result_types(node), strict=True)):
            lead = (0,) if stored.is_state else (0, 1) if stored.is_row_copy else (0, 0)
            x = x.to(stored.dtype).reshape(*lead, *stored.shape)
            results.append(with_rows(given[replaced[index]], x) if stored.is_state else x)
        return results if isinstance(node.meta["type"], tuple) else results[0]

    def operand(self, operand: fx.Node, user: fx.Node) -> Any:
        """A Tensor, or a Matrix for the operators that read weights as they are stored."""
        type = operand.meta["type"]
        if operand.op == "placeholder" and operand.target in ("lengths", "wanted") and self.checks_inputs:
            return self._checked[operand.target]
        if type.is_state and self.slots:
            return replace(self._tensor(operand), rows=self._checked[SLOTS])
        if operand.op != "get_attr":
            return self._tensor(operand)
        indexed = user.target in (experts, expert_linear) and operand.meta["storage"] in FORMATS
        matrix = self._matrix(operand, indexed=indexed)
        return matrix if traits_of(user).matrix else matrix.values.to(type.dtype).typed(type)

    def _matrix(self, weight: fx.Node, *, indexed: bool = False) -> Matrix:
        if (weight, indexed) not in self._stored:
            recipe = weight.meta["recipe"]
            self._stored[weight, indexed] = declare_matrix(self, self.scope, recipe, storage(weight), indexed=indexed)
        return self._stored[weight, indexed]

    def _tensor(self, node: fx.Node) -> Tensor:
        type = node.meta["type"]
        tensor = Tensor(self.scope, self.tensors[node], self.held_as(storage(node))).typed(type)
        if len(type.lead) < 2 or self._dialect.fixed_shapes:
            return tensor
        # With their sizes from one tensor, all layers share the nodes that make masks, indices and shapes.
        return replace(tensor, sized_like=self._first.setdefault(type.lead, tensor))

    @cached_property
    def _checked(self) -> dict[str, Tensor]:
        """Inputs that have passed their checks. Every write to state needs `lengths`, so it gets them all."""
        nodes = self.job.graph.find_nodes(op="placeholder")
        label, self.scope.label = self.scope.label, "inputs/check"
        inputs = {node.target: self._tensor(node) for node in nodes}
        tokens = next(self._tensor(node) for node in nodes if node.meta["type"].lead == TOKENS).dim(1).to("int32")
        limit, lengths = self.job.options.max_context, inputs["lengths"]
        rules = {
            "lengths": (tokens, "`lengths` must be from 0 to the number of tokens"),
            "past": (limit - lengths, f"the context is full: past + lengths must be at most {limit}"),
            "wanted": (tokens - 1, "`wanted` is out of range"),
        }
        checked = {}
        for name, (most, complaint) in rules.items():
            if x := inputs.get(name):
                holds = (x >= 0) & (x <= most)
                checked[name], lengths = require(x, holds, complaint), require(lengths, holds, complaint)
        if self.slots:
            state = next(self._tensor(node) for node in nodes if node.meta["type"].is_state)
            rows, holds = _rows(Tensor(self.scope, self.slots, "int32"), inputs["lengths"].dim(0), state.dim(0))
            checked[SLOTS], lengths = require(rows, holds, BAD_SLOTS), require(lengths, holds, BAD_SLOTS)
        self.scope.label = label
        return checked | {"lengths": lengths}


def _rows(slots: Tensor, batch: Tensor, state_rows: Tensor) -> tuple[Tensor, Tensor]:
    """The state's row for each row of the batch, which is its own if `slots` is empty, and whether each is valid."""
    rows = concat([slots.to("int64"), slots.scope.arange(batch)], 0)[:batch]
    alone = rows[:, None].equals(rows).to("int32").reduce("Sum", 1).reshape(-1) < 2
    complete = (slots.dim(0) * (slots.dim(0) - batch)).equals(0)
    return rows, (rows >= 0) & (rows < state_rows) & alone & complete


class FusingWriter(StandardWriter):
    """Also writes several nodes as one standard operator, and integer products as ONNX Runtime fuses them."""

    has_integer_products = False

    def apply(self, node: Any, operands: dict[str, Any]) -> Any:
        if node.target is ops.rms and (gain := _gain_of(node)):
            return rms(**operands, gain=self.operand(gain, node))
        if node.target is ops.binary and _gain_of(node.kwargs["x"]):
            return operands["x"]
        if node.target is ops.narrow and (parts := _parts_of(node.kwargs["x"])):
            sizes = [part.kwargs["size"] for part in parts]
            return split(operands["x"], sizes, node.kwargs["axis"], len(parts))[parts.index(node)]
        return super().apply(node, operands)

    def operand(self, operand: fx.Node, user: fx.Node) -> Any:
        if self.job.options.device == "cuda" or operand not in _integer_matrices(user):
            return super().operand(operand, user)
        self.has_integer_products = True
        recipe, options = operand.meta["recipe"], user.meta["place"].within(self.job.options)
        own_format = isinstance(underlying(recipe), AsStored)
        precision = options.dtype if own_format else options.activations or "float32"
        return declare_integers(self, self.scope, recipe, operand.meta["storage"], TERMS[precision])


def _gain_of(node: Any) -> fx.Node | None:
    """If the node is an RMS norm, and only a product with a weight for each channel reads it, that weight."""
    if node.target is not ops.rms or len(node.users) != 1:
        return None
    (user,) = node.users
    if user.target is not ops.binary or user.kwargs["fn"] != "mul" or not isinstance(gain := user.kwargs["y"], fx.Node):
        return None
    return gain if gain.op == "get_attr" and gain.meta["type"].shape == node.meta["type"].shape[-1:] else None


def _parts_of(node: Any) -> list[Any]:
    """The slices that read the node, in order, if together they are the whole of one axis."""
    parts = sorted((user for user in node.users if user.target is ops.narrow), key=lambda part: part.kwargs["start"])
    axis, *others = {part.kwargs["axis"] for part in parts}
    bounds = [*(part.kwargs["start"] for part in parts), node.meta["type"].shape[axis]]
    return parts if not others and bounds == [0, *accumulate(part.kwargs["size"] for part in parts)] else []


def _integer_matrices(node: Any) -> list[fx.Node]:
    """The matrices that the node multiplies by, if all of them are stored as integers."""
    traits = traits_of(node)
    if not (traits.matrix and traits.multiplies):
        return []
    names = ("gate", "up", "down") if node.target is experts else (traits.matrix,)
    matrices = [node.kwargs[name] for name in names if node.kwargs.get(name)]
    formats = [FORMATS.get(matrix.meta["storage"]) for matrix in matrices]
    return matrices if all(format and format.code in QUANTIZATIONS for format in formats) else []


class Onnx(Backend):
    formats = frozenset(FORMATS)
    own_options = frozenset({"activations"})
    builds_for_cuda = True

    def context(self, options: Options, source: Source, cuts: Sequence[int] = ()) -> Context:
        return replace(super().context(options, source, cuts), mixes_activations=True)

    def adopt(self, options: Options) -> Options:
        """Beside `--quantize`, activations are int8 by default, since ONNX Runtime's fused products round them."""
        if options.device == "cuda" and options.activations == "int8":
            raise ArchcError("--activations int8 is for a CPU; no GPU kernels have integer products")
        if options.quantize and options.device != "cuda":
            options = replace(options, activations=options.activations or "int8")
        return super().adopt(options)

    def write(self, job: Job) -> dict[str, Any]:
        # Only the CUDA provider has 16-bit products. The CPU's would widen them, or refuse the graph.
        narrow = job.options.device == "cuda" and job.options.dtype != "float32"
        writer = FusingWriter(job, Dialect(products=job.options.dtype if narrow else "float32"))
        writer.write()
        details: dict[str, Any] = {"in_place": list(signature(job.graph).state)}
        details |= {"integer_products": True} if writer.has_integer_products else {}
        return details | collective_library(job) | ({"device": "cuda"} if narrow else {})


BACKEND = Onnx()
