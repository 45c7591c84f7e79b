"""What the forms of the recurrences share, in arithmetic that ONNX and Numba both take."""

from typing import Any


def two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """a + b as it is rounded, and exactly what the rounding lost (Knuth's TwoSum)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)
