"""Score functions: what they are given, and how they become graphs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from archc.ir.builder import Recorder
from archc.ir.tracing import trace_elementwise
from archc.ir.value import Value

SCORE, DISTANCE, POSITION, HEAD, TERMS = range(5)  # the places of a graph's inputs; the query's terms precede the key's


@dataclass(frozen=True)
class Pair:
    """One head of one query, with one key. Each member is a float32 number."""

    score: Value  # their scaled product, with any relative bias
    distance: Value  # the query's position less the key's
    position: Value  # of the query
    head: Value  # the query head's number, from 0
    query: tuple[Value, ...]  # the query's terms for this head
    key: tuple[Value, ...]  # and the key's


ScoreFunction = Callable[[Pair], Value]


def traced(recorder: Recorder, function: ScoreFunction, query_terms: int = 0, key_terms: int = 0) -> Any:
    """The graph that `attend` takes as its `score`."""

    def of_inputs(score: Value, distance: Value, position: Value, head: Value, *terms: Value) -> Value:
        return function(Pair(score, distance, position, head, terms[:query_terms], terms[query_terms:]))

    advice = "; pass any other value in `query_terms` or `key_terms`"
    return trace_elementwise(recorder, of_inputs, TERMS + query_terms + key_terms, advice)


def capped(cap: float) -> ScoreFunction:
    """A score s becomes cap * tanh(s / cap)."""
    return lambda pair: pair.score.soft_cap(cap)


def count_terms(score: Any, query_terms: Any) -> tuple[int, int]:
    """How many terms of the query and of the key a graph takes. `query_terms` is that operand of any form, or None."""
    own = 0 if query_terms is None else query_terms.shape[-2]
    return own, len(score.find_nodes(op="placeholder")) - TERMS - own if score else 0
