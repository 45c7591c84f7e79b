"""From rows of any lengths to calls of the graph: long rows are cut into chunks, and like lengths go together."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from archc.ir.signature import SLOTS
from archc.runtime.cuda.placement import Placement
from archc.runtime.runners.base import Arrays, Runner

SPARE_SHARE = 16  # a call is worth chunk / 16 tokens of padding, since it has to read the weights again
SPARE_TOKENS = 32  # the same, for the idle rows between those of one call
SHORT_PAST = 1024  # tokens that cost little to attend to beside a pass over the weights


class Feed(NamedTuple):
    """New tokens for one row of a state."""

    slot: int  # the row
    past: int
    ids: np.ndarray
    wanted: int  # how many of the last tokens need logits


def chunks(feeds: Sequence[Feed], size: int) -> Iterator[list[Feed]]:
    """Each feed's first `size` tokens, then each one's next, and so on. A feed that has ended has no ids."""
    longest = max((len(it.ids) for it in feeds), default=0)
    if 0 < longest <= size:
        yield list(feeds)
        return
    for start in range(0, longest, size):
        pieces = []
        for slot, past, ids, wanted in feeds:
            piece, later = ids[start : start + size], max(len(ids) - start - size, 0)
            pieces.append(Feed(slot, past + min(start, len(ids)), piece, min(max(wanted - later, 0), len(piece))))
        yield pieces


def plan(feeds: Sequence[Feed], chunk: int, runner: Runner) -> list[list[Feed]]:
    """The rows of each call, in ascending order of slot."""
    parts = chunks(feeds, chunk)
    if runner.pads_past and len(feeds) > 1:
        parts = (alike for pieces in parts for alike in _by_past(pieces))
    return [group for pieces in parts for group in _grouped(pieces, chunk, runner.full_rows * chunk)]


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
    for piece in sorted((it for it in pieces if len(it.ids)), key=lambda it: (-len(it.ids), it.slot)):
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
    return [sorted(group, key=lambda it: it.slot) for group in groups]


def inputs_of(feeds: Sequence[Feed]) -> Arrays:
    """The graph's inputs for one call, in which some row has a token. A row's wanted logits come first."""
    slots, past, rows, counts = zip(*feeds, strict=True)
    lengths, most = [len(row) for row in rows], max(*counts, 1)
    ids = np.zeros((len(rows), max(lengths)), np.int32)
    for index, row in enumerate(rows):
        ids[index, : len(row)] = row
    wanted = np.array([[max(length - (count or 1), 0)] for length, count in zip(lengths, counts, strict=True)], "i4")
    if most > 1:
        wanted = np.minimum(wanted + np.arange(most, dtype=np.int32), ids.shape[1] - 1)
    return {
        "input_ids": ids,
        "lengths": np.array(lengths, np.int32),
        "past": np.array(past, np.int32),
        "wanted": wanted,
        SLOTS: np.array(slots, np.int32),
    }


def feed(rows: Sequence[np.ndarray], past: np.ndarray, *, all_logits: bool) -> Arrays:
    """The inputs of one call on the first rows of a state, however long they are."""
    return inputs_of([Feed(at, past[at], row, len(row) if all_logits else 1) for at, row in enumerate(rows)])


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
    slots, given = slots_of(inputs).tolist(), {name: it for name, it in inputs.items() if name != SLOTS}
    tokens = max(it.shape[1] for it in given.values() if it.ndim > 1)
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
        spread = {name: np.zeros((places[-1] + 1, *it.shape[1:]), it.dtype) for name, it in given.items()}
        for name, array in spread.items():
            array[places] = given[name][members]
        parts.append({name: it[places] for name, it in run(spread, first).items()})
    return {name: placement.concatenate([part[name] for part in parts]) for name in parts[0]}
