"""An `onnx` bundle in a session of ONNX Runtime with its default options, and none of archc's code."""

from pathlib import Path

import numpy as np
import onnxruntime as ort

from benchmarks.engines.base import Engine, Logits, Tokens, Workload

CACHE_TYPES = {"tensor(float)": (np.float32, 1), "tensor(bfloat16)": (np.uint16, 16)}  # NumPy's bits, ONNX's number


class Runtime(Engine):
    """For one row of a model whose state is all caches, so that rewinding only sets the length back."""

    def __init__(self, workload: Workload, path: str, threads: int) -> None:
        super().__init__(workload)
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = ort.InferenceSession(Path(path, "model.onnx"), options, ["CPUExecutionProvider"])
        self.binding, self.past, self.marked = self.session.io_binding(), 0, 0
        self.binding.bind_output("logits")
        self.caches = []  # the binding only points to them
        for output in (output for output in self.session.get_outputs() if output.name.endswith(".next")):
            bits, element = CACHE_TYPES[output.type]
            self.caches.append(cache := np.zeros((1, *output.shape[1:]), bits))
            described = "cpu", 0, element, cache.shape, cache.ctypes.data
            self.binding.bind_input(output.name.removesuffix(".next"), *described)
            self.binding.bind_output(output.name, *described)

    def feed(self, tokens: Tokens) -> Logits:
        count = tokens.shape[1]
        call = {"input_ids": tokens, "lengths": [count], "past": [self.past], "wanted": [[count - 1]]}
        arrays = {name: np.array(values, np.int32) for name, values in call.items()}
        for name, array in arrays.items():
            self.binding.bind_cpu_input(name, array)
        self.session.run_with_iobinding(self.binding)
        self.past += count
        return np.asarray(self.binding.get_outputs()[0].numpy()[:, 0])

    def mark(self) -> None:
        self.marked = self.past

    def rewind(self) -> None:
        self.past = self.marked
