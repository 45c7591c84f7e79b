"""The cases that only another tool's graph has: batches with padding, and positions that are not the cache's length.

The reference never sees padding. Each row must give what it gives alone.
"""

from collections.abc import Sequence
from math import inf

from archc.verification.foreign.host import ENTRIES, MASK, POSITIONS, ForeignRunner, state_name
from archc.verification.foreign.outline import Outline
from archc.verification.plan.cases import Call, Case

PROMPT, STEPS = 24, 6  # at most so many tokens in the first call, and then so many single ones
# These read only how many tokens of a row are real, and take them to come first.
COUNTING_OPERATORS = {"GroupQueryAttention", "SparseAttention"}


def batch_cases(
    graphs: Sequence[ForeignRunner], outline: Outline, context: int, *, bundle: bool
) -> tuple[list[Case], dict[str, str]]:
    """Those that all the graphs can be asked, and why not each of the others. A `bundle` may have to run them too."""
    # Until the first boundary, it cannot matter whether a graph counts tokens or places in its cache.
    room = min([context, *(boundary.tokens for boundary in outline.boundaries)])
    kinds = {
        "batch": (_case("batch", context, "right", ragged=False), _why_no_batch),
        "left-padded": (_case("left-padded", context, "left"), _why_no_left_padding),
        "right-padded": (_right_padded(graphs, context, room), _why_no_right_padding),
        "offset": (_offset(graphs, room), _why_no_offset),
    }
    cases, unasked = [], {}
    for name, (case, why_not) in kinds.items():
        if reason := next(filter(None, map(why_not, graphs)), None):
            unasked[name] = reason
        elif case is None:
            unasked[name] = "the model's context or first boundary is too short"
        elif bundle and case.skip:
            unasked[name] = "a bundle takes no positions"
        else:
            cases.append(case)
    if any(not graph.caches for graph in graphs):
        unasked["cache"] = "the graph has none, so each call read its whole row again"
    return cases, unasked


def _case(name: str, room: int, side: str, *, ragged: bool = True, goes_on: bool = True) -> Case | None:
    steps = min(STEPS, room // 3) if goes_on else 0
    if (width := min(PROMPT, room - steps)) < 3:
        return None
    lengths = (width * 2 // 3, width, width // 3) if ragged else (width,) * 3
    return Case(name, (Call(lengths), *[Call((1, 1, 1))] * steps), padding=side)


def _right_padded(graphs: Sequence[ForeignRunner], context: int, room: int) -> Case | None:
    """Later tokens leave the padding in the middle of the cache. A recurrent state cannot forget it."""
    goes_on = all(
        graph.takes(MASK)
        and (graph.takes(POSITIONS) or _counts_tokens(graph))
        and not _writes_at_positions(graph)
        and (graph.caches and all(ENTRIES.search(state_name(port.name)) for port in graph.caches))
        for graph in graphs
    )
    return (goes_on and _case("right-padded", room, "right")) or _case("right-padded", context, "right", goes_on=False)


def _offset(graphs: Sequence[ForeignRunner], room: int) -> Case | None:
    """Rotary embeddings hide an offset that all tokens share, so the positions jump after the prompt."""
    steps = min(STEPS, room // 4) if all(graph.caches for graph in graphs) else 1
    if (prompt := min(PROMPT, (room - steps) // 2)) < 2:
        return None
    return Case("offset", (Call((prompt,)), *[Call((1,))] * steps), skip=prompt)


def _why_no_batch(graph: ForeignRunner) -> str | None:
    return None if graph.batches else "the graph does not take three rows"


def _why_no_left_padding(graph: ForeignRunner) -> str | None:
    if not graph.takes(MASK):
        return f"the graph takes no `{MASK}`"
    if counting := _counts_tokens(graph):
        return f"{counting} takes padding only on the right"
    outline = graph.outline
    absolute = min((boundary.tokens for boundary in outline.boundaries if boundary.name != "window"), default=inf)
    if not graph.takes(POSITIONS) and not (outline.relative and absolute > PROMPT + STEPS):
        return f"the graph takes no `{POSITIONS}`, which padding would shift"
    return _writes_at_positions(graph)


def _why_no_right_padding(graph: ForeignRunner) -> str | None:
    return None if graph.all_logits else "the graph gives only the last place's logits"


def _why_no_offset(graph: ForeignRunner) -> str | None:
    if not graph.takes(POSITIONS):
        return f"the graph takes no `{POSITIONS}`"
    if not graph.caches and not graph.takes(MASK):
        return f"with no cache and no `{MASK}`, a jump in positions may begin a new sequence"
    return _writes_at_positions(graph)


def _counts_tokens(graph: ForeignRunner) -> str | None:
    return min((name for session in graph.sessions for name in session.operators & COUNTING_OPERATORS), default=None)


def _writes_at_positions(graph: ForeignRunner) -> str | None:
    counted = graph.takes("cache_position") or any(port.dtype.startswith("int") for port in graph.caches)
    return f"`{POSITIONS}` may be the places in a cache of fixed size" if graph.fixed_size and not counted else None
