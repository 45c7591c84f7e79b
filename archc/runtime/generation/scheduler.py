"""Continuous batching: each step decodes every answer under way, and reads some more of the new prompts.

Where stages work at the same time, the answers are dealt into as many groups. Each group's call is in another stage,
and a group begins its next call as soon as its tokens are chosen.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median_high
from typing import Any

import numpy as np

from archc.ir.signature import HIDDEN, LOGITS
from archc.runtime.generation.acceptance import Acceptance
from archc.runtime.generation.assistant import AssistantGuesser
from archc.runtime.generation.head import USUAL_ANSWER, Head, HeadGuesser
from archc.runtime.generation.job import Job, Piece
from archc.runtime.generation.prefix_cache import PrefixCache, common_length
from archc.runtime.generation.sampling import Token
from archc.runtime.generation.speculation import STRONG_MATCH, Draft, Savings, guess, look_up
from archc.runtime.generation.step_costs import Cost, StepCosts
from archc.runtime.model import ByRow, Model

PREFIX_MEMORY = 4 * 2**30  # the default budget of `PrefixCache`
SHARED_PREFILL = 256  # prompt tokens in a step that answers are waiting for
MOST_LOGITS = 2**24  # of a prompt that is being scored, in one step
MOST_FOR_HEAD = 2**26  # logits in one step that come with the hidden states of a prompt
MOST_SPECULATING = 4  # with more answers than this, a step has no arithmetic to spare for guesses
WORTH_WAITING = 64  # tokens of a shared prefix, from which a new prompt waits for a running one to compute them
SNAPSHOT_GAP = 8  # a snapshot this close after another saves less than it costs


@dataclass(eq=False)
class Running:
    """A job in its row."""

    job: Job
    row: int
    prompt: np.ndarray
    marks: set[int]  # lengths at which to take a snapshot
    acceptance: Acceptance  # of the prediction head's guesses
    head_from: int  # the prompt's first position whose hidden state the head reads
    last: int | None = None  # the newest token of the answer, which the row has yet to see
    savings: Savings = field(default_factory=Savings)
    last_call: int = 0  # the number of the last call that it was in

    @property
    def room(self) -> int:
        """The most guesses that the answer could still use."""
        return self.job.max_tokens - self.job.generated - 1


@dataclass(frozen=True)
class Call:
    """A call of the model that has begun."""

    answers: list[Running]
    guesses: dict[Running, list[int]]  # of each answer that is decoding; the others are reading their prompts
    by_head: dict[Running, int]  # see `Scheduler._guesses`
    outputs: Callable[[], ByRow]


class Scheduler:
    """Runs jobs on `rows` rows of one state. One thread uses it.

    A `draft` takes the place of the model's `head`. `guesses` fixes their number, which otherwise follows their cost.
    """

    def __init__(
        self,
        model: Model,
        rows: int = 1,
        prefix_memory: int = 0,
        speculate: bool = True,
        draft: Draft | None = None,
        head: Head | None = None,
        guesses: int | None = None,
    ) -> None:
        self.model, self.speculate, self.draft, self.guesses = model, speculate, draft, guesses
        self.cache = PrefixCache(model, rows, prefix_memory)
        self.costs = StepCosts(model.reads, self.cache.state.memory)
        self.guesser: HeadGuesser | None = None
        if head and speculate and not draft:
            self.guesser = AssistantGuesser(head, self.cache.state) if head.borrows else HeadGuesser(head, rows)
        self.waiting: list[Job] = []
        self.running: list[Running] = []
        self._calls, self._calls_begun = deque[Call](), 0

    def jobs(self) -> list[Job]:
        return [*(answer.job for answer in self.running), *self.waiting]

    def step(self) -> list[Piece]:
        """Advance the jobs. A cancelled one is dropped without a last piece."""
        for answer in [answer for answer in self._ready() if answer.job.cancelled]:
            self._end(answer)
        self.waiting = [job for job in self.waiting if not job.cancelled]
        try:
            self._admit()
            while len(self._calls) < self.model.runner.depth and (call := self._begin()):
                self._calls.append(call)
            return self._finish(self._calls.popleft()) if self._calls else []
        except BaseException:  # any row may be half advanced
            self.running = []
            self._calls.clear()
            self.cache.discard_all()
            self._forget_emptied()
            raise

    def _admit(self) -> None:
        for job in list(self.waiting):
            if not self.cache.idle:
                return
            prompt = job.prompt.array
            # The last token is always computed, since its logits give the answer's first.
            reusable = prompt[: 0 if job.score_prompt else -1]
            if self._being_computed(reusable):
                continue
            self.waiting.remove(job)
            turn_end = len(prompt) if job.prompt.turn_end is None else job.prompt.turn_end
            row, source, shared = self.cache.take(reusable, min(turn_end, len(prompt) - 1))
            job.cached = self.cache.state.length(row)
            # Snapshots are taken where a later prompt is likely to part from this one.
            marks = {job.cached, turn_end, len(prompt)} - {0}
            for mark in (shared, job.prompt.last_message, len(prompt) - 1):
                if not any(0 <= mark - other < SNAPSHOT_GAP for other in marks):
                    marks.add(mark)
            marks = marks if self.cache.takes_snapshots else set()
            acceptance = Acceptance(horizon=min(job.max_tokens, USUAL_ANSWER))
            head_from = max(self._head_from(job), self.cache.state.whole_from(row))
            self.running.append(Running(job, row, prompt, marks, acceptance, head_from))
            if self.guesser:
                self.guesser.resume(row, source, prompt, job.cached)
            self.cache.snapshot(row)

    def _head_from(self, job: Job) -> int:
        """An answer of one or two tokens has no room for a guess."""
        length = len(job.prompt.ids)
        if not self.guesser or self.guesser.head.borrows or job.max_tokens < 3:
            return length
        if self.guesses:
            return 0
        return length - min(
            self.guesser.head.affordable(self.model, length - job.cached, job.max_tokens), self._most_for_head
        )

    @property
    def _most_for_head(self) -> int:
        """Of a prompt's tokens in one step."""
        return self.model.runner.most_wanted or max(MOST_FOR_HEAD // self.model.vocab, 1)

    def _being_computed(self, prefix: np.ndarray) -> bool:
        """Whether a running job has yet to compute a long part of this prefix. It is told to keep that part."""
        for answer in self.running if self.cache.budget and len(prefix) >= WORTH_WAITING else ():
            if answer.last is None and (shared := common_length(answer.prompt, prefix)) >= WORTH_WAITING:
                if shared < self.cache.state.whole_from(answer.row):  # too late to keep it
                    continue
                if self.cache.takes_snapshots:
                    answer.marks.add(shared)
                if self._past(answer) < shared:
                    return True
        return False

    def _ready(self) -> list[Running]:
        """The answers that are in no call."""
        busy = {answer for call in self._calls for answer in call.answers}
        return [answer for answer in self.running if answer not in busy]

    def _begin(self) -> Call | None:
        ready, depth = self._ready(), self.model.runner.depth
        decoding = [answer for answer in ready if answer.last is not None]
        all_decoding = sum(answer.last is not None for answer in self.running)
        if (share := -(-all_decoding // depth)) < len(decoding):  # those that have waited longest
            decoding = sorted(decoding, key=lambda answer: answer.last_call)[:share]
        # With nobody waiting for a token, stages get enough of the prompts to overlap their work on them.
        chunks = self._chunks(ready, SHARED_PREFILL if all_decoding else self.model.chunk * (2 * depth - 1))
        guesses, by_head = self._guesses(decoding) if self.speculate and not chunks else ({}, {})
        guesses = {answer: guesses.get(answer, []) for answer in decoding}
        feeds = {answer: [answer.last, *ids] for answer, ids in guesses.items()} | chunks
        if not feeds:
            return None
        self._calls_begun += 1
        for answer in feeds:
            answer.last_call = self._calls_begun
        outputs = self.model.begin(
            list(feeds.values()),
            self.cache.state,
            rows=[answer.row for answer in feeds],
            last=[self._logits_wanted(answer, len(ids)) for answer, ids in feeds.items()],
            rewindable=any(guesses.values()),
            following=[self._following(answer, len(ids)) for answer, ids in feeds.items()],
            alone=len(feeds) == len(self.running),
        )
        return Call(list(feeds), guesses, by_head, outputs)

    def _finish(self, call: Call) -> list[Piece]:
        answers, guesses, by_head, outputs = call.answers, call.guesses, call.by_head, call.outputs()
        added = {answer: list[Piece]() for answer in answers}
        due = {}  # the logits that each answer's next tokens are to be chosen from
        for answer, logits in zip(answers, outputs[LOGITS], strict=True):
            if answer in guesses:
                due[answer] = logits
                continue
            try:
                self._prefilled(answer, logits)
            except Exception as error:  # this job's own logits; the others go on
                added[answer] = [Piece(answer.job, finish="error", error=error)]
                continue
            if self._past(answer) == len(answer.prompt) and answer.job.max_tokens:
                due[answer] = logits[-1:]
            elif self._past(answer) == len(answer.prompt):
                added[answer] = [Piece(answer.job, finish="length")]
        added |= self._decoded(due, guesses)
        for answer, guessed in guesses.items():
            right = len(added[answer]) - 1
            if answer in by_head:
                answer.acceptance.record(len(guessed), right, self._cost(answer, len(guesses))(len(guessed)))
            looked_up = (0, 0) if answer in by_head else (len(guessed), right)
            answer.savings.record(*looked_up, self._loss(answer, len(guesses)))
        pieces = [piece for new in added.values() for piece in new]
        wrong = {answer.row: len(due[answer]) - len(added[answer]) for answer in guesses}
        if wrong := {row: count for row, count in wrong.items() if count}:
            self.cache.state.rewind(list(wrong.values()), rows=list(wrong))
        if self.guesser:
            for answer, hidden in zip(answers, outputs[HIDDEN], strict=True):
                kept = hidden[: len(hidden) - wrong.get(answer.row, 0)]
                self.guesser.note(answer.row, self._past(answer), kept, answer.prompt)
        finishes = {piece.job: piece.finish for piece in pieces}
        for answer in answers:
            if finish := finishes.get(answer.job):
                self._end(answer, sound=finish != "error")
        return [piece for piece in pieces if not piece.job.cancelled]

    def _chunks(self, ready: list[Running], budget: int) -> dict[Running, np.ndarray]:
        """The next tokens of the prompts. The oldest gets up to half the budget first, and then short ones go first."""
        wanted, most_scored = {}, max(MOST_LOGITS // self.model.vocab, 1)
        for answer in ready:
            if answer.last is None:
                past = self._past(answer)
                count = min([len(answer.prompt), *(mark for mark in answer.marks if mark > past)]) - past
                count = min(count, max(answer.head_from - past, 0) + self._most_for_head)
                wanted[answer] = min(count, most_scored) if answer.job.score_prompt else count
        given, left = dict.fromkeys(wanted, 0), budget
        shortest_first = sorted(wanted, key=lambda answer: len(answer.prompt) - self._past(answer))
        turns = [(oldest, budget // 2) for oldest in list(wanted)[:1]] + [(answer, budget) for answer in shortest_first]
        for answer, most in turns:
            more = min(wanted[answer] - given[answer], most, left)
            given[answer], left = given[answer] + more, left - more
        return {answer: answer.prompt[self._past(answer) :][:count] for answer, count in given.items() if count}

    def _guesses(self, decoding: list[Running]) -> tuple[dict[Running, list[int]], dict[Running, int]]:
        """Each answer's guesses, and for those that were left to the prediction head, how many it made."""
        guesses, by_head, tokens = {}, {}, {}
        looks_up = len(decoding) <= MOST_SPECULATING
        for answer in decoding if self.guesser or self.guesses or looks_up else ():
            text = tokens[answer.row] = np.append(self.cache.state.tokens(answer.row), answer.last or 0)
            room = answer.room
            if self.guesses and not self.guesser:
                guesses[answer] = self._fixed_guesses(answer.row, text, min(self.guesses, room))
            elif not self.guesses and looks_up and (not self.guesser or look_up(text)[0] >= STRONG_MATCH):
                loss = self._loss(answer, len(decoding))
                guesses[answer] = guess(answer.row, text, room, answer.savings, loss, self.draft, self.model.vocab)
            if self.guesser and not guesses.get(answer):
                by_head[answer] = self.guesses or answer.acceptance.count(self._cost(answer, len(decoding)), room)
        if self.guesser and by_head:
            usual = median_high(by_head.values())  # every row is padded to the longest, so all make the same number
            by_head = {answer: min(usual, answer.room) for answer in by_head}
            made = self.guesser.guess(tokens, {answer.row: count for answer, count in by_head.items() if count})
            guesses |= {answer: made.get(answer.row, []) for answer in by_head}
        return guesses, by_head

    def _fixed_guesses(self, row: int, tokens: np.ndarray, count: int) -> list[int]:
        """Without a head, they are the draft's, or else what followed any earlier match."""
        if self.draft and count:
            return self.draft.guess(row, tokens, count, self.model.vocab)
        following = look_up(tokens)[1]
        return np.resize(following, count).tolist() if len(following) else []

    def _cost(self, answer: Running, rows: int) -> Cost:
        """Of a step in which each of these rows has so many of the head's guesses, in steps that have none."""
        assert self.guesser
        past = self._past(answer)
        head_cost = self.guesser.costs.read(rows, self.guesser.state.length(answer.row)) / self.costs.plain(rows, past)
        return lambda count: self.costs.step(count, rows, past) + count * head_cost

    def _loss(self, answer: Running, rows: int) -> Cost:
        """What one answer's guesses add to a step. Every row is padded to them and waits, so it counts for each."""
        return lambda count: (self.costs.step(count, rows, self._past(answer)) - 1) * rows

    def _logits_wanted(self, answer: Running, fed: int) -> int:
        if answer.last is not None or answer.job.score_prompt:
            return fed
        end = self._past(answer) + fed
        return max(end - answer.head_from, int(end == len(answer.prompt)))

    def _following(self, answer: Running, fed: int) -> int:
        """The prompt's tokens after these, up to the next whose logits are wanted or that ends a snapshot."""
        end = self._past(answer) + fed
        stops = (len(answer.prompt), answer.head_from + 1, *(mark for mark in answer.marks if mark >= end))
        return 0 if answer.job.score_prompt else max(min(stops) - end, 0)

    def _prefilled(self, answer: Running, logits: Sequence[Any]) -> None:
        job, past = answer.job, self._past(answer)
        if past in answer.marks:
            self.cache.snapshot(answer.row)
        if job.score_prompt:
            following = job.prompt.ids[past - len(logits) + 1 : past + 1]
            job.prompt_scores += self.model.chooser.score(job.sampler, logits[: len(following)], following)

    def _decoded(
        self, due: dict[Running, Sequence[Any]], guesses: dict[Running, list[int]]
    ) -> dict[Running, list[Piece]]:
        """A piece for each of a job's logits, up to the first token that was not guessed. Jobs choose together."""
        added, going, at = {answer: list[Piece]() for answer in due}, list(due), 0
        while going:
            samplers, logits = [answer.job.sampler for answer in going], [due[answer][at] for answer in going]
            tokens = self.model.chooser.choose(samplers, logits)
            choosing, going = going, []
            for answer, token in zip(choosing, tokens, strict=True):
                added[answer].append(piece := _extended(answer.job, token))
                if piece.token and not piece.finish:
                    answer.last = piece.token.id
                    if [answer.last] == guesses.get(answer, [])[at : at + 1]:
                        answer.job.speculated += 1
                        going.append(answer)
            at += 1
        return added

    def _end(self, answer: Running, *, sound: bool = True) -> None:
        self.running.remove(answer)
        self.cache.release(answer.row) if sound else self.cache.discard(answer.row)
        self._forget_emptied()

    def _forget_emptied(self) -> None:
        """The head's rows give their memory back when the model's do."""
        if self.guesser:
            for row in [row for row in self.guesser.trails if not self.cache.state.length(row)]:
                self.guesser.forget(row)

    def _past(self, answer: Running) -> int:
        return self.cache.state.length(answer.row)


def _extended(job: Job, token: Token | Exception) -> Piece:
    """An error from this job's own logits, grammar or text ends it alone."""
    try:
        return job.extend(token) if isinstance(token, Token) else Piece(job, finish="error", error=token)
    except Exception as error:
        return Piece(job, finish="error", error=error)
