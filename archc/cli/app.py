"""The subcommands, and the exit status and message for each way that they can fail."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from typing import Annotated, NoReturn

import typer

from archc.cli.bench import bench
from archc.cli.build import build
from archc.cli.check import check
from archc.cli.common import complain
from archc.cli.cost import cost
from archc.cli.import_ import import_
from archc.cli.run import run
from archc.cli.serve import serve
from archc.cli.verify import VerifyCommand, verify
from archc.errors import ArchcError, UnavailableError, describe, not_installed
from archc.version import __version__

INTERRUPTED = 130

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for _command in (check, import_, cost, build, verify, run, serve, bench):
    app.command(_command.__name__.rstrip("_"), cls=VerifyCommand if _command is verify else None)(_command)


def _version(asked: bool) -> None:
    if asked:
        print("archc", __version__)
        raise typer.Exit


@app.callback()
def _archc(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Compile LLM architectures to verified ONNX graphs and TensorRT engines."""


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, TextIOWrapper):  # a path or a model's text may not fit its encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _interruptible():
            app(arguments, prog_name="archc")
    except KeyboardInterrupt:
        _fail("interrupted", INTERRUPTED)
    except ArchcError as error:
        _fail(str(error), error.exit_status)
    except OSError as error:
        _fail(describe(error), ArchcError.exit_status)
    except MemoryError:
        _fail("out of memory; try a smaller --max-context or batch", UnavailableError.exit_status)
    except ModuleNotFoundError as error:
        _fail(str(not_installed(error)), UnavailableError.exit_status)


@contextmanager
def _interruptible() -> Iterator[None]:
    """After Ctrl-C, any exception is a KeyboardInterrupt: typer and half-imported libraries make others of it."""
    pressed = False

    def interrupt(*_: object) -> NoReturn:
        nonlocal pressed
        pressed = True
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if pressed:
            raise KeyboardInterrupt


def _fail(message: str, status: int) -> NoReturn:
    complain(message)
    sys.exit(status)
