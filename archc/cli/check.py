"""`archc check`."""

from collections.abc import Sequence
from pathlib import Path

from typer import Exit

from archc.cli.common import Overrides, SourceArguments, complain
from archc.errors import ArchcError


def check(sources: SourceArguments, set: Overrides = None) -> None:
    """Report every fault in each source, without building. A checkpoint folder's tensors are checked too."""
    status = 0
    for source in sources:
        try:
            print(f"{source}: ok, {_describe(source, set or ())}", flush=True)
        except ArchcError as error:
            complain(str(error))
            status = max(status, error.exit_status)
    if status:
        raise Exit(status)


def _describe(source: str, overrides: Sequence[str]) -> str:
    from archc.cost import Ledger
    from archc.cost.units import in_parameters
    from archc.options import Options
    from archc.sources import resolve

    resolved = resolve(source, overrides)
    model, skipped = resolved.model, resolved.skipped
    facts = [f"{len(model.layers)} layers", f"{in_parameters(Ledger(model, Options()).total().parameters)} parameters"]
    if any(Path(source).glob("*.safetensors*")):
        from archc.checkpoints.reader import Checkpoint

        skipped = Checkpoint(Path(source), model).skipped
        facts.append("every tensor in place")
    remarks = [*(f"skipped: {part}" for part in skipped), *(f"note: {note}" for note in resolved.notes)]
    return "\n  ".join([", ".join(facts), *remarks])
