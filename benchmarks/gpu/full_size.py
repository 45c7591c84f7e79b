"""Time the build of each published example's engine at full size and 256K context, with its weights as inputs.

    python -m benchmarks.gpu.full_size [NAME ...]

It needs no GPU. Set TRITON_CACHE_DIR to an empty folder to count the compilation of every kernel.
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import archc
from archc.bundle import Bundle
from benchmarks.gpu.routes import EXAMPLES, FLAGSHIPS

PUBLISHED = sorted((*FLAGSHIPS, "deepseek_v32", "deepseek_v41", "llama3"))


def main(names: list[str]) -> None:
    print("| Model | Seconds | Plugin layers | Engine, MB | Activations, GB |\n|---|--:|--:|--:|--:|")
    for name in names or PUBLISHED:
        with TemporaryDirectory() as scratch:
            flags = {"target": "tensorrt", "dtype": "bfloat16", "size": "full", "max_context": "256K"}
            start = time.perf_counter()
            bundle = archc.build(EXAMPLES / f"{name}.arch", Path(scratch, name), graph_only=True, **flags)
            seconds, details = time.perf_counter() - start, Bundle.read(bundle).details
            plugins = sum(count for kind, count in details["layers"].items() if kind.startswith("plugin"))
            megabytes = (bundle / "model.engine").stat().st_size / 1e6
            cells = f"{seconds:.0f} | {plugins} | {megabytes:.0f} | {details['scratch_bytes'] / 1e9:.1f}"
            print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
