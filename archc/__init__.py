"""A compiler from LLM architectures to verified ONNX graphs and TensorRT engines."""

from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

from archc.errors import ArchcError, MismatchError, UnavailableError
from archc.install import has_compiler, no_compiler

if TYPE_CHECKING:
    from archc.compiler.build import build
    from archc.compiler.eager_module import module
    from archc.runtime.loading import load
    from archc.verification.subjects import verify

__all__ = ["ArchcError", "MismatchError", "UnavailableError", "build", "load", "module", "verify"]

# Imported on first use, so that running a bundle needs none of the compiler's dependencies.
_HOMES = {
    "build": "archc.compiler.build",
    "load": "archc.runtime.loading",
    "module": "archc.compiler.eager_module",
    "verify": "archc.verification.subjects",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'archc' has no attribute '{name}'")
    if name == "load" or has_compiler():
        return getattr(import_module(_HOMES[name]), name)

    def refuse(*_arguments: Any, **_options: Any) -> NoReturn:
        raise no_compiler(f"`archc.{name}`")

    return refuse
