"""The CUDA graphs of decode steps that a runner keeps for replay."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

GRAPHS = 8  # that one cache keeps


class GraphCache(dict[Hashable, T]):
    """A graph fixes its shapes and addresses, so those are its key. The least recently used comes first."""

    def __init__(self, most: int | None = None) -> None:
        super().__init__()
        self._most = most or GRAPHS

    @contextmanager
    def using(self, key: Hashable, make: Callable[[T | None], T]) -> Iterator[T]:
        """The key's graph, or else a new one from `make`, which is given the graph that it evicts, if any.

        A graph whose step fails is dropped, since it may be half set up.
        """
        evicted = self.pop(next(iter(self))) if key not in self and len(self) >= self._most else None
        graph = self.pop(key) if key in self else make(evicted)
        yield graph
        self[key] = graph
