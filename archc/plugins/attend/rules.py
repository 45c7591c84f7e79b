"""What every form of `attend` must agree on, in arithmetic that Python, PyTorch, ONNX, Numba and Triton all take."""

from typing import Any


# The types are quoted because Triton evaluates annotations, and refuses a global that it does not know.
def oldest_seen(position: "Any", window: int, chunked: int) -> "Any":
    """The first position that a query sees in a window or a chunk. Early in a sequence it may be negative."""
    return position // window * window if chunked else position - (window - 1)
