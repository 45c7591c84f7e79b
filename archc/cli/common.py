"""Arguments that several subcommands take."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from archc.counts import parse_count


def _count(text: str) -> int:
    try:
        return parse_count(text)
    except ValueError:
        raise typer.BadParameter(f"`{text}` is not a count, such as 4096, 131_072 or 128K") from None


def counted(help: str) -> typer.models.OptionInfo:
    return typer.Option(parser=_count, metavar="N", help=help)


def complain(message: str) -> None:
    print(message if message.startswith("error") else f"error: {message}", file=sys.stderr)


_SOURCE = "A .arch file, a checkpoint folder, a config.json or a hub id."
SourceArgument = Annotated[str, typer.Argument(help=_SOURCE)]
SourceArguments = Annotated[list[str], typer.Argument(metavar="SOURCE...", help=_SOURCE)]
BundleArgument = Annotated[Path, typer.Argument(metavar="DIR", help="A bundle's folder.")]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="BLOCK.OPTION=VALUE", help="Change an option.")]
Threads = Annotated[int | None, typer.Option(min=1, help="CPU threads; by default, one for each core.")]
Device = Annotated[str | None, typer.Option(help="Where to run: cpu or cuda. By default, the target's own.")]
ChatTemplateFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A Jinja chat template, in place of the checkpoint's.")
]
