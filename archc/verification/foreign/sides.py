"""The things that can be compared: an export, a bundle, and a checkpoint in eager execution or in transformers."""

from abc import ABC, abstractmethod
from functools import cached_property
from math import prod
from pathlib import Path

import numpy as np
import torch

from archc import grammar
from archc.bundle import Bundle
from archc.bundle.manifest import MANIFEST, TOKENIZER
from archc.checkpoints.adapters.pairing import find
from archc.checkpoints.config.importer import CONFIG, MOST_BYTES
from archc.checkpoints.config.keys import read_json
from archc.checkpoints.reader import Checkpoint, weights_of
from archc.checkpoints.tensors import shards
from archc.errors import ArchcError, UnavailableError
from archc.graph.eager import OnDemand
from archc.graph.lower import lower
from archc.runtime.loading import open_runner
from archc.runtime.runners.base import Arrays, Runner
from archc.runtime.state.memory import HostMemory
from archc.runtime.text.tokenizer import Codec
from archc.sources import Name, resolve
from archc.verification.foreign.exports import find_export, is_export, open_session
from archc.verification.foreign.fallback import Fallback
from archc.verification.foreign.host import EMBEDS, IDS, Embed, ForeignRunner
from archc.verification.foreign.insides import Inside, Tapped, marks_of
from archc.verification.foreign.outline import Outline
from archc.verification.foreign.sessions import RefusedCallError, Session
from archc.verification.judge.quality import checkpoint_codec
from archc.verification.judge.tolerances import coarsest, product_precision
from archc.verification.reference.oracle import Transformers
from archc.weights.recipes import Original


class Side(ABC):
    name: str
    outline: Outline
    codec: Codec | None
    parameters: int  # about
    precision = "float32"
    quantized = False  # whether it is, or may be
    can_jump = False  # whether a long past can be made up for it
    all_logits = True

    @property
    @abstractmethod
    def runner(self) -> Runner: ...

    @property
    def context(self) -> int:
        return self.outline.context

    @abstractmethod
    def inside(self) -> Inside | ForeignRunner:
        """What its inner values are read from."""


class Source(Side):
    """A checkpoint. It runs in archc's eager execution if `checkpoint` is set, and otherwise in transformers."""

    checkpoint: Checkpoint | None = None

    def __init__(self, source: Name, *, in_transformers: bool) -> None:
        path, self.notes = Path(source), list[str]()
        if (path / MANIFEST).is_file() or (is_export(path) and not (path.is_dir() and shards.holds_weights(path))):
            raise ArchcError(
                f"--source takes a checkpoint, and {source} is a graph or a bundle; use --against for that"
            )
        if path.is_file() or path.suffix.lower() in (".arch", ".json"):
            resolve(source)
            raise ArchcError(f"--source needs a checkpoint folder or a hub id, and {source} has no weights")
        try:
            resolved = resolve(source, weights=True)
            assert resolved.weights
            checkpoint = resolved.weights.open(resolved.model)
        except UnavailableError:
            raise
        except ArchcError as refusal:
            folder, self.name = self._fall_back(source, refusal), path.resolve().name
        else:
            folder, self.name, self.outline = resolved.weights.base.folder, resolved.name, Outline.of(checkpoint.model)
            if in_transformers:
                self._fallback = Fallback(Transformers.of(checkpoint))
            else:
                self.checkpoint = checkpoint
        tensors = shards.entries(folder)
        self.codec, self.fingerprint = checkpoint_codec(folder), shards.fingerprint(tensors)
        self.parameters = sum(prod(entry.shape) for entry in tensors.values())

    @property
    def runner(self) -> Fallback:
        return self._fallback

    @property
    def vocab(self) -> int:
        return self.checkpoint.model.vocab if self.checkpoint else self.runner.signature.vocab

    def inside(self) -> Inside:
        return self._fallback

    def embed(self, ids: np.ndarray) -> Arrays:
        """As transformers' embedding module does it, which scales by the width but leaves a gain to the model."""
        if not self.checkpoint:
            return self._fallback.embed(ids)
        spec, rows = self.checkpoint.model, self._embedding[torch.tensor(ids)].numpy()
        return {EMBEDS: rows * spec.width**0.5 if spec.scale_embedding else rows}

    @cached_property
    def _embedding(self) -> OnDemand:
        assert self.checkpoint
        return OnDemand(Original.of(weights_of(self.checkpoint.model)["embedding"]), self.checkpoint, None)

    def _fall_back(self, source: Name, refusal: ArchcError) -> Path:
        """A missing or damaged file is bad input, and is reported before transformers is tried."""
        found = find(str(source))
        folder, reason = found.base.folder, " ".join(str(refusal).partition("; archc imports")[0].split())
        if found.adapter or not (folder / CONFIG).is_file():
            raise refusal
        read_json(folder / CONFIG, MOST_BYTES)
        shards.entries(folder)
        try:
            transformers = Transformers(folder)
            if getattr(transformers.config, "quantization_config", None):  # it would load kernels from the hub
                raise refusal
            self._fallback = Fallback(transformers)
        except UnavailableError as error:
            raise UnavailableError(f"archc does not import {source} ({reason}), and {error}") from None
        self.outline = Outline.of_config(self._fallback.config.to_dict())
        self.notes = [f"archc does not import the model ({reason.removeprefix(f'{folder / CONFIG}: ')})"]
        return folder


class Compiled(Side):
    """A bundle of archc's."""

    def __init__(self, path: Path, device: str | None) -> None:
        self._bundle, self._device = Bundle.open(path), device
        bundle, options = self._bundle, self._bundle.options
        bundle.require_whole()
        bundle.check_hashes()
        self._spec, self._runner = grammar.read(bundle.arch_path), open_runner(bundle, device=device)
        self.name, self.outline = str(path), Outline.of(self._spec)
        self.codec = Codec.of(bundle) if TOKENIZER in bundle.files else None
        self.parameters = sum(prod(weight.shape) for weight in weights_of(self._spec).values())
        self.precision = coarsest(product_precision(options), options.cache_dtype)
        self.quantized, self.can_jump = bool(options.quantize), isinstance(self._runner.allocate(1), HostMemory)

    @property
    def runner(self) -> Runner:
        return self._runner

    @property
    def context(self) -> int:
        return self._bundle.options.max_context

    def is_variant_of(self, other: Side) -> bool:
        """Whether they were built in the same way from different models, so that rounding explains no difference."""
        if not isinstance(other, Compiled) or self._bundle.options != other._bundle.options:
            return False
        ours, theirs = (
            (side._spec, side._bundle.weights.seed, side._bundle.weights.fingerprint) for side in (self, other)
        )
        return ours != theirs

    def inside(self) -> Inside:
        runner, options = open_runner(self._bundle, taps=True, device=self._device), self._bundle.options
        return Tapped(runner, marks_of(lower(self._spec, options), options), self.context)


class Exported(Side):
    """Another tool's graph or engine. It is loaded at once, and can run once it is told about its model."""

    def __init__(self, path: Path, device: str | None) -> None:
        self.export, self.name = find_export(path), str(path)
        self.sessions = [open_session(file, device) for file in self.export.files]
        embeds = self.export.embedder if EMBEDS in self.sessions[0].inputs else None
        self._embedder = open_session(embeds, device) if embeds else None
        self.outline, folder = Outline.of_config(self.export.config), self.export.files[0].parent
        self._folder, first = folder.parent if folder.name == "onnx" else folder, self.export.files[0]
        self.parameters = sum(file.stat().st_size for file in folder.iterdir() if file.name.startswith(first.name)) // 4
        self.quantized = any(session.quantized for session in (*self.sessions, self._embedder) if session)

    def meet(self, outline: Outline, embed: Embed | None) -> None:
        """The export's own embedding is used, if it has one that needs only tokens."""
        if (embedder := self._embedder) and list(embedder.inputs) == [IDS]:
            embed = lambda ids: _embedded(embedder, ids)  # noqa: E731
        self._runner = runner = ForeignRunner(
            self.sessions, outline, embed if EMBEDS in self.sessions[0].inputs else None
        )
        self.precision, self.can_jump, self.all_logits = runner.dtype, runner.can_jump, runner.all_logits

    @cached_property
    def codec(self) -> Codec | None:  # type: ignore[override]
        return checkpoint_codec(self._folder)

    @property
    def runner(self) -> ForeignRunner:
        return self._runner

    @property
    def context(self) -> int:
        return self._runner.max_context

    def inside(self) -> ForeignRunner:
        return self._runner


def _embedded(embedder: Session, ids: np.ndarray) -> Arrays:
    try:
        return embedder.run({IDS: ids.astype(embedder.inputs[IDS].dtype)})
    except RefusedCallError as error:
        raise ArchcError(f"{embedder.path} cannot embed {ids.size:,} tokens: {error}") from None
