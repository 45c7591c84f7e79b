"""What the builder and the runner of an engine agree on."""

from dataclasses import dataclass

ENGINE_FILE = "model.engine"
DOMAIN = "archc"  # of plugin nodes in ONNX, and the namespace of their creators in TensorRT
KERNELS = "kernels"  # a bundle's folder with the bytes of each kind of plugin node, under the name of its type
PREFILL, DECODE = 0, 1  # the optimisation profiles


@dataclass(frozen=True)
class Settings:
    """How to build a bundle's engine. They are in its manifest."""

    package: str
    sm: list[int]
    rows: int  # in one call, at most
    tokens: int
    unread: list[str]  # the inputs whose values the graph has no use for
