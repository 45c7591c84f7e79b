"""A range of the host's addresses, which takes memory only where it is written."""

import mmap
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

# Linux's, which Python 3.11 does not name. Without the first, it reserves no more addresses than it has memory.
MAP_NORESERVE, MADV_POPULATE_WRITE, MADV_COLLAPSE = 0x4000, 23, 25
PAGE, HUGE_PAGE = mmap.PAGESIZE, 2**21


class Reservation:
    """`bytes` start as zeros. Raises OSError or OverflowError if the system will not reserve them."""

    def __init__(self, size: int) -> None:
        self._mapping = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
        with suppress(OSError):  # a kernel that has no huge pages
            self._mapping.madvise(mmap.MADV_NOHUGEPAGE)  # one would commit 2 MiB for each head's first token
        self.bytes = np.frombuffer(self._mapping, np.uint8)

    def release(self, start: int, size: int) -> None:
        """Set a range to zero. Pages that lie wholly in it go back to the kernel."""
        end = start + size
        first = min(start + -start % PAGE, end)
        last = max(end - end % PAGE, first)
        if first < last:
            self._mapping.madvise(mmap.MADV_DONTNEED, first, last - first)
        zero(self.bytes[start:first])
        zero(self.bytes[last:end])

    def provide(self, start: int, size: int) -> None:
        """Take a range's pages now, in one call. A page that is first read and then written costs two faults."""
        with suppress(OSError):  # an older kernel
            self._mapping.madvise(MADV_POPULATE_WRITE, start - start % PAGE, size + start % PAGE)

    def huge_pages_in(self, start: int, size: int) -> range:
        """Where each huge page starts that would lie wholly in a range."""
        return range(start + -(self.bytes.ctypes.data + start) % HUGE_PAGE, start + size - HUGE_PAGE + 1, HUGE_PAGE)

    def make_huge(self, pages: Iterable[int]) -> None:
        """The advice is then taken back, since each range with advice of its own counts toward vm.max_map_count."""
        for page in pages:
            for advice in (mmap.MADV_HUGEPAGE, MADV_POPULATE_WRITE, MADV_COLLAPSE, mmap.MADV_NOHUGEPAGE):
                with suppress(OSError):  # an older kernel, or no huge page to spare
                    self._mapping.madvise(advice, page, HUGE_PAGE)


def zero(part: np.ndarray) -> None:
    if part.any():  # reading a page that was never written takes no memory, and writing to it does
        part[...] = 0
