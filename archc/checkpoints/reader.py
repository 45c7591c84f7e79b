"""A checkpoint as the source of a model's weights."""

from collections.abc import Mapping
from dataclasses import replace
from hashlib import sha256
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from archc.blocks.heads import Assistant
from archc.blocks.model import PREDICTION, Model
from archc.checkpoints.config.importer import ASSISTANT, import_config
from archc.checkpoints.quantized.schemes import Quantization
from archc.checkpoints.tensors import shards
from archc.checkpoints.tensors.buffers import account_for_the_rest
from archc.checkpoints.tensors.conversions import refuse_shifted_norms
from archc.checkpoints.tensors.inventory import Inventory, bare
from archc.checkpoints.tensors.layouts import Layout, Names, Site, verbatim
from archc.checkpoints.tensors.names import COMMON, layouts
from archc.checkpoints.tensors.placed import Placed
from archc.checkpoints.tensors.stored import FLOATS
from archc.errors import ArchcError
from archc.ir.builder import Recorder
from archc.ir.types import Weight
from archc.options import Options
from archc.weights.quantize import Quantized
from archc.weights.recipes import PIECE
from archc.weights.source import Source

MOST_PROBLEMS = 12  # that an error lists


def weights_of(model: Model) -> dict[str, Weight]:
    """With those of its prediction head."""
    parts = filter(None, (model.predictor, model))
    return {weight.name: weight for part in parts for weight in part.lower(Recorder(), Options())[0].weights}


def refuse(heading: str, problems: list[str]) -> None:
    """Raise if there are any problems."""
    if len(problems) > MOST_PROBLEMS:
        problems[MOST_PROBLEMS - 2 : -2] = [f"... and {len(problems) - MOST_PROBLEMS:,} more ..."]
    if problems:
        raise ArchcError("\n  ".join([f"{heading}:", *problems]))


def counted(skipped: Mapping[str, int]) -> list[str]:
    return [f"{part} ({count:,} tensor{'s' * (count > 1)})" for part, count in skipped.items()]


class Checkpoint(Source):
    """A folder or a safetensors file, under archc's own names or those of the family that its `config.json` gives.

    Opening it checks every tensor against the model. Its `model` has no prediction head if the files have none that
    fits, since a head changes no logit.
    """

    def __init__(self, path: str | Path, model: Model) -> None:
        self.path, self.model = Path(path), model
        self._entries = shards.entries(self.path)
        self._names: Names | None = None if any(name.startswith("final.") for name in self._entries) else COMMON
        quantization, prediction_layers = Quantization(), range(0)
        self._folder = self.path if self.path.is_dir() else self.path.parent
        self._derived: dict[str, Tensor] = {}  # the weights that no tensor holds
        config = self._folder / "config.json"
        if self._names and config.exists():
            imported = import_config(config)
            refuse_shifted_norms(self._entries, model, imported.family)
            self._names = imported.names
            quantization, prediction_layers = imported.quantization, imported.prediction_layers

        if misfit := model.prediction_head and self._try_head(quantization):
            self.model = model = replace(model, prediction_head=None)
        self._inventory = inventory = Inventory(self._entries, quantization)
        weights = weights_of(model)
        self._placed = {name: placed for name, weight in weights.items() if (placed := self._place(weight))}
        if model.tied:
            self._check_tied_head(weights["embedding"])
        account_for_the_rest(inventory, model, prediction_layers)
        unclaimed = (f"`{name}` is not part of the model" for name in inventory.unclaimed)
        refuse(f"the tensors of {path} do not fit the model", [*inventory.problems, *unclaimed])

        self.skipped = counted(inventory.skipped)
        self.skipped += [f"the model's prediction head, since {misfit}"] if misfit else []
        matrices = (self._placed[name] for name, weight in weights.items() if weight.role == "matrix")
        unpacked = sum(bool(placed.coded) and not placed.format for placed in matrices)
        self.notes = [f"{unpacked:,} of the quantised weights cannot stay packed, and are dequantised"] * (unpacked > 0)
        self.notes += inventory.notes
        stored = self._placed["embedding"].tensors[0].entry.dtype
        self.dtype = str(FLOATS.get(stored, torch.bfloat16)).removeprefix("torch.")

    def read(self, weight: Weight, start: int, stop: int) -> Tensor:
        if weight.name in self._derived:
            return self._derived[weight.name][start:stop]
        rows = self._placed[weight.name].read(start, stop)
        return rows.int() if weight.role == "ids" else rows

    def format(self, weight: Weight) -> str | None:
        return None if weight.name in self._derived else self._placed[weight.name].format

    def order(self, weight: Weight) -> Tensor | None:
        placed = None if weight.name in self._derived else self._placed[weight.name]
        return placed.order() if placed and placed.scattered else None

    def read_quantized(self, weight: Weight, start: int, stop: int) -> Quantized:
        return self._placed[weight.name].read_quantized(start, stop)

    def fingerprint(self) -> str:
        """Without an assistant's tensors, which a build may leave out. `verify` reads those back instead."""
        stored = shards.fingerprint(shards.entries(self.path))
        derived = b"".join(values.numpy().tobytes() for _, values in sorted(self._derived.items()))
        return sha256(stored.encode() + derived).hexdigest() if derived else stored

    def _try_head(self, quantization: Quantization) -> str | None:
        """Why the files do not hold the model's prediction head, if they do not. An assistant's join the model's."""
        entries = dict(self._entries)
        if isinstance(self.model.prediction_head, Assistant) and (folder := self.path / ASSISTANT).is_dir():
            try:
                own = [entry._replace(name=f"{ASSISTANT}.{name}") for name, entry in shards.entries(folder).items()]
            except ArchcError as error:
                return str(error)
            entries |= {entry.name: entry for entry in own}
        self._inventory = inventory = Inventory(entries, quantization)
        placed = [self._place(weight) for name, weight in weights_of(self.model).items() if name.startswith(PREDICTION)]
        if not any(placed):
            return "the checkpoint's files do not have it"
        scopes = {name.rpartition(".")[0] for name in inventory.claimed}
        strays = (name for name in inventory.unclaimed if name.endswith(".bias") and bare(name)[:-5] in scopes)
        if problems := [*inventory.problems, *(f"`{name}` is not part of it" for name in strays)]:
            return problems[0]
        self._entries = entries
        return None

    def _layout(self, weight: Weight) -> Layout | None:
        if self._names is None:
            return verbatim(weight.name, Site(weight.shape, None, 0, 0))
        return self._inventory.choose(layouts(weight, self.model, self._names))

    def _place(self, weight: Weight) -> Placed | None:
        inventory = self._inventory
        if not (layout := self._layout(weight)):
            inventory.report(f"checkpoints of this family have nothing for `{weight.name}`")
            return None
        if layout.derive:
            self._derived[weight.name] = torch.from_numpy(layout.derive(self._folder)).reshape(weight.shape)
            return None
        shapes = {run.tensor: None if layout.padded else run.shape for run in layout.runs}
        claims = [inventory.claim(name, shape, ids=weight.role == "ids") for name, shape in shapes.items()]
        if not all(claims):
            return None
        placed, (size, *_) = Placed(weight, layout, inventory.claimed), weight.shape
        stored = placed.tensors[0]
        if layout.padded and (prod(stored.shape) < size or stored.flat()[size:].any()):
            inventory.report(f"`{stored.entry.name}` must hold {size} values, followed by nothing but zeros")
        if weight.role == "ids" and not ((ids := placed.read(0, size)).min() >= 0 and ids.max() < weight.spread):
            inventory.report(f"`{stored.entry.name}` has numbers outside 0 to {weight.spread - 1:.0f}")
        return placed

    def _check_tied_head(self, embedding: Weight) -> None:
        """A tied model may store its head too, as a copy."""
        head = replace(embedding, name="final.head")
        layout, original = self._layout(head), self._placed.get(embedding.name)
        if not (layout and layout.runs[0].tensor in self._inventory and (copy := self._place(head)) and original):
            return
        rows, step = embedding.shape[0], max(1, PIECE // embedding.shape[1])
        ranges = [(start, min(start + step, rows)) for start in range(0, rows, step)]
        if not all((copy.read(*bounds) == original.read(*bounds)).all() for bounds in ranges):
            self._inventory.report(
                f"`{copy.tensors[0].entry.name}` differs from the embedding, but the model ties them; "
                "set `tie_word_embeddings` to false if it is a head of its own"
            )
