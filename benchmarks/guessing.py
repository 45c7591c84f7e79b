"""Generation with a prediction head whose acceptance is scripted: python -m benchmarks.guessing BUNDLE.

The bundle may have random weights. The model and its head run in full, and tokens are chosen as usual. Then each choice
is replaced by the next token of a random text, and each guess by that text's token or, by chance, by a wrong one.
"""

import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated, Any, NamedTuple
from unittest.mock import patch

import numpy as np
import typer

import archc
from archc.runtime.generation.sampling import Token
from archc.runtime.generation.text_model import TextModel
from benchmarks.engines.base import Workload
from benchmarks.worker import Contender, Worker


class Run(NamedTuple):
    decode: float  # tokens a second, after the first
    seconds: float  # of the whole request
    guessed: int


def generate(model: TextModel, workload: Workload, seed: int, acceptance: float | None, guesses: int | None) -> Run:
    """One scripted answer, with no guessing if `acceptance` is None."""
    random = np.random.default_rng(seed)
    text = random.integers(3, model.vocab, workload.depth + workload.decode).tolist()
    script, choose = iter(text[workload.depth :]), model.chooser.choose
    session = model.new_session(speculate=acceptance is not None, guesses=guesses, memory=0)
    # Exactly this share of the positions is guessed right, so that rounds differ less.
    right = random.permutation(workload.decode) < (acceptance or 0) * workload.decode
    told = text[: workload.depth] + [id - (not hit) for id, hit in zip(text[workload.depth :], right, strict=True)]

    def scripted_choice(samplers: Sequence[Any], logits: Sequence[Any]) -> list[Token]:
        return [Token(next(script)) for _ in choose(samplers, logits)]

    if guesser := session.guesser:
        guess = guesser.guess

        def scripted_guess(tokens: Mapping[int, np.ndarray], counts: Mapping[int, int]) -> dict[int, list[int]]:
            return {row: told[len(tokens[row]) :][: len(made)] for row, made in guess(tokens, counts).items()}

        guesser.guess = scripted_guess  # type: ignore[method-assign]
    with patch.object(model.chooser, "choose", scripted_choice):
        start = time.perf_counter()
        answer = model.generate_ids(text[: workload.depth], workload.decode, session=session)
        ids, first = [next(answer)], time.perf_counter()
        ids += answer
        end = time.perf_counter()
    assert ids == text[workload.depth :]
    return Run((len(ids) - 1) / (end - first), end - start, answer.usage["speculated_tokens"])


def peer(source: Path, gguf: Path, workload: Workload, scratch: Path, repack: bool) -> Contender:
    options = {"source": str(source), "flash": True, "repack": repack}
    arguments = "llama_cpp", sys.executable, workload, gguf.parent, lambda: gguf, options
    return Contender("ik_llama.cpp", *arguments, state=scratch / "state")


def main(
    bundle: Path,
    acceptance: Annotated[list[float] | None, typer.Option(help="May be repeated; by default 0, 0.4 and 0.8.")] = None,
    guesses: Annotated[int | None, typer.Option(help="A fixed number a step, in place of the default.")] = None,
    ik_llama_cpp: Annotated[Path | None, typer.Option(help="Its source tree, with shared libraries in build/.")] = None,
    gguf: Annotated[Path | None, typer.Option(help="The same model, from benchmarks.convert.to_gguf.")] = None,
    repack: Annotated[bool, typer.Option(help="Whether ik_llama.cpp repacks its weights as it loads them.")] = True,
    prompt: int = 256,
    tokens: int = 128,
    rounds: int = 3,
    threads: int = 2,
) -> None:
    """Medians of alternating rounds. Each ratio is taken within a round, since a machine's bandwidth drifts."""
    model = archc.load(bundle, threads=threads)
    if not model.head or bool(ik_llama_cpp) != bool(gguf):
        raise typer.BadParameter("the bundle needs a prediction head, and --ik-llama-cpp and --gguf go together")
    workload = Workload(model.vocab, depth=prompt, prefill=0, decode=tokens, rounds=rounds)
    generate(model, replace(workload, decode=8), 0, 0.8, 2)  # to read the weights from the disk
    runs: dict[float | None, list[Run]] = {rate: [] for rate in (None, *(acceptance or (0.0, 0.4, 0.8)))}
    peer_speeds = []
    with ExitStack() as stack:
        worker = None
        if ik_llama_cpp and gguf:
            scratch = Path(stack.enter_context(TemporaryDirectory()))
            worker = stack.enter_context(closing(Worker(peer(ik_llama_cpp, gguf, workload, scratch, repack), threads)))
            worker("fill")
        for seed in range(rounds):
            for rate, done in runs.items():
                done.append(generate(model, workload, seed, rate, None if rate is None else guesses))
            if worker:
                peer_speeds.append(worker("time", "decode", seed))
    plain = runs.pop(None)
    print(f"no guessing: {median(run.decode for run in plain):.2f} tokens a second")
    if peer_speeds:
        print(f"ik_llama.cpp, with no head: {median(peer_speeds):.2f} tokens a second")
    for rate, done in runs.items():
        speed, pairs = median(run.decode for run in done), list(zip(done, plain, strict=True))
        over_peer = [run.decode / theirs for run, theirs in zip(done, peer_speeds, strict=False)]
        print(
            f"scripted acceptance {rate:.0%}: {speed:.2f} tokens a second, "
            f"{median(run.decode / base.decode for run, base in pairs):.3f} times plain decoding, "
            f"{median(base.seconds / run.seconds for run, base in pairs):.3f} with the prompt; "
            f"{median(run.guessed for run in done):.0f} of {tokens} guessed"
            + (f"; {median(over_peer):.2f} times ik_llama.cpp" if over_peer else "")
        )


if __name__ == "__main__":
    typer.run(main)
