"""Reading the inner values of another tool's graph, which are found by their values and not by their names."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx

from archc.ir.types import TOKENS, Type
from archc.runtime.runners.base import Arrays
from archc.verification.foreign.host import ForeignRunner, Held, layer_of, state_name
from archc.verification.foreign.insides import Mark, Tapped, values_name
from archc.verification.foreign.sessions import OnnxSession, Session
from archc.verification.foreign.topology import Topology, node_names
from archc.verification.judge.findings import LOGITS, relative_error
from archc.verification.report.report import Block

CLOSE = 0.25  # of the way to the residuals before and after: a value that is this near to one is that one
BETTER = 10  # a value outside the graph's stream is taken if it is this many times nearer than any within


class _Reading(ForeignRunner):
    """Returns the new entries of each cache of values, and each session's `chosen` values under their marks' names."""

    def __init__(self, graph: ForeignRunner, sessions: list[Session], chosen: list[dict[str, str]]) -> None:
        self.chosen = dict(zip(sessions, chosen, strict=True))
        self.last_calls: dict[Session, tuple[Arrays, slice]] = {}  # every value, and the tokens that they are of
        super().__init__(sessions, graph.outline, graph.embed)

    def results(self, session: Session, values: Arrays, rows: int, start: int, stop: int) -> Arrays:
        self.last_calls[session], count = (values, slice(start, stop)), stop - start
        results = super().results(session, values, rows, start, stop)
        for mark, name in self.chosen[session].items():
            array = values[name]
            if mark.startswith(values_name(0)[:-1]):  # [rows, heads, places, width], of which a window keeps the last
                array = (array[:, :, start:stop] if array.shape[2] >= stop else array[:, :, -count:]).swapaxes(1, 2)
            known = self.signature.taps.get(mark)
            if (
                array.size
                and not array.size % (rows * count)
                and (not known or array.size == rows * count * known.size)
            ):
                results[mark] = array.reshape(rows, count, -1)
            elif known:
                results[mark] = np.full((rows, count, known.size), np.nan, np.float32)
        return results


class Opened:
    """`probe` is a few tokens, on which every inner value is looked at once. An engine shows only its caches."""

    def __init__(self, graph: ForeignRunner, probe: np.ndarray) -> None:
        self.graph, self.probe = graph, probe[None]
        self._onnx = [session.read() if isinstance(session, OnnxSession) else None for session in graph.sessions]
        self._topologies = [Topology(model.graph if model else onnx.GraphProto()) for model in self._onnx]
        self._chosen = [_caches_of_values(session) for session in graph.sessions]

    def own_stream(self) -> Tapped:
        """With marks that follow from the graph's structure. It takes only a row's first call."""
        topology, session, (values, _) = self._topologies[0], self.graph.sessions[0], self._seen[0]
        stream = topology.stream({name: array.size for name, array in values.items()})
        caches = [name for name in session.outputs if state_name(name)]
        marks, layer = [Mark(name, 0, (Block("embedding", ""),)) for name in stream[:1]], -1
        for name in stream[1:]:
            if topology.multiplies(marks[-1].name, name):
                mixes = topology.mixes_tokens(marks[-1].name, name, caches)
                layer = max(layer + mixes, 0)
                marks.append(Mark(name, layer, (Block("mixer" if mixes else "feed-forward", ""),)))
        layers = [layer, *(layer_of(name) or 0 for name in caches)]
        reading = self._reading([_caches_of_values(session) | {mark.name: mark.name for mark in marks}])
        return Tapped(reading, [*marks, Mark(LOGITS, max(layers) + 1, (Block("head", ""),))], self.graph.max_context)

    def matched(self, marks: list[Mark], guide: Arrays) -> Tapped:
        """With a value for as many of the marks as can be found. `guide` has what they should be on the probe."""
        residuals = {mark.name: guide[mark.name] for mark in marks if mark.name in guide and mark.name != LOGITS}
        for chosen, topology, (values, tokens) in zip(self._chosen, self._topologies, self._seen, strict=True):
            chosen |= _match({name: array[tokens] for name, array in residuals.items()}, values, topology)
        return Tapped(self._reading(self._chosen), marks, self.graph.max_context)

    def nodes(self, start: str | None, end: str, *, later_call: bool) -> list[str]:
        """Those from one mark to another, and those that write the caches in between."""
        index = -1 if later_call else 0
        chosen, topology = self._chosen[index] | {LOGITS: LOGITS}, self._topologies[index]
        if any(chosen.get(mark) not in topology.place for mark in filter(None, (start, end))):
            return []
        first, last = start and chosen[start], chosen[end]
        caches = [name for name in self.graph.sessions[index].outputs if state_name(name)]
        return node_names(topology.between(first, [last, *(topology.written(first, last, caches) if first else ())]))

    @cached_property
    def _seen(self) -> list[tuple[Arrays, slice]]:
        """For each session, its floating-point values in a call on the probe, and the tokens of that call."""
        sessions = [self._showing(index, topology.activations()) for index, topology in enumerate(self._topologies)]
        reading, held = _Reading(self.graph, sessions, [{} for _ in sessions]), Held.empty(1)
        for ids in np.split(self.probe, [-1], 1)[: len(sessions)]:
            held = reading.feed(held, ids, np.ones(ids.shape, bool))[1]
        seen = (reading.last_calls[session] for session in sessions)
        return [({name: x for name, x in values.items() if x.dtype.kind == "f"}, tokens) for values, tokens in seen]

    def _reading(self, chosen: list[dict[str, str]]) -> _Reading:
        common = [
            {mark: name for mark, name in own.items() if all(mark in other for other in chosen)} for own in chosen
        ]
        reading = _Reading(self.graph, [self._showing(index, own.values()) for index, own in enumerate(common)], common)
        results = reading.feed(Held.empty(1), self.probe, np.ones(self.probe.shape, bool))[0]
        taps = {mark: Type(array.shape[2:], TOKENS) for mark, array in results.items() if mark != LOGITS}
        reading.signature = replace(reading.signature, taps=taps)
        reading.chosen = {session: {mark: own[mark] for mark in taps} for session, own in reading.chosen.items()}
        return reading

    def _showing(self, index: int, names: Iterable[str]) -> Session:
        """A session that gives these values too, where they are floating-point tensors."""
        session, model = self.graph.sessions[index], self._onnx[index]
        if not (model and isinstance(session, OnnxSession)):
            return session
        del model.graph.output[len(session.outputs) :]
        added = [name for name in dict.fromkeys(names) if name not in session.outputs and name not in session.inputs]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in added)
        shown = OnnxSession(session.path, session.device, model)
        floats = {name: shown.outputs[name] for name in added if shown.outputs[name].dtype in ("float32", "float16")}
        shown.outputs = session.outputs | floats
        return shown


def _caches_of_values(session: Session) -> dict[str, str]:
    return {
        values_name(layer): name
        for name, port in session.outputs.items()
        if re.search(r"values?$", state_name(name)) and len(port.shape) == 4 and (layer := layer_of(name)) is not None
    }


def _match(residuals: Arrays, values: Arrays, topology: Topology) -> dict[str, str]:
    """The name of the graph's value for each residual [tokens, width] that it has.

    Those that are clearly there come first. A residual that a fault has moved far is then the nearest value of the
    graph's stream that lies between its neighbours'.
    """
    marks, expected = list(residuals), list(residuals.values())
    if not marks:
        return {}
    names = [name for name in topology.activations() if name in values and values[name].size == expected[0].size]
    if not names:
        return {}
    stream = set(topology.stream({name: values[name].size for name in names})) or set(names)
    actual = np.stack([values[name].reshape(expected[0].shape) for name in names]).astype(np.float32)
    errors = [np.median(relative_error(actual, residual), -1) for residual in expected]
    penalties = np.array([1 if name in stream else BETTER for name in names])
    found: dict[int, int] = {}
    for index, residual in enumerate(expected):
        neighbours = [*expected[max(index - 1, 0) : index], *expected[index + 1 : index + 2]]
        step = min((np.median(relative_error(neighbour, residual)) for neighbour in neighbours), default=1.0)
        best = int(((errors[index] + 1e-7) * penalties).argmin())
        if errors[index][best] < CLOSE * step and best > max(found.values(), default=-1):
            found[index] = best
    for index in sorted(set(range(len(marks))) - set(found)):
        low = max((place for mark, place in found.items() if mark < index), default=-1)
        high = min((place for mark, place in found.items() if mark > index), default=len(names))
        between = [
            place
            for place in range(low + 1, high)
            if names[place] in stream and (low < 0 or topology.multiplies(names[low], names[place]))
        ]
        if between:
            found[index] = min(between, key=errors[index].__getitem__)
    return {marks[index]: names[place] for index, place in found.items()}
