"""Two processes of one thread beside one process: python -m benchmarks.ranks FOLDER.

Tensor-parallel ranks decode one row at the real widths of `benchmarks/wide`, beside one process with two threads.
Stages decode 32 rows of SmolLM2-360M, beside one process with one thread. Each is `archc bench --choose`, so every step
ends in chosen tokens. The bundles are kept in FOLDER. It needs two idle cores.
"""

import json
import socket
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Annotated, NamedTuple

import typer

from benchmarks.worker import environment
from benchmarks.workshop import SMOL, SOURCES, WIDE


class Comparison(NamedTuple):
    split: str  # the flag of `archc build`
    rows: int
    threads: int  # of the single process


COMPARISONS = dict.fromkeys(WIDE, Comparison("--tensor-parallel", 1, 2)) | {SMOL: Comparison("--stages", 32, 1)}


def python(*arguments: object) -> str:
    command = [sys.executable, "-m", *map(str, arguments)]
    variables = environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    return subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True).stdout


def bundle(folder: Path, name: str, *flags: str) -> Path:
    """A config's weights are seeded."""
    if not (path := folder / "".join([name, *flags])).exists():
        python(
            "archc",
            "build",
            SOURCES[name],
            "--size=full",
            "--dtype=bfloat16",
            "--max-context=1024",
            *flags,
            "--no-verify",
            "-o",
            path,
        )
    return path


def speed(path: Path, rows: int, tokens: int, threads: int, processes: int) -> float:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    launch = ("torch.distributed.run", f"--nproc-per-node={processes}", *address, "-m") if processes > 1 else ()
    sizes = f"--batch={rows}", "--prefill=1", f"--decode={tokens}", "--rounds=3", f"--threads={threads}"
    return float(
        json.loads(python(*launch, "archc", "bench", path, *sizes, "--choose", "--json"))["decode_tokens_per_second"]
    )


def main(
    folder: Path,
    model: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(COMPARISONS)}; by default all.")] = None,
    rounds: Annotated[int, typer.Option(min=0, help="With 0, the bundles are only built.")] = 3,
    tokens: Annotated[int, typer.Option(min=2)] = 32,
) -> None:
    """Medians of alternating rounds."""
    if unknown := set(model or ()) - COMPARISONS.keys():
        raise typer.BadParameter(f"unknown model {unknown.pop()}")
    for name in model or COMPARISONS:
        split, rows, threads = COMPARISONS[name]
        whole, halves = bundle(folder, name), bundle(folder, name, f"{split}=2")
        pairs = [(speed(whole, rows, tokens, threads, 1), speed(halves, rows, tokens, 1, 2)) for _ in range(rounds)]
        if pairs:
            one, two = map(median, zip(*pairs, strict=True))
            print(
                f"{name}, --batch {rows}: {two:.1f} tokens a second with {split} 2, and {one:.1f} in one process with "
                f"--threads {threads}; {median(two / one for one, two in pairs):.2f} times",
                flush=True,
            )


if __name__ == "__main__":
    typer.run(main)
