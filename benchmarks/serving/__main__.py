"""python -m benchmarks.serving {compare,speculation,steps,sampling,soak}"""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from archc.bundle import Bundle
from benchmarks.serving import choosing, comparison
from benchmarks.serving import soak as soaking
from benchmarks.serving import speculation as speculating
from benchmarks.serving.servers import archc_server, llama_server

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def compare(
    bundle: Path,
    gguf: Annotated[Path | None, typer.Option(help="The same weights, from benchmarks.convert.to_gguf.")] = None,
    peer: Annotated[Path, typer.Option(help="llama.cpp's server.")] = Path("llama-server"),
    peer_flags: Annotated[str, typer.Option(help="Such as '-fa off'.")] = "",
    threads: int = 2,
    clients: int = 16,
    prompt: int = 64,
    answer: int = 128,
    conversation: Annotated[int, typer.Option(help="Its tokens after ten turns; 0 leaves it out.")] = 8000,
) -> None:
    """Throughput, and the time to the first token. Speculation is off, since answers to random ids repeat."""
    (vocab,) = Bundle.read(bundle).signature.outputs["logits"].shape
    servers = {"archc": lambda rows, _: archc_server(bundle, threads, "--parallel", rows, "--no-speculation")}
    if gguf:
        servers["llama.cpp"] = lambda rows, size: llama_server(
            peer, gguf, threads, rows, size, *shlex.split(peer_flags)
        )
    speeds, waits = [], []
    for name, start in servers.items():
        with start(clients, prompt + answer + 64) as server:
            comparison.warm_up(server, vocab)
            speeds.append(comparison.throughput(server, vocab, clients, prompt, answer))
        print(f"{name}: {speeds[-1]:.1f} tokens a second to {clients} clients", flush=True)
    for name, start in servers.items() if conversation else ():
        with start(1, conversation + 64) as server:
            comparison.warm_up(server, vocab)
            turns = comparison.conversation(server, vocab, conversation)
        waits.append(turns[-1])
        seconds = " ".join(f"{wait:.2f}" for wait in turns)
        print(f"{name}: seconds to each turn's first token: {seconds}", flush=True)
    if gguf:
        print(f"archc's throughput is {speeds[0] / speeds[1]:.2f} times llama.cpp's")
    if gguf and waits:
        print(f"archc's wait on the tenth turn is {waits[0] / waits[1]:.2f} of llama.cpp's")


@app.command()
def speculation(bundle: Path, threads: int = 2, tokens: int = 150, rounds: int = 3) -> None:
    """Decoding speed with and without prompt lookup: medians of alternating rounds."""
    speculating.compare(bundle, threads, tokens, rounds)


@app.command()
def steps(bundle: Path, threads: int = 2, rows: int = 1, depth: int = 64, rounds: int = 60) -> None:
    """The cost of a step that checks guesses, after a partial rewind and after none: medians of alternating rounds."""
    speculating.steps(bundle, threads, rows, depth, rounds)


@app.command()
def sampling(vocab: int = 256 * 1024) -> None:
    """The time to choose a token: the best of ten rounds."""
    choosing.measure(vocab)


@app.command()
def soak(bundle: Path, threads: int = 2, requests: int = 2000) -> None:
    """Exits with 1 if an answer is lost or wrong, a row stays taken, or memory grows."""
    with archc_server(bundle, threads) as server:
        sys.exit(not soaking.soak(server, requests))


app()
