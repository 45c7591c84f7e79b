"""What differs between TensorRT's two packages, and their log."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from archc.errors import UnavailableError
from archc.install import how_to_install

FULL, RTX = "tensorrt", "tensorrt_rtx"
OLDEST = (10, 15)  # of the full package: the first whose parser has RMSNormalization and TensorScatter


def installed(package: str) -> bool:
    return find_spec(package) is not None


def missing(what: str, package: str) -> UnavailableError:
    extra = package.replace("_", "-")
    return UnavailableError(f"{what} is not installed; {how_to_install(extra)}")


def load(package: str) -> ModuleType:
    if package not in (FULL, RTX) or not installed(package):
        raise missing(package, package)
    trt = import_module(package)
    if package == FULL and tuple(map(int, trt.__version__.split(".")[:2])) < OLDEST:
        oldest = ".".join(map(str, OLDEST))
        raise UnavailableError(f"archc needs TensorRT {oldest} or later, and this is {trt.__version__}")
    return trt


def logger(trt: Any, severity: str) -> Any:
    """A logger that keeps messages of this severity and worse in `lines`, each with its severity's name."""
    least = int(getattr(trt.ILogger.Severity, severity))

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            super().__init__()
            self.lines: list[tuple[str, str]] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= least:
                self.lines.append((severity.name, message))

        def errors(self) -> str:
            return "; ".join(message.strip() for severity, message in self.lines if "ERROR" in severity)

    return Logger()
