"""Token ids in, logits out, in front of any runner."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

import numpy as np

from archc import arguments
from archc.errors import ArchcError
from archc.ir.types import WANTED
from archc.runtime.generation.sampling import Chooser
from archc.runtime.runners.base import Arrays, Memory, Runner
from archc.runtime.runners.batching import Feed, chunks, feed, inputs_of, plan
from archc.runtime.state.file import load_state
from archc.runtime.state.rows import MOST_ROWS, State

__all__ = ["Model", "State", "feed"]


class Model:
    """A language model that is ready to run."""

    identity = ""  # of its bundle, which a saved state must name

    def __init__(self, runner: Runner, max_context: int, chunk: int | None = None) -> None:
        self.runner, self.max_context = runner, max_context
        self.chunk = min(chunk or runner.chunk, runner.most_tokens or 2**31)
        (self.vocab,) = runner.signature.outputs["logits"].shape
        self.chooser = runner.chooser or Chooser()  # of tokens, from what `advance` returns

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
        feeds = state.begin(new, rows, wanted, rewindable=arguments.flag("rewindable", rewindable))
        if all_logits or last is not None:
            logits: Any = [np.empty((count, self.vocab), np.float32) for count in wanted]
            self.run(feeds, state.memory, logits)
        elif self.runner.fresh_outputs and all(wanted) and _is_one_call(feeds, self._plan(feeds)):
            logits = self.runner.step(inputs_of(feeds), state.memory)["logits"][:, 0]
        else:
            logits = (np.empty if all(wanted) else np.zeros)((len(new), self.vocab), np.float32)
            self.run(feeds, state.memory, logits[:, None])
        state.finish(feeds)
        return logits

    def advance(
        self,
        ids: Any,
        state: State,
        *,
        rows: Sequence[int] | None = None,
        last: int | Sequence[int] = 1,
        rewindable: bool = False,
    ) -> list[Sequence[Any]]:
        """As a call with `last`, but each token's logits [vocab] stay where `chooser` reads them."""
        if not self.runner.chooser:
            return self(ids, state, rows=rows, last=last, rewindable=rewindable)
        new = self._token_rows(ids)
        feeds = self._own(state).begin(new, rows, _wanted(new, False, last), rewindable=rewindable)
        calls, found = self._plan(feeds), {it.slot: list[Any]() for it in feeds}
        steps = self.runner.resident_steps(list(map(inputs_of, calls)), state.memory)
        for call, outputs in zip(calls, steps, strict=True):
            for index, (slot, _, _, count) in enumerate(call):
                found[slot] += [outputs["logits"][index, at] for at in range(count)]
        state.finish(feeds)
        return list(found.values())

    def run(self, feeds: Sequence[Feed], memory: Memory, targets: Any = ()) -> None:
        """Advance rows of `memory`, and write each feed's wanted logits to its array in `targets`."""
        calls = self._plan(feeds)
        unfilled = {it.slot: target for it, target in zip(feeds, targets, strict=False)}
        for call, outputs in zip(calls, self.runner.steps(list(map(inputs_of, calls)), memory), strict=True):
            for index, (slot, _, _, count) in enumerate(call):
                if count:
                    unfilled[slot][:count] = outputs["logits"][index, :count]
                    unfilled[slot] = unfilled[slot][count:]

    def step(
        self, rows: Sequence[np.ndarray], state: State, *, all_logits: bool = False, slots: Sequence[int] | None = None
    ) -> Arrays:
        """One padded call of the graph with every output, for a verifier.

        It is on all the state's rows, or on `slots`, which ascend.
        Only a call that is too long for the target becomes several.
        """
        new = self._token_rows(rows)
        self._own(state).settle()
        feeds = state.begin(new, slots, _wanted(new, all_logits, None))
        calls = [inputs_of(it) for it in chunks(feeds, self.runner.most_tokens or 2**31)]
        parts = [self.runner.step(inputs, state.memory) for inputs in calls]
        state.finish(feeds)
        if len(parts) < 2:
            return parts[0] if parts else {}
        outputs = {name: np.concatenate([part[name] for part in parts], 1) for name in parts[0]}
        if not all_logits:  # each call gave one token of each row, and a row's own last call has the right one
            final = np.arange(len(new))[:, None], np.maximum(sum(it["lengths"] > 0 for it in calls) - 1, 0)[:, None]
            types = self.runner.signature.outputs | self.runner.signature.taps
            outputs |= {name: it[final] for name, it in outputs.items() if types[name].lead == WANTED}
        return outputs

    def calls(self, rows: Sequence[np.ndarray], past: np.ndarray) -> list[Arrays]:
        """The graph's inputs for feeding these tokens to the first rows of a state."""
        feeds = [Feed(slot, int(past[slot]), row, 1) for slot, row in enumerate(rows)]
        return list(map(inputs_of, self._plan(feeds)))

    def _plan(self, feeds: Sequence[Feed]) -> list[list[Feed]]:
        return plan(feeds, self.chunk, self.runner)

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
    return len(calls) == 1 and [it.slot for it in calls[0]] == [it.slot for it in feeds]


def _wanted(rows: list[np.ndarray], all_logits: bool, last: Any) -> list[int]:
    """How many logits each row gets."""
    if last is None:
        return [len(row) if all_logits else min(len(row), 1) for row in rows]
    if all_logits:
        raise ArchcError("give `all_logits` or `last`, not both")
    counts = [arguments.integer("last", it, 0) for it in arguments.several(last)]
    if len(counts) not in (1, len(rows)):
        raise ArchcError(f"`last` has {len(counts)} numbers for {len(rows)} rows")
    return [min(len(row), counts[index % len(counts)]) for index, row in enumerate(rows)]
