"""Turn one row of a suite into cells."""

import hashlib
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from itertools import product
from statistics import median

from benchmarks import limits
from benchmarks.results import SPEEDS, Cell
from benchmarks.suites import Row
from benchmarks.worker import BenchmarkError, Contender, Worker

WEIGHT_BYTES = {"bfloat16": 2, "int8": 1, "int4": 0.5}  # without scales, so the share of bandwidth errs low
TRUSTED_SECONDS = 1.5
WINDOWS, WINDOW_TOKENS = 8, 512  # of the text whose perplexity is taken


class Trial:
    """The contenders of one row. One that fails is recorded and left out; the others go on."""

    def __init__(self, suite: str, row: Row, threads: int, cached_only: bool) -> None:
        self.suite, self.row, self.threads = suite, row, threads
        self.timed = set(row.targets) <= set(SPEEDS)
        self.workers: dict[str, Worker] = {}
        self.failed: dict[str, str] = {}
        self.unfilled = {
            peer.label: "its cache is not filled yet"
            for peer in row.peers
            if cached_only and peer.state and peer.workload.depth and not peer.state.exists()
        }

    @property
    def contenders(self) -> list[Contender]:
        return [each for each in (self.row.ours, *self.row.peers) if each.label not in self.failed | self.unfilled]

    @contextmanager
    def attempt(self, contender: Contender) -> Iterator[None]:
        try:
            yield
        except BenchmarkError as error:
            self.failed[contender.label] = str(error)
            print(f"{self.row.model.name}: {contender.label} failed: {error}", file=sys.stderr, flush=True)

    def start(self, contender: Contender) -> None:
        if contender.label not in self.workers:
            with self.attempt(contender):
                self.workers[contender.label] = Worker(contender, self.threads)
                self.workers[contender.label]("fill")

    def start_slow(self) -> None:
        """Start the contenders that have a depth to feed and no way to keep it.

        Not the exported graphs, which hold 6 GB each.
        """
        for contender in self.contenders:
            if self.timed and self.suite != "onnx" and contender.workload.depth and not contender.state:
                self.start(contender)

    def close(self) -> None:
        while self.workers:
            self.workers.popitem()[1].close()

    def prepare(self) -> None:
        """Do everything that can be kept on disk."""
        for contender in self.contenders:
            with self.attempt(contender):
                contender.artifact()
                if "perplexity" in self.row.targets:
                    self.perplexity(contender)
                elif contender.state and contender.workload.depth and not contender.state.exists():
                    self.start(contender)
                    self.close()

    def cells(self) -> list[Cell]:
        row, work = self.row, self.row.ours.workload
        cells = [Cell(self.suite, row.model.name, row.precision, work.depth, *item) for item in row.targets.items()]
        if self.timed:
            self.race(cells)
        else:
            self.score(cells[0])
        for cell in cells:
            cell.missing = self.failed | self.unfilled
            cell.method = {"threads": self.threads, **asdict(work)}
            cell.method["time"] = datetime.now(UTC).isoformat(timespec="seconds")
            if row.ours.label not in self.failed:
                cell.ours = cell.peers.pop(row.ours.label)
                cell.method["bundle"] = row.ours.artifact().name
            if self.suite in ("empty", "quantized") and cell.measure == "decode" and cell.ours:
                cell.method["bytes a token"] = size = row.model.parameters()[1] * WEIGHT_BYTES[row.precision]
                cell.method["memory GB/s"] = limit = limits.bandwidth(self.threads)
                cell.bandwidth_share = median(cell.ours) * size / 1e9 / limit
        return cells

    def race(self, cells: list[Cell]) -> None:
        """Time everyone in turn, round after round."""
        work = self.row.ours.workload
        for contender in self.contenders:
            self.start(contender)
        # Warm up, but for a deep prefill, which takes so long that the cost of a first call is lost in it.
        for phase in ("decode",) if work.depth else SPEEDS:
            for contender in self.contenders:
                with self.attempt(contender):
                    self.workers[contender.label]("time", phase, work.rounds + 1)
        for seed, cell in product(range(1, work.rounds + 1), cells):
            for contender in self.contenders:
                if contender.label not in cell.outpaced:
                    with self.attempt(contender):
                        speed = self.workers[contender.label]("time", cell.measure, seed)
                        cell.peers.setdefault(contender.label, []).append(speed)
            cell.peers = {label: speeds for label, speeds in cell.peers.items() if label not in self.failed}
            if seed == 1:
                self.drop_slow_modes(cell)

    def drop_slow_modes(self, cell: Cell) -> None:
        """Stop timing a mode that lost its first round, if that round was long enough to be trusted."""
        for name in {each.name for each in self.row.peers if each.mode}:
            modes = [each.label for each in self.row.peers if each.name == name and each.label in cell.peers]
            work = self.row.ours.workload
            for label in sorted(modes, key=lambda label: cell.peers[label])[:-1]:
                if getattr(work, cell.measure) * work.batch / cell.peers[label][0] > TRUSTED_SECONDS:
                    (cell.outpaced[label],) = cell.peers.pop(label)

    def score(self, cell: Cell) -> None:
        for contender in self.contenders:
            with self.attempt(contender):
                measure = self.perplexity if cell.measure == "perplexity" else self.peak_memory
                cell.peers[contender.label] = [measure(contender)]
        if cell.measure == "memory" and cell.peers:
            cell.peers["weights + state + 1 GB"] = [self.memory_allowance() / 1e9]

    def perplexity(self, contender: Contender) -> float:
        """Kept on disk, by model file and text."""
        windows, artifact = self.row.model.text_windows(WINDOWS, WINDOW_TOKENS), contender.artifact()
        digest = hashlib.sha256(json.dumps(windows).encode()).hexdigest()[:8]
        saved = artifact.with_name(f"{artifact.name}.{digest}.perplexity")
        if not saved.exists():
            with closing(Worker(contender, self.threads)) as worker:
                worker("fill")
                saved.write_text(str(worker("perplexity", windows)))
        return float(saved.read_text())

    def peak_memory(self, contender: Contender) -> float:
        with closing(Worker(contender, self.threads)) as worker:
            return float(worker("peak_memory")) / 1e9

    def memory_allowance(self) -> float:
        model = self.row.model
        options = ["--json", f"--dtype={self.row.precision}", f"--context={self.row.ours.workload.depth}"]
        (cost,) = json.loads(
            subprocess.check_output([sys.executable, "-m", "archc", "cost", model.checkpoint, *options])
        )
        return float(model.parameters()[0] * WEIGHT_BYTES[self.row.precision] + cost["cache_bytes"] + 1e9)
