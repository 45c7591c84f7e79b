"""What the subcommands share: how their flags are parsed, and the arguments that several take."""

import sys
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from archc.counts import parse_count


class Command(TyperCommand):
    """Refuses a second value for a flag that takes one, where typer would keep the last and drop the others."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = Counter(self.make_parser(ctx).parse_args(list(args))[2])
        for option, times in given.items():
            if times > 1 and isinstance(option, TyperOption) and not option.multiple:
                if not option.is_flag:
                    ctx.fail(f"{max(option.opts, key=len)} takes one value, but is given {times} times")
                if option.secondary_opts:
                    ctx.fail(f"give only one of {option.opts[0]} and {option.secondary_opts[0]}, and only once")
        return super().parse_args(ctx, args)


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
