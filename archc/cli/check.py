"""`archc check`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from typer import Exit

from archc.cli.common import Overrides, SourceArguments, complain
from archc.errors import ArchcError

if TYPE_CHECKING:
    from archc.blocks.model import Model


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
    model, skipped, notes, weights = resolved.model, resolved.skipped, resolved.notes, resolved.weights
    checked = []
    if weights and Path(source).exists() and any(weights.base.folder.glob("*.safetensors*")):
        checkpoint = weights.open(model)
        model, skipped, notes = checkpoint.model, checkpoint.skipped, [*notes, *checkpoint.notes]
        checked.append("every tensor in place")
    facts = [f"{len(model.layers)} layers", f"{in_parameters(Ledger(model, Options()).total().parameters)} parameters"]
    _rehearse(model)
    facts += [f"an adapter for {weights.base.name}"] if weights and weights.adapter else []
    remarks = [*(f"skipped: {part}" for part in skipped), *(f"note: {note}" for note in notes)]
    return "\n  ".join([", ".join(facts + checked), *remarks])


def _rehearse(model: "Model") -> None:
    """Meet the faults that a build would find in the code of installed packages."""
    from archc.grammar.registry import registry

    if registry().used_by(model):
        from archc.compiler.rehearsal import try_miniature

        try_miniature(model)
