"""An x86 library tells any host that the processor lacks its instructions. tests/aarch64 has the same for Arm."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest
from llvmlite import binding

from archc.backends.onnxruntime.registration import registration
from archc.codegen.cpu.objects import emit_object
from archc.codegen.cpu.processors import PROCESSORS

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs x86-64 and qemu-user"
)

# The numbers are indices in the OrtApi table: CreateSessionOptions, RegisterCustomOpsLibrary and GetErrorMessage.
HOST = """
import sys
from ctypes import *
runtime = CDLL(sys.argv[1])
runtime.OrtGetApiBase.restype = POINTER(CFUNCTYPE(POINTER(c_void_p), c_uint32))
api, options, handle = runtime.OrtGetApiBase()[0](17), c_void_p(), c_void_p()
CFUNCTYPE(c_void_p, c_void_p)(api[10])(byref(options))
status = CFUNCTYPE(c_void_p, c_void_p, c_char_p, c_void_p)(api[29])(options, sys.argv[2].encode(), byref(handle))
print(CFUNCTYPE(c_char_p, c_void_p)(api[2])(status).decode() if status else "registered")
"""


@pytest.mark.parametrize(
    ("cpu", "core", "says"),
    [
        ("avx2", "Haswell", "registered"),
        ("avx2", "IvyBridge", "lacks bmi2, which a bundle for --cpu avx2 needs"),
        ("avx512-bf16", "Haswell", "lacks avx512_bf16, which a bundle for --cpu avx512-bf16 needs"),
    ],
)
def test_registering_on_an_emulated_core(cpu, core, says, tmp_path):
    table = registration(["abort"], "exit", PROCESSORS[cpu])  # no kernel is called, so any symbols will do
    (entry := tmp_path / "entry.o").write_bytes(emit_object(binding.parse_assembly(str(table)), PROCESSORS[cpu]))
    subprocess.run(["cc", "-shared", "-o", library := tmp_path / "kernels.so", entry], check=True)
    runtime = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*"))
    command = ["qemu-x86_64", "-cpu", core, Path(sys.executable).resolve(), "-IS", "-c", HOST, runtime, library]
    assert says in subprocess.run(command, capture_output=True, text=True, check=True).stdout
