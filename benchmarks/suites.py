"""What is measured, against whom, and the ratio that each cell should reach."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product

from benchmarks.engines.base import Workload
from benchmarks.worker import Contender
from benchmarks.workshop import SMOL, Model

DEEP = 32768
ROWS, ROWS_DEPTH = 16, 2048


@dataclass(frozen=True)
class Row:
    """One comparison. `targets` has the ratio wanted of each cell; above 1, archc is the better."""

    model: Model
    precision: str
    ours: Contender
    peers: list[Contender]
    targets: dict[str, float]


@dataclass(frozen=True)
class Sizes:
    prefill: int
    decode: int
    rounds: int
    deepest: int | None  # caps every depth

    def workload(self, model: Model, depth: int) -> Workload:
        depth = min(depth, self.deepest or depth)
        return Workload(model.config["vocab_size"], depth, self.prefill, self.decode, self.rounds)


def race(model: Model, precision: str, work: Workload, prefill: float, decode: float) -> Row:
    """The peers round activations to 8 bits beside quantised weights, so archc does too."""
    runtimes = model.ik_llama_cpp, model.llama_cpp, model.openvino, model.genai
    peers = [peer for runtime in runtimes for peer in runtime(precision, work)]
    ours = model.archc(f"{precision}-int8" if precision.startswith("int") else precision, work)
    return Row(model, precision, ours, peers, {"prefill": prefill, "decode": decode})


def deep(model: Model, sizes: Sizes) -> Iterator[Row]:
    if model.reach > DEEP:  # chunked attention starts afresh there, so go half a chunk further
        yield race(
            model, "bfloat16", sizes.workload(model, DEEP + model.config.get("attention_chunk_size", 0) // 2), 3, 1.4
        )


def all_logits(model: Model, sizes: Sizes) -> Iterator[Row]:
    """archc's last layer attends only for the tokens whose logits are wanted, which flatters a model of few layers.

    So here archc gives every token's logits, while the peers still give the last one's.
    """
    for row in deep(model, sizes):
        ours = replace(row.ours, workload=replace(row.ours.workload, all_logits=True))
        yield replace(row, ours=ours, targets={"prefill": row.targets["prefill"]})


def empty(model: Model, sizes: Sizes) -> Iterator[Row]:
    yield race(model, "bfloat16", sizes.workload(model, 0), 1.5, 1.1)


def quantized(model: Model, sizes: Sizes) -> Iterator[Row]:
    for precision in ("int8", "int4"):
        yield race(model, precision, sizes.workload(model, 0), 2, 1.1)


def batch(model: Model, sizes: Sizes) -> Iterator[Row]:
    """The rows share a prefill's tokens between them."""
    work = replace(sizes.workload(model, ROWS_DEPTH), batch=ROWS, prefill=-(-sizes.prefill // ROWS))
    yield race(model, "bfloat16", work, 2, 2)


def perplexity(model: Model, _: Sizes) -> Iterator[Row]:
    work = Workload(model.config["vocab_size"])
    exact = model.archc("float32", work, name="archc float32")
    yield Row(model, "int8", model.archc("int8", work), [exact], {"perplexity": 1 / 1.01})
    peers = model.llama_cpp("int4", work)[:1] + model.genai("int4", work)
    yield Row(model, "int4", model.archc("int4", work), peers, {"perplexity": 1})
    for weights in ("int8", "int4"):
        ours, plain = model.archc(f"{weights}-int8", work), model.archc(weights, work, name=f"archc {weights}")
        yield Row(model, f"{weights}-int8", ours, [plain], {"perplexity": 1 / 1.01})


def memory(model: Model, sizes: Sizes) -> Iterator[Row]:
    work = replace(sizes.workload(model, 262144), prefill=0, decode=0)
    yield Row(model, "bfloat16", model.archc("bfloat16", work), [], {"memory": 1})


def onnx(model: Model, sizes: Sizes) -> Iterator[Row]:
    work = sizes.workload(model, 4096)
    if peers := model.exported(work):
        yield Row(model, "float32", model.archc("float32", work, "onnx"), peers, {"prefill": 1, "decode": 1})


def genai(model: Model, sizes: Sizes) -> Iterator[Row]:
    """GenAI runs both graphs. Its builder's rounds activations to 8 bits, so archc's does too."""
    work = sizes.workload(model, 0)
    if model.name in (SMOL, "qwen3_6") and (peers := model.genai("int4", work)):
        yield Row(model, "int4", model.archc_in_genai("int4-int8", work), peers, {"prefill": 2, "decode": 2})


def stock(model: Model, sizes: Sizes) -> Iterator[Row]:
    """With an empty cache, and as deep as the model's context allows."""
    for precision, depth in product(("float32", "int8", "int4"), (0, model.reach - sizes.prefill - sizes.decode)):
        work = sizes.workload(model, depth)
        if peers := model.genai(precision, work):
            ours = replace(model.archc(precision, work, "onnx"), module="stock")
            yield Row(model, precision, ours, peers, {"prefill": 1, "decode": 1})


@dataclass(frozen=True)
class Suite:
    title: str
    rows: Callable[[Model, Sizes], Iterator[Row]]
    only: str | None = None  # its one model; otherwise it takes them all

    def takes(self, model: str) -> bool:
        return self.only in (None, model)


SUITES = {
    "empty": Suite("Empty cache (tokens a second)", empty),
    "quantized": Suite("Empty cache, with quantised weights and activations (tokens a second)", quantized),
    "deep": Suite("Long context (tokens a second)", deep),
    "all-logits": Suite("Long context, with archc giving every token's logits (tokens a second)", all_logits),
    "batch": Suite("Sixteen rows (tokens a second, summed)", batch),
    "onnx": Suite("The `onnx` target (tokens a second)", onnx),
    "genai": Suite("Under ONNX Runtime GenAI, against its builder's graph (tokens a second)", genai),
    "stock": Suite("The `onnx` target in a stock session, beside GenAI's own graph (tokens a second)", stock, SMOL),
    "perplexity": Suite("Perplexity (lower is better)", perplexity, SMOL),
    "memory": Suite("Peak memory (GB, lower is better)", memory, "deepseek_v4"),
}
