"""The process in which TensorRT builds an engine. `engine.build_engine` starts it with a request in JSON."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from archc.runtime.onnx_format import MODEL_FILE, TAPS_FILE
from archc.runtime.tensorrt import package
from archc.runtime.tensorrt.settings import KERNELS


def main(request: dict[str, Any]) -> None:
    folder, trt = Path(request["folder"]), package.load(request["package"])
    log = package.logger(trt, "VERBOSE")
    builder = trt.Builder(log)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if kernels := {path.stem: path.read_bytes() for path in (folder / KERNELS).glob("*")}:
        from archc.runtime.tensorrt.plugin import register

        register(trt, kernels)
        config.set_preview_feature(trt.PreviewFeature.ALIASED_PLUGIN_IO_10_03, True)
    if request["package"] == package.RTX:
        config.num_compute_capabilities = len(request["sm"])
        for index, sm in enumerate(request["sm"]):
            config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{sm}"), index)

    parser = trt.OnnxParser(network, log)
    model = (folder / MODEL_FILE).read_bytes() + ((folder / TAPS_FILE).read_bytes() if request["taps"] else b"")
    if not parser.parse(model, str(folder / MODEL_FILE)):
        sys.exit(" ".join(str(parser.get_error(0)).split()))
    if kernels and not any(layer.type == trt.LayerType.PLUGIN_V3 for layer in network):
        sys.exit("its parser took the plugins' portable forms in their place")
    for tokens in (request["tokens"], 1):  # prefill, then decode
        config.add_optimization_profile(_profile(builder, network, request["rows"], tokens))
    engine = builder.build_serialized_network(network, config)
    if engine is None or log.errors():
        sys.exit(" ".join(log.errors().split()))
    Path(request["engine"]).write_bytes(engine)

    warnings = [message for severity, message in log.lines if severity == "WARNING"]
    report = {"version": trt.__version__, "warnings": warnings, "layers": _layers(log.lines)}
    Path(request["report"]).write_text(json.dumps(report))


def _profile(builder: Any, network: Any, rows: int, tokens: int) -> Any:
    """An input leads with one free axis, the batch, or with two."""
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        static = [size for size in tensor.shape if size >= 0]
        free, usual = len(tensor.shape) - len(static), 1 if tensor.name == "wanted" else tokens
        profile.set_shape(tensor.name, *([*lead[:free], *static] for lead in ((1, 1), (1, usual), (rows, tokens))))
    return profile


def _layers(lines: list[tuple[str, str]]) -> list[str]:
    """The kind of each layer of the first profile, from the log: without a GPU there is no engine inspector.

    A plugin's kind is its operator's name.
    """
    listing = next((message for _, message in lines if "\nLayers:\n" in f"\n{message}"), "")
    layers = re.findall(r"^Name: (.*?), LayerType: (\w+)", listing, re.MULTILINE)
    first = [(name.rpartition("/")[2].partition("_")[0], kind) for name, kind in layers if "[profile" not in name]
    return [f"plugin {name}" if kind in ("PluginV3", "custom_layer") else kind for name, kind in first]


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
