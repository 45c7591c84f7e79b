"""Compiling kernels, once for each machine and version of their source, and linking them into a library."""

import json
import os
import platform
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from hashlib import blake2b
from pathlib import Path
from tempfile import TemporaryDirectory

import llvmlite
import numba
from filelock import FileLock
from llvmlite import binding

import archc
from archc.backends.onnxruntime.registration import registration
from archc.codegen.cpu import host
from archc.codegen.cpu.calls import Variant
from archc.codegen.cpu.objects import emit_object
from archc.codegen.cpu.processors import VARIABLE, Processor
from archc.codegen.tools import cache_folder, run_tool
from archc.errors import UnavailableError
from archc.ir.ops import Binary, Unary
from archc.options import BITS

HOST = Variant(host.__name__, host.compute.__name__, ())
MOST_COMPILERS = 4
PACKAGE = Path(archc.__file__).parent


def linker(processor: Processor) -> list[str]:
    if sys.platform != "linux":
        raise UnavailableError("native kernels are built on Linux; use --target onnx")
    usual = "cc" if processor.machine == platform.machine() else f"{processor.machine}-linux-gnu-gcc"
    command = shlex.split(os.environ.get("CC") or usual)
    if not shutil.which(command[0]):
        raise UnavailableError(f"linking the kernels needs `{command[0]}`: install it, set CC, or use --target onnx")
    return command


def link(kernels: list[Variant], processor: Processor, folder: Path, status: Callable[[str], None]) -> str:
    """Write the library to `folder` and return its name.

    The name depends on the content: a process that has loaded a path never reads that path again, so it would run
    a rebuilt bundle on the old kernels.
    """
    objects = compiled([HOST, *kernels], processor, status)
    table = registration([objects[variant].stem for variant in kernels], objects[HOST].stem, processor)
    name = f"kernels-{blake2b(f'{processor.name} {table}'.encode(), digest_size=6).hexdigest()}.so"
    with TemporaryDirectory() as scratch:
        entry = Path(scratch, "registration.o")
        entry.write_bytes(emit_object(binding.parse_assembly(str(table)), processor))
        flags = ["-shared", "-Wl,--no-undefined,-Bsymbolic,-z,noexecstack", "-o"]
        run_tool(
            "linking the kernels", [*linker(processor), *flags, folder.absolute() / name, entry, *objects.values()]
        )
    return name


def compiled(
    variants: Iterable[Variant], processor: Processor, status: Callable[[str], None] = lambda _: None
) -> dict[Variant, Path]:
    """The object file of each variant. Its stem is the symbol that it exports.

    Builds that run at once take turns to compile, and a file appears in the cache only when it is whole. One that no
    longer matches its checksum is compiled again.
    """
    folder = cache_folder("kernels", processor.name)
    paths = {variant: folder / f"{variant.name}_{_digest(variant)}.o" for variant in variants}
    if missing := [variant for variant, path in paths.items() if not _intact(path)]:
        status(f"compiling {len(missing)} kernels for {processor.name} (they are cached for later builds)")
        with FileLock(folder / "lock"):
            _replace({it: paths[it] for it in missing if not _intact(paths[it])}, processor)
    return paths


def _replace(paths: dict[Variant, Path], processor: Processor) -> None:
    for path in paths.values():
        path.unlink(missing_ok=True)
    jobs = [asdict(it) | {"path": str(path), "partial": f"{path}.{os.getpid()}"} for it, path in paths.items()]
    workers = min(len(os.sched_getaffinity(0)), MOST_COMPILERS, len(jobs))
    try:
        with ThreadPoolExecutor(MOST_COMPILERS) as pool:
            list(pool.map(lambda i: _compile(jobs[i::workers], processor), range(workers)))
    finally:  # an interrupted build keeps what it finished
        for path in filter(Path.exists, paths.values()):
            path.with_suffix(".sum").write_bytes(_checksum(path))


def _intact(path: Path) -> bool:
    with suppress(OSError):
        return path.with_suffix(".sum").read_bytes() == _checksum(path)
    return False


def _checksum(path: Path) -> bytes:
    return blake2b(path.read_bytes(), digest_size=16).hexdigest().encode()


def _compile(jobs: list[dict[str, object]], processor: Processor) -> None:
    name, features = processor.llvm
    settings = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")}
    settings |= {VARIABLE: processor.name, "NUMBA_OPT": "0", "PYTHONHASHSEED": "0"}  # `emit_object` optimises
    if processor.machine == platform.machine():
        settings |= {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    settings["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    command = [sys.executable, "-P", "-m", "archc.codegen.cpu.compiler"]
    run_tool("compiling the kernels", command, input=json.dumps(jobs), env=settings)


def _digest(variant: Variant) -> str:
    digest = blake2b(_sources(variant.module) + repr(variant).encode(), digest_size=10)
    if not variant.module.startswith("archc."):  # a package's own kernel, which its author may be editing
        for path in sorted(Path(str(sys.modules[variant.module].__file__)).parent.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


@cache
def _sources(module: str) -> bytes:
    """A hash of everything that a module's kernels can be compiled from."""
    digest = blake2b(f"{numba.__version__} {llvmlite.__version__} {BITS} {Unary} {Binary}".encode())
    plugins = "tokenwise", "cache", module.split(".")[-2]  # the first two lend routines to the others
    shared = "codegen/cpu/*.py", "backends/onnxruntime/library.py", "weights/formats.py"
    for pattern in (*shared, *(f"plugins/{name}/{files}" for name in plugins for files in ("cpu*.py", "rules.py"))):
        for path in sorted(PACKAGE.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.digest()
