"""From rows of any lengths to calls of the graph: long rows are cut into chunks, and like lengths go together."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from archc.ir.signature import AHEAD, CALL_INPUTS, IDS, LENGTHS, PAST, SLOTS, SLOTS_INPUT
from archc.ir.types import TOKENS, WANTED, Type
from archc.runtime.cuda.placement import Placement
from archc.runtime.runners.base import Arrays, Runner
from archc.runtime.state.journal import MOST_REWOUND, REPLAY

SPARE_SHARE = 16  # a call is worth chunk / 16 tokens of padding, since it has to read the weights again
SPARE_TOKENS = 32  # the same, for the idle rows between those of one call
SHORT_PAST = 1024  # tokens that cost little to attend to beside a pass over the weights


class Feed(NamedTuple):
    """New tokens for one row of a state."""

    row: int
    past: int
    ids: np.ndarray
    wanted: int  # how many of the last tokens need logits
    given: Mapping[str, np.ndarray] = {}  # [tokens, ...] for each of `Signature.given`
    replayed: int = 0  # of the `past` tokens, the last ones, which the row's journal holds
    recorded: bool = False  # whether the new tokens go to the journal. The feeds of a call agree on this.
    observed: int = 0  # no logits or state are read before the token at this position; see `AHEAD`

    @property
    def ahead(self) -> int:
        return max(self.observed - (self.past + len(self.ids) - 1), 0)

    def values_of(self, output: Type) -> int:
        """How many of this output's values belong to these tokens."""
        return self.wanted if output.lead == WANTED else len(self.ids)

    def part(self, start: int, size: int) -> "Feed":
        """At most `size` of its tokens, from `start` on."""
        ids, later = self.ids[start : start + size], max(len(self.ids) - start - size, 0)
        given = {name: values[start : start + size] for name, values in self.given.items()}
        wanted = min(max(self.wanted - later, 0), len(ids))
        past, replayed = self.past + min(start, len(self.ids)), 0 if start else self.replayed
        return Feed(self.row, past, ids, wanted, given, replayed, self.recorded, self.observed)


def chunks(feeds: Sequence[Feed], size: int) -> list[list[Feed]]:
    """Each feed's first `size` tokens, then each one's next, and so on. A feed that has ended has no ids."""
    longest = max((len(feed.ids) for feed in feeds), default=0)
    if 0 < longest <= size:
        return [list(feeds)]
    return [[feed.part(start, size) for feed in feeds] for start in range(0, longest, size)]


def plan(feeds: Sequence[Feed], chunk: int, runner: Runner, most: int = 2**62) -> list[list[Feed]]:
    """The feeds of each call, in ascending order of row. A call has at `most` so many tokens, if it can be cut."""
    size = min(chunk, most)
    if any(feed.recorded for feed in feeds):  # a second call would apply the first one's tokens for good
        chunk, size = max(chunk, MOST_REWOUND), max(size, MOST_REWOUND)
    parts, room = chunks(feeds, size), min(runner.full_rows * chunk, most)
    if runner.pads_past and len(feeds) > 1:
        parts = [alike for pieces in parts for alike in _by_past(pieces)]
    return [group for pieces in parts for group in _grouped(pieces, chunk, room)]


def _by_past(pieces: list[Feed]) -> Iterable[list[Feed]]:
    """Rows whose contexts are short, and then those within a factor of two of one another."""
    octaves = defaultdict[int, list[Feed]](list)
    for piece in pieces:
        if len(piece.ids):
            octaves[(piece.past // SHORT_PAST).bit_length()].append(piece)
    return octaves.values()


def _grouped(pieces: list[Feed], chunk: int, room: int) -> list[list[Feed]]:
    """Take rows from the longest down, and begin a new call when the padding would cost more than one."""
    if len(pieces) == 1:
        return [pieces]
    groups: list[list[Feed]] = []
    longest = tokens = most_wanted = 0  # of the last group
    for piece in sorted((feed for feed in pieces if len(feed.ids)), key=lambda feed: (-len(feed.ids), feed.row)):
        rows = len(groups[-1]) + 1 if groups else 0
        tokens, most_wanted = tokens + len(piece.ids), max(most_wanted, piece.wanted)
        if (
            groups
            and rows * longest - tokens <= chunk // SPARE_SHARE + tokens // SPARE_SHARE
            and rows * longest <= room
            and rows * most_wanted <= chunk
        ):
            groups[-1].append(piece)
        else:
            groups.append([piece])
            longest, tokens, most_wanted = len(piece.ids), len(piece.ids), piece.wanted
    return [sorted(group, key=lambda feed: feed.row) for group in groups]


def inputs_of(feeds: Sequence[Feed], types: Mapping[str, Type]) -> Arrays:
    """A graph's inputs of these `types`, with `slots` and any `replay` or `ahead`, for one call."""
    rows, past, ids, wanted, given, replayed, recorded, _ = zip(*feeds, strict=True)
    lengths = list(map(len, ids))
    numbers, inputs = {LENGTHS: lengths, PAST: past, SLOTS: rows}, {}
    for name, type in {**types, **SLOTS_INPUT}.items():
        if type.lead == TOKENS:
            array = inputs[name] = np.zeros((len(rows), max(*lengths, 1), *type.shape), type.dtype)
            for index, length in enumerate(lengths):
                if length:
                    array[index, :length] = ids[index] if name == IDS else given[index][name]
        else:
            inputs[name] = np.asarray(_last(wanted, lengths) if type.lead == WANTED else numbers[name], type.dtype)
    if any(replayed) or any(recorded):
        inputs[REPLAY] = np.array([any(recorded), *replayed], np.int32)
    if ahead := min((feed.ahead for feed in feeds if len(feed.ids)), default=0):
        inputs[AHEAD] = np.array([ahead], np.int32)
    return inputs


def _last(counts: Sequence[int], lengths: Sequence[int]) -> np.ndarray:
    """[batch, n]: the indices of each row's last `count` tokens, and then any valid ones."""
    first = np.array([[max(length - (count or 1), 0)] for length, count in zip(lengths, counts, strict=True)], np.int32)
    return first if max(counts) <= 1 else np.minimum(first + np.arange(max(counts)), max(lengths) - 1)


def feed(rows: Sequence[np.ndarray], past: np.ndarray, *, all_logits: bool) -> Arrays:
    """The `CALL_INPUTS` of one call on the first rows of a state, however long they are."""
    feeds = [Feed(row, past[row], ids, len(ids) if all_logits else 1) for row, ids in enumerate(rows)]
    return inputs_of(feeds, CALL_INPUTS)


def slots_of(inputs: Arrays) -> np.ndarray:
    """The state's row for each row of a call."""
    return inputs[SLOTS] if SLOTS in inputs else np.arange(len(inputs["lengths"]), dtype=np.int32)


def in_windows(
    inputs: Arrays, run: Callable[[Arrays, int], Arrays], placement: Placement, most: int | None = None, block: int = 1
) -> Arrays:
    """A step of a graph that has no `slots`, and so works on consecutive rows of the state.

    `run(inputs, first)` is such a call on the rows from `first` on, which is a multiple of `block`. It gets at most
    `most` rows, and gives arrays of `placement`. Idle rows between the call's own go along with no tokens, unless
    another call is cheaper.
    """
    slots, given = slots_of(inputs).tolist(), {name: array for name, array in inputs.items() if name != SLOTS}
    tokens = max(array.shape[1] for array in given.values() if array.ndim > 1)
    windows: list[tuple[int, list[int]]] = []  # the first row of each, and its rows of the call
    for index, slot in enumerate(slots):
        fits = windows and (most is None or slot < windows[-1][0] + most)
        if fits and ((slot - slots[index - 1] - 1) * tokens <= SPARE_TOKENS or slot < windows[-1][0] + block):
            windows[-1][1].append(index)
        else:
            windows.append((slot - slot % block, [index]))
    if len(windows) == 1 and slots[-1] - windows[0][0] == len(slots) - 1:
        return run(given, windows[0][0])

    parts = []
    for first, members in windows:
        places = [slots[index] - first for index in members]
        member_at = dict(zip(places, members, strict=True))
        # An idle row borrows the first member's values, since those may be on a GPU, and has no tokens.
        sources = [member_at.get(place, members[0]) for place in range(places[-1] + 1)]
        spread = {name: array[sources] for name, array in given.items()}
        idle = [place for place in range(len(sources)) if place not in member_at]
        for name in spread.keys() & CALL_INPUTS.keys():
            spread[name][idle] = 0
        parts.append({name: array[places] for name, array in run(spread, first).items()})
    return {name: placement.concatenate([part[name] for part in parts]) for name in parts[0]}
