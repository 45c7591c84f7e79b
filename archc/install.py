"""Which of archc's two installs this is: the whole of it, or the runtime alone, which packaging/runtime builds."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from archc.errors import UnavailableError


def has_compiler() -> bool:
    return find_spec("archc.targets") is not None


def no_compiler(needed_by: str) -> UnavailableError:
    return UnavailableError(
        f"{needed_by} needs the compiler, and this install of archc only runs bundles; "
        "run `pip install .` in a clone of archc, best in an environment of its own"
    )


def compiler_module(name: str, needed_by: str) -> ModuleType:
    """A module of the compiler. The runtime's files reach one in no other way, since their install may lack it."""
    if not has_compiler():
        raise no_compiler(needed_by)
    return import_module(name)


def how_to_install(extra: str | None = None) -> str:
    """Advice that keeps this install of the kind that it is."""
    folder = "." if has_compiler() else "./packaging/runtime"
    requirement = f'"{folder}[{extra}]"' if extra else folder
    return f"run `pip install {requirement}` in a clone of archc"


def not_installed(error: ModuleNotFoundError, extra: str | None = None) -> UnavailableError:
    return UnavailableError(f"the package `{error.name}` is not installed; {how_to_install(extra)}")
