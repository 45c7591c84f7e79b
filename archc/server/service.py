"""What the endpoints share: a model's defaults, and the form of a response."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from secrets import token_hex
from threading import Lock
from typing import Any

from archc.errors import ArchcError
from archc.runtime.generation.job import Job, Piece, Prompt
from archc.runtime.generation.sampling import Sampling
from archc.runtime.generation.text_model import TextModel
from archc.runtime.text.tokenizer import Detokenizer
from archc.server.constraint import GrammarConstraint, Vocabulary
from archc.server.schemas import Request, RequestError

Json = dict[str, Any]
SAMPLING = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}
LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Service:
    """Turns requests into jobs. Threads may share one."""

    def __init__(self, model: TextModel, capacity: int) -> None:
        self.model, self.capacity = model, capacity
        self.defaults: Json = {"temperature": 1.0} | (model.bundle.text.sampling if model.bundle.text else {})
        try:
            Sampling(**self.defaults)
        except ArchcError as error:
            raise ArchcError(f"in the checkpoint's generation_config.json, {error}") from None
        self._vocabulary: Vocabulary | None = None
        self._lock, self._spellings = Lock(), dict[int, str]()

    def vocabulary(self) -> Vocabulary:
        with self._lock:  # it takes about a second, so it is made once, and only if needed
            self._vocabulary = self._vocabulary or Vocabulary(self.model.codec, self.model.vocab)
            return self._vocabulary

    def spelling(self, id: int) -> str:
        """One token's text. Decoded alone, it might lose a leading space."""
        if not self.model.has_tokenizer:
            return f"{id} "
        if id not in self._spellings:
            codec = self.model.codec
            self._spellings[id] = codec.decode([*self._lead, id]).removeprefix(codec.decode(self._lead))
        return self._spellings[id]

    @cached_property
    def _lead(self) -> list[int]:
        return self.model.codec.encode_rendered(".")

    def sampling(self, request: Request, logprobs: int | None) -> Sampling:
        settings = self.defaults | request.model_dump(include=SAMPLING, exclude_none=True)
        logit_bias = {int(id): bias for id, bias in request.logit_bias.items()}
        return Sampling(**settings, logit_bias=logit_bias, logprobs=logprobs)

    def jobs(
        self,
        request: Request,
        prompt: Prompt,
        max_tokens: int | None,
        logprobs: int | None,
        *,
        continues: bool,
        grammar: tuple[str, str] | None = None,
        sampling: Sampling | None = None,
    ) -> list[Job]:
        """One for each of the `n` choices. `grammar` has its source, and the parameter that asked for it.

        A request with several prompts gives them all one `sampling`, so that they share its `logit_bias`.
        """
        model, jobs = self.model, []
        if request.stop and not model.has_tokenizer:
            raise RequestError("`stop` needs a tokenizer, and this bundle has none", "stop")
        sampling = sampling or self.sampling(request, logprobs)
        stop_ids = () if request.ignore_eos else model.stop_ids
        compiled = GrammarConstraint(self.vocabulary(), grammar[0], stop_ids, grammar[1]) if grammar else None
        for index in range(request.n):
            job = model.new_job(
                prompt,
                sampling.with_seed(None if request.seed is None else (request.seed + index) % 2**64),
                max_tokens,
                stop=request.stop,
                constraint=compiled and compiled.fork(),
            )
            job.stop_ids = stop_ids
            if model.has_tokenizer:
                job.detokenizer = Detokenizer(model.codec, prompt.ids if continues else ())
            jobs.append(job)
        return jobs


class Choice(ABC):
    """One job's part of a response."""

    def __init__(self, job: Job) -> None:
        self.job = job

    @abstractmethod
    def add(self, piece: Piece) -> Json:
        """What this piece adds, as a streamed choice without its index."""

    @abstractmethod
    def whole(self, deltas: Sequence[Json]) -> Json:
        """The choice that these make together, but for its finish reason."""


class Exchange:
    """A request's choices on their way to the client."""

    def __init__(self, service: Service, request: Request, choices: Sequence[Choice], kinds: tuple[str, str]) -> None:
        """`kinds` are OpenAI's names for the response, and for a chunk of it."""
        self.request, self.jobs = request, [choice.job for choice in choices]
        self._choices = {choice.job: (index, choice) for index, choice in enumerate(choices)}
        self._with_ids = request.return_token_ids or not service.model.has_tokenizer
        self.head = {
            "id": f"cmpl-{token_hex(12)}",
            "object": kinds[request.stream],
            "created": int(time.time()),
            "model": service.model.bundle.name,
        }

    def delta(self, piece: Piece) -> Json:
        index, choice = self._choices[piece.job]
        ids = {"token_ids": [piece.token.id] if piece.token else []} if self._with_ids else {}
        return {"index": index, "finish_reason": piece.finish} | choice.add(piece) | ids

    def chunk(self, delta: Json | None) -> Json:
        """None gives the last one, which has the usage."""
        return self.head | ({"choices": [delta]} if delta else {"choices": [], "usage": self.usage()})

    def whole(self, deltas: Sequence[Json]) -> Json:
        groups: list[list[Json]] = [[] for _ in self.jobs]
        for delta in deltas:
            groups[delta["index"]].append(delta)
        choices = []
        for (index, choice), own in zip(self._choices.values(), groups, strict=True):
            ids = {"token_ids": [id for delta in own for id in delta["token_ids"]]} if self._with_ids else {}
            choices.append({"index": index, "finish_reason": own[-1]["finish_reason"]} | choice.whole(own) | ids)
        return self.head | {"choices": choices, "usage": self.usage()}

    def usage(self) -> Json:
        firsts = self.jobs[:: self.request.n]  # a prompt counts once, however many choices it has
        prompt, completion = sum(len(job.prompt.ids) for job in firsts), sum(job.generated for job in self.jobs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(job.cached for job in firsts)},
            "completion_tokens_details": {"accepted_prediction_tokens": sum(job.speculated for job in self.jobs)},
        }


def finite(logprob: float | None) -> float | None:
    return logprob and max(logprob, LOWEST_LOGPROB)
