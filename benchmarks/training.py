"""Tokens a second of a training step of `archc.module`: python benchmarks/training.py [SOURCE ...]"""

from argparse import ArgumentParser
from pathlib import Path
from statistics import median
from time import perf_counter

import torch
from torch.nn.functional import cross_entropy

import archc

EXAMPLES = Path(__file__).parents[1] / "examples"
MODELS = ("llama3", "qwen3_6", "kimi_k3", "nemotron3", "deepseek_v4", "glm_5_2")


def step_seconds(source: Path, batch: int, length: int, rounds: int) -> float:
    """The median of a forward and a backward pass of the source's miniature, after one to warm up."""
    module = archc.module(source, size="mini").requires_grad_(True)
    ids = torch.randint(module.spec.vocab, (batch, length + 1), generator=torch.Generator().manual_seed(0))
    times = []
    for _ in range(1 + rounds):
        module.zero_grad()
        start = perf_counter()
        cross_entropy(module(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
        times.append(perf_counter() - start)
    return median(times[1:])


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", type=Path, default=[EXAMPLES / f"{name}.arch" for name in MODELS])
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    for source in given.sources:
        seconds = step_seconds(source, given.batch, given.length, given.rounds)
        print(f"{source.stem:<16}{given.batch * given.length / seconds:>10,.0f} tokens/s")


if __name__ == "__main__":
    main()
