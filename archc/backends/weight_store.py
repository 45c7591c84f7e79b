"""Weights written a piece at a time into shards that can be memory-mapped."""

import json
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor
from xxhash import xxh3_128

from archc.bundle.manifest import SHARD, File
from archc.runtime.state.reservation import HUGE_PAGE

ALIGNMENT = 64
SHARD_BYTES = 2**31  # a shard is closed once it has this many; a tensor is never split
AHEAD = 4  # pieces that may wait to be written
BLOCK = 2**24  # bytes read at once to check what an earlier build wrote


@dataclass(frozen=True)
class Location:
    file: str
    offset: int
    length: int


class WeightStore:
    """Hashes as it writes. With a journal, a store that is given the same tensors again resumes where one stopped."""

    def __init__(
        self, folder: Path, journal: Path | None = None, advance: Callable[[int], None] = lambda _: None
    ) -> None:
        self.folder, self.journal, self.advance = folder, journal, advance
        self.files: dict[str, File] = {}
        self.resumed = 0  # bytes that were there already
        self._shard = self._offset = 0
        self._hash = xxh3_128()
        self._writer = ThreadPoolExecutor(1)
        self._earlier: list[str] = []  # the journal's lines that are yet to be matched, the next one last
        if journal and journal.exists():
            self._earlier = journal.read_text().split("\n")[-2::-1]  # what follows the last newline may be torn
        self._journal_bytes = 0
        self._added: dict[str, Location] = {}

    def add(self, name: str, pieces: Callable[[], Iterable[Tensor]]) -> Location:
        """Append the bytes of the pieces as one tensor. `pieces` is not called if they are there already.

        A piece is written while the next is made, so pieces must not share a buffer.
        A tensor that an earlier graph added, with the same name and bytes, is not stored again.
        """
        if (earlier := self._added.get(name)) and self._holds(earlier, pieces()):
            self.advance(earlier.length)
            return earlier
        if self._offset >= SHARD_BYTES:
            self._shard, self._offset, self._hash = self._shard + 1, 0, xxh3_128()
        path = self.folder / f"{SHARD}{self._shard:05}.bin"
        start = self._offset + -self._offset % ALIGNMENT
        with path.open("a+b", buffering=HUGE_PAGE) as file:
            if not (found := self._resume(name, file)):
                self._append(file, start, pieces())
            self._offset = file.tell()
        self.files[path.name] = File(self._offset, self._hash.hexdigest())
        self._record(name, found)
        self._added[name] = Location(path.name, start, self._offset - start)
        return self._added[name]

    def _holds(self, location: Location, pieces: Iterable[Tensor]) -> bool:
        with (self.folder / location.file).open("rb") as file:
            file.seek(location.offset)
            same = all(file.read(len(data)) == data.tobytes() for data in map(_bytes, pieces))
            return same and file.tell() == location.offset + location.length

    def _resume(self, name: str, file: BinaryIO) -> bool:
        """Step over the tensor if the journal has it next and its bytes are intact."""
        if not self._earlier:
            return False
        written, end, digest = json.loads(self._earlier.pop())
        hash = self._hash.copy()
        file.seek(self._offset)
        for at in range(self._offset, end, BLOCK):
            hash.update(file.read(min(BLOCK, end - at)))
        if (written, digest) != (name, hash.hexdigest()):
            self._earlier.clear()
            return False
        self._hash = hash
        self.resumed += end - self._offset
        self.advance(end - self._offset)
        return True

    def _append(self, file: BinaryIO, start: int, pieces: Iterable[Tensor]) -> None:
        def write(data: Any) -> None:
            self._hash.update(data)
            self.advance(len(data))
            while data:  # Linux caches a huge page that is written at once as one, which decoding reads faster
                room = HUGE_PAGE - file.tell() % HUGE_PAGE
                if file.write(data[:room]) == room:
                    file.flush()
                data = data[room:]

        file.seek(file.truncate(self._offset))
        pending = deque([self._writer.submit(write, bytes(start - self._offset))])
        try:
            for piece in pieces:
                pending.append(self._writer.submit(write, _bytes(piece)))
                if len(pending) > AHEAD:
                    pending.popleft().result()
        finally:
            wait(pending)
        for written in pending:
            written.result()

    def _record(self, name: str, found: bool) -> None:
        line = json.dumps([name, self._offset, self._hash.hexdigest()]) + "\n"
        if self.journal and not found:
            with self.journal.open("a") as journal:
                journal.truncate(self._journal_bytes)
                journal.write(line)
        self._journal_bytes += len(line)


def _bytes(piece: Tensor) -> memoryview:
    return piece.contiguous().flatten().view(torch.uint8).numpy().data
