"""Holding an answer to a grammar, with llguidance."""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from types import SimpleNamespace
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from archc.runtime.text.tokenizer import Codec
from archc.server.schemas import RequestError
from archc.server.trial import PARSER_LIMITS, STACK, try_grammar

LIMITS = LLParserLimits(**PARSER_LIMITS)
# By default llguidance works out all the text that must come next, with no limit on the work and in the middle of a
# step. For a pattern such as `((a{1000}){1000}){1000}`, that takes seconds.
OPTIONS = '%llguidance {"no_forcing": true}\n'
_stack_size_lock = threading.Lock()


class Vocabulary:
    """The bytes of a model's `size` tokens.

    Special tokens are their spellings here, so a grammar speaks only of text. Stop tokens have no text: they are
    allowed wherever llguidance allows the end, for which it has one more id.
    """

    def __init__(self, codec: Codec, size: int) -> None:
        known = min(codec.tokenizer.get_vocab_size(), size)
        try:
            plain = LLTokenizer(codec.tokenizer.to_str(), slices=[])
        except ValueError as error:
            raise RequestError(f"llguidance cannot read this model's tokenizer: {error}") from None
        self.size = size
        self.bytes = [plain.decode_bytes([id]) for id in range(known)] + [b""] * (size - known)
        tokens = [b"" if id in codec.text.stop_ids else text for id, text in enumerate(self.bytes)]
        source = _Callable(tokens=[*tokens, b"<end>"], eos_token_id=size, bos_token_id=None, special_token_ids=[size])
        source.encode = plain.tokenize_bytes
        self.tokenizer = LLTokenizer(TokenizerWrapper(source))


class _Callable(SimpleNamespace):
    """A tokenizer as llguidance takes one."""

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text)


class GrammarConstraint:
    def __init__(self, vocabulary: Vocabulary, grammar: str, stop_ids: Collection[int], param: str) -> None:
        """`param` is the request's parameter that the grammar comes from."""
        self._size, self._param = vocabulary.size, param
        self._stop_ids = [id for id in stop_ids if 0 <= id < vocabulary.size]
        try_grammar(grammar := OPTIONS + grammar, param)
        self._matcher = _on_a_large_stack(lambda: LLMatcher(vocabulary.tokenizer, grammar, log_level=0, limits=LIMITS))
        self.allowed()  # the first mask is the slowest, and shows most faults

    def fork(self) -> Self:
        """One that goes on by itself from here. It saves compiling the grammar again, which can take seconds."""
        other = copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def allowed(self) -> np.ndarray:
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        self._check()
        mask[self._stop_ids] = mask[self._size]
        return mask[: self._size]

    def accept(self, id: int) -> None:
        if id not in self._stop_ids:
            self._matcher.consume_token(id)
            self._check()

    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().splitlines()[0][:300]
            raise RequestError(f"the schema in `{self._param}` cannot be enforced: {reason}", self._param)


def _on_a_large_stack(compile: Callable[[], LLMatcher]) -> LLMatcher:
    """On more stack than the grammar's trial had. Only the part in use takes memory."""
    with ThreadPoolExecutor(1) as pool:
        with _stack_size_lock:  # the size is the process's, for every thread that starts
            usual = threading.stack_size(2 * STACK)
            try:
                matcher = pool.submit(compile)
            finally:
                threading.stack_size(usual)
        return matcher.result()
