"""Time the build of each published example's engine at full size and 256K context, with its weights as inputs.

    python -m benchmarks.gpu.full_size [--tensor-parallel N] [--no-engines] [NAME ...]

It needs no GPU. Set TRITON_CACHE_DIR to an empty folder to count the compilation of every kernel. With N
ranks, it builds an engine for each and shows the largest. `--no-engines` only weighs each rank's graph.
"""

import argparse
import time
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

import archc
from archc import grammar
from archc.backends.tensorrt.backend import BACKEND
from archc.bundle import Bundle
from archc.compiler.summary import weight_bytes
from archc.graph.lower import lower
from archc.ir.signature import SLOTS
from archc.options import Options
from archc.passes import run_passes
from archc.weights.source import Source
from benchmarks.gpu.routes import EXAMPLES, FLAGSHIPS

PUBLISHED = sorted((*FLAGSHIPS, "deepseek_v32", "deepseek_v41", "llama3"))
CONTEXT = 256 * 1024


def graph_bytes(name: str, ranks: int) -> int:
    """The weights of the largest rank's graph."""
    flags = {"target": "tensorrt", "dtype": "bfloat16", "cache_dtype": "bfloat16", "max_context": CONTEXT}
    options = BACKEND.adopt(Options(tensor_parallel=ranks, **flags))
    graph = lower(grammar.read(EXAMPLES / f"{name}.arch"), options)
    return max(map(weight_bytes, run_passes(graph, BACKEND.context(options, Source()))))


def engine_bytes(bundle: Bundle) -> int:
    """The weights that an engine takes as inputs."""
    others = {*bundle.signature.inputs, *bundle.signature.state, SLOTS}
    inputs = [value for value in onnx.load(bundle.path / "model.onnx").graph.input if value.name not in others]
    return sum(
        prod(axis.dim_value for axis in tensor.shape.dim)
        * onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).itemsize
        for tensor in (value.type.tensor_type for value in inputs)
    )


def weighed(name: str, held: int, ranks: int) -> str:
    return f"{held / 2**30:,.1f} | {held * ranks / graph_bytes(name, 1):.3f}"


def built(name: str, ranks: int) -> str:
    with TemporaryDirectory() as scratch:
        flags = {"target": "tensorrt", "dtype": "bfloat16", "size": "full", "max_context": CONTEXT}
        start = time.perf_counter()
        path = archc.build(
            EXAMPLES / f"{name}.arch", Path(scratch, name), graph_only=True, tensor_parallel=ranks, **flags
        )
        seconds, whole = time.perf_counter() - start, Bundle.read(path)
        bundle = max([whole.part(rank) for rank in whole.ranks] or [whole], key=engine_bytes)
        plugins, collectives = (
            sum(count for kind, count in bundle.details["layers"].items() if kind.startswith(prefix))
            for prefix in ("plugin", "comm_")
        )
        engine, activations = bundle.files["model.engine"].bytes / 1e6, bundle.details["scratch_bytes"] / 1e9
        weights = weighed(name, engine_bytes(bundle), ranks)
        return f"{weights} | {seconds:.0f} | {plugins} | {collectives} | {engine:.0f} | {activations:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=PUBLISHED)
    parser.add_argument("--tensor-parallel", dest="ranks", type=int, default=1)
    parser.add_argument("--no-engines", action="store_true")
    given = parser.parse_args()
    columns = ["Weights, GiB", "Over an even share"]
    columns += [] if given.no_engines else ["Seconds", "Plugin layers", "Collectives", "Engine, MB", "Activations, GB"]
    print(f"| Model | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name in given.names:
        cells = (
            weighed(name, graph_bytes(name, given.ranks), given.ranks) if given.no_engines else built(name, given.ranks)
        )
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
