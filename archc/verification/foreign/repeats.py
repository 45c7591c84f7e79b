"""A made-up state for another tool's graph, whose cache has a layout that archc does not know.

The graph and the reference each read a real prompt. Then each lengthens its own caches, by putting copies of their
entries in front. Windows and recurrent state stay as they are, so the row goes on as if it had begun much earlier.
"""

from dataclasses import dataclass
from math import lcm, prod
from os import sysconf

import numpy as np
from torch import fx

from archc.graph.lower import signature
from archc.ir.signature import SLOTS
from archc.plugins.attend import attend
from archc.runtime.model import feed
from archc.runtime.runners.base import Memory, Runner
from archc.runtime.state.memory import HostMemory
from archc.verification.foreign.host import RowMemory
from archc.verification.plan.cases import FAR, LONGEST_CALL

SHORTEST_PROMPT = 37
QUICK_WINDOW = 1024  # the prompt fills every window, so the quick check does without a jump where they are longer
COPIES = 6  # of a whole float32 cache may be in memory at once: the graph's inputs and outputs, and the reference's


@dataclass(frozen=True)
class Repeats:
    prompt: np.ndarray
    start: int  # the tokens that the row holds afterwards

    def fill(self, runner: Runner, memory: Memory, row: int) -> None:
        for at in range(0, len(self.prompt), LONGEST_CALL):
            inputs = feed([self.prompt[at : at + LONGEST_CALL]], np.array([at], np.int32), all_logits=False)
            runner.step(inputs | {SLOTS: np.array([row], np.int32)}, memory)
        added = self.start - len(self.prompt)
        copied = (np.arange(self.start) - added) % len(self.prompt)
        if isinstance(memory, RowMemory):
            memory.lengthen(row, copied)
            return
        assert isinstance(memory, HostMemory)
        for name, state in runner.signature.state.items():
            tensor = memory.array(name)[row]
            if state.kind == "cache":
                tensor[:, : self.start] = tensor[:, copied]
            elif state.kind == "ring":
                tensor[:] = np.roll(tensor, added, 1)


def farthest(graph: fx.Graph, limit: int, vocab: int, seed: int, *, quick: bool) -> list[Repeats]:
    """The one that ends at `limit`, or as far as this machine's memory holds the cache. None, if caches are pooled."""
    windows: list[int] = [node.kwargs["window"] or 1 for node in graph.find_nodes(op="call_function", target=attend)]
    pooled = any(state.rate != 1 for state in signature(graph).state.values())
    shortest = max(SHORTEST_PROMPT, max(windows, default=0) + 2)
    if pooled or (quick and max(windows, default=0) > QUICK_WINDOW):
        return []
    caches = [state.shape for state in signature(graph).state.values() if state.kind == "cache"]
    token_bytes = 4 * sum(prod(shape) // shape[1] for shape in caches)
    limit = min(limit, sysconf("SC_PHYS_PAGES") * sysconf("SC_PAGE_SIZE") // (COPIES * token_bytes or 1))
    # A whole number of windows and chunks is added, so that every token keeps its place within them.
    start, period = limit - FAR, lcm(*windows)
    if start < shortest:
        return []
    length = start - (start - shortest) // period * period
    return [Repeats(np.random.default_rng(seed).integers(vocab, size=length), start)]
