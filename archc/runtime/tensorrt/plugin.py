"""The IPluginV3 that carries a launch plan inside an engine. One class serves every operator."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from archc.runtime.tensorrt.kernel import Kernel
from archc.runtime.tensorrt.settings import DOMAIN

NAME, VERSION, FIELD = "launch_plan", "1", "kernel"
_creators: dict[tuple[str, str], Any] = {}  # the registry does not keep them alive


def register(trt: Any, kernels: Mapping[str, bytes] | None = None) -> None:
    """Let this TensorRT module load engines with archc's plugins. Call it before deserialising one.

    `kernels` also lets the ONNX parser make a plugin of each node whose type is one of its keys.
    """
    plugin = _plugin_class(trt)

    class Creator(trt.IPluginCreatorV3One):
        def __init__(self, name: str, kernel: bytes | None) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_version, self.plugin_namespace, self.kernel = name, VERSION, DOMAIN, kernel
            self.field_names = trt.PluginFieldCollection([])

        def create_plugin(self, name: str, fields: Any, phase: Any) -> Any:
            return plugin(self.kernel or next(field.data.tobytes() for field in fields if field.name == FIELD))

    for name, kernel in {NAME: None, **(kernels or {})}.items():
        if (trt.__name__, name) not in _creators:
            _creators[trt.__name__, name] = Creator(name, kernel)
            trt.get_plugin_registry().register_creator(_creators[trt.__name__, name], DOMAIN)


def _plugin_class(trt: Any) -> type:
    interfaces = trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuildV2, trt.IPluginV3OneRuntime

    class Plugin(*interfaces):  # type: ignore[misc]
        def __init__(self, serialized: bytes) -> None:
            for interface in interfaces:
                interface.__init__(self)
            self.serialized, self.kernel = serialized, Kernel.from_bytes(serialized)
            self.plugin_name, self.plugin_version, self.plugin_namespace = NAME, VERSION, DOMAIN
            self.num_outputs = len(self.kernel.results)

        def get_capability_interface(self, kind: Any) -> "Plugin":
            return self

        def clone(self) -> "Plugin":
            return Plugin(self.serialized)

        def attach_to_context(self, context: Any) -> "Plugin":
            return self.clone()

        def get_fields_to_serialize(self) -> Any:
            self.bytes = np.frombuffer(self.serialized, np.int8)  # a field does not own its data
            return trt.PluginFieldCollection([trt.PluginField(FIELD, self.bytes, trt.PluginFieldType.INT8)])

        def get_output_data_types(self, input_types: Any) -> list[Any]:
            return [getattr(trt, port.dtype) for port in self.kernel.plan.outputs]

        def get_output_shapes(self, inputs: Any, shape_inputs: Any, builder: Any) -> list[Any]:
            sized_by, shapes = inputs[self.kernel.plan.sized_by], []
            for result in self.kernel.results:
                sizes = [sized_by[0], *map(builder.constant, result.shape)]
                if result.rate:
                    rate = builder.constant(result.rate)
                    sizes.insert(1, builder.operation(trt.DimensionOperation.CEIL_DIV, sized_by[1], rate))
                shapes.append(trt.DimsExprs(len(sizes)))
                for axis, size in enumerate(sizes):
                    shapes[-1][axis] = size
            return shapes

        def get_aliased_input(self, output: int) -> int:
            alias = self.kernel.results[output].alias
            return -1 if alias is None else alias

        def supports_format_combination(self, position: int, tensors: Any, inputs: int) -> bool:
            port, tensor = [*self.kernel.plan.inputs, *self.kernel.plan.outputs][position], tensors[position].desc
            return tensor.format == trt.TensorFormat.LINEAR and tensor.type == getattr(trt, port.dtype)

        def get_workspace_size(self, inputs: Any, outputs: Any) -> int:
            return self.kernel.workspace([tensor.max for tensor in inputs])

        def enqueue(self, given: Any, made: Any, inputs: Any, outputs: Any, workspace: int, stream: int) -> None:
            self.kernel.enqueue([tensor.dims for tensor in given], inputs, outputs, workspace, stream)

        def configure_plugin(self, inputs: Any, outputs: Any) -> None:
            """A plan serves every shape."""

        def on_shape_change(self, inputs: Any, outputs: Any) -> None:
            """A plan serves every shape."""

        def set_tactic(self, tactic: int) -> None:
            """There is only the default."""

    return Plugin
