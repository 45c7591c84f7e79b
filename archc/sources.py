"""What SOURCE and --weights name. Imports torch only when weights are opened."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from archc import grammar
from archc.blocks.model import Model
from archc.bundle import Bundle
from archc.checkpoints.config import import_config
from archc.checkpoints.locate import locate
from archc.errors import ArchcError, UnavailableError
from archc.grammar.diagnostics import Code

if TYPE_CHECKING:
    from archc.weights.source import Source

Name = str | PathLike[str]


@dataclass(frozen=True)
class Resolved:
    model: Model
    checkpoint: Path | None  # the local folder, if the source is a checkpoint folder or a hub id
    dtype: str
    skipped: list[str]
    name: str  # for its bundle's folder
    notes: list[str]


def resolve(source: Name, overrides: Sequence[str] = (), *, weights: bool = False) -> Resolved:
    """Read a .arch file, a config.json, a checkpoint folder or a hub id. `weights` downloads a hub model's too."""
    path, checkpoint = Path(source), None
    suffix = path.suffix.lower()
    if suffix in (".arch", ".json") and not path.exists():
        raise ArchcError(f"{source}: no such file")
    if path.is_dir() or not path.exists():
        checkpoint = locate(str(source), weights=weights)
        path = checkpoint / "config.json"
    elif suffix != ".json":
        model = grammar.read(path, overrides)
        return Resolved(model, None, "float32", [], model.label, [])
    imported = import_config(path)
    model = grammar.apply_overrides(imported.model, overrides)
    name = _name(Path(source)) or model.label
    return Resolved(model, checkpoint, imported.dtype, list(imported.skipped), name, imported.notes)


def _name(source: Path) -> str:
    """That of the hub model, the folder or the file; a config.json goes by its folder's."""
    source = source.resolve() if source.name in ("", "..") else source.absolute()
    if not source.is_file():
        return source.name
    return source.parent.name if source.name == "config.json" else source.stem


def find_weights(weights: Name) -> Path:
    """The local path of a safetensors file, a checkpoint folder or a hub id."""
    return Path(weights) if Path(weights).exists() else locate(str(weights), weights=True)


def _model_of(bundle: Bundle) -> Model:
    try:
        return grammar.read(bundle.arch_path)
    except grammar.SourceError as error:
        if any(it.code != Code.UNKNOWN_BLOCK for it in error.diagnostics):
            raise
        heading = bundle.arch_path.read_text(encoding="utf-8").partition("\n")[0]
        needs = heading.removeprefix("# ") if heading.startswith("# ") else "needs a block that is not installed"
        raise UnavailableError(f"{bundle.path} runs as it is, but checking it {needs}\n{error}") from None


def reference(bundle: Bundle, weights: Name | None = None) -> tuple[Model, Source]:
    """The model of a bundle with its original weights. `weights` says where they have moved to."""
    from archc.checkpoints.reader import Checkpoint
    from archc.weights.source import Seeded

    bundle.require_whole()
    model, origin = _model_of(bundle), bundle.weights
    if origin.checkpoint is None:
        if origin.seed is None:
            raise UnavailableError(f"{bundle.path} was built with --graph-only, so it has no weights")
        if weights is not None:
            raise ArchcError(f"{bundle.path} was built from seed {origin.seed}, not from a checkpoint; drop --weights")
        return model, Seeded(origin.seed)
    if weights is None and Path(origin.checkpoint).is_absolute() and not Path(origin.checkpoint).exists():
        raise UnavailableError(f"the original weights are no longer at {origin.checkpoint}; name them with --weights")
    return model, Checkpoint(find_weights(weights or origin.checkpoint), model)
