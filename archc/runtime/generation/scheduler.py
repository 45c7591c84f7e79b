"""Continuous batching: each step decodes every answer under way, and reads some more of the new prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from archc.runtime.generation.job import Job, Piece
from archc.runtime.generation.prefix_cache import Rows, common_length
from archc.runtime.generation.sampling import Token
from archc.runtime.generation.speculation import Draft, Ledger, guess
from archc.runtime.model import Model

PREFIX_MEMORY = 4 * 2**30  # the default budget of `Rows`
SHARED_PREFILL = 256  # prompt tokens in a step that answers are waiting for
MOST_LOGITS = 2**24  # of a prompt that is being scored, in one step
MOST_SPECULATING = 4  # with more answers than this, a step has no arithmetic to spare for guesses
WORTH_WAITING = 64  # a prompt waits for another that is computing this many of its tokens
SNAPSHOT_GAP = 8  # a snapshot this close after another saves less than it costs


@dataclass(eq=False)
class Running:
    """A job in its row."""

    job: Job
    row: int
    prompt: np.ndarray
    marks: set[int]  # lengths at which to take a snapshot
    last: int | None = None  # the newest token of the answer, which the row has yet to see
    ledger: Ledger = field(default_factory=Ledger)


class Scheduler:
    """Runs jobs on `rows` rows of one state. One thread uses it."""

    def __init__(
        self, model: Model, rows: int = 1, prefix_memory: int = 0, speculate: bool = True, draft: Draft | None = None
    ) -> None:
        self.model, self.speculate, self.draft = model, speculate, draft
        self.rows = Rows(model, rows, prefix_memory)
        self.waiting: list[Job] = []
        self.running: list[Running] = []

    def jobs(self) -> list[Job]:
        return [*(it.job for it in self.running), *self.waiting]

    def step(self) -> list[Piece]:
        """Advance the jobs. A cancelled one is dropped without a last piece."""
        for it in [it for it in self.running if it.job.cancelled]:
            self._end(it)
        self.waiting = [job for job in self.waiting if not job.cancelled]
        try:
            self._admit()
            return self._advance()
        except BaseException:  # any row may be half advanced
            self.running = []
            self.rows.discard_all()
            raise

    def _admit(self) -> None:
        for job in list(self.waiting):
            if not self.rows.idle:
                return
            prompt = job.prompt.array
            # The last token is always computed, since its logits give the answer's first.
            reusable = prompt[: 0 if job.score_prompt else -1]
            if self._being_computed(reusable):
                continue
            self.waiting.remove(job)
            turn_end = len(prompt) if job.prompt.turn_end is None else job.prompt.turn_end
            row, shared = self.rows.take(reusable, min(turn_end, len(prompt) - 1))
            job.cached = self.rows.state.length(row)
            marks = {job.cached, turn_end, len(prompt)} - {0}
            for mark in (shared, job.prompt.last_message, len(prompt) - 1):
                if not any(0 <= mark - other < SNAPSHOT_GAP for other in marks):
                    marks.add(mark)
            self.running.append(Running(job, row, prompt, marks if self.rows.takes_snapshots else set()))
            self.rows.snapshot(row)

    def _being_computed(self, prefix: np.ndarray) -> bool:
        """Whether a running job is on its way through a long part of this prefix. If so, it will keep that part."""
        for it in self.running if self.rows.budget and len(prefix) >= WORTH_WAITING else ():
            if it.last is None and (shared := common_length(it.prompt, prefix)) >= WORTH_WAITING:
                if self.rows.takes_snapshots:
                    it.marks.add(shared)
                if self._past(it) < shared:
                    return True
        return False

    def _advance(self) -> list[Piece]:
        decoding = [it for it in self.running if it.last is not None]
        chunks = self._chunks(SHARED_PREFILL if decoding else self.model.chunk)
        guessing = self.speculate and not chunks and len(decoding) <= MOST_SPECULATING
        guesses = {it: self._guess(it) if guessing else [] for it in decoding}
        feeds = {it: [it.last, *ids] for it, ids in guesses.items()} | chunks
        if not feeds:
            return []
        every_logits = self.model.advance(
            list(feeds.values()),
            self.rows.state,
            rows=[it.row for it in feeds],
            last=[self._logits_wanted(it, len(ids)) for it, ids in feeds.items()],
            rewindable=any(guesses.values()),
        )
        added, due = {it: list[Piece]() for it in feeds}, {}
        for it, logits in zip(feeds, every_logits, strict=True):
            if it in guesses:
                due[it] = logits
                continue
            try:
                self._prefilled(it, logits)
            except Exception as error:  # this job's own logits; the others go on
                added[it] = [Piece(it.job, finish="error", error=error)]
                continue
            if self._past(it) == len(it.prompt) and it.job.max_tokens:
                due[it] = logits[-1:]
            elif self._past(it) == len(it.prompt):
                added[it] = [Piece(it.job, finish="length")]
        added |= self._decoded(due, guesses)
        for it, guessed in guesses.items():
            it.ledger.settle(len(guessed), len(added[it]) - 1, len(decoding))
        pieces = [piece for new in added.values() for piece in new]
        wrong = {it.row: len(due[it]) - len(added[it]) for it in guesses}
        if wrong := {row: count for row, count in wrong.items() if count}:
            self.rows.state.rewind(list(wrong.values()), rows=list(wrong))
        finishes = {piece.job: piece.finish for piece in pieces}
        for it in feeds:
            if finish := finishes.get(it.job):
                self._end(it, sound=finish != "error")
        return pieces

    def _chunks(self, budget: int) -> dict[Running, np.ndarray]:
        """The next tokens of the prompts. The oldest prompt is sure of half the budget; then short ones go first."""
        wanted = {}
        for it in self.running:
            if it.last is None:
                past = self._past(it)
                count = min([len(it.prompt), *(mark for mark in it.marks if mark > past)]) - past
                wanted[it] = min(count, max(MOST_LOGITS // self.model.vocab, 1)) if it.job.score_prompt else count
        given, left = dict.fromkeys(wanted, 0), budget
        shortest_first = sorted(wanted, key=lambda it: len(it.prompt) - self._past(it))
        for it, most in [*((it, budget // 2) for it in list(wanted)[:1]), *((it, budget) for it in shortest_first)]:
            more = min(wanted[it] - given[it], most, left)
            given[it], left = given[it] + more, left - more
        return {it: it.prompt[self._past(it) :][:count] for it, count in given.items() if count}

    def _guess(self, it: Running) -> list[int]:
        tokens = np.append(self.rows.state.tokens(it.row), it.last or 0)
        return guess(it.row, tokens, it.job.max_tokens - it.job.generated - 1, it.ledger, self.draft, self.model.vocab)

    def _logits_wanted(self, it: Running, fed: int) -> int:
        if it.last is not None or it.job.score_prompt:
            return fed
        return int(self._past(it) + fed == len(it.prompt))

    def _prefilled(self, it: Running, logits: Sequence[Any]) -> None:
        job, past = it.job, self._past(it)
        if past in it.marks:
            self.rows.snapshot(it.row)
        if job.score_prompt:
            following = job.prompt.ids[past - len(logits) + 1 : past + 1]
            job.prompt_scores += self.model.chooser.score(job.sampler, logits[: len(following)], following)

    def _decoded(
        self, due: dict[Running, Sequence[Any]], guesses: dict[Running, list[int]]
    ) -> dict[Running, list[Piece]]:
        """A piece for each of a job's logits, up to the first token that was not guessed. Jobs choose together."""
        added, going, at = {it: list[Piece]() for it in due}, list(due), 0
        while going:
            tokens = self.model.chooser.choose([it.job.sampler for it in going], [due[it][at] for it in going])
            choosing, going = going, []
            for it, token in zip(choosing, tokens, strict=True):
                added[it].append(piece := _extended(it.job, token))
                if piece.token and not piece.finish:
                    it.last = piece.token.id
                    if [it.last] == guesses.get(it, [])[at : at + 1]:
                        it.job.speculated += 1
                        going.append(it)
            at += 1
        return added

    def _end(self, it: Running, *, sound: bool = True) -> None:
        self.running.remove(it)
        self.rows.release(it.row) if sound else self.rows.discard(it.row)

    def _past(self, it: Running) -> int:
        return self.rows.state.length(it.row)


def _extended(job: Job, token: Token | Exception) -> Piece:
    """An error from this job's own logits, grammar or text ends it alone."""
    try:
        return job.extend(token) if isinstance(token, Token) else Piece(job, finish="error", error=token)
    except Exception as error:
        return Piece(job, finish="error", error=error)
