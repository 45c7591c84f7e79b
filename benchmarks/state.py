"""What a server pays for its state: a ragged call, and memory for many short rows. Linux only.

python -m benchmarks.state [--model qwen3_6] [--long 3000] [--threads N]
"""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np

import archc

ROWS, SHORT_ROWS, HELD = 64, 47, 100


def seconds(*runs: Callable[[], object], rounds: int) -> list[float]:
    """The median time of each. They take turns, after one round that is not counted."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds + 1):
        for run, own in zip(runs, times, strict=True):
            start = perf_counter()
            run()
            own.append(perf_counter() - start)
    return [median(own[1:]) for own in times]


def anonymous_megabytes() -> float:
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def ragged(model, long: int, rounds: int) -> None:
    random = np.random.default_rng(0)
    rows = [random.integers(model.vocab, size=size) for size in (long, *[1] * SHORT_ROWS)]
    alone, together = seconds(lambda: model(rows[:1]), lambda: model(rows), rounds=rounds)
    print(f"{long:,} tokens: {alone:.3f} s; beside {SHORT_ROWS} rows of one: {together:.3f} s, {together / alone:.2f}x")


def memory(model) -> None:
    before = anonymous_megabytes()
    model(np.ones((ROWS, HELD), int), state := model.new_state(ROWS))
    fed, held = anonymous_megabytes(), sum(map(state.nbytes, range(ROWS))) / 1e6
    copy = state.copy()
    print(
        f"{copy.batch} rows of {HELD} tokens hold {held:,.0f} MB: feeding them took {fed - before:,.0f} MB, "
        f"activations included, and a copy {anonymous_megabytes() - fed:,.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="qwen3_6", help="one of benchmarks/slices, or any SOURCE")
    parser.add_argument("--target", default="onnxruntime")
    parser.add_argument("--long", type=int, default=3000, help="tokens of the ragged call's long row")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int)
    given = parser.parse_args()
    sliced = Path(__file__).with_name("slices") / f"{given.model}.json"
    source, size = (sliced, "full") if sliced.exists() else (given.model, None)
    with TemporaryDirectory() as folder:
        flags = {"target": given.target, "size": size, "dtype": "bfloat16", "max_context": "128K", "verify": False}
        model = archc.load(archc.build(source, Path(folder, "bundle"), **flags), threads=given.threads)
        memory(model)
        ragged(model, given.long, given.rounds)


if __name__ == "__main__":
    main()
