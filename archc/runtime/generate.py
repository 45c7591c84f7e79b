"""A loaded bundle, which can also continue a prompt."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from math import isfinite

import numpy as np
from tokenizers import Tokenizer

from archc.bundle.manifest import Bundle
from archc.errors import ArchcError
from archc.runtime.chat import Messages
from archc.runtime.model import Model
from archc.runtime.runner import Runner
from archc.runtime.text import Codec, Detokenizer

MAX_TOKENS = 256


class TextModel(Model):
    def __init__(self, runner: Runner, bundle: Bundle) -> None:
        super().__init__(runner, bundle.options.max_context)
        self.bundle, self.identity = bundle, bundle.checksum

    @cached_property
    def codec(self) -> Codec:
        return Codec.of(self.bundle)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.codec.tokenizer

    def tokenize(self, prompt: str | Messages, raw: bool = False, **options: object) -> list[int]:
        """The ids that `generate` would feed. The options are the chat template's."""
        if isinstance(prompt, str):
            if raw or self.codec.text.chat_template is None:
                return self.codec.encode(prompt)
            prompt = [{"role": "user", "content": prompt}]
        return self.codec.encode_rendered(self.codec.render(prompt, **options))

    def generate(
        self,
        prompt: str | Messages,
        max_tokens: int = MAX_TOKENS,
        temperature: float = 0.0,
        seed: int | None = None,
        raw: bool = False,
    ) -> Iterator[str]:
        """Yield the answer as it comes. The prompt goes through the chat template, if there is one, unless `raw`."""
        ids = self.tokenize(prompt, raw)
        chat = not isinstance(prompt, str) or (self.codec.text.chat_template is not None and not raw)
        detokenizer = Detokenizer(self.codec, [] if chat else ids)
        return filter(None, map(detokenizer.add, self.generate_ids(ids, max_tokens, temperature, seed)))

    def generate_ids(
        self, ids: Sequence[int], max_tokens: int = MAX_TOKENS, temperature: float = 0.0, seed: int | None = None
    ) -> Iterator[int]:
        """Yield the tokens that follow, up to but not including a stop token. Temperature 0 is greedy."""
        if not len(ids):
            raise ArchcError("the prompt has no tokens")
        for name, value in {"max_tokens": max_tokens, "temperature": temperature, "seed": seed or 0}.items():
            if value < 0 or not isfinite(value):
                raise ArchcError(f"{name} must be 0 or more, not {value}")
        return self._continue(ids, max_tokens, temperature, np.random.default_rng(seed))

    def _continue(
        self, ids: Sequence[int], count: int, temperature: float, random: np.random.Generator
    ) -> Iterator[int]:
        state, stops = self.new_state(), self.bundle.text.stop_ids if self.bundle.text else []
        for _ in range(count):
            scores = self([ids], state)[0]
            if temperature:  # the greatest of logits plus Gumbel noise is a draw from their softmax
                scores = scores + temperature * random.gumbel(size=len(scores))
            ids = [int(scores.argmax())]
            if not isfinite(scores[ids[0]]):
                raise ArchcError("the model's logits are not finite; check the bundle with `archc verify`")
            if ids[0] in stops:
                return
            yield ids[0]
