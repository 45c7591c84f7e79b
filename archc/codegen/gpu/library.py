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
    cuda: dict[str, int]  # for each SM, the major version of CUDA that the driver needs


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
    cuda: dict[str, int] = {}
    for sm, schedule in (item for plan in plans.values() for item in plan.schedules.items()):
        cuda[str(sm)] = max(cuda.get(str(sm), 0), *(launch.kernel.cuda for launch in schedule.launches))
    return PluginLibrary(path, version, cuda)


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
    listed = _list(_plan(name, plan, cubins) for name, plan in plans.items())
    return _list(map(_cubin, cubins)) + listed + _numbers(*(cubin.cuda for cubin in cubins))


def _cubin(cubin: Cubin) -> bytes:
    return _bytes(cubin.entry.encode()) + _bytes(cubin.image) + _numbers(cubin.threads, cubin.shared)


def _plan(name: str, plan: Plan[Cubin], cubins: dict[Cubin, int]) -> bytes:
    """`cubins` numbers the kernels, and gains those that are new."""
    ports = _list(map(_port, plan.inputs)) + _list(map(_port, plan.outputs))
    schedules = _list(_numbers(sm) + _schedule(schedule, cubins) for sm, schedule in plan.schedules.items())
    return _bytes(name.encode()) + ports + schedules


def _schedule(schedule: Schedule[Cubin], cubins: dict[Cubin, int]) -> bytes:
    launches = _list(_launch(launch, cubins.setdefault(launch.kernel, len(cubins))) for launch in schedule.launches)
    return launches + _list(map(_formula, schedule.scratch)) + _formula(schedule.turns)


def _launch(launch: Launch[Cubin], cubin: int) -> bytes:
    grid, integers = _list(map(_formula, launch.grid)), _list(map(_formula, launch.integers))
    return _numbers(cubin) + _formula(launch.when) + grid + _numbers(len(launch.pointers), *launch.pointers) + integers


def _port(port: Port) -> bytes:
    lead = _list(_numbers(VARIABLES.index(variable), rate) for variable, rate in port.lead)
    rest = _numbers(len(port.shape), *port.shape, port.row_bytes, -1 if port.alias is None else port.alias)
    return _numbers(TENSORRT_TYPES.get(port.dtype, TENSORRT_TYPES["int8"])) + lead + rest


def _formula(formula: Formula) -> bytes:
    def prefix(part: Formula) -> list[int]:
        if isinstance(part, list):
            return [OPERATIONS.index(part[0]), *prefix(part[1]), *prefix(part[2])]
        if isinstance(part, str):
            return [OPERATIONS.index("variable"), VARIABLES.index(part)]
        return [OPERATIONS.index("number"), part]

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
