"""What the builder and the runner of an engine agree on."""

from dataclasses import dataclass

ENGINE_FILE = "model.engine"
GUESSING_ENGINE_FILE = "guessing.engine"  # the same, but it also gives the hidden states that a prediction head reads
DOMAIN = "archc"  # of plugin nodes in ONNX, and the namespace of their creators in TensorRT
PREFILL, DECODE = 0, 1  # the optimisation profiles


@dataclass(frozen=True)
class Settings:
    """How to build a bundle's engine. They are in its manifest."""

    package: str
    sm: list[int]
    rows: int  # in one call, at most
    tokens: int  # of each row
    unread: list[str]  # the inputs whose values the graph has no use for
    wanted: int = 512  # tokens of each row whose logits one call gives; format 1 had no lower limit
    state_rows: int = 0  # that `slots` may choose among; 0 for an engine without that input
