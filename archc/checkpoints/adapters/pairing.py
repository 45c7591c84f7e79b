"""Which base and which adapter a name stands for. Imports torch only when they are opened."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from archc.blocks.model import Model
from archc.checkpoints.adapters.config import ADAPTER_CONFIG, read_adapter_config
from archc.checkpoints.config.importer import CONFIG
from archc.checkpoints.locate import HUB_ID, locate
from archc.checkpoints.tensors.shards import ADAPTER_WEIGHTS, holds_weights
from archc.errors import ArchcError
from archc.file_kinds import SAFETENSORS, refuse_foreign

if TYPE_CHECKING:
    from archc.checkpoints.reader import Checkpoint


@dataclass(frozen=True)
class Located:
    path: Path  # a local folder, or a safetensors file
    name: str  # an absolute path or a hub id, by which to find it again

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    @property
    def has_adapter(self) -> bool:
        return (self.folder / ADAPTER_CONFIG).exists()

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()


@dataclass(frozen=True)
class Weights:
    base: Located
    adapter: Located | None = None

    @property
    def apart(self) -> bool:
        """Whether there is an adapter in another folder than the base's."""
        return self.adapter is not None and self.adapter.folder.resolve() != self.base.folder.resolve()

    def open(self, model: Model) -> Checkpoint:
        """Its `model` may differ from this one, since an adapter can add tokens and untie the head."""
        from archc.checkpoints.adapters.merged import Merged
        from archc.checkpoints.reader import Checkpoint

        return Merged(self.base.path, model, self.adapter.folder) if self.adapter else Checkpoint(self.base.path, model)


def find(name: str, *, adapter: str | None = None, base: str | None = None, download: bool = True) -> Weights:
    """The weights that `name` stands for: a checkpoint, an adapter beside its base, or an adapter that names its base.

    `adapter` adds one to a checkpoint, and `base` takes the place of the base that an adapter names. Without
    `download`, only configs come from the hub.
    """
    given = _located(adapter, download) if adapter else None
    if given:
        if not given.has_adapter:
            raise ArchcError(f"{adapter} is not an adapter: it has no {ADAPTER_CONFIG}")
        read_adapter_config(given.folder)  # to refuse it before its base is downloaded
    here = _located(name, download)
    if not here.has_adapter:
        return Weights(here, given)
    if given and given.folder.resolve() != here.folder.resolve():
        raise ArchcError(f"{name} has an adapter already, and archc merges only one; it cannot add {adapter}")
    config = read_adapter_config(here.folder)
    unseen = not (download or here.is_local) and (here.folder / CONFIG).exists()  # its weights are still on the hub
    if here.path.is_file() or holds_weights(here.folder) or unseen:
        return Weights(here, here)
    found = _located(base or _named_base(here, config.base, config.revision), download)
    if found.has_adapter:
        raise ArchcError(f"{found.name}, the base of {name}, has an adapter too, and archc merges only one")
    return Weights(found, here)


def _located(name: str, download: bool) -> Located:
    if not (path := Path(name).expanduser()).exists():
        return Located(locate(name, weights=download), name)
    if path.is_file():
        refuse_foreign(path, SAFETENSORS)
    path = path.parent if path.name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) else path
    return Located(path, str(path.resolve()))


def _named_base(adapter: Located, base: str | None, revision: str | None) -> str:
    """A path is tried from the current folder, as PEFT does, and then from beside the adapter."""
    if base and adapter.is_local:
        for path in (Path(base), adapter.folder.resolve().parent / base):
            if (path / CONFIG).is_file():
                return str(path.absolute())
    if base and HUB_ID.fullmatch(base):
        return f"{base}@{revision}" if revision else base
    problem = f"its base {base!r} is neither a checkpoint here nor a hub id" if base else "it does not name its base"
    raise ArchcError(f"{adapter.name} is an adapter, and {problem}; build the base with `--adapter {adapter.name}`")
