"""Finding out in another process whether a grammar compiles within the budget.

A schema of a few lines can take llguidance's compiler minutes and gigabytes, or overflow its stack. A thread in native
code cannot be stopped, but a process can, so the server compiles only the grammars that such a process has survived.
"""

import atexit
import json
import signal
import subprocess
import sys
from multiprocessing import Pipe
from pathlib import Path
from queue import Empty, Full, LifoQueue
from typing import Any

from archc.server.budget import check_budget, grammar_seconds, overspent
from archc.server.schemas import MOST_PROPERTIES, RequestError

HEAP = 2**28
STACK = 2**27  # the compiler recurses once for each level of a schema, references included
# Each optional property that may come next takes some of the parser's items.
PARSER_LIMITS: dict[str, Any] = {
    "max_items_in_row": 8 * MOST_PROPERTIES,
    "step_max_items": 100 * MOST_PROPERTIES,
    "verbose_errors": False,
}
POLL_SECONDS = 0.02  # between looks at whether the client is still there


class _Compiler:
    def __init__(self) -> None:
        self._connection, other_end = Pipe()
        program = Path(__file__).with_name("trial_process.py")
        with other_end:
            self.process = subprocess.Popen(
                [sys.executable, "-P", program, json.dumps([HEAP, STACK, PARSER_LIMITS])],
                stdin=other_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # a panic's message may quote the schema
                start_new_session=True,  # Ctrl-C is for the server, which still has requests to finish
            )

    def survives(self, grammar: str, seconds: float) -> bool:
        try:
            self._connection.send_bytes(json.dumps([seconds, grammar]).encode())
            while not self._connection.poll(POLL_SECONDS):
                check_budget()
            self._connection.recv_bytes()
        except (EOFError, ConnectionError):
            self.process.wait()
            return False
        return True

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._connection.close()


_idle = LifoQueue[_Compiler](maxsize=4)  # kept, since starting one takes far longer than a usual grammar does


def try_grammar(grammar: str, param: str) -> None:
    """Refuse a grammar that is too costly to compile. `param` is the request's parameter that it comes from."""
    check_budget()
    compiler, seconds, survived = _take(), grammar_seconds(), False
    try:
        survived = compiler.survives(grammar, seconds)
    finally:
        _keep(compiler) if survived else compiler.close()
    if survived:
        return check_budget()
    too_costly = f"the schema in `{param}` is too costly to enforce: compiling it takes"
    match -compiler.process.returncode:
        case signal.SIGPROF:
            raise overspent(RequestError(f"{too_costly} over {seconds} seconds", param))
        case signal.SIGABRT | signal.SIGSEGV | signal.SIGBUS:  # an allocation failed, or the stack overflowed
            raise RequestError(f"{too_costly} over {HEAP >> 20} MiB of memory or {STACK >> 20} MiB of stack", param)
    raise RuntimeError(f"the process that tries grammars ended with status {compiler.process.returncode}")


def _take() -> _Compiler:
    try:
        while (compiler := _idle.get_nowait()).process.poll() is not None:
            compiler.close()
    except Empty:
        return _Compiler()
    return compiler


def _keep(compiler: _Compiler) -> None:
    try:
        _idle.put_nowait(compiler)
    except Full:
        compiler.close()


@atexit.register
def _close_idle() -> None:
    while not _idle.empty():
        _idle.get().close()
