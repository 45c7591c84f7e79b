"""Short transfers over gloo, between ranks that keep every core busy."""

import ctypes
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch

from archc.runtime.distributed.groups import FOREVER, Group

AWAKE = 0.004  # seconds for which a rank watches for a message before it sleeps
UNWRITTEN = -0x2152_4111  # a first word that few messages have. One that does is only noticed later.

_yield_core = ctypes.CDLL(None).sched_yield  # unlike `os.sched_yield`, it lets other Python threads run


def send(group: Group, parts: Sequence[tuple[torch.Tensor, int]], tag: int) -> list[Any]:
    """Send each tensor to its peer, and return the transfers to wait for.

    If this thread's time slice ended while it held a connection's lock, gloo's own thread would spin on that lock for a
    slice of its own, which is milliseconds. So it first gives up the rest of its slice.
    """
    _yield_core()
    return [group.send([part], peer, tag) for part, peer in parts]


class Inbox:
    """Room for one message at a time from a peer. gloo takes a message that is shorter than its room."""

    def __init__(self, group: Group, peer: int, tag: int, size: int) -> None:
        self.content = np.empty(size, np.uint8)
        self._group, self._source = group, ([torch.from_numpy(self.content)], peer, tag)
        self._words = self.content.data.cast("i")

    def post(self) -> None:
        """Let the next message overwrite `content`. Its sender then need not ask first."""
        self._words[0] = UNWRITTEN
        self._transfer = self._group.recv(*self._source)

    def wait(self, *, awake: bool) -> np.ndarray:
        """Waking an idle core can take longer than a layer does. gloo cannot be polled, but what it writes can."""
        end = perf_counter() + AWAKE * awake
        while self._words[0] == UNWRITTEN and perf_counter() < end:
            _yield_core()
        self._transfer.wait(FOREVER)
        return self.content
