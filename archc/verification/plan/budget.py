"""Which cases to run, and how many tokens at once. Decided from the graph and never from the clock."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

from torch import fx

from archc.blocks.base import Boundary
from archc.errors import ArchcError
from archc.graph.lower import signature
from archc.ir.op import traits_of
from archc.ir.types import Type
from archc.verification.plan.cases import FAR, LONGEST_CALL, SHORT, Case, Cases, crosses, far, length_past, within_reach
from archc.verification.plan.chat import Chat
from archc.verification.report.report import Crossing
from archc.weights.recipes import Original

LENGTHS = (275, 96, 48, 24, 12)  # the first is past the tiles that kernels work in; the quick check may settle for less
CALL_SIZE = Boundary("call size", LONGEST_CALL)
PAST_ONE_CALL = LONGEST_CALL + 13
MEMORY = 2**29  # bytes of activations, taps and logits in flight
LOGITS = 2**25  # logits kept for comparison, besides those that end a call
REACH_CALLS = 32  # that the tokens within a graph's reach are cut into
PADDING = 128  # tokens of padding that cost about as much as reading the weights once more

# Work is counted in floating-point operations, or in as many as take the same time.
QUICK_WORK = 5e11
OPERATOR_WORK = 2e5  # starting one operator
CALL_TOKENS = 8  # tokens whose arithmetic takes as long as one pass over their weights


@dataclass(frozen=True, kw_only=True)
class Coverage:
    """What a user asks of a verification."""

    quick: bool = False
    cases: Sequence[str] = ()  # keeps only those so named
    tokens: int | None = None  # in the long cases
    seed: int = 0


@dataclass(frozen=True)
class Plan:
    cases: list[Case]
    capacity: int  # tokens in one call of the bundle or of the reference
    stride: int  # logits are compared at each multiple of this position, and wherever a call ends
    crossings: list[Crossing]

    def groups(self) -> list[list[Case]]:
        """Cases that share the reference's batch, since each of its calls may read every weight again."""
        groups: list[list[Case]] = []
        for case in sorted(self.cases, key=lambda case: (_alone(case), -max(case.lengths))):
            if groups and self._joins(case, groups[-1]):
                groups[-1].append(case)
            else:
                groups.append([case])
        return groups

    def _joins(self, case: Case, group: list[Case]) -> bool:
        longest = max(group[0].lengths)
        rows = sum(len(member.lengths) * (1 + member.end_to_end) for member in (*group, case))
        return not _alone(case) and longest - max(case.lengths) <= PADDING and rows * longest <= self.capacity


def _alone(case: Case) -> bool:
    return bool(case.starts or case.skip)


@dataclass(frozen=True)
class Workload:
    """What a model costs to check. The reference scores every pair of tokens."""

    vocab: int
    capacity: int  # as in a plan
    token: float  # the work of each token
    pair: float
    call: float

    @classmethod
    def of(cls, graph: fx.Graph) -> "Workload":
        recipes = (node.meta["recipe"] for node in graph.find_nodes(op="get_attr"))
        weights = sum(2 * prod(one.shape) * one.weight.used for one in recipes if isinstance(one, Original))
        memories = [prod(state.shape) for state in signature(graph).state.values() if state.kind == "recurrent"]
        token = weights + sum(60 * size + 10 * OPERATOR_WORK for size in memories)
        queries = [node.kwargs["q"].meta["type"] for node in graph.nodes if traits_of(node).keys]
        pair = sum(4 * q.size + 200 * q.shape[0] for q in queries)
        call = CALL_TOKENS * weights + OPERATOR_WORK * len(graph.nodes)
        return cls(signature(graph).vocab, _capacity(graph), token, pair, call)

    @classmethod
    def of_size(cls, vocab: int, parameters: int) -> "Workload":
        """For a model that archc has no graph of."""
        return cls(vocab, 3 * LONGEST_CALL, 2 * parameters, 0, CALL_TOKENS * 2 * parameters)

    def work(self, cases: list[Case]) -> float:
        return sum(
            2 * len(case.calls) * self.call
            + (1 + case.end_to_end) * sum(n * self.token + n * n * self.pair for n in case.lengths)
            for case in cases
        )


def plan(
    workload: Workload,
    boundaries: Sequence[Boundary],
    limit: int,
    asked: Coverage,
    *,
    text: Sequence[int] = (),
    chat: Chat | None = None,
    starts: Sequence[int] | None = None,
    more: Sequence[Case] = (),
) -> Plan:
    """For rows of at most `limit` tokens. `text` has the tokens of some real text, and `more` are further short cases.

    `starts` are the only positions that can be jumped to, if not all.
    """
    capacity = workload.capacity
    if (asked.tokens or 0) > limit:
        raise ArchcError(f"--tokens must be at most {limit:,}, which is all that a row holds, not {asked.tokens:,}")
    wanted = (
        *LENGTHS,
        *(length_past(boundary.tokens) for boundary in boundaries if boundary.abrupt and crosses(limit, boundary)),
    )
    lengths = [asked.tokens] if asked.tokens else sorted({min(length, limit) for length in wanted}, reverse=True)
    kinds = Cases(boundaries, lengths[0], capacity)
    cases = kinds.every(asked.tokens or max(lengths[0], min(PAST_ONE_CALL, limit)))
    if bounded := asked.quick and workload.work(cases) > QUICK_WORK:
        for length in lengths:
            kinds = Cases(boundaries, length, capacity)
            if workload.work(cases := kinds.few()) <= QUICK_WORK:
                break
    cases += more
    if text:
        cases.append(kinds.text(text))
    if chat:
        cases.append(kinds.chat(chat))
    if starts := _starts(boundaries, _longest(cases), limit, middle=not bounded) if starts is None else starts:
        cases.append(far(starts))
    stride = -(-workload.vocab * sum(sum(case.lengths) for case in cases) // LOGITS)
    chosen = _named(cases, asked.cases) if asked.cases else cases

    def crossing(boundary: Boundary, reached: Callable[[list[Case]], bool]) -> Crossing:
        if reached(chosen):
            return Crossing(
                boundary.name, boundary.tokens, jumped=not reached([case for case in chosen if not case.starts])
            )
        if reached(cases):
            missed = "past the chosen cases"
        elif boundary is not end and not crosses(limit, boundary):
            missed = f"the context is limited to {limit:,} tokens"
        elif boundary is not CALL_SIZE:
            missed = "the graph's state cannot be made up that far"
        else:
            missed = "past the bound of the quick check" if bounded else "past --tokens"
        return Crossing(boundary.name, boundary.tokens, missed)

    end = Boundary("end of the context", limit)
    crossings = [crossing(boundary, partial(_cross, boundary=boundary)) for boundary in boundaries]
    if crosses(limit, CALL_SIZE):
        crossings.append(crossing(CALL_SIZE, _fill_a_call))
    return Plan(chosen, capacity, stride, [*crossings, crossing(end, lambda some: _farthest(some) == limit)])


def plan_reach(workload: Workload, reach: int, limit: int, asked: Coverage) -> tuple[Case | None, Crossing]:
    """A prompt for a graph that leaves layers out of the calls that end `reach` tokens or more before it does.

    Lower layers reach further than upper ones, so a shorter prompt still tests some of them.
    """
    crossing = partial(Crossing, "reach of the layers that a prompt leaves out", max(reach, 1))
    if asked.cases:
        return None, crossing("past the chosen cases")
    longest = min(reach + SHORT, asked.tokens or limit)
    case, missed = within_reach(longest, reach, REACH_CALLS), "past --tokens"
    for length in (longest, *(length for length in LENGTHS if length < longest)):
        if asked.quick and workload.work([case]) > QUICK_WORK:
            case, missed = within_reach(length, reach, 2), "past the bound of the quick check"
    return case, crossing(None if case.lengths[0] > max(reach, 1) else missed)


def _starts(boundaries: Sequence[Boundary], fed: int, limit: int, *, middle: bool) -> list[int]:
    """Just before each boundary that no row is fed across, the last position, and one in between."""
    starts = [
        boundary.tokens - FAR // 2 for boundary in boundaries if crosses(limit, boundary) and not crosses(fed, boundary)
    ]
    if middle and limit > 2 * fed:
        starts.append(limit * 4 // 7 | 1)
    return sorted({min(max(start, 1), limit - FAR) for start in (*starts, limit)}) if limit > FAR else []


def _longest(cases: list[Case]) -> int:
    return max(max(case.lengths) for case in cases)


def _farthest(cases: list[Case]) -> int:
    return max((max(case.lengths) + max(case.starts, default=0) for case in cases), default=0)


def _cross(cases: list[Case], boundary: Boundary) -> bool:
    return crosses(_farthest(cases), boundary)


def _fill_a_call(cases: list[Case]) -> bool:
    """Whether a row goes on after a call of the greatest size."""
    return any(max(call.lengths) == LONGEST_CALL for case in cases for call in case.calls[:-1])


def _named(cases: list[Case], names: Sequence[str]) -> list[Case]:
    known = [case.name for case in cases]
    if unknown := [name for name in names if name not in known]:
        raise ArchcError(f"there is no case `{unknown[0]}`; this model has {', '.join(known)}")
    return [case for case in cases if case.name in names]


def _capacity(graph: fx.Graph) -> int:
    interface = signature(graph)
    kept = sum(type.size for type in (*interface.taps.values(), *interface.outputs.values()))
    types = (
        node.meta["type"] for node in graph.nodes if node.op == "call_function" and node.meta["place"].kind != "head"
    )
    widest = max(type.size for type in types if isinstance(type, Type) and len(type.lead) == 2)
    return max(48, MEMORY // (4 * (2 * kept + 8 * widest)))
