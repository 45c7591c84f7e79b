"""Running a bundle's GenAI graph as GenAI would, with only ONNX Runtime."""

import json
from math import prod
from typing import Any

import numpy as np
import onnxruntime as ort

from archc.backends.genai import CONFIG_FILE
from archc.backends.genai.buffers import BASE, CONVOLUTION, COUNT, DIGITS, KEY, KINDS, RECURRENT, VALUE
from archc.bundle import Bundle
from archc.ir.onnx_types import ELEMENT_TYPES, numpy_dtype
from archc.ir.signature import CALL_INPUTS, IDS, LENGTHS, LOGITS, PAST, Signature
from archc.runtime.cuda.placement import HOST
from archc.runtime.runners.base import Arrays, Memory, Runner
from archc.runtime.runners.batching import in_windows
from archc.runtime.runners.onnxruntime import ORT_ERRORS, PROVIDERS
from archc.runtime.state.memory import HostMemory

FAULTS: tuple[type[Exception], ...] = (*ORT_ERRORS, ValueError)
RANKS = {KEY: 4, VALUE: 4, CONVOLUTION: 3, RECURRENT: 4}


class GenaiRunner(Runner):
    """Follows `genai_config.json`, in a session with no settings of archc's. It gives each row's last logits.

    The state is an ordinary one, lent to the graph as GenAI's buffers, so the verifier's cases can copy, empty and make
    it up. A call that fails gives NaN, and `failures` says why.
    """

    def __init__(self, bundle: Bundle) -> None:
        self.signature = Signature(CALL_INPUTS, {LOGITS: bundle.signature.outputs[LOGITS]}, bundle.signature.state, {})
        self.failures: list[str] = []
        self._bundle, self._model = bundle, json.loads(bundle.content(CONFIG_FILE))["model"]
        self._names = self._model["decoder"]["inputs"] | self._model["decoder"]["outputs"]
        self._buffers: list[tuple[Any, str, str | None]] = []  # each one's input, its output's name and what it holds
        try:
            self._session = self._open()
            self._find_buffers()
        except FAULTS as error:
            self.failures.append(f"GenAI could not use this bundle: {error}")

    def step(self, inputs: Arrays, memory: Memory) -> Arrays:
        assert isinstance(memory, HostMemory)
        # The graph refuses a batch in which a prompt begins with the pad token, and a random one may.
        alone = (inputs[IDS][(inputs[PAST] == 0) & (inputs[LENGTHS] > 0), 0] == self._model["pad_token_id"]).any()
        return in_windows(inputs, lambda rows, first: self._rows(rows, memory, first), HOST, 1 if alone else None)

    def _rows(self, inputs: Arrays, memory: HostMemory, first: int) -> Arrays:
        if not self.failures:
            try:
                return {LOGITS: self._call(inputs[IDS], inputs[PAST], inputs[LENGTHS], memory, first)}
            except FAULTS as error:
                self.failures.append(f"the GenAI graph failed: {str(error).strip()}")
        return {LOGITS: np.full((len(inputs[IDS]), 1, self.signature.vocab), np.nan, np.float32)}

    def _call(self, ids: np.ndarray, past: np.ndarray, lengths: np.ndarray, memory: HostMemory, first: int) -> Any:
        binding, batch = self._session.io_binding(), len(ids)
        mask = np.concatenate([np.arange(past.max()) < past[:, None], np.arange(ids.shape[1]) < lengths[:, None]], 1)
        binding.bind_cpu_input(self._names["input_ids"], np.ascontiguousarray(ids, np.int32))
        binding.bind_cpu_input(self._names["attention_mask"], mask.astype(np.int32))
        binding.bind_output(self._names["logits"])
        lent = []
        for declared, output, holds in self._buffers:
            dtype = declared.type.removeprefix("tensor(").removesuffix(")")
            dtype, shape = "float32" if dtype == "float" else dtype, (batch, *declared.shape[1:])
            buffer, own = np.zeros((batch, prod(shape[1:])), numpy_dtype(dtype)), None
            if holds == COUNT:
                buffer[:, :DIGITS], counts = _digits(past), buffer[:, :DIGITS]
            elif holds:
                own = memory.array(holds)[first : first + batch].reshape(-1).view(buffer.dtype)
                if own.size == buffer.size:
                    buffer, own = own, None
                else:
                    buffer.reshape(-1)[: own.size] = own
            lent.append((buffer, own))
            binding.bind_input(declared.name, "cpu", 0, ELEMENT_TYPES[dtype], shape, buffer.ctypes.data)
            binding.bind_output(output, "cpu", 0, ELEMENT_TYPES[dtype], shape, buffer.ctypes.data)
        self._session.run_with_iobinding(binding)
        for buffer, own in lent:
            if own is not None:
                own[:] = buffer.reshape(-1)[: own.size]
        if not np.array_equal(counts.astype(int), _digits(past + lengths)):
            raise ValueError("it miscounts the tokens that it has read")
        return binding.get_outputs()[0].numpy().copy()

    def _open(self) -> ort.InferenceSession:
        decoder, folder, options = self._model["decoder"], self._bundle.path.resolve(), ort.SessionOptions()
        options.log_severity_level = 4  # errors arrive as exceptions
        options.enable_mem_pattern = decoder["session_options"].get("enable_mem_pattern", True)
        if library := decoder["session_options"].get("custom_ops_library"):
            options.register_custom_ops_library(str(folder / library))
        session = ort.InferenceSession(folder / decoder["filename"], options, [PROVIDERS["cpu"]], enable_fallback=False)
        shapes = {output.name: output.shape[1:] for output in session.get_outputs()}
        if shapes.get(self._names["logits"]) != [1, self._model["vocab_size"]]:
            raise ValueError("the graph does not give one token's logits over `vocab_size`")
        if self._model["context_length"] != self._bundle.options.max_context:
            raise ValueError("`context_length` is not the graph's")
        return session

    def _find_buffers(self) -> None:
        """By GenAI's rules, which `backends/genai/buffers.py` gives."""
        inputs = {declared.name: declared for declared in self._session.get_inputs()}
        holders, found = self._bundle.details["genai"], {}
        for kind in KINDS:
            past, present = self._names[f"past_{kind}_names"], self._names[f"present_{kind}_names"]
            indices = [index for index in range(len(inputs)) if past % index in inputs]
            found[kind] = [(inputs[past % index].type, *inputs[past % index].shape[1:]) for index in indices]
            for index in indices:
                declared, holds = inputs[past % index], holders[past % index]
                state = self.signature.state.get(holds)
                if len(declared.shape) != RANKS[kind] or (state and (state.kind == "cache") != (kind in (KEY, VALUE))):
                    raise ValueError(f"`{declared.name}` is the wrong kind of buffer for `{holds}`")
                self._buffers.append((declared, present % index, holds))
        if (
            found[KEY] != found[VALUE]
            or len({dtype for dtype, *_ in found[KEY]}) != 1
            or any(length != 1 for _, _, length, _ in found[KEY])
            or len(found[CONVOLUTION]) != len(found[RECURRENT])
            or any(len(set(found[kind])) > 1 for kind in (CONVOLUTION, RECURRENT))
            or COUNT not in (holds for *_, holds in self._buffers)
        ):
            raise ValueError("the graph's state is not in buffers that GenAI would allocate")


def _digits(counts: np.ndarray) -> np.ndarray:
    return counts[:, None] // BASE ** np.arange(DIGITS) % BASE
