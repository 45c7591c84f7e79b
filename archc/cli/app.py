"""The subcommands, and the exit status and message for each way that they can fail."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from typing import Annotated, NoReturn

import typer

from archc.cli.bench import bench
from archc.cli.common import Command, complain
from archc.cli.run import run
from archc.cli.serve import serve
from archc.errors import ArchcError, LostRankError, UnavailableError, describe
from archc.install import compiler_module, has_compiler, no_compiler, not_installed
from archc.version import __version__

INTERRUPTED = 130
COMPILER_COMMANDS = ("check", "import_", "cost", "build", "verify")  # each is a module here, and its function

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _add_compiler_command(name: str) -> None:
    """Without the compiler, the command takes any arguments and says what it lacks."""
    command = name.rstrip("_")
    if has_compiler():
        module = compiler_module(f"archc.cli.{name}", f"`archc {command}`")
        app.command(command, cls=module.VerifyCommand if name == "verify" else Command)(getattr(module, name))
        return

    def refuse() -> None:
        """Needs the compiler, which this install lacks."""
        raise no_compiler(f"`archc {command}`")

    app.command(command, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(refuse)


for _name in COMPILER_COMMANDS:
    _add_compiler_command(_name)
for _command in (run, serve, bench):
    app.command(cls=Command)(_command)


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
    except LostRankError as error:
        sys.exit(error.exit_status)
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
