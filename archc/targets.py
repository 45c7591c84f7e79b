"""The registry of targets. Each backend is imported when it is asked for, since some need packages of their own."""

from importlib import import_module

from archc.backends.base import Backend

TARGETS = {
    "onnxruntime": "archc.backends.onnxruntime",
    "onnx": "archc.backends.onnx",
    "tensorrt": "archc.backends.tensorrt.backend",
    "torch": "archc.backends.torch",
}


def backend_of(target: str) -> Backend:
    return import_module(TARGETS[target]).BACKEND
