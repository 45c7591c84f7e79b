"""Noticing that a checkpoint's config no longer describes the model that it described when a bundle was built."""

from dataclasses import replace
from difflib import ndiff
from pathlib import Path

from archc import grammar
from archc.blocks.model import Model
from archc.bundle import Bundle
from archc.checkpoints.config.importer import CONFIG, import_config
from archc.errors import ArchcError

RECORD = "checkpoint.arch"  # in a bundle: the model that its checkpoint's config described, before any --set
SHOWN = 6  # lines of a difference


def record_config(checkpoint: Path, bundle: Path) -> None:
    """It records the model and not the file, so a config may be reformatted or gain keys that change no logit."""
    if described := _described(checkpoint):
        (bundle / RECORD).write_text(described, encoding="utf-8")


def check_config(bundle: Bundle, spec: Model, checkpoint: Path) -> list[str]:
    """Refuse a config that has changed. Returns a note if that cannot be told, as for an earlier release's bundle."""
    if not (now := _described(checkpoint if checkpoint.is_dir() else checkpoint.parent, spec)):
        return []
    if RECORD not in bundle.files:
        note = f"the checkpoint's {CONFIG} differs from model.arch, and the bundle does not record if it always did"
        return [] if now == grammar.render(spec) else [note]
    then = _rendered(grammar.read(bundle.path / RECORD), spec)  # an earlier release may have worded it otherwise
    if changes := [line for line in ndiff(then.splitlines(), now.splitlines()) if line[0] in "+-"]:
        heading = f"the {CONFIG} of {checkpoint} has changed since {bundle.path} was built; build it again"
        raise ArchcError("\n  ".join([heading, *changes[:SHOWN]]))
    return []


def _rendered(model: Model, built: Model | None) -> str:
    """A prediction head does not count if the bundle has none, since an earlier release imported none."""
    return grammar.render(replace(model, prediction_head=None) if built and not built.prediction_head else model)


def _described(checkpoint: Path, built: Model | None = None) -> str | None:
    """The folder's config as a .arch file. Weights under archc's own names need none, or may have a stranger's."""
    try:
        return _rendered(import_config(checkpoint / CONFIG).model, built)
    except (ArchcError, OSError):
        return None
