"""What holds a state's tensors, wherever they are, and how their parts are named."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np

from archc.errors import UnavailableError
from archc.ir.onnx_types import numpy_dtype
from archc.ir.types import Shape, State
from archc.runtime.state.journal import MOST_REWOUND
from archc.runtime.state.reservation import PAGE, Reservation, zero

KINDS = ("cache", "ring", "recurrent")
OVERWRITTEN = ("ring", "recurrent")  # the kinds of state that a new token changes, where a cache only grows
SMALL = 2**16  # bytes that are cheaper to overwrite with zeros than to give back
STRIDE = 512  # tokens that a row grows by between two checks for huge pages that it has filled
NEARLY_FULL = 7 / 8  # a tensor this full gets huge pages over the unused ends of its heads too


class Span(NamedTuple):
    """Some consecutive entries of one row of a tensor, in every head. A recurrent tensor has one entry."""

    name: str
    start: int
    stop: int


class Layout(NamedTuple):
    """One row of a state tensor, as bytes."""

    heads: int
    capacity: int  # entries of each head
    entry_bytes: int

    @classmethod
    def of(cls, state: State) -> Self:
        heads, capacity, width = (1, 1, prod(state.shape)) if state.kind == "recurrent" else state.shape
        return cls(heads, capacity, width * numpy_dtype(state.dtype).itemsize)

    @property
    def row_bytes(self) -> int:
        return prod(self)

    def extents(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The offset in the row and the size of each run of bytes that holds these entries."""
        if stop - start == self.capacity:
            return [(0, self.row_bytes)]
        size = (stop - start) * self.entry_bytes
        return [((head * self.capacity + start) * self.entry_bytes, size) for head in range(self.heads) if size]


def entries_held(state: State, tokens: int) -> int:
    """How many of a tensor's entries, from the first, a row of this many tokens has written."""
    return min(tokens, 1) if state.kind == "recurrent" else min(tokens // state.rate, state.shape[1])


def span_shape(state: State, entries: int) -> Shape:
    """The shape of this many entries of one row."""
    return state.shape if state.kind == "recurrent" else (state.shape[0], entries, state.shape[2])


class Memory(ABC):
    """The state tensors of some rows, wherever the target keeps them. It starts as zeros."""

    def __init__(self, tensors: Mapping[str, State], batch: int) -> None:
        self.tensors, self.batch = tensors, batch
        self.layouts = {name: Layout.of(tensor) for name, tensor in tensors.items()}
        self.journals = [name for name, tensor in tensors.items() if tensor.kind == "journal"]

    @abstractmethod
    def empty(self) -> Self:
        """New memory of the same size in the same place."""

    @abstractmethod
    def read(self, name: str, row: int, entries: slice = slice(None)) -> np.ndarray:
        """A copy of a run of a row's entries, [heads, entries, width], or of its whole recurrent tensor."""

    @abstractmethod
    def write(self, name: str, row: int, start: int, values: np.ndarray) -> None:
        """The inverse of `read`. `values` have the tensor's own dtype, and `start` is 0 for a recurrent one."""

    @abstractmethod
    def copy_from(self, source: Self, source_row: int, row: int, spans: Sequence[Span]) -> None:
        """Copy spans of another row to the same entries of `row`. `source` may be this memory."""

    @abstractmethod
    def erase(self, row: int, spans: Sequence[Span]) -> None:
        """Set spans to zero, and give their memory back."""

    def read_spans(self, row: int, spans: Sequence[Span]) -> dict[str, np.ndarray]:
        """`read` for spans of different tensors. Memory in other processes is asked once for them all."""
        return {name: self.read(name, row, slice(start, stop)) for name, start, stop in spans}

    def clear(self, row: int) -> None:
        """Empty one row."""
        self.erase(row, [Span(name, 0, layout.capacity) for name, layout in self.layouts.items()])

    def copy(self, past: Sequence[int]) -> Self:
        """New memory with the same content, if its rows hold `past` tokens."""
        other = self.empty()
        for row, tokens in enumerate(past):
            if tokens:
                other.copy_from(self, row, row, self.held(tokens))
        return other

    def held(self, tokens: int, kinds: Collection[str] = KINDS) -> list[Span]:
        """What a row of this many tokens has written."""
        tensors = ((name, tensor) for name, tensor in self.tensors.items() if tensor.kind in kinds)
        return [Span(name, 0, entries) for name, tensor in tensors if (entries := entries_held(tensor, tokens))]

    @cached_property
    def longest_undone(self) -> int:
        """The longest call of which any tokens can be taken back just by restoring what they overwrote.

        A recurrence cannot run backwards, and a ring shorter than the call has overwritten the tokens to keep.
        """
        tensors = (tensor for tensor in self.tensors.values() if tensor.kind in OVERWRITTEN)
        return min((tensor.shape[1] if tensor.kind == "ring" else 0 for tensor in tensors), default=MOST_REWOUND)

    def bytes_of(self, spans: Iterable[Span]) -> int:
        layouts = self.layouts
        return sum(layouts[name].heads * (stop - start) * layouts[name].entry_bytes for name, start, stop in spans)

    def span_read(self, name: str, entries: slice) -> Span:
        """The span that `read` is asked for."""
        start, stop, _ = entries.indices(self.layouts[name].capacity)
        return Span(name, start, max(start, stop))

    def span_written(self, name: str, start: int, values: np.ndarray) -> Span:
        """The span that `write` is given."""
        state = self.tensors[name]
        count = 1 if state.kind == "recurrent" else values.shape[1]
        assert values.shape == span_shape(state, count) and values.dtype == numpy_dtype(state.dtype)
        assert 0 <= start <= self.layouts[name].capacity - count
        return Span(name, start, start + count)


class AddressedMemory(Memory):
    """Memory in this process, whose addresses a runner hands to its graph."""

    _spare: Any = None  # like this memory, for the tensors that a graph cannot update in place

    @abstractmethod
    def like(self, tensors: Mapping[str, State]) -> Self:
        """New memory for as many rows of these tensors."""

    @abstractmethod
    def address(self, name: str, row: int = 0) -> int: ...

    @abstractmethod
    def prepare(self, rows: Sequence[int], tokens: Sequence[int]) -> None:
        """Let a graph touch these rows, as far as each one's number of tokens."""

    @abstractmethod
    def copy_rows(self, source: Self, first: int, count: int) -> None:
        """Copy some prepared rows of every tensor that `source` has."""

    def empty(self) -> Self:
        return self.like(self.tensors)

    def clear(self, row: int) -> None:
        super().clear(row)
        if self._spare:
            self._spare.clear(row)

    def next_address(self, name: str, row: int, in_place: Collection[str]) -> int:
        """Where a graph writes a tensor: in place if it may, and otherwise to a spare. See `copying_back`."""
        if name in in_place:
            return self.address(name, row)
        if not self._spare:
            self._spare = self.like({key: tensor for key, tensor in self.tensors.items() if key not in in_place})
        return self._spare.address(name, row)

    @contextmanager
    def copying_back(self, first: int, count: int) -> Iterator[None]:
        """Wrap a call of a graph on these rows, which may write some new state to the spare memory.

        The spare gets its pages before the call. Afterwards its rows are copied here, where the next call reads them.
        """
        if self._spare:
            self._spare.prepare(range(first, first + count), [0] * count)
        yield
        if self._spare:
            self.copy_rows(self._spare, first, count)


class HostMemory(AddressedMemory):
    """Addresses are reserved for every row's capacity, and the kernel gives a page when it is first written."""

    def __init__(self, tensors: Mapping[str, State], batch: int) -> None:
        super().__init__(tensors, batch)
        self._offsets, size = dict[str, int](), 0
        for name, layout in self.layouts.items():
            self._offsets[name], size = size, size + round_up(batch * layout.row_bytes, PAGE)
        try:
            self._range = Reservation(size)
        except (OSError, OverflowError):
            raise UnavailableError(
                f"not enough memory for the state of {batch:,} rows: the system will not reserve {size / 1e9:,.1f} GB "
                "of addresses; use a smaller batch or --max-context"
            ) from None
        self._checked: dict[int, int] = {}  # the tokens of each row when it was last checked for huge pages
        self._bytes = {
            name: self._range.bytes[self._offsets[name] :][: batch * layout.row_bytes].reshape(batch, *layout)
            for name, layout in self.layouts.items()
        }

    def like(self, tensors: Mapping[str, State]) -> Self:
        return type(self)(tensors, self.batch)

    def copy(self, past: Sequence[int]) -> Self:
        other = super().copy(past)
        other._checked = {row: n for row, n in enumerate(past) if n}  # `copy_from` has given it its huge pages
        return other

    def prepare(self, rows: Sequence[int], tokens: Sequence[int]) -> None:
        """Any address can be touched as it is. This spares a new row page faults, and a long one TLB misses."""
        for row, end in zip(rows, tokens, strict=False):  # the graph refuses inputs that disagree
            if row not in self._checked and 0 <= row < self.batch:
                for name, start, stop in self.held(end, ("recurrent",)):
                    self._range.provide(*self._extents(name, row, start, stop)[0])
                self._checked[row] = 0
            if end >= self._checked.get(row, 0) + STRIDE:
                before = {name: stop for name, _, stop in self.held(self._checked.get(row, 0))}
                for name, _, stop in self.held(end, ("cache", "ring")):
                    self._range.make_huge(self._filled(name, row, stop) - self._filled(name, row, before.get(name, 0)))
                self._checked[row] = end

    def copy_rows(self, source: Self, first: int, count: int) -> None:
        for name, content in source._bytes.items():
            self._bytes[name][first : first + count] = content[first : first + count]

    def address(self, name: str, row: int = 0) -> int:
        return self._bytes[name][row].ctypes.data

    def array(self, name: str) -> np.ndarray:
        """A whole tensor [batch, *shape], not a copy."""
        state = self.tensors[name]
        return self._bytes[name].view(numpy_dtype(state.dtype)).reshape(self.batch, *state.shape)

    def read(self, name: str, row: int, entries: slice = slice(None)) -> np.ndarray:
        state, (_, start, stop) = self.tensors[name], self.span_read(name, entries)
        content = self._bytes[name][row, :, start:stop].copy()
        return content.view(numpy_dtype(state.dtype)).reshape(span_shape(state, stop - start))

    def write(self, name: str, row: int, start: int, values: np.ndarray) -> None:
        part = self._bytes[name][row, :, start : self.span_written(name, start, values).stop]
        part[...] = np.ascontiguousarray(values).view(np.uint8).reshape(part.shape)

    def copy_from(self, source: Self, source_row: int, row: int, spans: Sequence[Span]) -> None:
        for name, start, stop in spans:
            if start == 0 and stop >= STRIDE:
                self._range.make_huge(self._filled(name, row, stop))
            self._bytes[name][row, :, start:stop] = source._bytes[name][source_row, :, start:stop]

    def erase(self, row: int, spans: Sequence[Span]) -> None:
        for name, start, stop in spans:
            part = self._bytes[name][row, :, start:stop]
            if part.size > SMALL:
                self._checked.pop(row, None)
                for extent in self._extents(name, row, start, stop):
                    self._range.release(*extent)
            elif start:  # the end of what the row has written, which has its pages
                part.fill(0)
            else:
                zero(part)

    def _extents(self, name: str, row: int, start: int, stop: int) -> list[tuple[int, int]]:
        layout = self.layouts[name]
        base = self._offsets[name] + row * layout.row_bytes
        return [(base + offset, size) for offset, size in layout.extents(start, stop)]

    def _filled(self, name: str, row: int, entries: int) -> set[int]:
        """The huge pages that a row's first entries fill."""
        capacity = self.layouts[name].capacity
        extents = self._extents(name, row, 0, capacity if entries >= NEARLY_FULL * capacity else entries)
        return {page for extent in extents for page in self._range.huge_pages_in(*extent)}


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
