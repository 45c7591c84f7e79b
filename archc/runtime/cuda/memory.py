"""State on a GPU. Addresses are reserved for every row's capacity, and pages are mapped as a row grows."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Self

import numpy as np

from archc.errors import ArchcError
from archc.ir.onnx_types import numpy_dtype
from archc.ir.types import State
from archc.runtime.state.memory import AddressedMemory, Layout, Span, entries_held, round_up, span_shape

if TYPE_CHECKING:
    from archc.runtime.cuda.device import Gpu

ALIGNMENT = 256  # of an address that TensorRT is given
STRIDE = 256  # a row is given pages for this many tokens at a time
EVERYTHING = 2**31  # tokens, more than any row holds


def window_block(tensors: Mapping[str, State], rows: int) -> int:
    """The `block` for a graph without `slots`, which is bound to at most `rows` consecutive rows.

    Its first row needs an aligned address. If every row has one, a call may begin at any, and the block is 1.
    """
    return 1 if all(Layout.of(state).row_bytes % ALIGNMENT == 0 for state in tensors.values()) else rows


class DeviceMemory(AddressedMemory):
    """Each `block` rows lie together and begin at an aligned address. Every method waits for the GPU."""

    def __init__(self, gpu: Gpu, tensors: Mapping[str, State], batch: int, block: int | None = None) -> None:
        super().__init__(tensors, batch)
        self.gpu, self.block = gpu, block or batch
        self._offsets, size = dict[str, int](), 0
        for name in tensors:
            self._offsets[name], size = size, size + -(-batch // self.block) * self._block_bytes(name)
        self._users: dict[int, set[int]] = {}  # the rows with something in each mapped page, by its address
        self._pages: defaultdict[int, set[int]] = defaultdict(set)  # the inverse
        self._room: dict[int, int] = {}  # tokens that each row's pages are known to have room for
        gpu.enter()
        self._base = gpu.reserve(size := round_up(max(size, 1), gpu.page))
        weakref.finalize(self, gpu.release, self._base, size, self._users).atexit = False

    def like(self, tensors: Mapping[str, State]) -> Self:
        return type(self)(self.gpu, tensors, self.batch, self.block)

    def address(self, name: str, row: int = 0) -> int:
        block, within = divmod(row, self.block)
        offset = self._offsets[name] + block * self._block_bytes(name) + within * self.layouts[name].row_bytes
        return self._base + offset

    def prepare(self, rows: Sequence[int], tokens: Sequence[int]) -> None:
        for row, end in zip(rows, tokens, strict=True):
            if end <= self._room.get(row, -1):
                continue
            if not 0 <= row < self.batch:
                raise ArchcError(f"there is no row {row} in a batch of {self.batch}")
            room = round_up(end + 1, STRIDE)
            with self._working():
                for name, state in self.tensors.items():
                    # One entry more, since padding may be written to the entry that a row has begun.
                    entries = entries_held(state, room) + 1 if state.kind == "cache" else EVERYTHING
                    self._mapped(row, Span(name, 0, min(entries, self.layouts[name].capacity)))
            self._room[row] = room

    def read(self, name: str, row: int, entries: slice = slice(None)) -> np.ndarray:
        state, span = self.tensors[name], self.span_read(name, entries)
        content = np.zeros(self.bytes_of([span]), np.uint8)
        with self._working() as gpu:
            for index, (address, size) in enumerate(self._extents(row, span)):
                for start, stop in self._present(address, size):
                    gpu.download(content[index * size :][start - address : stop - address], start)
        return content.view(numpy_dtype(state.dtype)).reshape(span_shape(state, span.stop - span.start))

    def write(self, name: str, row: int, start: int, values: np.ndarray) -> None:
        content = np.ascontiguousarray(values).view(np.uint8).reshape(-1)
        with self._working() as gpu:
            for index, (address, size) in enumerate(self._mapped(row, self.span_written(name, start, values))):
                gpu.upload(address, content[index * size :][:size])

    def copy_from(self, source: Self, source_row: int, row: int, spans: Sequence[Span]) -> None:
        with self._working() as gpu:
            for span in spans:
                extents = zip(self._mapped(row, span), source._mapped(source_row, span), strict=True)
                for (address, size), (origin, _) in extents:
                    gpu.copy(address, origin, size)

    def copy_rows(self, source: Self, first: int, count: int) -> None:
        with self._working() as gpu:
            for name, layout in source.layouts.items():
                gpu.copy(self.address(name, first), source.address(name, first), count * layout.row_bytes)

    def erase(self, row: int, spans: Sequence[Span]) -> None:
        with self._working() as gpu:
            for address, size in (extent for span in spans for extent in self._extents(row, span)):
                for start, stop in self._present(address, size):
                    if stop - start == gpu.page:
                        self._leave(row, start)
                    else:
                        gpu.zero(start, stop - start)

    def clear(self, row: int) -> None:
        super().clear(row)
        with self._working():
            for page in list(self._pages[row]):
                self._leave(row, page)

    def _block_bytes(self, name: str) -> int:
        return round_up(self.block * self.layouts[name].row_bytes, ALIGNMENT)

    def _extents(self, row: int, span: Span) -> list[tuple[int, int]]:
        base = self.address(span.name, row)
        return [(base + offset, size) for offset, size in self.layouts[span.name].extents(span.start, span.stop)]

    def _pages_under(self, address: int, size: int) -> range:
        return range(address - address % self.gpu.page, address + size, self.gpu.page)

    def _present(self, address: int, size: int) -> list[tuple[int, int]]:
        """Where each mapped page's part of a range starts and stops. The rest of the range stands for zeros."""
        pages = (page for page in self._pages_under(address, size) if page in self._users)
        return [(max(page, address), min(page + self.gpu.page, address + size)) for page in pages]

    def _mapped(self, row: int, span: Span) -> list[tuple[int, int]]:
        """The span's extents, with pages under them."""
        extents, own = self._extents(row, span), self._pages[row]
        for page in (page for extent in extents for page in self._pages_under(*extent) if page not in own):
            if page not in self._users:
                self.gpu.map(page)
            self._users.setdefault(page, set()).add(row)
            own.add(page)
        return extents

    def _leave(self, row: int, page: int) -> None:
        """Small rows share a page, which stays until the last has left it."""
        self._room.pop(row, None)
        self._pages[row].discard(page)
        self._users[page].discard(row)
        if not self._users[page]:
            self.gpu.unmap(page)
            del self._users[page]

    @contextmanager
    def _working(self) -> Iterator[Gpu]:
        """A runner may work on another stream than the GPU's own, so nothing is left in flight."""
        self.gpu.enter()
        try:
            yield self.gpu
        finally:
            self.gpu.wait()
