"""The CUDA driver's memory calls, on host memory. Touching an address with no page kills the process, as on a GPU."""

import ctypes
import gc
import mmap
from functools import partial
from itertools import count

import pytest

driver = pytest.importorskip("cuda.bindings.driver")

OK, NO_MEMORY = driver.CUresult.CUDA_SUCCESS, driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
STREAM, JUNK, MAP_FIXED = 7, 0x7F, 0x10
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_size_t
libc.mmap.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
libc.munmap.argtypes = ctypes.c_size_t, ctypes.c_size_t


def _map(address, size, protection):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (MAP_FIXED if address else 0)
    return libc.mmap(address, size, protection, flags, -1, 0)


class FakeDriver:
    """New memory holds junk. `pages` are the mapped ones, of which there may be `most_pages`.

    Work on a stream happens only when the host waits for it.
    """

    def __init__(self, page=mmap.PAGESIZE, most_pages=2**30):
        self.page, self.most_pages = page, most_pages
        self.reserved, self.pages, self.handles, self.buffers, self._numbers = {}, set(), set(), {}, count(1)
        self.queued = {}  # the work on each stream
        self.captured = {}  # the same, for a stream that is being captured in a graph

    def __getattr__(self, name):
        """Types are the real module's, and the calls that have nothing to do with memory succeed."""
        return getattr(driver, name) if name.startswith("CU") else lambda *_: (OK, STREAM)

    def gpu(self, monkeypatch):
        from archc.runtime.cuda import device

        monkeypatch.setattr(device, "driver", self)
        monkeypatch.setattr(device, "current_sm", lambda: 89)
        return device.Gpu()

    def enqueue(self, work, stream):
        self.captured.get(stream, self.queued[stream]).append(work)
        return (OK,)

    def cuDriverGetVersion(self):
        return OK, 12080

    def cuStreamCreate(self, flags):
        self.queued[stream := next(self._numbers)] = []
        return OK, stream

    def cuStreamSynchronize(self, stream):
        assert stream not in self.captured
        while self.queued[stream]:
            self.queued[stream].pop(0)()
        return (OK,)

    def cuStreamBeginCapture(self, stream, mode):
        assert not gc.isenabled()
        self.captured[stream] = []
        return (OK,)

    def cuStreamEndCapture(self, stream):
        return OK, self.captured.pop(stream)

    def cuGraphInstantiate(self, graph, flags):
        return OK, graph

    def cuGraphLaunch(self, graph, stream):
        self.queued[stream] += graph
        return (OK,)

    def cuMemGetAllocationGranularity(self, properties, flags):
        assert properties.location.type == driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        return OK, self.page

    def cuMemAddressReserve(self, size, alignment, address, flags):
        assert size % self.page == 0
        spare = _map(0, size + alignment, 0)
        self.reserved[address := spare + -spare % alignment] = spare, size
        return OK, address

    def cuMemAddressFree(self, address, size):
        spare, reserved = self.reserved.pop(address)
        assert size == reserved and not any(address <= page < address + size for page in self.pages)
        libc.munmap(spare, size + self.page)
        return (OK,)

    def cuMemCreate(self, size, properties, flags):
        assert size == self.page
        if len(self.pages) >= self.most_pages:
            return NO_MEMORY, None
        self.handles.add(handle := next(self._numbers))
        return OK, handle

    def cuMemMap(self, address, size, offset, handle, flags):
        assert handle in self.handles and address % self.page == 0 and address not in self.pages
        assert any(start <= address <= start + whole - size for start, (_, whole) in self.reserved.items())
        self.pages.add(address)
        return (OK,)

    def cuMemRelease(self, handle):
        self.handles.remove(handle)
        return (OK,)

    def cuMemSetAccess(self, address, size, descriptions, number):
        assert address in self.pages and len(descriptions) == number
        ctypes.memset(_map(address, size, mmap.PROT_READ | mmap.PROT_WRITE), JUNK, size)
        return (OK,)

    def cuMemUnmap(self, address, size):
        self.pages.remove(address)
        _map(address, size, 0)
        return (OK,)

    def cuMemAlloc(self, size):
        buffer = ctypes.create_string_buffer(bytes([JUNK]) * size)
        self.buffers[ctypes.addressof(buffer)] = buffer
        return OK, ctypes.addressof(buffer)

    def cuMemsetD8Async(self, address, value, size, stream):
        return self.enqueue(partial(ctypes.memset, address, value, size), stream)

    def cuMemcpyDtoDAsync(self, address, source, size, stream):
        return self.enqueue(partial(ctypes.memmove, address, source, size), stream)

    def cuMemcpyHtoDAsync(self, address, source, size, stream):
        return self.cuMemcpyDtoDAsync(address, ctypes.string_at(source, size), size, stream)

    cuMemcpyDtoHAsync = cuMemcpyDtoDAsync
