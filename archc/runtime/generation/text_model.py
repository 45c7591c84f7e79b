"""A loaded bundle, which can also continue a prompt."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from functools import cached_property
from typing import Any, Generic, TypeVar

from tokenizers import Tokenizer

from archc import arguments
from archc.bundle.manifest import SHARD, TOKENIZER, Bundle
from archc.errors import ArchcError
from archc.runtime.generation.head import Head
from archc.runtime.generation.job import Job, Piece, Prompt
from archc.runtime.generation.prompts import TooLongError, chat_prompt, text_prompt
from archc.runtime.generation.sampling import Constraint, Sampler, Sampling, Token
from archc.runtime.generation.scheduler import PREFIX_MEMORY, Scheduler
from archc.runtime.generation.speculation import MOST_GUESSES, Draft
from archc.runtime.generation.step_costs import Reads
from archc.runtime.model import Model
from archc.runtime.runners.base import Runner
from archc.runtime.text.chat import Messages
from archc.runtime.text.reply import check_thinking, prompt_end
from archc.runtime.text.tokenizer import Codec, Detokenizer

MAX_TOKENS = 256
SAMPLING_OPTIONS = [option.name for option in fields(Sampling)]

T = TypeVar("T", str, int)


class TextModel(Model):
    def __init__(self, runner: Runner, bundle: Bundle, head: Head | None = None) -> None:
        super().__init__(runner, bundle.options.max_context)
        self.bundle, self.identity, self.head = bundle, bundle.checksum, head
        self.stop_ids = bundle.text.stop_ids if bundle.text else []
        # A later build may replace the folder, so all that comes from it is read now. Only parsing is put off.
        self._tokenizer_file = bundle.content(TOKENIZER) if self.has_tokenizer else None
        self._weight_bytes = max(sum(path.stat().st_size for path in bundle.path.rglob(f"{SHARD}*")), 1)
        reads = bundle.details.get("reads")
        self.reads = Reads(**reads) if reads else Reads.of_unknown_model(self._weight_bytes)

    @cached_property
    def codec(self) -> Codec:
        return Codec.of(self.bundle, self._tokenizer_file)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.codec.tokenizer

    @property
    def has_tokenizer(self) -> bool:
        return TOKENIZER in self.bundle.files

    def tokenize(self, prompt: str | Messages, raw: bool = False, **options: Any) -> list[int]:
        """The ids that `generate` would feed. The options are the chat template's."""
        if (messages := self._messages(prompt, raw, options)) is None:
            return self.codec.encode(str(prompt))
        return self.codec.encode_rendered(self.codec.render(messages, **options))

    def generate(
        self,
        prompt: str | Messages,
        max_tokens: int | None = MAX_TOKENS,
        temperature: float = 0.0,
        seed: int | None = None,
        raw: bool = False,
        *,
        stop: str | Sequence[str] = (),
        session: Scheduler | None = None,
        **options: Any,
    ) -> "Answer[str]":
        """Yield the answer as it comes. The prompt goes through the chat template, if there is one, unless `raw`.

        The options are those of `Sampling` and of the template.
        """
        sampling = _sampling(temperature, seed, options)
        if (messages := self._messages(prompt, raw, options)) is None:
            encoded = text_prompt(self.codec, str(prompt), self.max_context)
        else:
            encoded = chat_prompt(self.codec, messages, options, self.max_context)
            end = prompt_end(self.codec, encoded.ids)
            check_thinking(self.codec, self.codec.template_for(options), end, options.get("enable_thinking"))
        detokenizer = Detokenizer(self.codec, encoded.ids if messages is None else ())
        job = self.new_job(encoded, sampling, max_tokens, detokenizer=detokenizer, stop=stop)
        return Answer(self._scheduler(session), job, max_tokens)

    def generate_ids(
        self,
        ids: Sequence[int],
        max_tokens: int | None = MAX_TOKENS,
        temperature: float = 0.0,
        seed: int | None = None,
        *,
        session: Scheduler | None = None,
        **options: Any,
    ) -> "Answer[int]":
        """Yield the tokens that follow, up to but not including a stop token. Temperature 0 is greedy."""
        sampling = _sampling(temperature, seed, options)
        if options:
            raise ArchcError(f"unknown option `{next(iter(options))}`; choose from {', '.join(SAMPLING_OPTIONS)}")
        (row,) = self._token_rows([ids])
        return Answer(self._scheduler(session), self.new_job(Prompt(row.tolist()), sampling, max_tokens), max_tokens)

    def new_session(
        self,
        *,
        draft: "TextModel | None" = None,
        speculate: bool = True,
        guesses: int | None = None,
        rows: int = 1,
        memory: int = PREFIX_MEMORY,
    ) -> Scheduler:
        """A state that outlasts a call of `generate`, so that the next call computes only what is new in its prompt.

        With `guesses`, each step checks that many, whatever they cost.
        """
        rows, speculate = arguments.integer("rows", rows, 1), arguments.flag("speculate", speculate)
        if draft is not None and not speculate:
            raise ArchcError("a draft model is for speculation, which is turned off")
        guesses = None if guesses is None else arguments.integer("guesses", guesses, 0, MOST_GUESSES)
        if guesses and not speculate:
            raise ArchcError("a number of guesses is for speculation, which is turned off")
        drafter = None if draft is None else self._drafter(draft, rows)
        memory = arguments.integer("memory", memory, 0)
        return Scheduler(self, rows, memory, speculate and guesses != 0, drafter, self.head, guesses)

    def new_job(
        self,
        prompt: Prompt,
        sampling: Sampling,
        max_tokens: int | None,
        *,
        detokenizer: Detokenizer | None = None,
        stop: str | Sequence[str] | None = (),
        constraint: Constraint | None = None,
    ) -> Job:
        """A job that has passed every check, so that it cannot fail a step that it shares with others."""
        if not prompt.ids:
            raise ArchcError("the prompt has no tokens")
        if len(prompt.ids) > self.max_context:
            raise TooLongError(f"{len(prompt.ids):,}", self.max_context)
        for id in (min(prompt.ids), max(prompt.ids), sampling.biases[0].max() if sampling.biases else 0):
            if not 0 <= id < self.vocab:
                raise ArchcError(f"token id {id} is out of range: ids go from 0 to {self.vocab - 1}")
        stops = [arguments.text("stop", text) for text in arguments.several(stop)]
        room = self.max_context - len(prompt.ids) + 1  # the answer's last token is never fed
        return Job(
            prompt=prompt,
            sampler=Sampler(sampling, prompt.ids, constraint),
            max_tokens=room if max_tokens is None else min(arguments.integer("max_tokens", max_tokens, 0), room),
            stop_ids=self.stop_ids,
            detokenizer=detokenizer,
            stops=[text for text in stops if text],
        )

    def _messages(self, prompt: str | Messages, raw: bool, options: dict[str, Any]) -> Messages | None:
        """The prompt as a conversation, or None if it is text to continue."""
        if prompt is None:
            raise arguments.wrong("prompt", "a string or a list of messages", prompt)
        plain = isinstance(prompt, str) and (arguments.flag("raw", raw) or self.codec.text.chat_template is None)
        if plain and options:
            name = next(iter(options))
            raise ArchcError(f"unknown option `{name}`: it is not for sampling, and this prompt has no chat template")
        if options:
            self.codec.template_for(options).check(options)
        return None if plain else [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt

    def _scheduler(self, session: Scheduler | None) -> Scheduler:
        if session is not None and (not isinstance(session, Scheduler) or session.model is not self):
            raise ArchcError("the session is not this model's; make one with its `new_session`")
        return session or Scheduler(self, head=self.head)

    def _drafter(self, draft: "TextModel", rows: int) -> Draft:
        if not isinstance(draft, TextModel):
            raise arguments.wrong("draft", "a model from `archc.load`", draft)
        if self.has_tokenizer and draft.has_tokenizer:
            ours, theirs = (model.tokenizer.get_vocab(with_added_tokens=False) for model in (self, draft))
            if ours != theirs:
                raise ArchcError(f"the draft {draft.bundle.path} has another vocabulary than {self.bundle.path}")
        # Decoding is bound by reading the weights.
        return Draft(draft, draft._weight_bytes / self._weight_bytes, rows)


class Answer(Iterator[T], Generic[T]):
    """Yields text, or ids if it was asked for in ids. Its attributes are whole once it has ended."""

    def __init__(self, scheduler: Scheduler, job: Job, asked: int | None) -> None:
        self.tokens: list[Token] = []
        self.finish_reason: str | None = None
        self.prompt_ids = job.prompt.ids
        self._job, self._items = job, self._run(scheduler, job, asked)

    def __next__(self) -> T:
        return next(self._items)

    def close(self) -> None:
        self._items.close()

    @property
    def usage(self) -> dict[str, int]:
        job = self._job
        return {
            "prompt_tokens": len(job.prompt.ids),
            "cached_tokens": job.cached,
            "completion_tokens": job.generated,
            "speculated_tokens": job.speculated,
        }

    def _run(self, scheduler: Scheduler, job: Job, asked: int | None) -> Any:
        for piece in _pieces(scheduler, job):
            if piece.error:
                raise piece.error
            token = None if piece.is_stop else piece.token
            self.tokens += [token] if token else []
            self.finish_reason = piece.finish
            if job.detokenizer is None and token:
                yield token.id
            elif piece.text:
                yield piece.text
        if self.finish_reason == "length" and asked is not None and job.generated < asked:
            raise ArchcError(
                f"the context is full: its limit is {scheduler.model.max_context:,}; build with a larger --max-context"
            )


def _pieces(scheduler: Scheduler, job: Job) -> Iterator[Piece]:
    """Run one job to its end, in place of any that was left unfinished."""
    for other in scheduler.jobs():
        other.cancelled = True
    scheduler.waiting.append(job)
    while job in scheduler.jobs():
        yield from scheduler.step()
        if job.cancelled:
            raise ArchcError("a later call has taken over this answer's session")


def _sampling(temperature: float, seed: int | None, options: dict[str, Any]) -> Sampling:
    """Takes its options out of `options`. None stands for the default."""
    given: dict[str, Any] = {name: options.pop(name, None) for name in SAMPLING_OPTIONS}
    given |= {"temperature": temperature, "seed": seed}
    return Sampling(**{name: value for name, value in given.items() if value is not None})
