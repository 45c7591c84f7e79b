"""Which model a build or a module is of, and with which weights."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from archc import arguments
from archc.blocks.base import LARGEST
from archc.blocks.model import Model
from archc.bundle import Origin
from archc.checkpoints.reader import Checkpoint
from archc.checkpoints.shards import entries
from archc.counts import parse_count
from archc.errors import ArchcError
from archc.options import one_of
from archc.sources import Name, find_weights, resolve
from archc.weights.source import Seeded, Source

DEFAULT_CONTEXT = 32 * 1024
SIZES = ("mini", "full")


@dataclass(frozen=True)
class Subject:
    name: str
    model: Model
    miniature: bool
    source: Source
    origin: Origin
    dtype: str
    skipped: list[str]
    notes: list[str]  # what the build says of how it read the source
    folder: Path | None = None  # of the weights, and so of a tokenizer


def choose(
    source: Name, overrides: Sequence[str], weights: Name | None, size: str | None, seed: int, graph_only: bool = False
) -> Subject:
    """The full model if there are weights for it, and otherwise its miniature, unless `size` says which."""
    source, seed = arguments.path("source", source), arguments.integer("seed", seed)
    weights = None if weights is None else arguments.path("weights", weights)
    overrides = [arguments.text("set", it) for it in arguments.several(overrides)]
    one_of("size", size, SIZES)
    if graph_only and weights is not None:
        raise ArchcError("--graph-only writes no weights, so it cannot be combined with --weights")
    own_weights = weights is None and size != "mini" and not graph_only
    resolved = resolve(source, overrides, weights=own_weights)
    full = resolved.model
    if own_weights and resolved.checkpoint:
        weights, path, size = source, resolved.checkpoint, "full"
    elif weights is not None:
        path = find_weights(weights)
    else:
        miniature = size == "mini" or (size is None and not resolved.checkpoint)
        model, dtype = (full.miniature(), "float32") if miniature else (full, resolved.dtype)
        origin = Origin() if graph_only else Origin(seed)
        return Subject(resolved.name, model, miniature, Seeded(seed), origin, dtype, resolved.skipped, resolved.notes)

    miniature, checkpoint = _fit(full, path, size)
    name = str(Path(weights).resolve() if Path(weights).exists() else weights)
    return Subject(
        resolved.name,
        full.miniature() if miniature else full,
        miniature,
        checkpoint,
        Origin(checkpoint=name, fingerprint=checkpoint.fingerprint()),
        checkpoint.dtype,
        [
            *(it for it in resolved.skipped if not any(it in counted for counted in checkpoint.skipped)),
            *checkpoint.skipped,
        ],
        resolved.notes,
        path if path.is_dir() else path.parent,
    )


def context_for(model: Model, given: int | str | None) -> int:
    """The most tokens that a row may hold."""
    return count("--max-context", min(model.context, DEFAULT_CONTEXT) if given is None else given, LARGEST)


def count(flag: str, value: int | str, most: int) -> int:
    with suppress(ValueError):
        if 1 <= (number := parse_count(value)) <= most:
            return number
    raise ArchcError(f"{flag} must be a whole number from 1 to {most:,} for this model, not {value!r}")


def _fit(full: Model, path: Path, size: str | None) -> tuple[bool, Checkpoint]:
    """Open the weights, and say whether they are the miniature's, as those saved from `archc.module` may be."""
    mini = full.miniature()
    if size is None:
        saved = entries(path).get("embedding")  # archc's own name for it
        if saved is None or saved.shape != (mini.vocab, mini.width) or mini == full:
            size = "full"
        elif saved.shape == (full.vocab, full.width):
            with suppress(ArchcError):
                return True, Checkpoint(path, mini)
            size = "full"
    return size != "full", Checkpoint(path, full if size == "full" else mini)
