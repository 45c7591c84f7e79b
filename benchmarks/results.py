"""The figures of a run, one cell at a time."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

SPEEDS = ("prefill", "decode")


@dataclass
class Cell:
    suite: str
    model: str
    precision: str
    depth: int
    measure: str  # one of SPEEDS, "perplexity" or "memory"
    target: float
    ours: list[float] = field(default_factory=list)
    peers: dict[str, list[float]] = field(default_factory=dict)
    outpaced: dict[str, float] = field(default_factory=dict)  # modes that lost their trial, and were timed only once
    missing: dict[str, str] = field(default_factory=dict)  # contenders with no figure, and why
    method: dict[str, Any] = field(default_factory=dict)
    bandwidth_share: float | None = None

    @property
    def key(self) -> tuple[str, int, str, str, str]:
        return self.suite, self.depth, self.precision, self.model, self.measure

    @property
    def best_peer(self) -> str | None:
        best = max if self.measure in SPEEDS else min
        return best(self.peers, key=lambda name: median(self.peers[name]), default=None)

    @property
    def ratio(self) -> float | None:
        """archc against the best peer, by medians. Above 1, archc is the better."""
        if not self.ours or not self.best_peer:
            return None
        ratio = median(self.ours) / median(self.peers[self.best_peer])
        return ratio if self.measure in SPEEDS else 1 / ratio


class Results:
    """`results.json` in a folder. A new cell replaces its older self, so a run can be taken in parts."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / "results.json"
        saved = json.loads(self.path.read_text()) if self.path.exists() else {}
        self.machine: dict[str, Any] = saved.get("machine", {})
        self.seconds: dict[str, int] = saved.get("seconds", {})
        cells = (
            Cell(**{key: value for key, value in cell.items() if key != "ratio"}) for cell in saved.get("cells", [])
        )
        self.cells = {cell.key: cell for cell in cells}

    def save(self, *cells: Cell) -> None:
        self.cells |= {cell.key: cell for cell in cells}
        listed = [asdict(cell) | {"ratio": cell.ratio} for cell in self.cells.values()]
        scratch = self.path.with_suffix(".scratch")
        scratch.write_text(json.dumps({"machine": self.machine, "seconds": self.seconds, "cells": listed}, indent=1))
        scratch.replace(self.path)

    def of(self, suite: str) -> list[Cell]:
        return [self.cells[key] for key in sorted(self.cells) if key[0] == suite]
