"""A process in which a GPU seems to be: the CUDA libraries are `stand_in.c`, and Triton's interpreter runs each launch.

It is a process of its own, since libraries cannot be unloaded and a kernel that leaves its memory kills it.
"""

import ctypes
import re
import subprocess
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import Mock

import onnxruntime
import torch

from archc.codegen.gpu import cubins
from archc.codegen.gpu.launch_plan import Cubin
from archc.runtime.cuda import device
from tests.gpu.interpreter import launch_at
from tests.runtime.fake_driver import FakeDriver

PROVIDER = Path(onnxruntime.__file__).with_name("capi") / "libonnxruntime_providers_cuda.so"
HIDDEN_POINTERS = 2  # that Triton adds to a kernel's parameters

driver = FakeDriver()
kernels = []
downloads = []  # the bytes of each copy that the CUDA runtime has made to the host


def process(folder):
    """Its `submit` runs a function there."""
    return ProcessPoolExecutor(1, get_context("spawn"), _install, [_libraries(folder)])


def _libraries(folder):
    """The stand-in under the driver's name, and an empty library for each other that ONNX Runtime asks for."""
    linked = subprocess.check_output(["objdump", "-pT", PROVIDER], text=True) if PROVIDER.exists() else ""
    functions = set(re.findall(r"\*UND\*.* (_*cu\w+)$", linked, re.MULTILINE))
    (folder / "rest.c").write_text(
        "".join(f"__attribute__((weak)) long {name}() {{ return 0; }}\n" for name in functions)
    )
    names = sorted({"libcuda.so.1", *re.findall(r"NEEDED +(libcu\S+)", linked)})
    for name in names:
        (folder / "version").write_text(f"{name} {{}};")
        real = [Path(__file__).with_suffix(".c"), "rest.c"]
        sources = real if name == "libcuda.so.1" else ["-xc", "/dev/null", "-Wl,--version-script,version"]
        subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", *sources, "-o", name], cwd=folder, check=True)
    return [folder / name for name in names]


def _install(libraries):
    loaded = {path.name: ctypes.CDLL(path, ctypes.RTLD_GLOBAL) for path in libraries}
    for name, hook in ("on_launch", _launch), ("on_download", _download):
        ctypes.c_void_p.in_dll(loaded["libcuda.so.1"], name).value = ctypes.cast(hook, ctypes.c_void_p).value
    cubins._compile, device.driver, device.current_sm = _numbered, driver, lambda: 89
    onnxruntime.preload_dlls = lambda: None


def pretend_torch_has_cuda(monkeypatch):
    """Its GPU tensors are on the host, as the stand-ins' memory is. Returns the stream that it works on."""
    empty, stream = torch.empty, Mock()
    monkeypatch.setattr(torch, "empty", lambda *shape, device=None, **more: empty(*shape, **more))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    return stream


def _numbered(kernel, sm):
    """In place of compiling."""
    kernels.append(kernel)
    number = str(next(index for index, other in enumerate(kernels, 1) if other is kernel))
    return Cubin(number, number.encode(), 32 * kernel.warps, 0)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, *[ctypes.c_uint] * 4, ctypes.POINTER(ctypes.c_void_p))
def _launch(number, x, y, z, threads, parameters):
    kernel = kernels[number - 1]
    types = []
    kernel.arguments(lambda _: types.append(ctypes.c_uint64), lambda: types.append(ctypes.c_int32))
    try:
        assert threads == 32 * kernel.warps and 0 < x < 2**31 and 0 < y < 2**16 and 0 < z < 2**16
        assert not any(ctypes.c_uint64.from_address(parameters[len(types) + at]) for at in range(HIDDEN_POINTERS))
        launch_at(kernel, (x, y, z), [type.from_address(parameters[at]).value for at, type in enumerate(types)])
    except Exception:
        traceback.print_exc()
        return 1
    return 0


@ctypes.CFUNCTYPE(None, ctypes.c_size_t)
def _download(size):
    downloads.append(size)
