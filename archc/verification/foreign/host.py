"""A host for other tools' ONNX graphs, which take `input_ids` and a cache and give `logits` and the next cache."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from archc.blocks.base import Mixer
from archc.blocks.mixers.attention import Attention
from archc.blocks.mixers.mla import Mla
from archc.blocks.model import Model
from archc.errors import ArchcError, UnavailableError
from archc.ir.signature import CALL_INPUTS, Signature
from archc.ir.types import WANTED, Type
from archc.runtime.runners.base import Arrays, Memory, Runner
from archc.runtime.runners.batching import slots_of
from archc.runtime.runners.onnxruntime import ORT_ERRORS, PROVIDERS
from archc.runtime.state.memory import HostMemory
from archc.verification.plan.cases import LONGEST_CALL

DTYPES = {f"tensor({name})": name for name in ("float16", "int64", "int32", "bool")} | {"tensor(float)": "float32"}
STATE = re.compile(r"(?:past_key_values|past|present|(?:input\.|output\.)?(?:past_key_values|cache))[._](.+)")
ENTRIES = re.compile(r"(key|value)s?\b")  # in the name of an attention layer's cache
TOKEN_INPUTS = ("input_ids", "position_ids", "cache_position", "attention_mask")


class RowMemory(HostMemory):
    """Each row's cache as the graph last gave it, by the name that its input and output share."""

    def __init__(self, rows: list[Arrays | None]) -> None:
        super().__init__({}, len(rows))
        self.rows = rows  # None once the graph has failed on the row

    def copy(self, past: Sequence[int]) -> "RowMemory":
        return RowMemory(list(self.rows))  # no array is ever written to

    def lengthen(self, row: int, copied: np.ndarray) -> None:
        """Make position p of each cache that holds every token a copy of its position `copied[p]`."""
        if (cache := self.rows[row]) is None:
            return
        fed, longer = int(copied.max()) + 1, {}
        for name, held in cache.items():
            if held.dtype.kind == "i":  # a count of tokens
                longer[name] = np.where(held == fed, len(copied), held)
            elif ENTRIES.search(name) and held.ndim > 2 and held.shape[-2] >= fed:  # longer, if its size is fixed
                longer[name] = np.concatenate([held[..., copied, :], held[..., len(copied) :, :]], -2)
        self.rows[row] = cache | longer

    def clear(self, row: int) -> None:
        self.rows[row] = {}


@dataclass
class ForeignRunner(Runner):
    """Runs one row at a time, since these graphs have no common way to take rows of different lengths.

    transformers writes `prefill.onnx` for the first call and `decode.onnx` for the rest; either name opens both.
    A call that ONNX Runtime refuses gives NaN, as does the rest of its row, and `failures` says why.
    """

    path: Path
    spec: Model
    device: str | None = None
    failures: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        pair = [self.path.with_name(name) for name in ("prefill.onnx", "decode.onnx")]
        paths = pair if self.path in pair and all(path.is_file() for path in pair) else [self.path]
        self._sessions = [self._open(path) for path in paths]
        self.signature = Signature(CALL_INPUTS, {"logits": Type((self.spec.vocab,), WANTED)}, {}, {})
        inputs = self._sessions[-1].get_inputs()
        if not any(_state(it.name) for it in inputs):
            raise ArchcError(f"{self.path} has no cache among its inputs; export it with `past_key_values`")
        logits = [it for session in self._sessions for it in session.get_outputs() if it.name == "logits"]
        self.all_logits = not any(map(_prunes_logits, self._sessions))
        self.dtype = "float16" if any(DTYPES[it.type] == "float16" for it in inputs + logits) else "float32"
        # GenAI's buffer for a window evicts by a rule of its own, so a longer past cannot be made up for it.
        self.can_jump = all("past_sliding_length" not in it.shape for it in inputs) and all(
            ENTRIES.search(key) or re.search("conv|recurrent|ssm|length", key)
            for it in inputs
            if (key := _state(it.name))
        )
        sizes = [it.shape[-2] for it in inputs if re.search(r"\.keys?$", it.name) and len(it.shape) == 4]
        self.max_context = max(sizes) if sizes and all(isinstance(n, int) for n in sizes) else self.spec.context

    def allocate(self, batch: int) -> RowMemory:
        return RowMemory([{} for _ in range(batch)])

    def step(self, inputs: Arrays, memory: Memory) -> Arrays:
        assert isinstance(memory, RowMemory)
        logits = np.full((*inputs["wanted"].shape, self.spec.vocab), np.nan, np.float32)
        counts = zip(slots_of(inputs).tolist(), inputs["past"].tolist(), inputs["lengths"].tolist(), strict=True)
        for row, (slot, past, length) in enumerate(counts):
            if not length or (cache := memory.rows[slot]) is None:
                continue
            try:
                given, memory.rows[slot] = self._feed(inputs["input_ids"][row, :length], past, cache)
            except ORT_ERRORS as error:
                self.failures.append(f"the graph failed on {length:,} tokens after {past:,}: {str(error).strip()}")
                memory.rows[slot] = None
            else:
                logits[row] = given.take(inputs["wanted"][row], axis=0, mode="clip")
        return {"logits": logits}

    def _feed(self, ids: np.ndarray, past: int, cache: Arrays) -> tuple[np.ndarray, Arrays]:
        """The logits of every token or of the last, and the next cache. A graph that takes one token gets one."""
        session, logits = self._sessions[-1 if past else 0], []
        inputs, names = session.get_inputs(), [it.name for it in session.get_outputs()]
        count = next(1 if it.shape[-1] == 1 else len(ids) for it in inputs if it.name == "input_ids")
        for at in range(0, len(ids), count):
            feed = {it.name: self._input(it, ids[at : at + count], past + at, cache) for it in inputs}
            results = session.run(None, {it.name: feed[it.name].astype(DTYPES[it.type]) for it in inputs})
            outputs = dict(zip(names, results, strict=True))
            cache = {key: value for name, value in outputs.items() if (key := _state(name))}
            if (vocab := outputs["logits"].shape[-1]) != self.spec.vocab:
                raise ArchcError(f"{self.path} has {vocab:,} logits, but the checkpoint has {self.spec.vocab:,} tokens")
            logits.append(outputs["logits"].reshape(-1, vocab))
        return np.concatenate(logits), cache

    def _input(self, input: Any, ids: np.ndarray, past: int, cache: Arrays) -> np.ndarray:
        end = past + len(ids)
        if key := _state(input.name):
            return cache[key] if key in cache else np.zeros(self._empty_shape(input))
        if input.name == "attention_mask":
            return np.arange(input.shape[-1] if isinstance(input.shape[-1], int) else end)[None] < end
        leading = [size if isinstance(size, int) else 1 for size in input.shape[:-1]]  # multimodal RoPE has 3
        return np.broadcast_to(ids if input.name == "input_ids" else np.arange(past, end), (*leading, len(ids)))

    def _empty_shape(self, input: Any) -> list[int]:
        """The graph leaves open the batch, the length, which starts at 0, and sometimes the width of a head."""
        sizes = [int(size) if str(size).isdigit() else int(axis == 0) for axis, size in enumerate(input.shape)]
        if len(sizes) == 4 and (mixer := _owner(self.spec, input.name)):
            sizes[3] = sizes[3] or _head_width(mixer, input.name)
            if input.shape[2] == "past_sliding_length":  # GenAI's buffer, whose oldest tokens the graph evicts
                sizes[2] = (getattr(mixer, "window", None) or 0) + LONGEST_CALL
        return sizes

    def _open(self, path: Path) -> ort.InferenceSession:
        if (provider := PROVIDERS.get(self.device or "cpu")) is None:
            raise ArchcError(f"unknown device `{self.device}`; use {' or '.join(PROVIDERS)}")
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the reference needs the cores too
        settings = {"use_tf32": "0"} if self.device == "cuda" else {}
        try:
            session = ort.InferenceSession(path, options, [(provider, settings)], enable_fallback=False)
        except ORT_ERRORS as error:
            raise ArchcError(f"ONNX Runtime cannot load {path}: {error}") from None
        if provider not in session.get_providers():
            raise UnavailableError(f"ONNX Runtime cannot use --device {self.device} here")
        _check_interface(path, session.get_inputs(), session.get_outputs())
        return session


def _state(name: str) -> str | None:
    """What the names of one cache tensor's input and output have in common."""
    return match[1] if (match := STATE.fullmatch(name)) else None


def _owner(spec: Model, name: str) -> Mixer | None:
    """The mixer that a cache tensor belongs to. Of two in one layer, the one that attends has the keys and values."""
    layer = re.search(r"\d+", name)
    if not layer or int(layer[0]) >= len(spec.layers) or not (mixer := spec.layers[int(layer[0])].mixer):
        return None
    attends = bool(ENTRIES.search(_state(name) or ""))
    return next((it for it in mixer.parts() if isinstance(it, Attention | Mla) == attends), mixer)


def _head_width(mixer: Mixer, name: str) -> int:
    """The last axis of a mixer's keys, or else of its values or recurrent state."""
    width = getattr(mixer, "head_dim", 0)
    if (entries := ENTRIES.search(_state(name) or "")) and entries[1] == "key":
        return width + getattr(mixer, "rope_dim", 0)
    return getattr(mixer, "value_dim", None) or width


def _prunes_logits(session: ort.InferenceSession) -> bool:
    """Whether it takes many tokens and gives the logits of the last."""
    shapes = {it.name: it.shape for it in session.get_inputs() + session.get_outputs()}
    return shapes["input_ids"][-1] != 1 and (len(shapes["logits"]) == 2 or shapes["logits"][1:2] == [1])


def _check_interface(path: Path, inputs: list[Any], outputs: list[Any]) -> None:
    for name, given in (("input_ids", inputs), ("logits", outputs)):
        if name not in (it.name for it in given):
            raise ArchcError(f"{path} has no `{name}`")
    returned = {_state(it.name) for it in outputs} - {None}
    for it in inputs:
        if it.name not in TOKEN_INPUTS and _state(it.name) not in returned:
            known = ", ".join(TOKEN_INPUTS)
            raise ArchcError(f"{path} takes `{it.name}`, which is neither a cache that it returns nor one of {known}")
        if it.name == "input_ids" and isinstance(it.shape[-1], int) and it.shape[-1] != 1:
            raise ArchcError(f"{path} takes exactly {it.shape[-1]} `{it.name}` at a time; export it for any number")
    for it in inputs + outputs:
        if it.type not in DTYPES:
            raise ArchcError(f"`{it.name}` of {path} is a {it.type}; only float32 and float16 graphs can be checked")
