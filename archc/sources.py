"""What SOURCE, --weights and --adapter name. Imports torch only when weights are opened."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from archc import grammar
from archc.blocks.model import Model
from archc.bundle import Bundle
from archc.bundle.manifest import IMPORTANCE
from archc.checkpoints.adapters.pairing import Weights, find
from archc.checkpoints.config.importer import CONFIG, import_config
from archc.errors import ArchcError, UnavailableError
from archc.file_kinds import SAFETENSORS, refuse_foreign
from archc.grammar.diagnostics import Code

if TYPE_CHECKING:
    from archc.weights.source import Source

Name = str | PathLike[str]


@dataclass(frozen=True)
class Resolved:
    model: Model
    weights: Weights | None  # if the source is a folder or a hub id
    dtype: str
    skipped: list[str]
    name: str  # for its bundle's folder
    notes: list[str]


def resolve(source: Name, overrides: Sequence[str] = (), *, weights: bool = False, base: str | None = None) -> Resolved:
    """Read a .arch file, a config.json, a checkpoint's or an adapter's folder, or a hub id.

    `weights` downloads a hub model's too. `base` takes the place of the one that an adapter names.
    """
    path, found = Path(source), None
    suffix = path.suffix.lower()
    if suffix in (".arch", ".json") and not path.exists():
        raise ArchcError(f"{source}: no such file")
    if path.is_file():
        refuse_foreign(path)
    if path.is_dir() or not path.exists():
        found = find(str(source), base=base, download=False)
        if not (path := found.base.folder / CONFIG).is_file():
            refuse_foreign(found.base.path, SAFETENSORS)
            raise ArchcError(f"{source} has no {CONFIG}")
        if weights and not all(location.is_local for location in (found.base, found.adapter) if location):
            if not found.adapter or found.apart:
                import_config(path)  # to refuse it before its weights are downloaded
            found = find(str(source), base=base)
            path = found.base.folder / CONFIG
    elif suffix != ".json":
        model = grammar.read(path, overrides)
        return Resolved(model, None, "float32", [], model.label, [])
    imported = import_config(path)
    model = grammar.apply_overrides(imported.model, overrides)
    name = _name(Path(source)) or model.label
    return Resolved(model, found, imported.dtype, list(imported.skipped), name, imported.notes)


def _name(source: Path) -> str:
    """That of the hub model, the folder or the file; a config.json goes by its folder's."""
    source = source.resolve() if source.name in ("", "..") else source.absolute()
    if not source.is_file():
        return source.name
    return source.parent.name if source.name == "config.json" else source.stem


def find_weights(weights: Name) -> Path:
    """The local path of a safetensors file, a checkpoint folder or a hub id; for an adapter, that of its base."""
    return find(str(weights)).base.path


def _model_of(bundle: Bundle) -> Model:
    try:
        return grammar.read(bundle.arch_path)
    except grammar.SourceError as error:
        if any(diagnostic.code != Code.UNKNOWN_BLOCK for diagnostic in error.diagnostics):
            raise
        heading = bundle.arch_path.read_text(encoding="utf-8").partition("\n")[0]
        needs = heading.removeprefix("# ") if heading.startswith("# ") else "needs a block that is not installed"
        raise UnavailableError(f"{bundle.path} runs as it is, but checking it {needs}\n{error}") from None


def reference(bundle: Bundle, weights: Name | None = None, adapter: Name | None = None) -> tuple[Model, Source]:
    """The model of a bundle with its original weights. `weights` and `adapter` say where they have moved to."""
    from safetensors.torch import load

    from archc.checkpoints.adapters.merged import Merged
    from archc.weights.source import Seeded

    bundle.require_whole()
    model, origin = _model_of(bundle), bundle.weights
    if adapter is not None and origin.adapter is None:
        raise ArchcError(f"{bundle.path} was built without an adapter; drop --adapter")
    if origin.checkpoint is None:
        if origin.seed is None:
            raise UnavailableError(f"{bundle.path} was built with --graph-only, so it has no weights")
        if weights is not None:
            raise ArchcError(f"{bundle.path} was built from seed {origin.seed}, not from a checkpoint; drop --weights")
        return model, Seeded(origin.seed)
    source = _find_again(bundle, origin.checkpoint, weights, adapter).open(model)
    if isinstance(source, Merged) and source.adapter.fingerprint() != origin.adapter_fingerprint:
        raise ArchcError(f"the adapter in {source.adapter.folder} is not the one that {bundle.path} was built with")
    if isinstance(source, Merged):
        source.apart = origin.adapter_apart
    return model, source.with_importance(load(bundle.content(IMPORTANCE)) if IMPORTANCE in bundle.files else {})


def _find_again(bundle: Bundle, checkpoint: str, weights: Name | None, adapter: Name | None) -> Weights:
    def still(name: str, what: str, flag: str) -> str:
        if not _is_there(name):
            raise UnavailableError(f"the original {what} no longer at {name}; give the new path with {flag}")
        return name

    name = still(checkpoint, "weights are", "--weights") if weights is None else str(weights)
    found = find(name, adapter=str(adapter) if adapter else None, base=checkpoint if _is_there(checkpoint) else None)
    if bundle.weights.adapter and not found.adapter:
        return find(name, adapter=still(bundle.weights.adapter, "adapter is", "--adapter"))
    if found.adapter and not bundle.weights.adapter:
        raise ArchcError(f"{name} has an adapter, and {bundle.path} was built without it; build it again")
    return found


def _is_there(name: str) -> bool:
    """Hub ids are taken to be."""
    return not Path(name).is_absolute() or Path(name).exists()
