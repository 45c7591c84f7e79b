"""A GPU, through the CUDA driver: its memory and one stream."""

import gc
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from threading import Lock
from typing import Any

import numpy as np
from cuda.bindings import driver

from archc.errors import UnavailableError

DRIVER_RELEASES = {12: 525, 13: 580}  # the first for each major version of CUDA
_CAPTURES = Lock()


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned, if any."""
    status, *values = result
    if status != driver.CUresult.CUDA_SUCCESS:
        raise UnavailableError(f"the CUDA driver failed with {status.name}")
    return values[0] if values else None


def current_sm() -> int:
    """The compute capability of the current context's GPU, such as 90."""
    device, attribute = checked(driver.cuCtxGetDevice()), driver.CUdevice_attribute
    major = checked(driver.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))
    minor = checked(driver.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))
    return 10 * major + minor


@contextmanager
def capturing() -> Iterator[None]:
    """Around the capture of a CUDA graph. Captures take turns, and the garbage collector waits for them.

    It could otherwise free an old state's graph or memory on this thread, and the driver would abandon the capture.
    """
    with _CAPTURES:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()


class Graph:
    """Captured work, which one call launches again."""

    def __init__(self, graph: object, stream: int) -> None:
        self._executable, self._stream = checked(driver.cuGraphInstantiate(graph, 0)), stream
        weakref.finalize(self, driver.cuGraphExecDestroy, self._executable).atexit = False

    def launch(self) -> None:
        checked(driver.cuGraphLaunch(self._executable, self._stream))


class Buffer:
    """Device memory that is freed with this object."""

    def __init__(self, context: object, size: int) -> None:
        self.size, self.address = size, int(checked(driver.cuMemAlloc(size)))
        weakref.finalize(self, _free, context, self.address)


class Gpu:
    """Work is ordered on its stream. A thread calls `enter` before anything else."""

    def __init__(self, ordinal: int = 0, reclaim: Callable[[], None] = lambda: None) -> None:
        """Under torchrun, the machine's ranks take its GPUs in turn, whatever `ordinal` is.

        `reclaim` has another allocator give back the memory that it holds and does not use.
        """
        try:
            checked(driver.cuInit(0))
        except (RuntimeError, UnavailableError):
            raise UnavailableError("there is no NVIDIA GPU and driver here") from None
        if "LOCAL_RANK" in os.environ:
            ordinal = int(os.environ["LOCAL_RANK"]) % checked(driver.cuDeviceGetCount())
        self.ordinal, self._reclaim = ordinal, reclaim
        self._context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(ordinal))))
        self.enter()
        self.sm = current_sm()
        # Captures have their own stream, or they would take in what other threads do to their states meanwhile.
        self.stream, self._capture_stream = _new_stream(), _new_stream()

        self._pages, self._access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        self._pages.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._pages.location, self._access.location):
            location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, ordinal
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.page = int(checked(driver.cuMemGetAllocationGranularity(self._pages, least)))  # bytes

    def enter(self) -> None:
        checked(driver.cuCtxSetCurrent(self._context))

    def require_driver(self, cuda: Mapping[str, int]) -> None:
        """`cuda` is the major version of CUDA that assembled a bundle's kernels for each SM."""
        needed, present = cuda.get(str(self.sm), 0), checked(driver.cuDriverGetVersion()) // 1000
        if present < needed:
            release = f" (release {DRIVER_RELEASES[needed]} or later)" if needed in DRIVER_RELEASES else ""
            raise UnavailableError(
                f"the kernels for SM {self.sm} need an NVIDIA driver for CUDA {needed}{release}, "
                f"and this one is for CUDA {present}"
            )

    def allocate(self, size: int) -> Buffer:
        return Buffer(self._context, size)

    def reserve(self, size: int) -> int:
        """Addresses for whole pages, with no memory behind them."""
        return int(_found(driver.cuMemAddressReserve(size, self.page, 0, 0)))

    def map(self, address: int) -> None:
        """Put a page of zeros at a reserved address."""
        try:
            self._map(address)
        except UnavailableError:
            with _CAPTURES:
                self._reclaim()
            self._map(address)

    def _map(self, address: int) -> None:
        handle = _found(driver.cuMemCreate(self.page, self._pages, 0))
        try:
            checked(driver.cuMemMap(address, self.page, 0, handle, 0))
        finally:
            checked(driver.cuMemRelease(handle))  # the mapping keeps the page
        try:
            _found(driver.cuMemSetAccess(address, self.page, [self._access], 1))
        except UnavailableError:
            driver.cuMemUnmap(address, self.page)
            raise
        self.zero(address, self.page)

    def unmap(self, address: int) -> None:
        self.wait()
        checked(driver.cuMemUnmap(address, self.page))

    def release(self, address: int, size: int, pages: Iterable[int]) -> None:
        """Give back reserved addresses, and the pages that are mapped among them. Any thread may call it."""
        driver.cuCtxPushCurrent(self._context)
        driver.cuStreamSynchronize(self.stream)  # unmapping does not wait for what a failed call left running
        for page in pages:
            driver.cuMemUnmap(page, self.page)
        driver.cuMemAddressFree(address, size)
        driver.cuCtxPopCurrent()

    def zero(self, address: int, size: int) -> None:
        checked(driver.cuMemsetD8Async(address, 0, size, self.stream))

    def copy(self, address: int, source: int, size: int) -> None:
        checked(driver.cuMemcpyDtoDAsync(address, source, size, self.stream))

    def upload(self, address: int, array: np.ndarray) -> None:
        """Pageable memory has been read by the time that the driver returns."""
        checked(driver.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, self.stream))

    def download(self, array: np.ndarray, address: int) -> None:
        checked(driver.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, self.stream))
        self.wait()

    def capture(self, enqueue: Callable[[int], bool]) -> Graph | None:
        """A graph of what `enqueue` puts on the stream that it is given, none of which runs.

        None if that cannot be captured.
        """
        stream, mode = self._capture_stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        with capturing():
            checked(driver.cuStreamBeginCapture(stream, mode))
            try:
                enqueued = enqueue(stream)
            finally:
                status, graph = driver.cuStreamEndCapture(stream)
        if status != driver.CUresult.CUDA_SUCCESS:
            return None
        try:
            return Graph(graph, self.stream) if enqueued else None
        finally:
            driver.cuGraphDestroy(graph)

    def wait(self) -> None:
        checked(driver.cuStreamSynchronize(self.stream))


def gpu_among(sms: Sequence[int] | None, what: str) -> Gpu:
    """This process's GPU, which must have one of these compute capabilities if any are given."""
    if not sms:
        return Gpu()
    built_for = f"{what} for SM {', '.join(map(str, sms))}"
    try:
        gpu = Gpu()
    except UnavailableError as error:
        raise UnavailableError(f"{built_for}, and {error}") from None
    if gpu.sm not in sms:
        raise UnavailableError(f"{built_for}, and this GPU is SM {gpu.sm}; build with --sm {gpu.sm}")
    return gpu


def _new_stream() -> int:
    return int(checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))


def _found(result: tuple[Any, ...]) -> Any:
    """`checked`, for a call that looks for memory."""
    if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise UnavailableError(
            "the GPU is out of memory for the state; reset rows that have ended, or use fewer rows, "
            "a smaller --max-context or --cache-dtype float8"
        )
    return checked(result)


def _free(context: object, address: int) -> None:
    driver.cuCtxPushCurrent(context)
    driver.cuMemFree(address)
    driver.cuCtxPopCurrent()
