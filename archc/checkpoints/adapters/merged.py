"""A checkpoint with an adapter, as the source of a model's weights."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from hashlib import sha256
from math import nan
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from archc.blocks.heads import Assistant
from archc.blocks.model import Model
from archc.checkpoints.adapters.factors import PlacedDelta
from archc.checkpoints.adapters.stacks import stacked_deltas
from archc.checkpoints.adapters.tensors import Adapter, Delta, TokenRows
from archc.checkpoints.config.importer import CONFIG, import_config
from archc.checkpoints.reader import Checkpoint, counted, refuse, weights_of
from archc.checkpoints.tensors.layouts import Layout
from archc.checkpoints.tensors.names import layouts
from archc.checkpoints.tensors.placed import Placed
from archc.checkpoints.tensors.stored import Stored
from archc.errors import ArchcError
from archc.ir.types import Weight
from archc.weights.branches import Branch
from archc.weights.quantize import Quantized
from archc.weights.recipes import Original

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
    delta: PlacedDelta | None = None
    magnitudes: Placed | None = None  # NaN for the rows that have none
    token_rows: TokenRows | None = None


@dataclass(frozen=True)
class _Base(Weight):
    """A weight before its delta, magnitudes and token rows: the checkpoint's, or the adapter's replacement for it."""


class Merged(Checkpoint):
    """`model` is the given one with the adapter's vocabulary, and untied if the adapter changes either end.

    The adapter's tensors are placed by the same rules as a checkpoint's, so it may spell a module in another way than
    its base does. `read` gives each weight with its change merged in float32, and `branch` gives the two apart.
    """

    apart = True  # False gives no branches, to describe a bundle that holds the merged weights

    def __init__(self, path: Path, model: Model, adapter: Path) -> None:
        if not (config := (path if path.is_dir() else path.parent) / CONFIG).is_file():
            raise ArchcError(f"an adapter needs a base with a {CONFIG}, and {path} has none")
        self.adapter, imported = Adapter(adapter), import_config(config)
        self._table, self._used = imported.names, set[Stored]()
        self._family = imported.family
        adapted = base = model
        if ends := self._ends(model):
            sizes = [end.shape[0] for end in ends if not isinstance(end, Delta | TokenRows)]
            adapted = replace(model, tied=False, vocab=sizes[0] if sizes else model.vocab)
            base = replace(model, tied=imported.model.tied, vocab=imported.model.vocab)
        super().__init__(path, base)

        self._originals = weights_of(self.model)
        self.model = replace(adapted, prediction_head=self.model.prediction_head)
        self._originals.setdefault(HEAD, self._originals[EMBEDDING])
        if isinstance(self.model.prediction_head, Assistant) and adapted.vocab != base.vocab:
            self.model = replace(adapted, prediction_head=None)
            self.skipped.append("the assistant, since the adapter changes the vocabulary")
        weights = weights_of(self.model)
        self._changes, self._replaced = self._all_changes(weights), dict[str, bool]()
        if base.tied and ends:
            self._follow_tie(weights)
        refuse(f"the adapter {adapter} does not fit the model", self._problems(weights))
        self.skipped += counted(self.adapter.skipped)
        if self.model.tied != model.tied:
            self.notes.append("the adapter changes the embedding or the head, so the two are no longer tied")

    def read(self, weight: Weight, start: int, stop: int) -> Tensor:
        change = self._changes.get(weight.name, _Change())
        rows = change.replacement.read(start, stop) if change.replacement else self._unadapted(weight, start, stop)
        if isinstance(weight, _Base):
            return rows
        if change.delta:
            rows = rows.float() + change.delta.read(start, stop)
        if change.magnitudes:
            rows = rows * _gains(rows, change.magnitudes.read(start, stop))
        if change.token_rows:
            rows = rows.float()
            for index, token in enumerate(change.token_rows.tokens):
                if start <= token < stop:
                    rows[token - start] = change.token_rows.rows(weight.shape[1], index, index + 1)[0]
        return rows

    def branch(self, weight: Weight) -> Branch | None:
        if not self.apart or isinstance(weight, _Base) or not (change := self._changes.get(weight.name)):
            return None
        base = _Base(**asdict(weight))
        if change.delta and len(weight.shape) > 1:
            gains = partial(self._row_gains, base) if change.magnitudes else None
            return Branch(base, change.delta.rank, change.delta.factors, gains)
        if change.token_rows and len(change.token_rows.tokens) < weight.shape[1]:
            return Branch(base, len(change.token_rows.tokens), self._token_factors(base, change.token_rows))
        return None

    def is_replaced(self, weight: Weight) -> bool:
        """PEFT also saves embeddings that it has not trained, and those replace nothing."""
        if not self.apart or not (change := self._changes.get(weight.name)):
            return False
        if change.token_rows and not isinstance(weight, _Base):
            return len(change.token_rows.tokens) >= weight.shape[1]  # their branch would be larger than the table
        if change.replacement and weight.name not in self._replaced:
            self._replaced[weight.name] = not self._is_a_copy(weight, change.replacement)
        return self._replaced.get(weight.name, False)

    def format(self, weight: Weight) -> str | None:
        changed = self.is_replaced(weight) if isinstance(weight, _Base) else weight.name in self._changes
        # A bundle of merged weights never kept the head of a tied base in the embedding's format.
        if changed or not (self.apart or weight.name in self._placed):
            return None
        return super().format(self._originals[weight.name])

    def order(self, weight: Weight) -> Tensor | None:
        return super().order(self._originals[weight.name]) if self.format(weight) else None

    def read_quantized(self, weight: Weight, start: int, stop: int) -> Quantized:
        return super().read_quantized(self._originals[weight.name], start, stop)

    def fingerprint(self) -> str:
        return sha256((super().fingerprint() + self.adapter.fingerprint()).encode()).hexdigest()

    def with_and_without(self) -> tuple["Merged", "Merged"]:
        """The same model with the adapter kept apart, and with no more of it than the tables that it has resized."""
        adapted, plain = copy(self), copy(self)
        adapted.apart = plain.apart = True
        plain._changes = {
            name: _Change(change.replacement)
            for name, change in self._changes.items()
            if change.replacement and change.replacement.shape != self._originals[name].shape
        }
        return adapted, plain

    def _unadapted(self, weight: Weight, start: int, stop: int) -> Tensor:
        return super().read(self._originals[weight.name], start, stop)

    def _is_a_copy(self, weight: Weight, replacement: Placed) -> bool:
        size, step = weight.shape[0], Original.of(weight).piece_rows()
        ranges = ((start, min(start + step, size)) for start in range(0, size, step))
        same = (torch.equal(replacement.read(*rows).float(), self._unadapted(weight, *rows).float()) for rows in ranges)
        return weight.shape == self._originals[weight.name].shape and all(same)

    def _row_gains(self, base: _Base, start: int, stop: int) -> Tensor:
        change = self._changes[base.name]
        assert change.delta and change.magnitudes
        rows = self.read(base, start, stop).float() + change.delta.read(start, stop)
        return _gains(rows, change.magnitudes.read(start, stop))[..., 0]

    def _token_factors(self, base: _Base, rows: TokenRows) -> Callable[[int, int], tuple[Tensor, Tensor]]:
        """The left factor picks out each token, and the right one has the difference between its two rows."""

        @cache
        def differences() -> Tensor:
            old = torch.cat([self.read(base, token, token + 1) for token in rows.tokens])
            return rows.rows(base.shape[1], 0, len(rows.tokens)).float() - old.float()

        def factors(start: int, stop: int) -> tuple[Tensor, Tensor]:
            return (torch.arange(start, stop)[:, None] == torch.tensor(rows.tokens)).float(), differences()

        return factors

    def _ends(self, model: Model) -> list[Stored]:
        """The adapter's tensors for the embedding and the head."""
        ends = (Weight(name, (model.vocab, model.width), "head") for name in ENDS)
        names = [layout.runs[0].tensor for weight in ends for layout in layouts(weight, model, self._table)]
        tables = self.adapter.copies, self.adapter.saved, self.adapter.deltas, self.adapter.token_rows
        return [table[name] for table in tables for name in names if name in table and len(table[name].shape) == 2]

    def _all_changes(self, weights: dict[str, Weight]) -> dict[str, _Change]:
        adapter, changes = self.adapter, {}
        for weight in weights.values():
            if adapter.stacks and weight.name.endswith("experts.down") and weight.name[:-4] + "gate" in weights:
                for layout in layouts(weight, self.model, self._table):
                    if (owner := layout.runs[0].tensor.rpartition(".")[0]) in adapter.stacks:
                        adapter.deltas |= stacked_deltas(adapter, owner, weight.shape, self._family)
        replacements = adapter.saved | adapter.copies
        self._used |= {adapter.saved[name] for name in adapter.saved.keys() & adapter.copies.keys()}
        for name, weight in weights.items():
            change = _Change(self._replacement(weight, replacements), *self._delta(weight), self._token_rows(weight))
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
            wrong = [(tensor, runs[name]) for name, tensor in tensors.items() if tensor.shape != runs[name]]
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

    def _delta(self, weight: Weight) -> tuple[PlacedDelta | None, Placed | None]:
        """A weight may be several tensors, such as experts, of which only some are adapted."""
        if not (found := self._found(weight, self.adapter.deltas)):
            return None, None
        layout, deltas = found
        lengths = {name: self.adapter.magnitudes[name] for name in deltas if name in self.adapter.magnitudes}
        for name, length in lengths.items():
            if length.shape != deltas[name].shape[:1] or layout.columns or layout.transposed:
                self.adapter.problems.append(f"`{length.entry.name}` is not one length for each row of `{weight.name}`")

        def filled(tensors: Mapping[str, Stored], otherwise: float) -> dict[str, Stored]:
            absent = _Repeated(next(iter(deltas.values())).entry, otherwise)
            return {run.tensor: tensors.get(run.tensor, absent) for run in layout.runs}

        repeated = {name: _Repeated(length.entry) for name, length in lengths.items()}
        magnitudes = Placed(weight, layout, filled(repeated, nan)) if lengths else None
        return PlacedDelta(weight, layout, filled(deltas, 0.0)), magnitudes

    def _token_rows(self, weight: Weight) -> TokenRows | None:
        table = self.adapter.token_rows
        for layout in layouts(weight, self.model, self._table) if table and weight.name in ENDS else ():
            if rows := table.get(layout.runs[0].tensor):
                self._used.add(rows)
                if rows.shape[1] != weight.shape[1] or max(rows.tokens) >= weight.shape[0]:
                    self.adapter.problems.append(
                        f"`{rows.entry.name}` has rows of {rows.shape[1]} for tokens up to {max(rows.tokens):,}, "
                        f"but `{weight.name}` is {list(weight.shape)}"
                    )
                return rows
        return None

    def _follow_tie(self, weights: dict[str, Weight]) -> None:
        """In a tied base, a saved table is both ends'. Copies and deltas are one end's, unless the ties were kept.

        The head follows the embedding's token rows, unless it has its own.
        """
        for name, other in (ENDS, ENDS[::-1]):
            own, theirs = self._changes.get(name, _Change()), self._changes.get(other, _Change())
            if not self.adapter.config.keeps_ties:
                theirs = _Change(self._replacement(weights[other], self.adapter.saved))
            change = replace(own, replacement=own.replacement or theirs.replacement, delta=own.delta or theirs.delta)
            if name == HEAD and not own.token_rows:
                change = replace(change, token_rows=self._changes.get(EMBEDDING, _Change()).token_rows)
            if change != _Change():
                self._changes[name] = change

    def _problems(self, weights: dict[str, Weight]) -> list[str]:
        adapter = self.adapter
        tables = adapter.deltas, adapter.saved, adapter.copies, adapter.token_rows
        unused = [tensor.entry for table in tables for tensor in table.values() if tensor not in self._used]
        doubled = [name for name, change in self._changes.items() if change.delta and change.token_rows]
        unused += [a for factors in adapter.stacks.values() for _, a, _ in factors]
        resized = [name for name, weight in weights.items() if weight.shape != self._originals[name].shape]
        lacking = [name for name in resized if not self._changes.get(name, _Change()).replacement]
        return [
            *dict.fromkeys(adapter.problems),
            *(f"`{entry.name}` is not for any part of the model" for entry in unused),
            *(f"`{name}` has both factors and `trainable_token_indices`" for name in doubled),
            *(f"it has a vocabulary of {self.model.vocab:,}, but no `{name}` of that size" for name in lacking),
            *["it has no tensors for the text model"] * (not adapter.problems and not unused and not self._changes),
        ]


def _gains(rows: Tensor, magnitudes: Tensor) -> Tensor:
    """[..., 1]: what DoRA multiplies each row by to give it its saved length."""
    lengths = magnitudes[..., :1]
    return (lengths / rows.norm(dim=-1, keepdim=True)).where(~lengths.isnan(), 1.0)


def _oriented(tensor: S, layout: Layout) -> S:
    """The delta of a stack is made in whichever orientation the family's rule reads."""
    if isinstance(tensor, Delta) and tensor.stack and layout.transposed:
        return replace(tensor, transposed=not tensor.transposed)
    return tensor
