"""The program that `trial.py` starts. It compiles each grammar that it is sent, and the kernel kills it at a limit.

It imports nothing of archc, so that it starts quickly.
"""

import json
import os
import resource
import signal
import sys
import threading
from multiprocessing.connection import Connection

from llguidance import LLMatcher, LLParserLimits, LLTokenizer


def compile_grammars(server: Connection, limits: LLParserLimits) -> None:
    """Answers each grammar with an empty message. The server finds a grammar's errors when it compiles it itself."""
    tokenizer = LLTokenizer("byte")
    while True:
        try:
            seconds, grammar = json.loads(server.recv_bytes())
        except EOFError:
            return
        signal.setitimer(signal.ITIMER_PROF, seconds)
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()
        if matcher.is_error():  # perhaps only because it names tokens that this tokenizer lacks
            LLMatcher.validate_grammar(grammar, limits=limits)
        del matcher
        signal.setitimer(signal.ITIMER_PROF, 0)
        server.send_bytes(b"")


if __name__ == "__main__":
    heap, stack, limits = json.loads(sys.argv[1])
    os.nice(10)  # the model's threads come first
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (heap + stack, heap + stack))  # a thread's stack counts as data
    threading.stack_size(stack)
    threading.Thread(target=compile_grammars, args=[Connection(0), LLParserLimits(**limits)]).start()
