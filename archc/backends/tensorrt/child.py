"""The process in which TensorRT builds an engine. `engine.build_engine` starts it with a request in JSON."""

import json
import re
import sys
from ctypes import PYFUNCTYPE, c_char, c_char_p, c_void_p, py_object, pythonapi
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from archc.ir.signature import NEXT, SLOTS
from archc.runtime.runners.onnx_format import MODEL_FILE, TAPS_FILE
from archc.runtime.runners.tensorrt import package


def main(request: dict[str, Any]) -> None:
    folder, library, trt = Path(request["folder"]), request["library"], package.load(request["package"])
    log = package.logger(trt, "VERBOSE")
    builder = trt.Builder(log)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if library:
        if not builder.get_plugin_registry().load_library(library):
            sys.exit(f"it cannot load the plugin library: {log.errors()}")
        config.plugins_to_serialize = [library]
    if request["package"] == package.RTX:
        config.num_compute_capabilities = len(request["sm"])
        for index, sm in enumerate(request["sm"]):
            config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{sm}"), index)

    parser = trt.OnnxParser(network, log)
    model = (folder / MODEL_FILE).read_bytes() + ((folder / TAPS_FILE).read_bytes() if request["taps"] else b"")
    if not parser.parse(model, str(folder / MODEL_FILE)):
        sys.exit(" ".join(str(parser.get_error(0)).split()))
    for output in [network.get_output(index) for index in range(network.num_outputs)]:
        if output.name in request["without"]:
            network.unmark_output(output)
    if library and not any(layer.type == trt.LayerType.PLUGIN_V3 for layer in network):
        sys.exit("its parser took the plugins' portable forms in their place")
    if any(layer.type == trt.LayerType.DIST_COLLECTIVE for layer in network):
        config.max_aux_streams = 0  # every rank must make its collectives in one order
    for tokens, wanted in ((request["tokens"], request["wanted"]), (1, 1)):  # prefill, then decode
        config.add_optimization_profile(_profile(builder, network, request, tokens, wanted))
    with Path(request["engine"]).open("wb") as file:
        # Errors in the log alone mean nothing: the builder logs each tactic that it skips as one.
        if not builder.build_serialized_network_to_stream(network, config, _writer(trt, file)):
            sys.exit(" ".join(log.errors().split()))

    outputs = [network.get_output(index).name for index in range(network.num_outputs)]
    report = {
        "version": trt.__version__,
        "warnings": [message for severity, message in log.lines if severity == "WARNING"],
        "scratch_bytes": _scratch_bytes(log.lines),
        "state": [name.removesuffix(NEXT) for name in outputs if name.endswith(NEXT)],
        "listing": _logged(log.lines) if request["package"] == package.RTX else _inspected(trt, request["engine"]),
    }
    Path(request["report"]).write_text(json.dumps(report))


def _profile(builder: Any, network: Any, request: dict[str, Any], tokens: int, wanted: int) -> Any:
    """An input leads with one free axis, such as the batch, or with the batch and a length. A weight has none."""
    # Triton Inference Server's `slots` has one more entry than the batch, which nothing reads.
    most_rows = {"rows": request["state_rows"], SLOTS: request["rows"] + 1}
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        static = [size for size in tensor.shape if size >= 0]
        if free := len(tensor.shape) - len(static):
            rows = most_rows.get(tensor.get_dimension_name(0), request["rows"])
            usual, most = (1, wanted) if free == 2 and tensor.get_dimension_name(1) == "wanted" else (tokens, tokens)
            profile.set_shape(tensor.name, *([*lead[:free], *static] for lead in ((1, 1), (1, usual), (rows, most))))
    return profile


def _writer(trt: Any, file: BinaryIO) -> Any:
    """Writing the engine as it is serialised saves a copy of the weights in memory."""
    pointer_in = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", pythonapi))

    class Writer(trt.IStreamWriter):
        def write(self, data: Any, size: int | None = None) -> int:
            """`tensorrt` passes bytes, and `tensorrt-rtx` a pointer and a size."""
            return file.write(data if size is None else (c_char * size).from_address(pointer_in(data, None)))

    return Writer()


def _scratch_bytes(lines: list[tuple[str, str]]) -> int:
    """The GPU memory that an execution context needs for its activations, in the larger profile."""
    found = (re.match(r"Total Activation Memory: (\d+)", message) for _, message in lines)
    return max((int(match[1]) for match in found if match), default=0)


def _logged(lines: list[tuple[str, str]]) -> str:
    """The engine's layers as TensorRT-RTX logs them. Without a GPU it has no engine inspector."""
    return "\n".join(message for _, message in lines if "\nLayers:\n" in f"\n{message}")


def _inspected(trt: Any, path: str) -> str:
    """The same listing from the engine inspector, for `tensorrt`, which always has a GPU."""
    runtime = trt.Runtime(log := package.logger(trt, "ERROR"))
    runtime.engine_host_code_allowed = True
    if (engine := runtime.deserialize_cuda_engine(np.memmap(path, mode="r"))) is None:
        sys.exit(f"it cannot load what it built: {' '.join(log.errors().split())}")
    return engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.ONELINE)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
