"""ONNX Runtime for AArch64 in QEMU's user mode, as a process that runs graphs on this one's tensors."""

import atexit
import ctypes
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from archc.ir.onnx_types import ELEMENT_TYPES

QEMU, COMPILER, LIBRARIES = "qemu-aarch64", "aarch64-linux-gnu-gcc", "/usr/aarch64-linux-gnu/lib"
RUNTIMES = sorted(Path(sys.prefix, "aarch64").glob("onnxruntime/capi/libonnxruntime.so.*"))  # see scripts/test
MISSING = [tool for tool in (QEMU, COMPILER) if not shutil.which(tool)] + ["ONNX Runtime for AArch64"] * (not RUNTIMES)
needs_emulator = pytest.mark.skipif(bool(MISSING), reason=f"needs {' and '.join(MISSING)}, which .ci/run installs")

# For each --cpu, the least of QEMU's cores that has its instructions. Any other instruction kills the process.
CORES = {"aarch64": "cortex-a53", "aarch64-dotprod": "neoverse-n1", "aarch64-bf16": "max,sve=off"}
CORE = "processor: {}\nFeatures: fp asimd\nCPU implementer: 0x41\nCPU architecture: 8\nCPU variant: 0x0\n"
CORE += "CPU part: 0xd03\nCPU revision: 4\n\n"
MOST_THREADS = 4
LINE = 64


class Refused(Exception):
    """An error from ONNX Runtime, which the host has survived."""


def element_of(tensor):
    """ONNX's number for it. A graph holds float8 as bytes."""
    return ELEMENT_TYPES["uint8" if tensor.itemsize == 1 else str(tensor.dtype).removeprefix("torch.")]


@cache
def _root():
    """The host program, and the files that QEMU shows it in place of this machine's own."""
    folder = TemporaryDirectory()
    atexit.register(folder.cleanup)
    root = Path(folder.name)
    (root / "lib").symlink_to(LIBRARIES)
    cores = "".join(CORE.format(number) for number in range(MOST_THREADS))
    # ONNX Runtime crashes on an x86 machine's account of its cores.
    lists = {f"sys/devices/system/cpu/{name}": f"0-{MOST_THREADS - 1}\n" for name in ("online", "possible", "present")}
    for name, text in {"proc/cpuinfo": cores, **lists}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    subprocess.run([COMPILER, "-std=gnu11", Path(__file__).with_name("host.c"), "-o", root / "host"], check=True)
    return root


class Emulator:
    """See `host.c` for the requests."""

    def __init__(self, cpu):
        self.command, self.process = [QEMU, "-L", _root(), "-cpu", CORES[cpu], _root() / "host", RUNTIMES[-1]], None

    def open(self, folder, details, threads=1):
        if not self.process or self.process.poll() is not None:  # so that a crash fails only its own test
            self.process = subprocess.Popen(self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            atexit.register(self.process.communicate)
        self._ask(f"open {threads}\n{folder / 'model.onnx'}\n{folder / details['library']}\n".encode())

    def run(self, inputs, outputs):
        """Fill the `outputs` in place. A tensor that is also an input is one buffer there too."""
        offsets, memory, lines = {}, bytearray(), []
        for name, tensor in (*inputs.items(), *outputs.items()):
            if id(tensor) not in offsets:
                offsets[id(tensor)] = len(memory)
                memory += _bytes_of(tensor).raw + bytes(-tensor.nbytes % LINE)
            numbers = element_of(tensor), offsets[id(tensor)], tensor.nbytes, tensor.ndim, *tensor.shape
            lines.append(" ".join(map(str, (name, *numbers))))
        self._ask("\n".join([f"run {len(inputs)} {len(outputs)} {len(memory)}", *lines, ""]).encode() + memory)
        result = memoryview(self.process.stdout.read(len(memory)))
        for tensor in outputs.values():
            _bytes_of(tensor).raw = result[offsets[id(tensor)] :][: tensor.nbytes]

    def _ask(self, request):
        self.process.stdin.write(request)
        self.process.stdin.flush()
        reply = self.process.stdout.readline().decode()
        assert reply, f"the emulated host ended with status {self.process.wait()}"
        if reply.strip():
            raise Refused(reply.strip())


def _bytes_of(tensor):
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


emulator = cache(Emulator)
