"""Which model a build or a module is of, and with which weights."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from archc import arguments
from archc.blocks.model import Model
from archc.bundle import Origin
from archc.checkpoints.adapters.merged import Merged
from archc.checkpoints.adapters.pairing import Weights, find
from archc.checkpoints.reader import Checkpoint
from archc.checkpoints.tensors.shards import entries
from archc.counts import parse_count
from archc.errors import ArchcError
from archc.options import Options, one_of
from archc.sources import Name, resolve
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
    adapter: Path | None = None  # its folder, which may have a tokenizer too


def choose(
    source: Name,
    overrides: Sequence[str],
    weights: Name | None,
    size: str | None,
    seed: int,
    graph_only: bool = False,
    adapter: Name | None = None,
) -> Subject:
    """The full model if there are weights for it, and otherwise its miniature, unless `size` says which."""
    source, seed = arguments.path("source", source), arguments.integer("seed", seed)
    weights = None if weights is None else arguments.path("weights", weights)
    adapter = None if adapter is None else arguments.path("adapter", adapter)
    overrides = [arguments.text("set", override) for override in arguments.several(overrides)]
    one_of("size", size, SIZES)
    if graph_only and weights is not None:
        raise ArchcError("--graph-only writes no weights, so it cannot be combined with --weights")
    own_weights = weights is None and size != "mini" and not graph_only
    if adapter is not None and not (own_weights or weights):
        raise ArchcError("--adapter needs the weights of its base, so it cannot go with --size mini or --graph-only")
    resolved = resolve(source, overrides, weights=own_weights and adapter is None, base=weights)
    full = resolved.model
    if own_weights and resolved.weights:
        found, size = resolved.weights if adapter is None else find(source, adapter=adapter), "full"
    elif weights is not None:
        if resolved.weights and resolved.weights.apart:  # SOURCE is an adapter, and --weights its base
            found = find(source, adapter=adapter, base=weights)
        else:
            found = find(weights, adapter=adapter)
    elif adapter is not None:
        raise ArchcError(f"--adapter needs the weights of its base, and {source} has none; name them with --weights")
    else:
        miniature = size == "mini" or (size is None and not resolved.weights)
        model, dtype = (full.miniature(), "float32") if miniature else (full, resolved.dtype)
        origin = Origin() if graph_only else Origin(seed)
        return Subject(resolved.name, model, miniature, Seeded(seed), origin, dtype, resolved.skipped, resolved.notes)

    miniature, checkpoint = _fit(full, found, size)
    origin = Origin(checkpoint=found.base.name, fingerprint=checkpoint.fingerprint())
    if found.adapter and isinstance(checkpoint, Merged):
        fingerprint = checkpoint.adapter.fingerprint()
        origin = replace(origin, adapter=found.adapter.name, adapter_fingerprint=fingerprint, adapter_apart=True)
    return Subject(
        resolved.name,
        checkpoint.model,
        miniature,
        checkpoint,
        origin,
        checkpoint.dtype,
        [
            *(skipped for skipped in resolved.skipped if not any(skipped in counted for counted in checkpoint.skipped)),
            *checkpoint.skipped,
        ],
        [*resolved.notes, *checkpoint.notes],
        found.base.folder,
        found.adapter.folder if found.adapter else None,
    )


def context_for(model: Model, given: int | str | None) -> int:
    """The most tokens that a row may hold. The default never trades short prompts' logits for a longer context."""
    default = min(model.context, DEFAULT_CONTEXT, model.unchanged_up_to())
    return count_of("--max-context", default if given is None else given, model.longest)


def default_cache_dtype(options: Options, dtype: str) -> str:
    """That of the matrices. But many hosts of standard ONNX, such as those in JavaScript, refuse a bfloat16 input."""
    if options.genai and options.target == "onnx":  # GenAI's caches have one type, and mending may widen some
        return "float32"
    return "float32" if dtype == "bfloat16" and options.target == "onnx" and options.device != "cuda" else dtype


def count_of(flag: str, value: int | str, most: int) -> int:
    with suppress(ValueError):
        if 1 <= (number := parse_count(value)) <= most:
            return number
    raise ArchcError(f"{flag} must be a whole number from 1 to {most:,} for this model, not {value!r}")


def _fit(full: Model, weights: Weights, size: str | None) -> tuple[bool, Checkpoint]:
    """Open the weights, and say whether they are the miniature's, as those saved from `archc.module` may be."""
    mini = full.miniature()
    if size is None:
        saved = entries(weights.base.path).get("embedding")  # archc's own name for it
        if saved is None or saved.shape != (mini.vocab, mini.width) or mini == full:
            size = "full"
        elif saved.shape == (full.vocab, full.width):
            with suppress(ArchcError):
                return True, weights.open(mini)
            size = "full"
    return size != "full", weights.open(full if size == "full" else mini)
