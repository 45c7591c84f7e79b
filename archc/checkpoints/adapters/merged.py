"""A checkpoint with an adapter, as the source of a model's weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from hashlib import sha256
from math import nan
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from archc.blocks.model import Model
from archc.checkpoints.adapters.stacks import stacked_deltas
from archc.checkpoints.adapters.tensors import Adapter, Delta
from archc.checkpoints.config.importer import CONFIG, import_config
from archc.checkpoints.reader import Checkpoint, counted, refuse, weights_of
from archc.checkpoints.tensors.layouts import Layout
from archc.checkpoints.tensors.names import COMMON, layouts
from archc.checkpoints.tensors.placed import Placed
from archc.checkpoints.tensors.stored import Stored
from archc.errors import ArchcError
from archc.ir.types import Weight

EMBEDDING, HEAD = ENDS = "embedding", "final.head"
S = TypeVar("S", bound=Stored)


@dataclass(frozen=True)
class _Repeated(Stored):
    """Stands in for a matrix whose rows each repeat one number: `value`, or else an element of `entry`."""

    value: float | None = None

    def rows(self, width: int, start: int, stop: int, columns: range | None = None) -> Tensor:
        column = super().rows(1, start, stop) if self.value is None else torch.full((stop - start, 1), self.value)
        return column.float().expand(-1, len(columns or range(width)))


@dataclass(frozen=True)
class _Change:
    """What an adapter does to one weight."""

    replacement: Placed | None = None
    delta: Placed | None = None
    magnitudes: Placed | None = None  # NaN for the rows that have none


class Merged(Checkpoint):
    """`model` is the given one with the adapter's vocabulary, and untied if the adapter changes either end.

    The adapter's tensors are placed by the same rules as a checkpoint's, so it may spell a module in another way than
    its base does.
    """

    def __init__(self, path: Path, model: Model, adapter: Path) -> None:
        if not (config := (path if path.is_dir() else path.parent) / CONFIG).is_file():
            raise ArchcError(f"an adapter needs a base with a {CONFIG}, and {path} has none")
        self.adapter, imported = Adapter(adapter), import_config(config)
        self._table, self._used = COMMON | imported.family.names, set[Stored]()
        adapted = base = model
        if ends := self._ends(model):
            sizes = [it.shape[0] for it in ends if not isinstance(it, Delta)]
            adapted = replace(model, tied=False, vocab=sizes[0] if sizes else model.vocab)
            base = replace(model, tied=imported.model.tied, vocab=imported.model.vocab)
        super().__init__(path, base)

        self.model = adapted
        self._originals = weights_of(base)
        self._originals.setdefault(HEAD, self._originals[EMBEDDING])
        weights = weights_of(self.model)
        self._changes = self._all_changes(weights)
        if base.tied and ends:
            self._follow_tie(weights)
        refuse(f"the adapter {adapter} does not fit the model", self._problems(weights))
        self.skipped += counted(self.adapter.skipped)
        if self.model.tied != model.tied:
            self.notes.append("the adapter changes the embedding or the head, so the two are no longer tied")
        if any(self._placed[self._originals[name].name].coded for name in self._changes):
            self.notes.append("the quantised matrices that the adapter changes are dequantised; --quantize rounds them")

    def read(self, weight: Weight, start: int, stop: int) -> Tensor:
        change = self._changes.get(weight.name, _Change())
        if change.replacement:
            rows = change.replacement.read(start, stop)
        else:
            rows = super().read(self._originals[weight.name], start, stop)
        if change.delta:
            rows = rows.float() + change.delta.read(start, stop)
        if change.magnitudes:
            lengths = change.magnitudes.read(start, stop)
            rows = rows.where(lengths.isnan(), rows * (lengths / rows.norm(dim=-1, keepdim=True)))
        return rows

    def format(self, weight: Weight) -> str | None:
        return None if weight.name in self._changes or weight.name not in self._placed else super().format(weight)

    def order(self, weight: Weight) -> Tensor | None:
        return super().order(weight) if self.format(weight) else None

    def fingerprint(self) -> str:
        return sha256((super().fingerprint() + self.adapter.fingerprint()).encode()).hexdigest()

    def _ends(self, model: Model) -> list[Stored]:
        """The adapter's tensors for the embedding and the head."""
        ends = (Weight(name, (model.vocab, model.width), "head") for name in ENDS)
        names = [layout.runs[0].tensor for weight in ends for layout in layouts(weight, model, self._table)]
        tables = self.adapter.copies, self.adapter.saved, self.adapter.deltas
        return [table[name] for table in tables for name in names if name in table and len(table[name].shape) == 2]

    def _all_changes(self, weights: dict[str, Weight]) -> dict[str, _Change]:
        adapter, changes = self.adapter, {}
        for weight in weights.values():
            if adapter.stacks and weight.name.endswith("experts.down") and weight.name[:-4] + "gate" in weights:
                for layout in layouts(weight, self.model, self._table):
                    if (owner := layout.runs[0].tensor.rpartition(".")[0]) in adapter.stacks:
                        adapter.deltas |= stacked_deltas(adapter, owner, weight.shape)
        replacements = adapter.saved | adapter.copies
        self._used |= {adapter.saved[name] for name in adapter.saved.keys() & adapter.copies.keys()}
        for name, weight in weights.items():
            change = _Change(self._replacement(weight, replacements), *self._delta(weight))
            if change != _Change():
                changes[name] = change
        return changes

    def _found(self, weight: Weight, table: Mapping[str, S]) -> tuple[Layout, dict[str, S]] | None:
        """The first layout of the weight that some tensors of the table fit, and those tensors."""
        misfits = []
        for layout in layouts(weight, self.model, self._table) if table else ():
            runs = {run.tensor: run.shape for run in layout.runs if run.tensor in table}
            tensors = {name: _oriented(table[name], layout) for name in runs}
            self._used.update(table[name] for name in runs)
            wrong = [(it, runs[name]) for name, it in tensors.items() if it.shape != runs[name]]
            if tensors and not wrong:
                return layout, tensors
            misfits += wrong
        for tensor, shape in misfits[:1]:
            self.adapter.problems.append(
                f"`{tensor.entry.name}` is for a tensor of shape {list(tensor.shape)}, but the model has {list(shape)}"
            )
        return None

    def _replacement(self, weight: Weight, table: Mapping[str, Stored]) -> Placed | None:
        if not (found := self._found(weight, table)):
            return None
        layout, tensors = found
        if missing := [run.tensor for run in layout.runs if run.tensor not in tensors]:
            self.adapter.problems.append(f"it replaces only part of `{weight.name}`, and lacks `{missing[0]}`")
            return None
        return Placed(weight, layout, tensors)

    def _delta(self, weight: Weight) -> tuple[Placed | None, Placed | None]:
        """A weight may be several tensors, such as experts, of which only some are adapted."""
        if not (found := self._found(weight, self.adapter.deltas)):
            return None, None
        layout, deltas = found
        lengths = {name: self.adapter.magnitudes[name] for name in deltas if name in self.adapter.magnitudes}
        for name, it in lengths.items():
            if it.shape != deltas[name].shape[:1] or layout.columns or layout.transposed:
                self.adapter.problems.append(f"`{it.entry.name}` is not one length for each row of `{weight.name}`")

        def placed(tensors: Mapping[str, Stored], otherwise: float) -> Placed:
            absent = _Repeated(next(iter(deltas.values())).entry, otherwise)
            return Placed(weight, layout, {run.tensor: tensors.get(run.tensor, absent) for run in layout.runs})

        repeated = {name: _Repeated(it.entry) for name, it in lengths.items()}
        return placed(deltas, 0.0), placed(repeated, nan) if lengths else None

    def _follow_tie(self, weights: dict[str, Weight]) -> None:
        """In a tied base, a saved table is both ends'. Copies and deltas are one end's, unless the ties were kept."""
        for name, other in (ENDS, ENDS[::-1]):
            own, theirs = self._changes.get(name, _Change()), self._changes.get(other, _Change())
            if not self.adapter.config.keeps_ties:
                theirs = _Change(self._replacement(weights[other], self.adapter.saved))
            change = replace(own, replacement=own.replacement or theirs.replacement, delta=own.delta or theirs.delta)
            if change != _Change():
                self._changes[name] = change

    def _problems(self, weights: dict[str, Weight]) -> list[str]:
        adapter = self.adapter
        tensors = [it for table in (adapter.deltas, adapter.saved, adapter.copies) for it in table.values()]
        unused = [it.entry for it in tensors if it not in self._used]
        unused += [a for factors in adapter.stacks.values() for _, a, _ in factors]
        resized = [name for name, it in weights.items() if it.shape != self._originals[name].shape]
        lacking = [name for name in resized if not self._changes.get(name, _Change()).replacement]
        return [
            *dict.fromkeys(adapter.problems),
            *(f"`{entry.name}` is not for any part of the model" for entry in unused),
            *(f"it has a vocabulary of {self.model.vocab:,}, but no `{name}` of that size" for name in lacking),
            *["it has no tensors for the text model"] * (not adapter.problems and not unused and not self._changes),
        ]


def _oriented(tensor: S, layout: Layout) -> S:
    """The delta of a stack is made in whichever orientation the family's rule reads."""
    if isinstance(tensor, Delta) and tensor.stack and layout.transposed:
        return replace(tensor, transposed=not tensor.transposed)
    return tensor
