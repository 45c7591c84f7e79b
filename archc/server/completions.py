"""`/v1/completions`: text or token ids to continue."""

from collections.abc import Sequence
from typing import Any

from archc.runtime.generation.job import Job, Piece, Prompt
from archc.runtime.generation.prompts import text_prompt
from archc.runtime.generation.sampling import Token
from archc.server.schemas import CompletionRequest, RequestError
from archc.server.service import Choice, Exchange, Json, Service, finite


def complete(service: Service, body: bytes) -> Exchange:
    request, model = CompletionRequest.parse(body), service.model
    is_batch = isinstance(request.prompt, list) and request.prompt and not isinstance(request.prompt[0], int)
    prompts: Any = request.prompt if is_batch else [request.prompt]
    if len(prompts) * request.n > service.capacity:
        raise RequestError(f"a request may ask for at most {service.capacity} completions", "prompt")
    choices = []
    for given in prompts:
        prompt = text_prompt(model.codec, given, model.max_context) if isinstance(given, str) else Prompt(given)
        jobs = service.jobs(request, prompt, request.max_tokens, request.logprobs, continues=True)
        echo = (given if isinstance(given, str) else _text_of(service, given)) if request.echo else None
        for job in jobs:
            job.score_prompt = request.echo and request.logprobs is not None
            choices.append(CompletionChoice(job, service, echo))
    return Exchange(service, request, choices, ("text_completion", "text_completion"))


def _text_of(service: Service, ids: list[int]) -> str:
    return service.model.codec.decode(ids) if service.model.has_tokenizer else "".join(map(service.spelling, ids))


class CompletionChoice(Choice):
    def __init__(self, job: Job, service: Service, echo: str | None) -> None:
        super().__init__(job)
        self._service, self._echo, self._offset = service, echo, 0

    def add(self, piece: Piece) -> Json:
        # A stop token has logprobs too: lm-evaluation-harness always drops the last entry as the generated one.
        job, text, tokens = self.job, piece.text, [piece.token] if piece.token else []
        if piece.token and not piece.is_stop and job.detokenizer is None:
            text = self._service.spelling(piece.token.id)
        if self._echo is not None:
            text, self._echo = self._echo + text, None
            tokens = [Token(job.prompt.ids[0]), *job.prompt_scores, *tokens]
        return {"text": text, "logprobs": None if job.sampler.settings.logprobs is None else self._logprobs(tokens)}

    def whole(self, deltas: Sequence[Json]) -> Json:
        first = deltas[0]["logprobs"]
        logprobs = first and {key: [item for it in deltas for item in it["logprobs"][key]] for key in first}
        return {"text": "".join(it["text"] for it in deltas), "logprobs": logprobs}

    def _logprobs(self, tokens: list[Token]) -> Json:
        spellings, offsets = [self._service.spelling(it.id) for it in tokens], []
        for spelling in spellings:
            offsets.append(self._offset)
            self._offset += len(spelling)
        return {
            "tokens": spellings,
            "token_logprobs": [finite(it.logprob) for it in tokens],
            "top_logprobs": [None if it.logprob is None else self._top(it) for it in tokens],
            "text_offset": offsets,
        }

    def _top(self, token: Token) -> Json:
        top: Json = {}
        for id, logprob in (*token.top, (token.id, token.logprob)):
            top.setdefault(self._service.spelling(id), finite(logprob))  # parts of characters are all spelt alike
        return top
