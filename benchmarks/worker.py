"""An engine in a process of its own, stopped between calls so that its spinning threads take nothing from a rival."""

import json
import os
import signal
import subprocess
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.engines.base import Workload

ROOT = Path(__file__).resolve().parent.parent
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "CI": "true"}  # or ONNX Runtime GenAI and OpenVINO report their use


class BenchmarkError(Exception):
    """A runtime or converter failed. The run records it and goes on."""


def failure(log: Path) -> BenchmarkError:
    last = log.read_text(errors="replace").strip().rpartition("\n")[2] or "ended with no message"
    return BenchmarkError(f"{last[:200]} (see {log.parent.name}/{log.name})")


def environment(*paths: Path, **variables: str) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, *paths))), **NO_TELEMETRY} | variables


@dataclass(frozen=True)
class Contender:
    """One runtime, set up for one piece of work."""

    name: str
    module: str  # under benchmarks.engines
    python: str
    workload: Workload
    folder: Path
    artifact: Callable[[], Path]  # writes the model in the runtime's format, unless that is done
    options: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=environment)
    mode: str = ""  # contenders that differ only in this are rival settings of one runtime
    state: Path | None = None  # where the filled cache is kept, for a runtime that can save it

    @property
    def label(self) -> str:
        return f"{self.name} {self.mode}".strip()


class Worker:
    def __init__(self, contender: Contender, threads: int) -> None:
        options = contender.options | {"path": str(contender.artifact()), "threads": threads}
        if contender.state:
            options["state"] = str(contender.state)
        arguments = json.dumps([contender.module, asdict(contender.workload), options])
        self.log = contender.folder / f"{contender.label.replace(' ', '_')}-{contender.workload.depth}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [contender.python, "-m", "benchmarks.engines", arguments],
                env=contender.env | {"OMP_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            )

    def __call__(self, method: str, *arguments: object) -> Any:
        """Call a method of the engine."""
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        self.process.send_signal(signal.SIGCONT)
        try:
            self.process.stdin.write(json.dumps([method, *arguments]).encode() + b"\n")
            result = json.loads(self.process.stdout.readline())
        except (BrokenPipeError, json.JSONDecodeError):
            self.process.wait()
            raise failure(self.log) from None
        self.process.send_signal(signal.SIGSTOP)
        return result

    def close(self) -> None:
        with self.process:
            self.process.kill()
