"""Token ids in and logits out, with whatever else a graph's signature names, in front of any runner."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, starmap
from os import PathLike
from typing import Any

import numpy as np

from archc import arguments
from archc.errors import ArchcError
from archc.ir.signature import LENGTHS, LOGITS
from archc.ir.types import TOKENS, WANTED
from archc.runtime.generation.choosing import HostChooser
from archc.runtime.generation.step_costs import Reads, micro_batch
from archc.runtime.runners.base import Arrays, Memory, Runner
from archc.runtime.runners.batching import Feed, chunks, feed, inputs_of, plan
from archc.runtime.state.file import load_state
from archc.runtime.state.rows import MOST_ROWS, State

__all__ = ["Model", "State", "feed"]

ByRow = Mapping[str, Sequence[Any]]  # for each of a graph's inputs or outputs, an array [tokens, ...] for each row


class Model:
    """A language model that is ready to run."""

    identity = ""  # of its bundle, which a saved state must name
    reads = Reads(0, 0)  # by which guesses are priced; a bundle gives its own

    def __init__(self, runner: Runner, max_context: int, chunk: int | None = None) -> None:
        self.runner, self.signature, self.max_context = runner, runner.signature, max_context
        self.chunk = min(chunk or runner.chunk, runner.most_tokens or 2**31)
        self.vocab = self.signature.vocab
        self.chooser = runner.chooser or HostChooser()  # of tokens, from what `advance` returns

    def new_state(self, batch: int = 1) -> State:
        return State(self, self.runner.allocate(batch := arguments.integer("batch", batch, 1, MOST_ROWS)), batch)

    def load_state(self, path: str | PathLike[str]) -> State:
        """A state that `State.save` wrote, with this same bundle."""
        return load_state(self, arguments.path("path", path))

    def __call__(
        self,
        ids: Any,
        state: State | None = None,
        *,
        rows: Sequence[int] | None = None,
        all_logits: bool = False,
        last: int | Sequence[int] | None = None,
        rewindable: bool = False,
    ) -> Any:
        """Feed each row its new tokens, and return the logits [batch, vocab] of each row's last.

        `rows` names the state's row for each row of `ids`; without it they are all its rows, in order. With
        `all_logits`, return a list with an array [new tokens, vocab] for each row, and with `last`, the same for at
        most that many of each row's last tokens. A row with no new token keeps its state, and its logits mean
        nothing. Without `state`, the rows start empty. After a `rewindable` call, see `State.rewind`.
        """
        new = self._token_rows(ids)
        wanted = _wanted(new, arguments.flag("all_logits", all_logits), last)
        if state is None and (rows is not None or rewindable):
            raise ArchcError("`rows` and `rewindable` need a state; make one with `new_state`")
        state = self.new_state(len(new)) if state is None else self._own(state)
        rewindable = arguments.flag("rewindable", rewindable)
        feeds = state.begin(new, rows, wanted, self._given(new, None), rewindable=rewindable)
        if all_logits or last is not None:
            logits: Any = [np.empty((count, self.vocab), np.float32) for count in wanted]
            self.run(feeds, state.memory, {LOGITS: logits})
        elif self.runner.fresh_outputs and all(wanted) and _is_one_call(feeds, self._plan(feeds)):
            logits = self.runner.step(self._inputs(feeds), state.memory)[LOGITS][:, 0]
        else:
            logits = (np.empty if all(wanted) else np.zeros)((len(new), self.vocab), np.float32)
            self.run(feeds, state.memory, {LOGITS: logits[:, None]})
        state.finish(feeds)
        return logits

    def outputs(self, ids: Any, state: State, **options: Any) -> ByRow:
        """As a call with `last`, but with every input and output that the signature names. See `begin`."""
        return self.begin(ids, state, **options)()

    def begin(
        self,
        ids: Any,
        state: State,
        *,
        given: ByRow | None = None,
        rows: Sequence[int] | None = None,
        last: int | Sequence[int] = 1,
        rewindable: bool = False,
        following: Sequence[int] = (),
        alone: bool = True,
    ) -> Callable[[], ByRow]:
        """Start a call, and return a function that waits for its outputs. The state already counts the new tokens.

        Under torchrun, the later stages go on with it meanwhile. A call that is not `alone` shares the stages with
        others that are under way, and so is not cut up to keep them busy.

        `given` has a value for each new token of each of `Signature.given`. An output has one for each new token, or
        for the `last` ones, as its type says. Each token's logits stay where `chooser` reads them, which may be a GPU.

        `following` promises for each row that so many more tokens come before the next one whose logits are wanted,
        that one included, or before the row is kept. That may spare some layers; `State.whole_from` then says so.
        """
        new, resident = self._token_rows(ids), self.runner.chooser is not None
        wanted = _wanted(new, False, last)
        following = [
            arguments.integer("following", count, 0, self.max_context) for count in arguments.several(following)
        ]
        if len(following) not in (0, len(new)):
            raise ArchcError(f"`following` has {len(following)} numbers for {len(new)} rows")
        values = self._given(new, given)
        feeds = self._own(state).begin(new, rows, wanted, values, rewindable=rewindable, following=following)
        outputs: dict[str, list[Any]] = {}
        for name, type in self.signature.outputs.items():
            counts = [feed.values_of(type) for feed in feeds]
            on_device = resident and name == LOGITS
            outputs[name] = [[None] * n if on_device else np.empty((n, *type.shape), type.dtype) for n in counts]
        calls = self._plan(feeds, alone=alone)
        filling = self._filling(feeds, calls, state.memory, outputs, resident=resident)
        deque(islice(filling, max(len(calls) - self.runner.lookahead, 0)), 0)  # the runner has now begun them all
        state.finish(feeds)

        def wait() -> ByRow:
            try:
                deque(filling, 0)
            except BaseException:
                state.doubt(feeds)
                raise
            for name, type in self.signature.outputs.items():
                if type.lead == TOKENS:  # tokens that a rewind left pending were fed again, in front of the new ones
                    outputs[name] = [fed[len(fed) - len(row) :] for fed, row in zip(outputs[name], new, strict=True)]
            return outputs

        return wait

    def advance(self, ids: Any, state: State, **options: Any) -> Sequence[Sequence[Any]]:
        """The logits alone of `outputs`."""
        return self.outputs(ids, state, **options)[LOGITS]

    def run(self, feeds: Sequence[Feed], memory: Memory, targets: ByRow) -> None:
        """Advance rows of `memory`, and fill each feed's target for each output that `targets` names."""
        deque(self._filling(feeds, self._plan(feeds), memory, targets, resident=False), 0)

    def _filling(
        self, feeds: Sequence[Feed], calls: list[list[Feed]], memory: Memory, targets: ByRow, *, resident: bool
    ) -> Iterator[None]:
        """Hand the calls to the runner. Each item of the result copies one call's outputs to their targets.

        With `resident`, the logits stay on the runner's device, so their targets are lists.
        """
        steps = (self.runner.resident_steps if resident else self.runner.steps)(list(map(self._inputs, calls)), memory)
        order = {feed.row: index for index, feed in enumerate(feeds)}
        filled = {name: [0] * len(feeds) for name in targets}

        def fill(call: list[Feed], outputs: Arrays) -> None:
            for name, ends in filled.items():
                values = self.chooser.on_host(outputs[name]) if resident and name != LOGITS else outputs[name]
                type, arrays = self.signature.outputs[name], targets[name]
                for index, piece in enumerate(call):
                    if count := piece.values_of(type):
                        start = ends[target := order[piece.row]]
                        arrays[target][start : start + count] = values[index, :count]
                        ends[target] = start + count

        return starmap(fill, zip(calls, steps, strict=True))

    def apply_journals(self, feeds: Sequence[Feed], memory: Memory) -> None:
        """Call the graph on rows with no new tokens, in ascending order, so that it only replays their journals."""
        for start in range(0, len(feeds), self.chunk):
            self.runner.step(self._inputs(feeds[start : start + self.chunk]), memory)

    def step(
        self,
        rows: Sequence[np.ndarray],
        state: State,
        *,
        given: ByRow | None = None,
        all_logits: bool = False,
        slots: Sequence[int] | None = None,
    ) -> Arrays:
        """One padded call of the graph with every output, for a verifier.

        It is on all the state's rows, or on `slots`, which ascend.
        Only a call that is too long for the target becomes several.
        """
        new = self._token_rows(rows)
        self._own(state).settle()
        feeds = state.begin(new, slots, _wanted(new, all_logits, None), self._given(new, given))
        calls = list(map(self._inputs, chunks(feeds, self.runner.most_tokens or 2**31)))
        parts = [self.runner.step(inputs, state.memory) for inputs in calls]
        state.finish(feeds)
        if len(parts) < 2:
            return parts[0] if parts else {}
        outputs = {name: np.concatenate([part[name] for part in parts], 1) for name in parts[0]}
        if not all_logits:  # each call gave one token of each row, and a row's own last call has the right one
            last_call = np.maximum(sum(inputs[LENGTHS] > 0 for inputs in calls) - 1, 0)
            final = np.arange(len(new))[:, None], last_call[:, None]
            types = self.signature.outputs | self.signature.taps
            outputs |= {name: values[final] for name, values in outputs.items() if types[name].lead == WANTED}
        return outputs

    def calls(self, rows: Sequence[np.ndarray], past: np.ndarray) -> list[Arrays]:
        """The graph's inputs for feeding these tokens to the first rows of a state."""
        feeds = [Feed(row, int(past[row]), ids, 1) for row, ids in enumerate(rows)]
        if self.runner.reach is not None:
            feeds = [feed._replace(observed=feed.past + len(feed.ids) - 1) for feed in feeds]
        return list(map(self._inputs, self._plan(feeds)))

    def _inputs(self, call: Sequence[Feed]) -> Arrays:
        return inputs_of(call, self.signature.inputs)

    def _given(self, new: list[np.ndarray], given: ByRow | None) -> list[Arrays]:
        """Each row's values of `Signature.given`, checked against its types."""
        types = self.signature.given
        if not given and not types:
            return [{}] * len(new)
        if (given := given or {}).keys() != types.keys():
            takes, got = (", ".join(f"`{name}`" for name in names) or "nothing" for names in (types, given))
            raise ArchcError(f"besides token ids, this model takes {takes}, but it was given {got}")
        for name, type in types.items():
            if [np.shape(values) for values in given[name]] != [(len(ids), *type.shape) for ids in new]:
                raise ArchcError(f"`{name}` needs, for each row, a value of shape {list(type.shape)} for each token")
        return [{name: np.asarray(given[name][row], types[name].dtype) for name in types} for row in range(len(new))]

    def _plan(self, feeds: Sequence[Feed], *, alone: bool = True) -> list[list[Feed]]:
        if not alone or self.runner.depth == 1:
            return plan(feeds, self.chunk, self.runner)
        tokens = sum(len(feed.ids) for feed in feeds)
        return plan(feeds, self.chunk, self.runner, micro_batch(tokens, self.chunk, self.runner.depth, self.reads))

    def _token_rows(self, ids: Any) -> list[np.ndarray]:
        try:
            rows = [np.asarray(row) for row in ids]
        except (TypeError, ValueError, RuntimeError):
            rows = []
        if not rows or any(row.ndim != 1 or (row.size and row.dtype.kind not in "iu") for row in rows):
            raise ArchcError("token ids must be a list of rows of integers, such as [[5, 6, 7]]")
        for index, row in enumerate(rows):
            for id in row.tolist() if len(row) < 64 else (row.min(), row.max()):
                if not 0 <= id < self.vocab:
                    raise ArchcError(f"token id {id} in row {index} is out of range: ids go from 0 to {self.vocab - 1}")
        return rows

    def _own(self, state: State) -> State:
        if not isinstance(state, State) or state.model.runner is not self.runner:
            raise ArchcError("the state is not this model's; make one with its `new_state`")
        return state


def _is_one_call(feeds: Sequence[Feed], calls: list[list[Feed]]) -> bool:
    """Whether a single call has all these rows, in this order."""
    return len(calls) == 1 and [feed.row for feed in calls[0]] == [feed.row for feed in feeds]


def _wanted(rows: list[np.ndarray], all_logits: bool, last: Any) -> list[int]:
    """How many logits each row gets."""
    if last is None:
        return [len(row) if all_logits else min(len(row), 1) for row in rows]
    if all_logits:
        raise ArchcError("give `all_logits` or `last`, not both")
    counts = [arguments.integer("last", count, 0) for count in arguments.several(last)]
    if len(counts) not in (1, len(rows)):
        raise ArchcError(f"`last` has {len(counts)} numbers for {len(rows)} rows")
    return [min(len(row), counts[index % len(counts)]) for index, row in enumerate(rows)]
