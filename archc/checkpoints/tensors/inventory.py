"""A checkpoint's tensors as a ledger: each is claimed for a weight, skipped for a reason, or reported."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import count, takewhile
from math import prod

from archc.checkpoints.quantized.companions import holds_codes, open_coded
from archc.checkpoints.quantized.schemes import FP8_BLOCKS, TENSOR, Quantization, Scheme
from archc.checkpoints.tensors.layouts import Layout, Run
from archc.checkpoints.tensors.shards import Entry
from archc.checkpoints.tensors.stored import FLOATS, INTEGERS, Stored
from archc.errors import ArchcError
from archc.ir.types import Shape

WRAPPING = re.compile(r"^(?:(?:model|language_model|backbone|transformer|llm)\.)*")
ONE_SCALE = Quantization({Scheme("fp8", TENSOR)})  # of all an n-gram table's shards, whatever the config declares
ENGRAM_ROWS = Quantization({FP8_BLOCKS._replace(block=(1, 32))})  # where the config declares the matrices' blocks


def bare(name: str) -> str:
    """A name without the modules that wrap the text model, or the mark of packed storage."""
    return re.sub(r"\.qweight$", ".weight", WRAPPING.sub("", name).removesuffix("_packed"))


class Inventory:
    """Takes bare names, and reports the checkpoint's own."""

    def __init__(self, entries: dict[str, Entry], quantization: Quantization) -> None:
        self.quantization = quantization
        self.unclaimed = dict(entries)
        self.claimed: dict[str, Stored] = {}
        self.skipped: Counter[str] = Counter()
        self.problems: dict[str, None] = {}  # an ordered set
        self.notes: list[str] = []
        self._entries = {bare(name): entry for name, entry in entries.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def report(self, problem: str) -> None:
        self.problems[problem] = None

    def choose(self, layouts: Iterable[Layout]) -> Layout | None:
        """The first layout with a tensor here, or else the one whose name comes nearest to being here."""
        absent = []
        for layout in layouts:
            if layout.only_if and not self._has(*layout.only_if):
                continue
            if layout.sharded:
                layout = self._in_shards(layout)
            if any(run.tensor in self for run in layout.runs):
                return layout
            absent.append(layout)
        return max(absent, key=lambda layout: self._likeness(layout.runs[0].tensor), default=None)

    def claim(self, name: str, shape: Shape | None, *, ids: bool = False) -> Stored | None:
        """The tensor, if it is here with this shape (None is any) and a type that suits."""
        if not (stored := self.claimed.get(name) or self._open(name, shape, ids)):
            return None
        if shape is not None and stored.shape != shape:
            self.report(f"`{stored.entry.name}` has shape {list(stored.shape)}, but the model needs {list(shape)}")
            return None
        self.claimed[name] = stored
        return stored

    def skip(self, pattern: str, reason: str) -> None:
        """Set aside the unclaimed tensors whose bare names start with this regular expression."""
        matches = re.compile(WRAPPING.pattern + f"(?:{pattern})").match
        for name in [name for name in self.unclaimed if matches(name)]:
            del self.unclaimed[name]
            self.skipped[reason] += 1

    def _in_shards(self, layout: Layout) -> Layout:
        """A run for each shard, of however many rows it has."""
        (whole,) = layout.runs
        numbered = (whole.tensor.replace("#", str(number)) for number in count())
        heights = {name: prod(self._entries[name].shape[:1]) for name in takewhile(self.__contains__, numbered)}
        if heights and (total := sum(heights.values())) != whole.rows:
            name = self._wrapping + whole.tensor
            self.report(
                f"`{name}` has {total:,} rows in shards 0 to {len(heights) - 1}, but the model needs {whole.rows:,}"
            )
        runs = tuple(Run(name, (rows, *whole.shape[1:]), 0, rows) for name, rows in heights.items() if rows)
        return replace(layout, runs=runs or layout.runs)

    def _has(self, name: str, shape: Shape) -> bool:
        return name in self and self._entries[name].shape == shape

    def _take(self, name: str) -> Entry | None:
        if not (entry := self._entries.get(name)):
            self.report(f"`{'' if name.endswith('head.weight') else self._wrapping}{name}` is missing")
            return None
        self.unclaimed.pop(entry.name, None)
        return entry

    def _take_any(self, names: Iterable[str]) -> Entry | None:
        return next((self._take(name) for name in names if name in self), None)

    def _open(self, name: str, shape: Shape | None, ids: bool) -> Stored | None:
        if not (entry := self._take(name)):
            return None
        if entry.dtype in (INTEGERS if ids else FLOATS):
            return Stored(entry)
        if ids or shape is None or len(shape) < 2 or not holds_codes(entry):
            self.report(f"`{entry.name}` is stored as {entry.dtype}, which archc does not read for this weight")
            return None
        try:
            if (table := re.sub(r"\.shard_\d+\.", ".", name)).endswith(
                "ngram_embedding.weight"
            ) and f"{table}_scale" in self:
                return open_coded(table, entry, shape, ONE_SCALE, self._take_any)
            declared = ENGRAM_ROWS if name.endswith("engram.embed.weight") else self.quantization
            return open_coded(name, entry, shape, declared, self._take_any)
        except ArchcError as error:
            self.report(str(error))
            return None

    @cached_property
    def _wrapping(self) -> str:
        layers = (entry.name for name, entry in self._entries.items() if name.startswith("layers."))
        return next(layers, "").partition("layers.")[0]

    @cached_property
    def _habits(self) -> set[str]:
        return {stem for name in {re.sub(r"\d+\.", "", name) for name in self._entries} for stem in _stems(name)}

    def _likeness(self, name: str) -> int:
        """How much of a name some tensor shares, in any layer or expert."""
        return sum(stem in self._habits for stem in _stems(re.sub(r"\d+\.", "", name)))


def _stems(name: str) -> list[str]:
    words = name.split(".")
    return [".".join(words[: count + 1]) for count in range(len(words))]
