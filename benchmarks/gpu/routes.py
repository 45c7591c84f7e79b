"""Build, run and verify every flagship's miniature on each GPU route, and print a table to paste into a report.

    python -m benchmarks.gpu.routes

Each cell is three commands of archc in processes of their own, so a crash costs one cell. Their output goes to a log.
"""

import argparse
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TextIO

EXAMPLES = Path(__file__).parents[2] / "examples"
FLAGSHIPS = ("deepseek_v4", "gemma4", "glm_5_2", "kimi_k3", "llama4", "minimax_m3", "nemotron3", "qwen3_6")
ROUTES = {
    "torch": ["--target", "torch"],
    "onnxruntime": ["--target", "onnxruntime"],
    "onnx": ["--target", "onnx"],
    "tensorrt": ["--target", "tensorrt"],
    "tensorrt-no-plugins": ["--target", "tensorrt", "--no-plugins"],
}
PACKAGES = {"archc", "onnxruntime-gpu", "tensorrt", "tensorrt_rtx", "torch", "triton"}
UNAVAILABLE = 3  # archc's exit status when this machine cannot do it


def outcome(model: str, route: str, dtype: str, log: TextIO) -> str:
    with TemporaryDirectory() as scratch:
        bundle = str(Path(scratch, model))
        commands = {
            "build": [str(EXAMPLES / f"{model}.arch"), "-o", bundle, *ROUTES[route], "--dtype", dtype, "--no-verify"],
            "run": [bundle, "--ids", "5,6,7", "--max-tokens", "8"],
            "verify": [bundle, "--quick"],
        }
        for name, arguments in commands.items():
            command = ["archc", name, *arguments, "--device", "cuda"]
            print("$", *command, file=log, flush=True)
            status = subprocess.run([sys.executable, "-m", *command], stdout=log, stderr=log).returncode
            if status == UNAVAILABLE:
                return "cannot be built here" if name == "build" else "built, not executed"
            if status:
                return f"**{name} failed** ({status})"
    return "verified"


def machine() -> str:
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    gpus = subprocess.run(query, capture_output=True, text=True).stdout.strip() if shutil.which(query[0]) else ""
    versions = sorted(f"{it.name} {it.version}" for it in distributions() if it.name in PACKAGES)
    return f"{'; '.join(gpus.splitlines()) or 'No GPU'}. {', '.join(versions)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=FLAGSHIPS, default=FLAGSHIPS)
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=list(ROUTES))
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--log", type=Path, default=Path("build/gpu-routes.log"))
    flags = parser.parse_args()
    flags.log.parent.mkdir(parents=True, exist_ok=True)
    print(f"{machine()}. Miniatures in {flags.dtype}; the log is {flags.log}.\n")
    print(f"| Model | {' | '.join(flags.routes)} |\n|---{'|---' * len(flags.routes)}|", flush=True)
    cells = []
    with flags.log.open("w") as log:
        for model in flags.models:
            row = [outcome(model, route, flags.dtype, log) for route in flags.routes]
            print(f"| {model} | {' | '.join(row)} |", flush=True)
            cells += row
    sys.exit(1 if any("failed" in cell for cell in cells) else 0 if "verified" in cells else UNAVAILABLE)


if __name__ == "__main__":
    main()
