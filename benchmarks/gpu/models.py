"""One benchmark model in archc and in transformers, eager and compiled."""

import signal
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import monotonic, perf_counter
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, DynamicCache, StaticCache

import archc
from archc.runtime.model import State
from benchmarks.convert.checkpoint import randomise
from benchmarks.gpu.worker import MEMORY, Row, serve

SLICES = Path(__file__).parents[1] / "slices"
PROMPT, DECODE = 32 * 1024, 32
CONTEXT = PROMPT + 256
CHECKED = 300  # tokens whose logits are compared with those of float32 arithmetic
# Tokens that transformers is given at once; it gets the fastest. Its indexers hold tokens x context x heads scores.
CHUNKS, INDEXED_CHUNKS = (PROMPT, 4096), (2048, 1024)
INDEXED = ("deepseek_v4", "glm_5_2", "minimax_m3")
# cuDNN's attention, the default, is the fastest on a static cache. On a growing one it plans anew at every step.
GROWING_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class OutOfTime(BaseException):
    """Not an Exception, which the compiler would catch."""


def timed(work: Callable[[], Any], repeats: int) -> float:
    work()
    times = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        start = perf_counter()
        work()
        times.append(perf_counter() - start)
    return median(times)


def error(logits: np.ndarray, exact: np.ndarray) -> float:
    """The median token's relative error."""
    return float(np.median(np.linalg.norm(logits - exact, axis=1) / np.linalg.norm(exact, axis=1)))


class Transformers:
    """Like archc, each call takes ids from the host and brings the last logits back to it."""

    def __init__(self, checkpoint: Path, ids: torch.Tensor) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16).cuda().eval()
        for name, weight in self.model.named_parameters():
            if "norm" in name:  # 5.17 loads DeepSeek-V4's in float32, and then cannot run it
                weight.data = weight.data.bfloat16()
        self.ids, self.chunk = ids, PROMPT

    def feed(self, forward: Any, cache: Any, ids: torch.Tensor) -> torch.Tensor:
        for part in ids.cuda().split(self.chunk, 1):
            logits = forward(input_ids=part, past_key_values=cache, use_cache=True, logits_to_keep=1).logits
        return logits[0, -1].float().cpu()

    def prompt(self, forward: Any) -> torch.Tensor:
        return self.feed(forward, DynamicCache(config=self.model.config), self.ids)

    def choose_chunk(self, chunks: tuple[int, ...]) -> None:
        times = {}
        for self.chunk in chunks:
            try:
                times[self.chunk] = timed(lambda: self.prompt(self.model), 1)
            except torch.OutOfMemoryError:
                continue
        self.chunk = min(times, key=times.__getitem__)

    def decoder(self, forward: Any, cache: Any) -> Callable[[], torch.Tensor]:
        """A warmed-up step after the prompt."""
        with MEMORY:
            chunk, self.chunk = self.chunk, min(self.chunk, 4096)
            try:
                self.feed(self.model, cache, self.ids)
            finally:
                self.chunk = chunk
                torch.cuda.empty_cache()

        def step() -> torch.Tensor:
            with nullcontext() if isinstance(cache, StaticCache) else sdpa_kernel(GROWING_KERNELS):
                return self.feed(forward, cache, self.ids[:, :1])

        for _ in range(4):
            step()
        return step

    def compiled_decoder(self) -> Callable[[], torch.Tensor]:
        """As `generate` compiles: a static cache, and CUDA graphs."""
        try:
            cache = StaticCache(config=self.model.config, max_cache_len=CONTEXT)
        except KeyError:  # DeepSeek-V4 has only a growing cache
            return self.decoder(torch.compile(self.model, dynamic=True), DynamicCache(config=self.model.config))
        return self.decoder(torch.compile(self.model, mode="reduce-overhead"), cache)

    def compiled_prompt(self) -> Callable[[], torch.Tensor]:
        forward = torch.compile(self.model, dynamic=self.chunk < PROMPT)
        for _ in range(2):
            self.prompt(forward)
        return lambda: self.prompt(forward)


def attempt(compile: Callable[[], Any], deadline: float) -> Any:
    """What `compile` returns, or why it did not."""

    def give_up(*_: Any) -> None:
        raise OutOfTime

    signal.signal(signal.SIGALRM, give_up)
    try:
        signal.setitimer(signal.ITIMER_REAL, max(0.01, deadline - monotonic()), 1)  # again, if a finaliser swallows it
        return compile()
    except OutOfTime:
        return "still compiling when its time ran out"
    except Exception as cause:
        return f"{type(cause).__name__}: {str(cause).strip().splitlines()[0][:100]}"
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        torch.cuda.empty_cache()


def prepare(name: str, deadline: float) -> Callable[[], list[Row]]:
    torch.cuda.set_per_process_memory_fraction(0.4)
    torch._dynamo.config.recompile_limit = 64
    with TemporaryDirectory() as folder:
        randomise(SLICES / f"{name}.json", checkpoint := Path(folder, "checkpoint"))
        bundle = archc.build(checkpoint, Path(folder, "bundle"), target="torch", max_context=CONTEXT, verify=False)
        ours = archc.load(bundle, device="cuda")
        theirs = Transformers(checkpoint, ids := torch.randint(ours.vocab, (1, PROMPT)))
        exact = archc.load(bundle, device="cpu")(ids[:, :CHECKED].numpy(), all_logits=True)[0]
    ours(ids.numpy(), state := ours.new_state())
    mine, other = ours(ids[:, :CHECKED].numpy(), all_logits=True)[0], theirs.model(ids[:, :CHECKED].cuda()).logits[0]
    errors = {"archc's error": error(mine, exact), "eager's error": error(other.float().cpu().numpy(), exact)}
    with MEMORY:
        theirs.choose_chunk(INDEXED_CHUNKS if name in INDEXED else CHUNKS)
        torch.cuda.empty_cache()
    decode = {
        "archc": lambda: ours(ids[:, :1].numpy(), state),
        "eager": theirs.decoder(theirs.model, DynamicCache(config=theirs.model.config)),
        "compiled": attempt(theirs.compiled_decoder, deadline),
    }
    prefill = {
        "archc": lambda: ours(ids.numpy()),
        "eager": lambda: theirs.prompt(theirs.model),
        "compiled": attempt(theirs.compiled_prompt, deadline),
    }

    def row(phase: str, ways: dict[str, Any], fed: torch.Tensor, before: State, repeats: int) -> Row:
        rates = {way: fed.numel() / timed(work, repeats) for way, work in ways.items() if callable(work)}
        ratio = rates["archc"] / max(rates["eager"], rates.get("compiled", 0))
        times = ours.runner.profile(ours.calls(list(fed.numpy()), before.past), before.memory, before.past.tolist())
        profile = {" ".join(kernel): microseconds for kernel, microseconds in times.most_common()}
        about = {"ratio": ratio, "chunk": theirs.chunk, **errors, "profile": profile}
        return {"case": name, "phase": phase} | ways | rates | about

    return lambda: [row("prefill", prefill, ids, ours.new_state(), 3), row("decode", decode, ids[:, :1], state, DECODE)]


if __name__ == "__main__":
    serve(prepare)
