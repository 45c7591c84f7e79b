"""`archc import`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from archc.cli.common import Overrides, SourceArgument
from archc.errors import ArchcError


def import_(
    source: SourceArgument,
    output: Annotated[Path | None, Option("-o", "--output", help="A file to write; by default, print.")] = None,
    force: Annotated[bool, Option("--force", help="Replace the file if it holds something else.")] = False,
    set: Overrides = None,
) -> None:
    """Write a checkpoint's architecture as .arch text."""
    from archc.grammar import render
    from archc.sources import resolve

    resolved = resolve(source, set or ())
    text = render(resolved.model)
    for skipped in resolved.skipped:
        print(f"skipped: {skipped}", file=sys.stderr)
    for note in resolved.notes:
        print(f"note: {note}", file=sys.stderr)
    if output is None:
        print(text, end="")
    elif output.is_file() and output.read_bytes() not in (b"", text.encode()) and not force:
        raise ArchcError(f"{output} holds something else; choose another name, or replace it with --force")
    else:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(text, encoding="utf-8")
