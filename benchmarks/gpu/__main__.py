"""Run the GPU tests and the benchmark, with no network, and write a results file."""

import json
import os
import sys
from argparse import ArgumentParser
from contextlib import ExitStack, suppress
from importlib.metadata import distributions
from pathlib import Path
from select import select
from subprocess import PIPE, Popen, run
from time import monotonic
from typing import IO, Any
from xml.etree import ElementTree

import torch
from rich.console import Console
from rich.table import Table

from benchmarks.workshop import SLICES

ROOT = Path(__file__).parents[2]
PACKAGES = ("torch", "triton", "transformers", "fla-core", "cuda-bindings")
GRACE = 25  # seconds past the time to compile in, after which a worker that is not ready is ended
MEASURING = 60  # seconds for one worker to measure in
SECTIONS = {
    "models": "Whole models at 32K, tokens a second",
    "sparse": "Sparse attention at 128K",
    "delta": "The delta rule on 32K tokens",
    "decode": "Decode attention at 128K",
}


def tests(report: Path, log: IO[str]) -> dict[str, Any]:
    workers = str(max(1, (os.cpu_count() or 1) // 2))
    options = "-q", "-n", workers, "--dist=worksteal", "--tb=short", f"--junitxml={report}"
    status = run([sys.executable, "-m", "pytest", "tests/gpu", *options], cwd=ROOT, stdout=log, stderr=log).returncode
    cases = list(ElementTree.parse(report).iter("testcase"))
    report.unlink()
    outcomes = {
        kind: [it.get("name") for it in cases if it.find(kind) is not None] for kind in ("failure", "error", "skipped")
    }
    return {"status": status, "passed": len(cases) - sum(map(len, outcomes.values())), **outcomes}


def answer(worker: Popen[bytes], deadline: float) -> bytes:
    """Its next line. One that has none by the deadline is ended."""
    if not select([worker.stdout], [], [], max(0, deadline - monotonic()))[0]:
        worker.kill()
    return worker.stdout.readline()


def measured(worker: Popen[bytes]) -> list[dict[str, Any]]:
    with suppress(BrokenPipeError):
        os.write(worker.stdin.fileno(), b"\n")
    line = answer(worker, monotonic() + MEASURING)
    return json.loads(line) if line else [{"case": worker.args[-2], "failed": "see the log"}]


def show(title: str, rows: list[dict[str, Any]]) -> None:
    columns = list(dict.fromkeys(key for row in rows for key in row if key != "profile"))
    table = Table(*columns, title=title)
    for row in rows:
        cells = (row.get(key, "") for key in columns)
        table.add_row(
            *((f"{it:,.0f}" if it >= 100 else f"{it:.3g}") if isinstance(it, float) else str(it) for it in cells)
        )
    Console(markup=False, width=160).print(table)


def main() -> int:
    parser = ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("build/gpu-results.json"))
    parser.add_argument("--only", nargs="+", choices=["tests", *SECTIONS], default=["tests", *SECTIONS])
    parser.add_argument("--compile-seconds", type=int, default=300, help="how long transformers may take to compile")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(3, "error: PyTorch sees no GPU here\n")
    os.environ.update(HF_HUB_OFFLINE="1", FLA_CACHE_RESULTS="0", OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="2")
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    output, start = arguments.output.resolve(), monotonic()
    output.parent.mkdir(parents=True, exist_ok=True)
    versions = {it.name: it.version for it in distributions() if it.name in PACKAGES}
    results: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "versions": versions}
    results["compile_seconds"] = arguments.compile_seconds
    models = [("models", "models", name) for name in SLICES]
    jobs = [("decode", "mixers", "decode"), ("sparse", "mixers", "sparse"), *models, ("delta", "mixers", "delta")]

    def save() -> None:
        output.write_text(json.dumps(results | {"seconds": round(monotonic() - start)}, indent=1))

    with output.with_suffix(".log").open("w") as log, ExitStack() as running:
        workers = []
        for section, module, name in jobs:
            if section in arguments.only:
                command = [sys.executable, "-m", f"benchmarks.gpu.{module}", name, str(arguments.compile_seconds)]
                worker = running.enter_context(Popen(command, cwd=ROOT, stdin=PIPE, stdout=PIPE, stderr=log))
                running.callback(worker.kill)
                workers.append((section, worker))
        if "tests" in arguments.only:
            results["tests"] = tests(output.with_suffix(".xml"), log)
            print("tests:", results["tests"], flush=True)
            save()
        for _, worker in workers:
            answer(worker, start + arguments.compile_seconds + GRACE)
        for section, worker in workers:
            results.setdefault(section, []).extend(measured(worker))
            save()
    for section in SECTIONS:
        if section in results:
            show(SECTIONS[section], results[section])
    print(f"wrote {output} after {monotonic() - start:.0f} s")
    failed = any("failed" in row for section in SECTIONS for row in results.get(section, ()))
    return int(failed or results.get("tests", {}).get("status", 0) != 0)


sys.exit(main())
