"""Rewriting a bundle's graph to take GenAI's inputs and buffers. The result reads the same weight files."""

from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx_graphsurgeon.logger import G_LOGGER

from archc.backends.genai.buffers import BASE, COUNT, DIGITS, KEY, VALUE, Buffer, entry_size
from archc.backends.onnxruntime.registration import DOMAIN
from archc.codegen.cpu import descriptor
from archc.codegen.onnx.tensor import Dialect, Scope, Tensor, concat, maximum, op, require
from archc.ir.onnx_types import ELEMENT_TYPES
from archc.ir.signature import IDS, LENGTHS, LOGITS, NEXT, PAST
from archc.ir.types import State

MASK = "attention_mask"
LEFT_PADDING = "a row of the batch begins with the pad token; pad rows on the right"
LOST_STATE = "the state is not that of the tokens so far, since an earlier call failed; rewind to 0"


def rewritten(path: Path, state: Mapping[str, State], buffers: Sequence[Buffer], pad_id: int) -> bytes:
    with G_LOGGER.suppress():  # it warns of each type that NumPy lacks, and keeps it all the same
        graph = gs.import_onnx(onnx.load(path, load_external_data=False))
    _Rewrite(graph, pad_id).run(state, buffers)
    return gs.export_onnx(graph.cleanup(recurse_subgraphs=False).toposort()).SerializeToString(deterministic=True)


class _Rewrite:
    def __init__(self, graph: gs.Graph, pad_id: int) -> None:
        self.graph, self.pad_id = graph, pad_id
        self.scope = Scope(graph, Dialect(), label="genai")
        self.old = graph.tensors()
        self.ids = Tensor(self.scope, self.old[IDS], "int32")
        self.batch = self.ids.dim(0)

    def run(self, state: Mapping[str, State], buffers: Sequence[Buffer]) -> None:
        graph, logits = self.graph, self.old[LOGITS]
        logits.shape = ("batch", 1, logits.shape[-1])  # by this 1, GenAI knows that it gets the last token's only
        graph.inputs, graph.outputs = [self.ids.variable], [logits]  # `slots` keeps its default
        mask = self._input(MASK, "int32", ("batch", "total"))
        for buffer in buffers:
            shape: tuple[str | int, ...] = ("batch", *buffer.shape)
            before = self._input(buffer.input, buffer.dtype, shape)
            if buffer.holds is None:
                after = op("Identity", before).variable
            elif buffer.holds == COUNT:
                after = self._call(mask, before, buffer).variable
            else:
                after = self._state(buffer.holds, state[buffer.holds], before, buffer)
            after.name, after.dtype, after.shape = buffer.output, ELEMENT_TYPES[buffer.dtype], shape
            graph.outputs.append(after)

    def _call(self, mask: Tensor, counts: Tensor, buffer: Buffer) -> Tensor:
        """Work out `lengths`, `past` and `wanted` from the mask, and return the new count of each row's tokens.

        GenAI adds tokens to its mask even if the call then fails, and takes them off even if it then refuses to
        rewind. Only the count shows that. A model that has nothing but caches can go back to any earlier token.
        """
        scope = self.scope
        lengths = mask[:, -self.ids.dim(1) :].reduce("Sum", 1)
        total = mask.reduce("Sum", 1)
        past = total - lengths

        within = np.stack(np.unravel_index(np.arange(DIGITS), buffer.shape), -1)
        rows = scope.full(scope.arange(self.batch)[:, None, None], 1, DIGITS, 1)
        places = concat([rows, scope.full(scope.constant(within, "int64"), self.batch, 1, 1)], -1)
        powers = BASE ** np.arange(DIGITS)
        count = (op("GatherND", counts, places).to("int32") * powers).reduce("Sum", 1)
        follows = past <= count if buffer.kind in (KEY, VALUE) else past.equals(count)
        # GenAI masks only the padding at a row's end, and none in a batch of one.
        padded = self.ids[:, :1].equals(self.pad_id) & past.equals(0) & (lengths > 0) & (self.batch > 1)
        lengths = require(require(lengths, op("Not", padded), LEFT_PADDING), follows, LOST_STATE)

        call = {LENGTHS: lengths.reshape(-1), PAST: past.reshape(-1), "wanted": maximum(lengths - 1, 0)}
        for name in filter(self.old.__contains__, call):
            self._define(self.old[name], call[name])
        finished = Tensor(scope, self.old[LOGITS], "float32").dim(0)  # so that a call that fails does not count
        digits = scope.full(total // powers % BASE, finished, DIGITS)
        return op("ScatterND", counts, places, digits.to(buffer.dtype))

    def _state(self, name: str, state: State, before: Tensor, buffer: Buffer) -> gs.Variable:
        """Make the graph read and write a tensor in its buffer, and return the buffer's output."""
        old, new = self.old[name], self.old[name + NEXT]
        (writer,) = new.inputs
        if writer.domain == DOMAIN:  # a kernel is given addresses, and minds neither shapes nor types
            for reader in list(old.outputs):
                reader.inputs = [before.variable if tensor is old else tensor for tensor in reader.inputs]
            _declare_output(writer, new, buffer)
            return new
        # A scatter is done in place only if it reads the graph's input and writes its output, with no reshape between.
        after = self._scatter(writer, state, before, buffer)
        writer.outputs.clear()
        for variable, held in ((old, before), (new, after)):
            if prod(buffer.shape) > (size := prod(state.shape)):
                held = held.reshape(-1)[: self.batch * size]
            self._define(variable, held.reshape(-1, *state.shape))
        return after.variable

    def _scatter(self, writer: gs.Node, state: State, before: Tensor, buffer: Buffer) -> Tensor:
        """The scatter that writes a state tensor, as one that writes the same elements of its buffer."""
        assert writer.op == "ScatterND", writer
        _, indices, updates = writer.inputs
        height, width = buffer.shape[0], buffer.shape[-1]
        indexed = () if state.kind == "recurrent" else state.shape[:-1]  # the axes that follow the row in an index
        pieces = entry_size(state) // width
        strides = pieces * np.cumprod([1, *reversed(indexed)])[::-1]
        first = (Tensor(self.scope, indices, "int64") * strides).reduce("Sum", -1)
        flat = (first + self.scope.arange(pieces)).reshape(-1, 1)
        updates = Tensor(self.scope, updates, buffer.dtype).reshape(-1, *buffer.shape[1:])
        return op("ScatterND", before, concat([flat // height, flat % height], 1), updates)

    def _input(self, name: str, dtype: str, shape: tuple[str | int, ...]) -> Tensor:
        self.graph.inputs.append(gs.Variable(name, ELEMENT_TYPES[dtype], shape))
        return Tensor(self.scope, self.graph.inputs[-1], dtype)

    def _define(self, variable: gs.Variable, value: Tensor) -> None:
        """Compute a tensor that the old graph was given or wrote itself."""
        variable.shape = None
        self.graph.nodes.append(gs.Node("Identity", variable.name, inputs=[value.variable], outputs=[variable]))


def _declare_output(node: gs.Node, output: gs.Variable, buffer: Buffer) -> None:
    """Have a node of kernels give one of its outputs the shape of a buffer."""
    words = node.inputs[0].values.copy()
    number = words[descriptor.INPUTS] + [tensor is output for tensor in node.outputs].index(True)
    record = words[descriptor.RECORDS + number * descriptor.RECORD :]
    record[descriptor.RANK] = len(buffer.shape)
    record[descriptor.SHAPE :][: len(buffer.shape)] = buffer.shape
    node.inputs[0].values = words
