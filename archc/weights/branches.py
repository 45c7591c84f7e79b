"""An adapter's change to a matrix, kept apart from the matrix so that rounding one does not lose the other."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from archc.ir.types import Weight


@dataclass(frozen=True)
class Branch:
    """The weight is gains * (base + left @ right). Both functions take a range of the weight's first axis.

    For a matrix, `factors` gives those rows of left [outputs, rank] and all of right [rank, inputs]. For a stack of
    matrices it gives a stack of each.
    """

    base: Weight  # which the same source reads, and may hold in a quantised format
    rank: int
    factors: Callable[[int, int], tuple[Tensor, Tensor]]
    gains: Callable[[int, int], Tensor] | None = None  # [..., outputs], which only DoRA has

    def added_to(self, base: Tensor, start: int, stop: int) -> Tensor:
        """A range of the weight, from the same range of its base as a build has rounded it."""
        left, right = self.factors(start, stop)
        rows = base.float() + left @ right
        return rows * self.gains(start, stop)[..., None] if self.gains else rows
