"""A host for other tools' graphs, which take tokens and usually a cache, and give `logits` and the next cache."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from archc.errors import ArchcError
from archc.ir.signature import CALL_INPUTS, LOGITS, Signature
from archc.ir.types import WANTED, Type
from archc.runtime.runners.base import Arrays, Memory, Runner
from archc.runtime.runners.batching import slots_of
from archc.runtime.state.memory import HostMemory
from archc.verification.foreign.outline import Outline
from archc.verification.foreign.sessions import Port, RefusedCallError, Session
from archc.verification.plan.cases import LONGEST_CALL, Case

DTYPES = ("float32", "float16", "int64", "int32", "bool")
STATE = re.compile(r"(?:past_key_values|past|present|(?:input\.|output\.)?(?:past_key_values|cache))[._](.+)")
ENTRIES = re.compile(r"(key|value)s?\b")  # in the name of an attention layer's cache
IDS, EMBEDS, MASK, POSITIONS = "input_ids", "inputs_embeds", "attention_mask", "position_ids"
KEPT_LOGITS = ("num_logits_to_keep", "logits_to_keep")
KNOWN_INPUTS = (IDS, EMBEDS, MASK, POSITIONS, "cache_position", "use_cache_branch", *KEPT_LOGITS)

Embed = Callable[[np.ndarray], Arrays]  # from token ids to `inputs_embeds`, and whatever else goes with them


@dataclass(frozen=True)
class Held:
    """What the graph has seen of one batch. No array is ever written to, so copies share them."""

    ids: np.ndarray  # [rows, tokens], with padding
    mask: np.ndarray  # the same; False for padding
    positions: np.ndarray
    cache: Arrays = field(default_factory=dict)  # by the name that its input and output share

    @classmethod
    def empty(cls, rows: int) -> "Held":
        return cls(np.zeros((rows, 0), int), np.zeros((rows, 0), bool), np.zeros((rows, 0), int))

    def followed_by(self, ids: np.ndarray, mask: np.ndarray, skip: int) -> "Held":
        """Positions count real tokens, and after the first call they are `skip` ahead."""
        counts = self.mask.sum(1, keepdims=True) + mask.cumsum(1)
        positions = np.maximum(counts - 1, 0) + (skip if self.ids.size else 0)
        pairs = (self.ids, ids), (self.mask, mask), (self.positions, positions)
        longer_ids, longer_mask, longer_positions = (np.concatenate(pair, 1) for pair in pairs)
        return Held(longer_ids, longer_mask, longer_positions, self.cache)


class RowMemory(HostMemory):
    """A batch is kept under its first row. It has only that row, unless the case is padded."""

    def __init__(self, batch: int) -> None:
        super().__init__({}, batch)
        self.rows: dict[int, Held | None] = {}  # None once the graph has failed on the row
        self.case = Case("", ())  # that is being run

    def copy(self, past: Sequence[int]) -> "RowMemory":
        other = RowMemory(self.batch)
        other.rows, other.case = dict(self.rows), self.case
        return other

    def lengthen(self, row: int, copied: np.ndarray) -> None:
        """Make position p of each cache that holds every token a copy of its position `copied[p]`."""
        if (held := self.rows[row]) is None:
            return
        fed, longer = int(copied.max()) + 1, {}
        for name, array in held.cache.items():
            if array.dtype.kind == "i":  # a count of tokens
                longer[name] = np.where(array == fed, len(copied), array)
            elif ENTRIES.search(name) and array.ndim > 2 and array.shape[-2] >= fed:  # longer, if its size is fixed
                longer[name] = np.concatenate([array[..., copied, :], array[..., len(copied) :, :]], -2)
        positions = np.arange(len(copied))[None]
        self.rows[row] = Held(held.ids[:, copied], held.mask[:, copied], positions, held.cache | longer)

    def clear(self, row: int) -> None:
        self.rows.pop(row, None)


class ForeignRunner(Runner):
    """The first of `sessions` takes a row's first call, and the last takes the rest.

    Rows go one at a time, unless their case is padded. A graph with no cache reads the whole row again in each call.
    A call that the graph refuses gives NaN, as does the rest of its row, and `failures` says why.
    """

    def __init__(self, sessions: list[Session], outline: Outline, embed: Embed | None = None) -> None:
        self.sessions, self.outline, self.embed = sessions, outline, embed
        self.failures: list[str] = []
        embedded = list(embed(np.zeros((1, 1), int))) if embed else []
        for session in sessions:
            _check_interface(session, embedded)
        self.caches = [port for port in sessions[-1].inputs.values() if state_name(port.name)]
        ports = [*sessions[-1].inputs.values(), *(session.outputs[LOGITS] for session in sessions)]
        self.dtype = "float16" if any(port.dtype == "float16" for port in ports) else "float32"
        self.all_logits = not any(map(_prunes_logits, sessions))
        self.batches = all(_rows_of(session) > 2 for session in sessions)
        sizes = [port.shape[-2] for port in self.caches if re.search(r"\.keys?$", port.name) and len(port.shape) == 4]
        fixed = [size for size in sizes if isinstance(size, int)]
        self.fixed_size = bool(sizes) and fixed == sizes  # of the cache
        longest = [*(session.most_context for session in sessions), *([max(fixed)] if self.fixed_size else [])]
        self.max_context = min(outline.context, *longest, *([] if self.caches else [sessions[0].most_tokens]))
        self.signature = Signature(CALL_INPUTS, {LOGITS: Type((self._vocab(),), WANTED)}, {}, {})

    @property
    def can_jump(self) -> bool:
        """GenAI's buffer for a window evicts by a rule of its own, so a longer past cannot be made up for it."""
        return bool(self.caches) and all(
            "past_sliding_length" not in port.shape
            and (ENTRIES.search(state_name(port.name)) or re.search("conv|recurrent|ssm|length", port.name))
            for port in self.caches
        )

    def takes(self, name: str) -> bool:
        return all(name in session.inputs for session in self.sessions)

    def allocate(self, batch: int) -> RowMemory:
        return RowMemory(batch)

    def step(self, inputs: Arrays, memory: Memory) -> Arrays:
        assert isinstance(memory, RowMemory)
        types, lengths, slots = self.signature.outputs | self.signature.taps, inputs["lengths"], slots_of(inputs)
        wanted, tokens = inputs["wanted"], inputs[IDS].shape[1]
        results = {
            name: np.full((len(lengths), wanted.shape[1] if name == LOGITS else tokens, *type.shape), np.nan, "float32")
            for name, type in types.items()
        }
        case, live = memory.case, np.flatnonzero(lengths)
        width = int(lengths.max())
        for rows in [live] if case.padding and self.batches else live[:, None]:
            if (held := memory.rows.get(slot := int(slots[rows[0]]), Held.empty(len(rows)))) is None:
                continue
            ids, mask = _padded(inputs[IDS][rows], lengths[rows], width if case.padding else 0, case.padding)
            try:
                given, memory.rows[slot] = self.feed(held, ids, mask, case.skip)
            except RefusedCallError as error:
                call = f"{ids.shape[1]:,} tokens after {held.ids.shape[1]:,}"
                self.failures.append(f"the graph failed on {call}: {error}")
                memory.rows[slot] = None
                continue
            for index, row in enumerate(rows.tolist()):
                for name, values in given.items():
                    real = values[index, mask[index]] if values.shape[1] == mask.shape[1] else values[index, -1:]
                    places = wanted[row] if name == LOGITS else np.arange(tokens)
                    results[name][row] = real.take(places, axis=0, mode="clip")
        return results

    def feed(self, held: Held, ids: np.ndarray, mask: np.ndarray, skip: int = 0) -> tuple[Arrays, Held]:
        """The results for every new token or for the last, and what is held then. The graph may take fewer at once."""
        start, held, parts = held.ids.shape[1], held.followed_by(ids, mask, skip), []
        while start < held.ids.shape[1]:
            session = self.sessions[-1 if start else 0]
            stop = min(start + _tokens_of(session), held.ids.shape[1])
            first = start if self.caches else 0
            feed = self._inputs(session, held, first, stop)
            outputs = session.run(feed)
            results = self.results(session, feed | outputs, len(ids), first, stop)
            parts.append({name: values[:, start - stop :] for name, values in results.items()})
            cache = {key: value for name, value in outputs.items() if (key := state_name(name))}
            start, held = stop, replace(held, cache=cache)
        return {name: np.concatenate([part[name] for part in parts], 1) for name in parts[0]}, held

    def results(self, session: Session, values: Arrays, rows: int, start: int, stop: int) -> Arrays:
        """Of the `values` of a call on the tokens from `start` to `stop`, those to return: [rows, tokens, width]."""
        logits = values[LOGITS]
        if logits.size not in (rows * logits.shape[-1], rows * (stop - start) * logits.shape[-1]):
            raise RefusedCallError(f"its logits have the shape {list(logits.shape)}, for {rows} rows")
        return {LOGITS: logits.reshape(rows, -1, logits.shape[-1])}

    def _inputs(self, session: Session, held: Held, start: int, stop: int) -> Arrays:
        ids = held.ids[:, start:stop]
        given = {
            IDS: ids,
            MASK: held.mask[:, :stop],
            POSITIONS: held.positions[:, start:stop],
            "cache_position": np.arange(start, stop),
            "use_cache_branch": np.array(start > 0),
            **dict.fromkeys(KEPT_LOGITS, np.array(stop - start)),
            **(self.embed(ids) if self.embed and EMBEDS in session.inputs else {}),
        }
        feed = {}
        for name, port in session.inputs.items():
            if key := state_name(name):
                array = held.cache[key] if key in held.cache else np.zeros(self._empty_shape(port, len(ids)))
            else:
                array = given[name]
                if name == MASK and isinstance(size := port.shape[-1], int):
                    array = np.pad(array, [(0, 0), (0, max(size - stop, 0))])
                leading = port.shape[: max(len(port.shape) - array.ndim, 0)]  # multimodal RoPE has 3 positions
                array = np.broadcast_to(array, (*(n if isinstance(n, int) else 1 for n in leading), *array.shape))
            feed[name] = np.asarray(array, port.dtype, order="C")
        return feed

    def _empty_shape(self, port: Port, rows: int) -> list[int]:
        """The graph leaves open the batch, the length, which starts at 0, and sometimes the width of a head."""
        sizes = [int(str(size)) if str(size).isdigit() else rows * (axis == 0) for axis, size in enumerate(port.shape)]
        if len(sizes) == 4 and (layer := layer_of(port.name)) is not None:
            entries = ENTRIES.search(state_name(port.name))
            known = self.outline.cache_sizes(layer, attends=bool(entries))
            sizes[3] = sizes[3] or (known.key if entries and entries[1] == "key" else known.value)
            if port.shape[2] == "past_sliding_length":  # GenAI's buffer, whose oldest tokens the graph evicts
                sizes[2] = known.window + LONGEST_CALL
        return sizes

    def _vocab(self) -> int:
        session = self.sessions[0]
        if (shape := session.outputs[LOGITS].shape) and isinstance(shape[-1], int):
            return shape[-1]
        try:
            return self.feed(Held.empty(1), np.zeros((1, 2), int), np.ones((1, 2), bool))[0][LOGITS].shape[-1]
        except RefusedCallError as error:
            if self.outline.spec:
                return self.outline.spec.vocab
            raise ArchcError(f"{session.path} cannot run two tokens: {error}") from None


def state_name(name: str) -> str:
    """What the names of one cache tensor's input and output have in common. Empty for any other name."""
    return match[1] if (match := STATE.fullmatch(name)) else ""


def layer_of(name: str) -> int | None:
    return int(number[0]) if (number := re.search(r"\d+", name)) else None


def _padded(ids: np.ndarray, lengths: np.ndarray, width: int, side: str | None) -> tuple[np.ndarray, np.ndarray]:
    """The rows at `width` or their own length, and their mask. A row pads with its first token, which has weight."""
    mask = np.arange(width or lengths.max()) < lengths[:, None]
    real = ids[:, : mask.shape[1]][mask]
    mask = mask[:, ::-1] if side == "left" else mask
    padded = np.repeat(ids[:, :1], mask.shape[1], 1)
    padded[mask] = real
    return padded, mask


def _tokens_port(session: Session) -> Port:
    return session.inputs.get(IDS) or session.inputs[EMBEDS]


def _rows_of(session: Session) -> int:
    """The most in one call."""
    ports = [
        _tokens_port(session),
        *(port for name, port in session.inputs.items() if name == MASK or state_name(name)),
    ]
    return 1 if any(len(port.shape) > 1 and isinstance(port.shape[0], int) for port in ports) else session.most_rows


def _tokens_of(session: Session) -> int:
    """The most of a row in one call."""
    return 1 if _tokens_port(session).shape[1] == 1 else session.most_tokens


def _prunes_logits(session: Session) -> bool:
    """Whether it takes many tokens and gives the logits of the last."""
    shape = session.outputs[LOGITS].shape
    return _tokens_of(session) > 1 and (len(shape) == 2 or shape[1:2] == [1])


def _check_interface(session: Session, embedded: list[str]) -> None:
    path, returned = session.path, set(map(state_name, session.outputs)) - {""}
    if IDS not in session.inputs and EMBEDS not in session.inputs:
        raise ArchcError(f"{path} has no `{IDS}` or `{EMBEDS}`")
    if LOGITS not in session.outputs:
        raise ArchcError(f"{path} has no `{LOGITS}`")
    if EMBEDS in session.inputs and EMBEDS not in embedded:
        raise ArchcError(f"{path} takes `{EMBEDS}`, so it needs --source CHECKPOINT for the embedding")
    for name, port in session.inputs.items():
        if name not in (*KNOWN_INPUTS, *embedded) and state_name(name) not in returned:
            known = ", ".join(KNOWN_INPUTS)
            raise ArchcError(f"{path} takes `{name}`, which is neither a cache that it returns nor one of {known}")
        if name in (IDS, MASK, EMBEDS) and len(port.shape) != (axes := 2 + (name == EMBEDS)):
            raise ArchcError(f"`{name}` of {path} has {len(port.shape)} axes, and archc feeds {axes}")
    tokens = _tokens_port(session)
    if isinstance(count := tokens.shape[1], int) and (count != 1 or not returned):
        raise ArchcError(f"{path} takes exactly {count} `{tokens.name}` at a time; export it for any number")
    for port in (*session.inputs.values(), session.outputs[LOGITS]):
        if port.dtype not in DTYPES:
            raise ArchcError(f"`{port.name}` of {path} is {port.dtype}; only float32 and float16 graphs can be checked")
