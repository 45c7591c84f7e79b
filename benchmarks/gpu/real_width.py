"""Time published examples at their real widths on a GPU, in bfloat16, with random weights.

    python -m benchmarks.gpu.real_width [NAME ...] [--quantize int4]

Prefill is in tokens a second, and a step in milliseconds: up to the chosen token, and up to logits on the host.
"""

import gc
from argparse import ArgumentParser
from dataclasses import replace
from math import prod
from pathlib import Path

import torch
from torch import Tensor, fx

from archc.backends.torch import BACKEND
from archc.backends.torch.runner import Mapped
from archc.compiler.subject import choose
from archc.graph.lower import lower
from archc.options import Options
from archc.passes import optimize
from archc.runtime.bench import Bench, Workload
from archc.runtime.model import Model
from archc.weights.formats import FORMATS
from archc.weights.packing import pack
from archc.weights.quantize import Quantized, quantize
from archc.weights.source import Seeded

EXAMPLES = Path(__file__).parents[2] / "examples"
LONG, STEPS, ROUNDS = 32 * 1024, 24, 5
LARGE = 2**20  # elements of a matrix that is drawn on the device
# Each example's overrides, and its numbers of rows for each length of prompt.
CASES = {
    "llama3": ([], {512: [1, 16, 64], LONG: [1]}),
    "qwen3_6": (["depth=12"], {512: [1, 16, 64], LONG: [1]}),
    "nemotron3": (["depth=14"], {512: [1, 16], LONG: [1]}),
    "deepseek_v4": (["depth=4", "experts.experts=24"], {512: [16], LONG: [1]}),
}


def fused(name: str, quantize: str | None = None, size: str = "full", tokens: int = LONG) -> tuple[fx.Graph, Options]:
    """The graph that `archc build --target torch` would write for prompts of this length.

    Short prompts get a short context, in which heads share pages. With a page for each, 64 rows of llama3 take 75 GB.
    """
    model = choose(EXAMPLES / f"{name}.arch", CASES[name][0], None, size, 0).model
    options = Options(
        target="torch", dtype="bfloat16", cache_dtype="bfloat16", quantize=quantize, max_context=max(tokens + 256, 4096)
    )
    return optimize(lower(model, options), BACKEND.context(options, Seeded(0))), options


def draw_weights(graph: fx.Graph, device: str) -> None:
    """Give each weight its content, as loading a bundle does.

    A seed's own weights are drawn on one core, which takes minutes at these sizes. So large matrices get other numbers,
    from the device's generator. The rest, such as routers, norms and decays, are the seed's.
    """
    random = torch.Generator(device).manual_seed(0)

    for node in graph.find_nodes(op="get_attr"):
        recipe, storage = node.meta["recipe"], node.meta["storage"]
        if prod(recipe.shape) < LARGE or recipe.role in ("exact", "ids"):
            pieces = recipe.pieces(Seeded(0), storage)
            content = torch.cat([pack(it) if isinstance(it, Quantized) else it for it in pieces])
        elif storage in FORMATS:
            content = _packed(recipe.shape, storage, random)
        else:
            content = torch.empty(recipe.shape, dtype=getattr(torch, storage), device=device)
            content.normal_(0, recipe.shape[-1] ** -0.5, generator=random)
        node.meta["recipe"] = Mapped(recipe.name, recipe.shape, recipe.role, storage, content)


def _packed(shape: tuple[int, ...], storage: str, random: torch.Generator) -> Tensor:
    """Rows picked from a few that the host has quantised."""
    few = torch.randn(1024, shape[-1], generator=torch.Generator().manual_seed(0)) * shape[-1] ** -0.5
    picks = torch.randint(len(few), shape[:-1], generator=random, device=random.device)
    return pack(quantize(few, storage)).to(random.device)[picks]


def measure(model: Model, rows: int, tokens: int, steps: int = STEPS) -> tuple[float, float, float]:
    """Prefill, a step that chooses its tokens, and a step that returns logits. Each is a median."""
    work = Workload(depth=0, prefill=tokens, decode=steps, batch=rows, rounds=ROUNDS, choose=True)
    timings = []
    for it in (work, replace(work, choose=False)):
        (bench := Bench(model, it)).fill(lambda _: None)
        timings.append(bench.measure())
    return timings[0]["prefill"].median, *(1000 * rows / it["decode"].median for it in timings)


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.gpu.real_width", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--quantize", choices=["int8", "int4"])
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(CASES):
        parser.error(f"no case is named {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.exit(3, "error: PyTorch sees no GPU here\n")
    from archc.backends.torch.cuda import CudaRunner

    print(f"{torch.cuda.get_device_name()}, {arguments.quantize or 'bfloat16'} weights\n")
    print("| Example | Rows x tokens | Prefill | Step | Step with logits |\n|---|---|--:|--:|--:|")
    for name in arguments.names or CASES:
        for tokens, batches in CASES[name][1].items():
            graph, options = fused(name, arguments.quantize, tokens=tokens)
            draw_weights(graph, "cuda")
            model = Model(CudaRunner(graph, options), options.max_context)
            for rows in batches:
                prefill, step, with_logits = measure(model, rows, tokens)
                print(f"| {name} | {rows} x {tokens:,} | {prefill:,.0f} | {step:.2f} | {with_logits:.2f} |", flush=True)
            del graph, model
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
