"""Two processes of one thread beside one process: python -m benchmarks.ranks FOLDER.

Tensor-parallel ranks decode one row at the real widths of `benchmarks/wide`, beside one process with two threads.
Stages decode 32 rows of SmolLM2-360M, beside one process with one thread. Steps are timed as by `archc bench --choose`,
so each ends in chosen tokens. The bundles are kept in FOLDER. It needs two idle cores.
"""

import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Annotated, NamedTuple

import typer

from benchmarks.worker import BenchmarkError, environment
from benchmarks.workshop import SMOL, SOURCES, WIDE

BUILD = "-m", "archc", "build", "--size=full", "--dtype=bfloat16", "--max-context=1024", "--no-verify"
# For each line that it reads, it decodes once to wake the cores, and once more to be timed.
CONTENDER = """
import sys, archc
from archc.runtime.bench import Bench, Workload
path, (rows, tokens, threads) = sys.argv[1], map(int, sys.argv[2:])
model = archc.load(path, threads=threads)
for _ in sys.stdin:
    print(Bench(model, Workload(0, 1, tokens, rows, 2, choose=True)).measure()["decode"].speeds[-1], flush=True)
"""
REST = 0.2  # seconds, in which the other contender's threads stop spinning


class Comparison(NamedTuple):
    split: str  # the flag of `archc build`
    rows: int
    threads: int  # of the single process


COMPARISONS = dict.fromkeys(WIDE, Comparison("--tensor-parallel", 1, 2)) | {SMOL: Comparison("--stages", 32, 1)}


def bundle(folder: Path, name: str, *flags: str) -> Path:
    """A config's weights are seeded."""
    if not (path := folder / "".join([name, *flags])).exists():
        subprocess.run([sys.executable, *BUILD, SOURCES[name], *flags, "-o", path], env=environment(), check=True)
    return path


@contextmanager
def contender(processes: int, *arguments: object) -> Iterator[Callable[[], float]]:
    """Gives a function that times one round, in tokens a second."""
    command = [sys.executable, "-c", CONTENDER, *map(str, arguments)]
    if processes > 1:
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
        command[:0] = (
            sys.executable,
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={processes}",
            *address,
            "--no-python",
        )
    variables = environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    with subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def speed() -> float:
            assert process.stdin and process.stdout
            time.sleep(REST)
            print(file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                raise BenchmarkError(f"timing {arguments[0]} failed")
            return float(line)

        yield speed


def main(
    folder: Path,
    model: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(COMPARISONS)}; by default all.")] = None,
    rounds: Annotated[int, typer.Option(min=0, help="With 0, the bundles are only built.")] = 7,
    tokens: Annotated[int, typer.Option(min=2)] = 24,
) -> None:
    """Medians of alternating rounds, after one to warm up."""
    if unknown := set(model or ()) - COMPARISONS.keys():
        raise typer.BadParameter(f"unknown model {unknown.pop()}")
    for name in model or COMPARISONS:
        split, rows, threads = COMPARISONS[name]
        whole, halves = bundle(folder, name), bundle(folder, name, f"{split}=2")
        if not rounds:
            continue
        with contender(1, whole, rows, tokens, threads) as alone, contender(2, halves, rows, tokens, 1) as together:
            pairs = [(alone(), together()) for _ in range(1 + rounds)][1:]
        (one, two), ratios = map(median, zip(*pairs, strict=True)), [two / one for one, two in pairs]
        print(
            f"{name}, --batch {rows}: {two:.1f} tokens a second with {split} 2, and {one:.1f} in one process with "
            f"--threads {threads}; {median(ratios):.2f} times, from {min(ratios):.2f} to {max(ratios):.2f}",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
