"""`/v1/completions`: text or token ids to continue."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from archc.runtime.generation.job import Job, Piece, Prompt
from archc.runtime.generation.prompts import text_prompt
from archc.runtime.generation.sampling import Token
from archc.runtime.text.tokenizer import Detokenizer
from archc.server.budget import check_budget
from archc.server.schemas import CompletionRequest, RequestError
from archc.server.service import Choice, Exchange, Json, Service, finite


def complete(service: Service, body: bytes) -> Exchange:
    request, model = CompletionRequest.parse(body), service.model
    is_batch = isinstance(request.prompt, list) and request.prompt and not isinstance(request.prompt[0], int)
    prompts: Any = request.prompt if is_batch else [request.prompt]
    if len(prompts) * request.n > service.capacity:
        raise RequestError(f"a request may ask for at most {service.capacity} completions", "prompt")
    choices, sampling = [], service.sampling(request, request.logprobs)
    for given in prompts:
        check_budget()
        prompt = text_prompt(model.codec, given, model.max_context) if isinstance(given, str) else Prompt(given)
        jobs = service.jobs(request, prompt, request.max_tokens, request.logprobs, continues=True, sampling=sampling)
        echo = (given if isinstance(given, str) else _text_of(service, given)) if request.echo else None
        for job in jobs:
            job.score_prompt = request.echo and request.logprobs is not None
            choices.append(CompletionChoice(job, service, echo))
    return Exchange(service, request, choices, ("text_completion", "text_completion"))


def _text_of(service: Service, ids: list[int]) -> str:
    return service.model.codec.decode(ids) if service.model.has_tokenizer else "".join(map(service.spelling, ids))


def _widths(service: Service, after: Sequence[int] = ()) -> Callable[[int], int]:
    """Takes tokens in turn, and gives the characters that each adds to the text. Part of a character adds none."""
    spell = Detokenizer(service.model.codec, after).add if service.model.has_tokenizer else service.spelling
    return lambda id: len(spell(id))


def _prompt_offsets(service: Service, ids: list[int], text: str) -> list[int]:
    """Where each token starts in `text`, which lacks those that the tokenizer puts around it."""
    lead = max(_text_of(service, ids).find(text), 0)
    return [min(max(at - lead, 0), len(text)) for at in accumulate(map(_widths(service), ids[:-1]), initial=0)]


class CompletionChoice(Choice):
    def __init__(self, job: Job, service: Service, echo: str | None) -> None:
        super().__init__(job)
        self._service, self._echo = service, echo
        self._echo_offsets = _prompt_offsets(service, job.prompt.ids, echo or "") if job.score_prompt else []
        self._offset, self._width = len(echo or ""), _widths(service, job.prompt.ids)

    def add(self, piece: Piece) -> Json:
        # A stop token has logprobs too: lm-evaluation-harness always drops the last entry as the generated one.
        job, text, tokens = self.job, piece.text, [piece.token] if piece.token else []
        if piece.token and not piece.is_stop and job.detokenizer is None:
            text = self._service.spelling(piece.token.id)
        offsets = [self._offset] * len(tokens)
        self._offset += sum(self._width(token.id) for token in tokens)
        if self._echo is not None:
            text, self._echo = self._echo + text, None
            tokens, offsets = [Token(job.prompt.ids[0]), *job.prompt_scores, *tokens], self._echo_offsets + offsets
        wanted = job.sampler.settings.logprobs is not None
        return {"text": text, "logprobs": self._logprobs(tokens, offsets) if wanted else None}

    def whole(self, deltas: Sequence[Json]) -> Json:
        first = deltas[0]["logprobs"]
        logprobs = first and {key: [item for delta in deltas for item in delta["logprobs"][key]] for key in first}
        return {"text": "".join(delta["text"] for delta in deltas), "logprobs": logprobs}

    def _logprobs(self, tokens: list[Token], offsets: list[int]) -> Json:
        return {
            "tokens": [self._service.spelling(token.id) for token in tokens],
            "token_logprobs": [finite(token.logprob) for token in tokens],
            "top_logprobs": [None if token.logprob is None else self._top(token) for token in tokens],
            "text_offset": offsets,
        }

    def _top(self, token: Token) -> Json:
        top: Json = {}
        for id, logprob in (*token.top, (token.id, token.logprob)):
            top.setdefault(self._service.spelling(id), finite(logprob))  # parts of characters are all spelt alike
        return top
