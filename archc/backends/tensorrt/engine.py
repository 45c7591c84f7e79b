"""From a bundle's ONNX graph to an engine. TensorRT does it in a child process, since it can abort or crash."""

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from xxhash import xxh3_128_hexdigest

from archc.backends.tensorrt import format1
from archc.backends.tensorrt.layers import count_kinds, read_layers, require_state_in_plugins
from archc.bundle.manifest import MANIFEST
from archc.codegen.tools import cache_folder
from archc.errors import ArchcError
from archc.ir.signature import Signature
from archc.runtime.runners.exchange import Exchange
from archc.runtime.runners.tensorrt.package import RTX, load
from archc.runtime.runners.tensorrt.runner import EngineRunner, gpu_for, load_engine
from archc.runtime.runners.tensorrt.settings import ENGINE_FILE, Settings

WRONG_ENGINE = re.compile(r"unused input|is unused|ignor|out(side)? of .*range|overflow|clamp|truncat", re.IGNORECASE)


def build_engine(
    folder: Path,
    engine: Path,
    settings: Settings,
    library: Path | None = None,
    *,
    taps: bool = False,
    without: Sequence[str] = (),
) -> dict[str, Any]:
    """Write the engine of the graph in `folder`, with its plugin library inside and `without` some outputs.

    Returns TensorRT's "version", the engine's "layers" by kind, and the "scratch_bytes" of an execution context.
    """
    with TemporaryDirectory() as name:
        scratch = Path(name)
        paths = {"folder": folder, "engine": engine, "library": library, "report": scratch / "report.json"}
        request = {key: path and str(path.resolve()) for key, path in paths.items()} | asdict(settings)
        request |= {"taps": taps, "without": without}
        command = [sys.executable, "-P", "-m", "archc.backends.tensorrt.child", json.dumps(request)]
        child = subprocess.run(command, env=_environment(settings.package, scratch), capture_output=True, text=True)
        if child.returncode:
            cause = (
                signal.strsignal(-child.returncode) if child.returncode < 0 else child.stderr.strip().split("\n")[-1]
            )
            raise ArchcError(f"TensorRT could not build the engine: {cause}")
        report = json.loads((scratch / "report.json").read_text())
    for warning in report.pop("warnings"):
        if means_wrong_engine(warning, settings.unread):
            raise ArchcError(f"TensorRT gave a warning that means the engine would be wrong: {warning}")
    layers, state = read_layers(report.pop("listing")), report.pop("state")
    if library:
        require_state_in_plugins(layers, state)
    return report | {"layers": count_kinds(layers)}


def open_runner(
    folder: Path,
    signature: Signature,
    details: dict[str, Any],
    *,
    taps: bool = False,
    threads: int | None = None,
    device: str | None = None,
    exchange: Exchange | None = None,
) -> EngineRunner:
    """The bundle's own engine or, for verification, a second one that also returns the taps."""
    settings = Settings(**details["settings"])
    gpu = gpu_for(settings, device)
    if not taps:
        return load_engine(current_engine(folder, details), gpu, signature, details, taps=False, exchange=exchange)
    settings = replace(settings, wanted=settings.tokens)  # taps mean something only when every token is wanted
    with TemporaryDirectory() as scratch:
        engine = Path(scratch, ENGINE_FILE)
        build_engine(folder, engine, settings, _library(folder, details, Path(scratch)), taps=True)
        details = details | {"settings": asdict(settings)}
        return load_engine(engine, gpu, signature, details, taps=True, exchange=exchange)


def current_engine(folder: Path, details: dict[str, Any]) -> Path:
    """The bundle's engine. That of a format 1 bundle with plugins is built again, once, into archc's cache."""
    if "library" in details or not details["plugins"]:
        return folder / details.get("engine", ENGINE_FILE)
    settings = Settings(**details["settings"])
    with TemporaryDirectory(dir=cache_folder("engines")) as name:
        scratch = Path(name)
        library = format1.write_library(folder, scratch)
        key = (folder / MANIFEST).read_bytes() + f"{library.name} {load(settings.package).__version__}".encode()
        engine = scratch.with_name(f"{xxh3_128_hexdigest(key)}.engine")
        if not engine.exists():
            build_engine(folder, scratch / ENGINE_FILE, settings, library)
            (scratch / ENGINE_FILE).replace(engine)
    return engine


def _library(folder: Path, details: dict[str, Any], scratch: Path) -> Path | None:
    if "library" in details:
        return folder / details["library"]
    return format1.write_library(folder, scratch) if details["plugins"] else None


def means_wrong_engine(warning: str, unread: list[str]) -> bool:
    return bool(WRONG_ENGINE.search(warning)) and not set(unread) & set(warning.split())


def _environment(package: str, scratch: Path) -> dict[str, str]:
    """TensorRT-RTX's parser aborts on a plugin unless it can open its library by a name that the wheel lacks."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    if package == RTX and (libraries := find_spec(f"{RTX}_libs")) and libraries.origin:
        for library in Path(libraries.origin).parent.glob("*.so.1"):
            (scratch / library.stem).symlink_to(library)
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [str(scratch), os.getenv("LD_LIBRARY_PATH")]))
    return environment
