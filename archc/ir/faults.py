"""Reporting an exception in a block or an operator at the line that its author wrote."""

import linecache
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from inspect import unwrap
from traceback import walk_tb
from typing import Any

from archc.errors import ArchcError

LIBRARIES = {"archc", "numpy", "torch", *sys.stdlib_module_names}  # whose lines are never an author's


class BlockError(ArchcError):
    """A fault in the Python of a block or of a package's operator."""

    def __init__(self, message: str, file: str, line: int) -> None:
        super().__init__(message, file, line)
        self.use = ""  # where the model uses the block

    @classmethod
    def of(cls, function: Callable[..., Any], message: str) -> "BlockError":
        """A fault of a whole function, such as a wrong result."""
        code = unwrap(function).__code__
        return cls(message, code.co_filename, code.co_firstlineno)

    def __str__(self) -> str:
        message, file, line = self.args
        margin = " " * len(str(line))
        lines = [message, f"{margin}--> {file}:{line}", f"{line} | {linecache.getline(file, line).strip()}"]
        return "\n".join(lines + [f"{margin} = {self.use}"] * bool(self.use))


class UsageError(TypeError):
    """A block asks for something that cannot be built. The message needs no type's name to explain it."""


@contextmanager
def blaming(kind: str = "", origin: str = "") -> Iterator[None]:
    """Turn an exception into a `BlockError`. `kind` and `origin` are the block's name and its line in the source."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        if not (fault := error if isinstance(error, BlockError) else _located(error)):
            raise
        if kind and not fault.use:
            fault.use = f"in `{kind}`" + f", declared at {origin}" * bool(origin)
        raise fault from error if fault is not error else error.__cause__


def blaming_form(node: Any) -> AbstractContextManager[None]:
    """For calling a form of a graph node's operator. Only a package's are its author's to mend."""
    return blaming(node.meta["place"].kind, node.meta["place"].origin) if node.target.external else nullcontext()


def _located(error: Exception) -> BlockError | None:
    """At the innermost line of the package that archc called or, if it called none, of archc's own blocks."""
    frames = [
        (frame.f_globals.get("__name__", ""), frame.f_code.co_filename, line)
        for frame, line in walk_tb(error.__traceback__)
    ]
    author = next((top for module, _, _ in frames if (top := module.partition(".")[0]) not in LIBRARIES), None)
    if not author and isinstance(error, ArchcError):
        return None
    own = [(file, line) for module, file, line in frames if f"{module}.".startswith(f"{author or 'archc.blocks'}.")]
    plain = isinstance(error, UsageError | ArchcError | AssertionError) and str(error)
    return BlockError(plain or f"{type(error).__name__}: {error}".removesuffix(": "), *own[-1]) if own else None
