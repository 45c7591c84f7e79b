"""What the writers and the runners of ONNX bundles agree on. Imports no onnx."""

from collections.abc import Mapping

import numpy as np

from archc.ir.types import Shape, Type

MODEL_FILE = "model.onnx"
TAPS_FILE = "taps.pb"  # a model that has only outputs; appended to the model's bytes, it adds them to the graph's
TICKS_FILE = "ticks.pb"  # likewise makes outputs of the time that each step of a CPU node took


def lead_sizes(types: Mapping[str, Type], arrays: Mapping[str, np.ndarray]) -> dict[str, int]:
    """The size of each symbolic axis in one call, from its inputs."""
    return {
        axis: size for name, type in types.items() for axis, size in zip(type.lead, arrays[name].shape, strict=False)
    }


def sized(type: Type, sizes: Mapping[str, int]) -> Shape:
    return (*(sizes[axis] for axis in type.lead), *type.shape)
