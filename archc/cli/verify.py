"""`archc verify`."""

import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import archc
from archc.cli.common import Command, Device, counted
from archc.errors import ArchcError, MismatchError
from archc.verification.report.files import write_report, write_unfinished


class VerifyCommand(Command):
    """Bad usage must not leave the files of an earlier run that passed, so they are replaced even then."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = list(args)
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            if getattr(error, "exit_code", 0):
                ctx.ignore_unknown_options = ctx.resilient_parsing = True
                values = self.make_parser(ctx).parse_args(given)[0]
                junit, report = (
                    Path(it) if isinstance(it := values.get(key), str) else None for key in ("junit", "report")
                )
                with suppress(ArchcError, OSError):
                    write_unfinished(junit, report, "archc verify", str(error))
            raise


def verify(
    path: Annotated[Path, Argument(metavar="PATH", help="A bundle, or another tool's graph, engine or folder.")],
    weights: Annotated[str | None, Option(help="Where the bundle's checkpoint is now: a folder or a hub id.")] = None,
    adapter: Annotated[str | None, Option(help="Where the bundle's adapter is now: a folder or a hub id.")] = None,
    source: Annotated[str | None, Option(help="The checkpoint that another tool exported.")] = None,
    against: Annotated[
        str | None, Option(metavar="OTHER", help="Another bundle or export to compare with, or `transformers`.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Run only the bounded check that a build runs.")] = False,
    case: Annotated[list[str] | None, Option(metavar="NAME", help="Run only this case. May be repeated.")] = None,
    tokens: Annotated[int | None, counted("Tokens to feed in each of the long cases.")] = None,
    text: Annotated[Path | None, Option(metavar="FILE", help="Measure perplexity and KL on this text.")] = None,
    max_kl: Annotated[float | None, Option(metavar="X", help="Fail if the KL from the model is over this.")] = None,
    seed: Annotated[int, Option(help="Draw other prompts.")] = 0,
    device: Device = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON document.")] = False,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write JUnit XML.")] = None,
    report: Annotated[Path | None, Option(metavar="FILE", help="Write one self-contained HTML page.")] = None,
) -> None:
    """Compare a bundle or an export with its model, or with another. Exits with 1 if they differ."""
    from archc.cli.display import Display

    write_unfinished(junit, report, str(path), "the verification did not finish")  # stays so if it is killed
    try:
        with redirect_stdout(sys.stderr), Display() as progress:
            result = archc.verify(
                path,
                weights=weights,
                adapter=adapter,
                source=source,
                against=against,
                quick=quick,
                cases=case or (),
                tokens=tokens,
                text=text,
                max_kl=max_kl,
                seed=seed,
                device=device,
                status=progress.status,
            )
    except Exception as error:
        write_unfinished(junit, report, str(path), str(error) or type(error).__name__)
        raise
    write_report(junit, report, result)
    print(result.json() if as_json else result.summary())
    if not result.passed:
        raise Exit(MismatchError.exit_status)
