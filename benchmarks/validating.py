"""Time `archc verify --quick` on another tool's export, as it is and with one matrix 5% too large. Linux only.

python -m benchmarks.validating --optimum-python PYTHON [--source HuggingFaceTB/SmolLM2-135M-Instruct]
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx

from archc.sources import find_weights


def timed(graph: Path, checkpoint: Path) -> dict[str, Any]:
    """The whole command, with Python's start."""
    command = [sys.executable, "-m", "archc", "verify", graph, "--source", checkpoint, "--quick", "--json"]
    start, before = time.perf_counter(), os.times()
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    seconds, after = time.perf_counter() - start, os.times()
    if done.returncode not in (0, 1):
        raise SystemExit(done.returncode)
    report = json.loads(done.stdout)
    return {
        "seconds": round(seconds, 1),
        "cpu_seconds": round(sum(after[2:4]) - sum(before[2:4]), 1),
        "tokens": sum(map(sum, report["cases"].values())),
        "passed": report["passed"],
        "named": sorted(
            {f"layer {found['layer']} {block['name']}" for found in report["mismatches"] for block in found["blocks"]}
        ),
    }


def plant_fault(graph: Path, wrong: Path) -> str:
    """Scale the last matrix of the middle layer's feed-forward block, and return its node's name."""
    model = onnx.load(graph)
    products = [node for node in model.graph.node if node.op_type == "MatMul" and "down_proj" in node.name]
    node = products[len(products) // 2]
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == node.input[1])
    tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * np.float32(1.05), tensor.name))
    onnx.save(model, wrong, save_as_external_data=True)
    return node.name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("--optimum-python", help="a Python with optimum-onnx, which makes the export")
    given.add_argument("--graph", type=Path, help="a float32 export that has been made already")
    parser.add_argument("--source", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    checkpoint = find_weights(options.source)
    with TemporaryDirectory() as scratch:
        graph, wrong = options.graph or Path(scratch, "model.onnx"), Path(scratch, "wrong.onnx")
        if not options.graph:
            exporter = [options.optimum_python, "-m", "optimum.exporters.onnx", "--task", "text-generation-with-past"]
            subprocess.run([*exporter, "-m", checkpoint, scratch], stdout=sys.stderr, check=True)
        figures = {"right": timed(graph, checkpoint), "fault_in": plant_fault(graph, wrong)}
        figures |= {"wrong": timed(wrong, checkpoint), "load_average": os.getloadavg()[0]}
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
