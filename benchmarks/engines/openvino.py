"""OpenVINO on the CPU, running a stateful model that optimum-intel exported."""

from pathlib import Path

import numpy as np
import openvino
from openvino import opset13

from benchmarks.engines.base import Engine, Logits, Tokens, Workload

SETTINGS = {"PERFORMANCE_HINT": "LATENCY", "KV_CACHE_PRECISION": "bf16"}  # every runtime here has a 16-bit cache


class Runtime(Engine):
    """OpenVINO converts a state that was set during the next call. So the mark is one token short of the depth, and
    a rewind feeds that token before anything is timed.
    """

    def __init__(self, workload: Workload, path: str, threads: int) -> None:
        super().__init__(workload)
        core = openvino.Core()
        model = core.read_model(Path(path, "openvino_model.xml"))
        _keep_last_logits(model)
        compiled = core.compile_model(model, "CPU", SETTINGS | {"INFERENCE_NUM_THREADS": threads})
        self.request, self.position = compiled.create_infer_request(), 0
        self.ranks = {port.any_name: len(port.partial_shape) for port in compiled.inputs}
        self.marked: dict[str, np.ndarray] = {}

    def feed(self, tokens: Tokens) -> Logits:
        (rows, count), start = tokens.shape, self.position
        self.position += count
        inputs = {
            "input_ids": tokens.astype(np.int64),
            "attention_mask": np.ones((rows, self.position), np.int64),
            "position_ids": np.tile(np.arange(start, self.position), (rows, 1)),
            "beam_idx": np.arange(rows, dtype=np.int32),
        }
        self.request.infer({name: inputs[name] for name in self.ranks}, share_inputs=True, share_outputs=True)
        return np.asarray(self.request.get_tensor("logits").data[:, -1])

    def fill(self) -> None:
        self.feed_depth(max(self.workload.depth - 1, 0))
        self.mark()

    def mark(self) -> None:
        if self.position:
            self.marked = {state.name: state.state.data.copy() for state in self.request.query_state()}

    def rewind(self) -> None:
        self.request.reset_state()
        for state in self.request.query_state() if self.marked else ():
            state.state = openvino.Tensor(self.marked[state.name].repeat(self.workload.batch, 0))
        self.position = max(self.workload.depth - 1, 0)
        if self.workload.depth:
            self.feed(self.workload.tokens(1, seed=0))


def _keep_last_logits(model: openvino.Model) -> None:
    """Give the head only the last token, as OpenVINO's own pipelines do."""
    head = model.output("logits").node
    while head.get_type_name() != "MatMul":
        head = head.input_value(0).node
    last = opset13.slice(head.input_value(0), [-1], [np.iinfo(np.int32).max], [1], [1])
    head.input(0).replace_source_output(last.output(0))
    model.validate_nodes_and_infer_types()
