"""The plugin library of one graph: `plugin.cpp`, which is the same for all, linked with that graph's launch plans."""

import os
import platform
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np

from archc.codegen.gpu.launch_plan import FORMAT, Cubin, Formula, Launch, Plan, Port, Schedule
from archc.codegen.tools import cache_folder, run_tool
from archc.errors import UnavailableError

if TYPE_CHECKING:
    from archc.codegen.gpu.launcher import Launcher

SOURCE = Path(__file__).with_name("plugin.cpp")

# As in plugin.cpp.
VARIABLES = ("batch", "tokens", "wanted", "turn")
OPERATIONS = ("number", "variable", "+", "-", "*", "//", "<=", "min", "max")

TENSORRT_TYPES = {"float32": 0, "float16": 1, "int8": 2, "int32": 3, "bfloat16": 7}  # the rest are bytes
PLANS = """
.section .rodata
.balign 16
.globl archc_plans
.hidden archc_plans
archc_plans:
.incbin "plans.bin"
"""


@dataclass(frozen=True)
class PluginLibrary:
    path: Path
    version: str  # of each of its TensorRT plugins


def compiler() -> list[str]:
    if sys.platform != "linux":
        raise UnavailableError("the GPU plugin library is built on Linux")
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise UnavailableError(f"the GPU plugin library needs a C++ compiler: install `{command[0]}`, or set CXX")
    return command


def link(plans: Mapping[str, Plan[Cubin]], folder: Path, version: str | None = None) -> PluginLibrary:
    """Write a library with a TensorRT plugin and an ONNX Runtime operator under each plan's name.

    Its name and, by default, its plugins' version depend on the content, so one process can hold several.
    """
    contents, launcher = encode(plans), _launcher_object()
    identity = f"{FORMAT}-{blake2b(f'{launcher.name} {version}'.encode() + contents, digest_size=6).hexdigest()}"
    path, version = folder / f"libarchc-{identity}.so", version or identity
    with TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        (scratch / "plans.bin").write_bytes(_numbers(FORMAT) + _bytes(version.encode()) + contents)
        (scratch / "plans.s").write_text(PLANS)
        flags = ["-shared", "-s", "-Wl,--no-undefined,-Bsymbolic,-z,noexecstack", "-ldl", "-pthread"]
        run_tool("linking the plugin library", [*compiler(), launcher, "plans.s", *flags, "-o", "linked"], cwd=scratch)
        (scratch / "linked").replace(path)
    return PluginLibrary(path, version)


def launchers(plans: Sequence[Plan[Cubin]]) -> list["Launcher"]:
    """The plans, ready to run in the current CUDA context."""
    from archc.codegen.gpu.launcher import Launcher, Library

    library = Library(link({str(index): plan for index, plan in enumerate(plans)}, cache_folder("plugins")).path)
    return [Launcher(library, index, plan) for index, plan in enumerate(plans)]


def _launcher_object() -> Path:
    flags = ["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-c"]
    digest = blake2b(SOURCE.read_bytes() + repr((compiler(), flags, platform.machine())).encode(), digest_size=10)
    path = cache_folder("plugins") / f"launcher-{digest.hexdigest()}.o"
    if not path.exists():
        with TemporaryDirectory(dir=path.parent) as scratch:
            whole = Path(scratch, "launcher.o")
            run_tool("compiling the plugin library", [*compiler(), *flags, SOURCE, "-o", whole])
            whole.replace(path)
    return path


def encode(plans: Mapping[str, Plan[Cubin]]) -> bytes:
    """64-bit words, in the order in which plugin.cpp reads them. A kernel that several plans use is stored once."""
    cubins: dict[Cubin, int] = {}

    def launch(it: Launch[Cubin]) -> bytes:
        kernel = _numbers(cubins.setdefault(it.kernel, len(cubins)))
        pointers = _numbers(len(it.pointers), *it.pointers)
        return kernel + _formula(it.when) + _list(map(_formula, it.grid)) + pointers + _list(map(_formula, it.integers))

    def schedule(sm: int, it: Schedule[Cubin]) -> bytes:
        return _numbers(sm) + _list(map(launch, it.launches)) + _list(map(_formula, it.scratch)) + _formula(it.turns)

    def plan(name: str, it: Plan[Cubin]) -> bytes:
        ports = _list(map(_port, it.inputs)) + _list(map(_port, it.outputs))
        return _bytes(name.encode()) + ports + _list(map(schedule, it.schedules, it.schedules.values()))

    listed = _list(map(plan, plans, plans.values()))
    kernels = (_bytes(it.entry.encode()) + _bytes(it.image) + _numbers(it.threads, it.shared) for it in cubins)
    return _list(kernels) + listed


def _port(it: Port) -> bytes:
    lead = _list(_numbers(VARIABLES.index(variable), rate) for variable, rate in it.lead)
    rest = _numbers(len(it.shape), *it.shape, it.row_bytes, -1 if it.alias is None else it.alias)
    return _numbers(TENSORRT_TYPES.get(it.dtype, TENSORRT_TYPES["int8"])) + lead + rest


def _formula(formula: Formula) -> bytes:
    def prefix(it: Formula) -> list[int]:
        if isinstance(it, list):
            return [OPERATIONS.index(it[0]), *prefix(it[1]), *prefix(it[2])]
        if isinstance(it, str):
            return [OPERATIONS.index("variable"), VARIABLES.index(it)]
        return [OPERATIONS.index("number"), it]

    words = prefix(formula)
    return _numbers(len(words), *words)


def _numbers(*numbers: int) -> bytes:
    return np.array(numbers, np.int64).tobytes()


def _bytes(content: bytes) -> bytes:
    """Followed by at least one zero, so that text is a C string."""
    words = len(content) // 8 + 1
    return _numbers(words) + content.ljust(8 * words, b"\0")


def _list(items: Iterable[bytes]) -> bytes:
    listed = list(items)
    return _numbers(len(listed)) + b"".join(listed)
