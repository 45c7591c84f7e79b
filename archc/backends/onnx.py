"""The `onnx` target: standard operators only."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import onnx_graphsurgeon as gs
import torch
from torch import fx
from torch.nn import functional

from archc.backends.base import Backend, Job
from archc.backends.onnx_file import OnnxWriter
from archc.codegen.onnx.storage import Matrix
from archc.codegen.onnx.tensor import Dialect, Scope, Tensor, require
from archc.graph.lower import signature
from archc.ir.types import TOKENS
from archc.plugins.experts import experts
from archc.plugins.linear import linear
from archc.plugins.tokenwise import embed
from archc.weights.formats import GROUP
from archc.weights.quantize import Quantized
from archc.weights.recipes import Recipe

READS_MATRICES = (linear, experts, embed)


class StandardWriter(OnnxWriter):
    """Writes every node in its portable form."""

    def __init__(self, job: Job, dialect: Dialect) -> None:
        super().__init__(job)
        self.scope = Scope(self.graph, dialect)
        self._stored: dict[tuple[fx.Node, bool], Matrix] = {}

    def held_as(self, dtype: str) -> str:
        return "uint8" if dtype == "float8" else dtype

    def translate(self, node: Any, arguments: dict[str, Any]) -> gs.Tensor | list[gs.Tensor]:
        self.scope.label = node.name
        operands: Any = fx.map_arg(node.kwargs, lambda operand: self.operand(operand, node))
        results = self.apply(node, dict(operands))
        if isinstance(results, Tensor):
            return results.variable
        return [result.variable for result in results]

    def apply(self, node: Any, operands: dict[str, Any]) -> Any:
        """A node's results from its operands, which may be in any scope."""
        counts = {name: operands[name].to("int64") for name in ("past", "lengths") if name in operands}
        return node.target.form("portable")(**operands | counts)

    def operand(self, operand: fx.Node, user: fx.Node) -> Any:
        """A Tensor, or a Matrix for the operators that read weights as they are stored."""
        type = operand.meta["type"]
        if operand.op == "placeholder" and operand.target in ("lengths", "wanted"):
            return self._checked[operand.target]
        if operand.op != "get_attr":
            return self._tensor(operand)
        key = operand, user.target is experts and operand.meta["storage"] in GROUP
        if key not in self._stored:
            self._stored[key] = self._matrix(operand.meta["recipe"], operand.meta["storage"], indexed=key[1])
        matrix = self._stored[key]
        return matrix if user.target in READS_MATRICES else matrix.values.to(type.dtype).typed(type)

    def _tensor(self, node: fx.Node) -> Tensor:
        type = node.meta["type"]
        return Tensor(self.scope, self.tensors[node], self.held_as(type.dtype)).typed(type)

    @cached_property
    def _checked(self) -> dict[str, Tensor]:
        """Inputs that have passed their checks. Every write to state needs `lengths`, so it gets them all."""
        nodes = self.job.graph.find_nodes(op="placeholder")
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
        return checked | {"lengths": lengths}

    def _matrix(self, recipe: Recipe, storage: str, *, indexed: bool) -> Matrix:
        def declared(suffix: str, dtype: str, last: int, convert: Callable[[Any], torch.Tensor]) -> Tensor:
            def pieces() -> Iterator[torch.Tensor]:
                stored: Any = recipe.pieces(self.job.source, storage)
                return map(convert, map(_with_positive_scales, stored) if storage == "int8" else stored)

            return Tensor(
                self.scope, self.weight(recipe.name + suffix, dtype, (*recipe.shape[:-1], last), pieces), dtype
            )

        if storage not in GROUP:
            return Matrix(declared("", storage, recipe.shape[-1], lambda piece: piece), recipe.shape)
        groups = -(-recipe.shape[-1] // GROUP[storage])
        inputs = groups * GROUP[storage]
        as_bytes = storage == "fp4" or (indexed and storage != "int8")
        last = inputs // 2 if as_bytes and storage != "fp8" else inputs
        codes = declared("", "uint8" if as_bytes else storage, last, partial(_packed, inputs=inputs))
        return Matrix(codes, recipe.shape, storage, declared(".scales", "float32", groups, lambda piece: piece.scales))


def _with_positive_scales(piece: Quantized) -> Quantized:
    """The same int8 values. TensorRT takes no other scales."""
    signs = piece.scales.sign().to(torch.int8).repeat_interleave(GROUP["int8"], -1)[..., : piece.codes.shape[-1]]
    return Quantized("int8", piece.codes * signs, piece.scales.abs().where(piece.scales != 0, 1.0))


def _packed(piece: Quantized, inputs: int) -> torch.Tensor:
    """The codes with each row padded to `inputs`; those of 4 bits two to a byte, the first in its low half."""
    codes = functional.pad(piece.codes, (0, inputs - piece.codes.shape[-1])).view(torch.uint8)
    return codes[..., ::2] & 15 | codes[..., 1::2] << 4 if piece.format in ("int4", "fp4") else codes


class Onnx(Backend):
    formats = frozenset(GROUP)

    def write(self, job: Job) -> dict[str, Any]:
        StandardWriter(job, Dialect()).write()
        return {"in_place": [name for name, it in signature(job.graph).state.items() if it.kind != "recurrent"]}


BACKEND = Onnx()
