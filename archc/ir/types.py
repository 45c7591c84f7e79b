"""The static types of graph values."""

from dataclasses import dataclass, replace
from math import prod
from typing import Literal

Shape = tuple[int, ...]

TOKENS = ("batch", "tokens")
WANTED = ("batch", "wanted")
ROWS = ("batch",)
WHOLE_CALL = 2**24  # a rate at which any call has one entry


@dataclass(frozen=True)
class Type:
    """A tensor of shape [*lead, *shape]. Only the leading axes vary at run time.

    Activations lead with (batch, some length), state with (batch,), and weights with nothing.
    Activations are "float32" or "int32" in meaning; a backend may narrow the operands of a product.
    """

    shape: Shape
    lead: tuple[str, ...] = TOKENS
    dtype: str = "float32"
    rate: int = 1  # above 1, the second axis has one entry for every `rate` tokens: ceil(tokens / rate) a row

    def __post_init__(self) -> None:
        assert (self.rate == 1) == (self.lead in ((), ROWS, TOKENS, WANTED)), (self.lead, self.rate)

    @classmethod
    def entries(cls, shape: Shape, rate: int, dtype: str = "float32") -> "Type":
        """One value for every `rate` tokens."""
        return cls(shape, TOKENS if rate == 1 else ("batch", f"entries{rate}"), dtype, rate)

    @classmethod
    def row_copy(cls, shape: Shape) -> "Type":
        """The batch's rows of a state, as an activation [batch, 1, *shape]."""
        return cls.entries(shape, WHOLE_CALL)

    @property
    def is_row_copy(self) -> bool:
        return self.rate == WHOLE_CALL

    @property
    def is_state(self) -> bool:
        """`past` and `lengths` also have one value for each row, but a single number."""
        return self.lead == ROWS and bool(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def shaped(self, *shape: int) -> "Type":
        return replace(self, shape=shape)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, (*self.lead, *self.shape)))}]"


# matrix: stored in the build's dtype, or quantised. head: a matrix that never goes below 8 bits.
# dense: stored in the build's dtype. exact: float32 at any dtype. ids: int32.
# tied: a head whose rows are also looked up as they are stored, and not before they were quantised.
# sensitive: a matrix that `--quantize int4` takes to 8 bits.
Role = Literal["matrix", "sensitive", "head", "tied", "dense", "exact", "ids"]


@dataclass(frozen=True)
class Weight:
    """A named tensor of the model. Matrices are [..., outputs, inputs]."""

    name: str
    shape: Shape
    role: Role
    mean: float = 0.0  # of seeded random values
    spread: float = 0.2  # their standard deviation; for ids, the number of distinct values
    used: float = 1.0  # the share of it that one token's arithmetic uses
    buffer: bool = False  # stored with the model but not counted as parameters


@dataclass(frozen=True)
class State:
    """A tensor carried between calls, of shape [batch, *shape]. All zeros is the empty state.

    A cache [heads, capacity, width] grows with the context, a ring of the same layout keeps position p in entry
    p % capacity, and recurrent state is float32 of any shape. A journal is a target's own, and in no signature.
    """

    name: str
    shape: Shape
    kind: Literal["cache", "ring", "recurrent", "journal"]
    dtype: str
    rate: int = 1  # tokens for each entry of a cache
    scale: float = 1.0  # what is stored is the entry over this
