"""The size and decoding speed of a bundle with a LoRA, beside those of its base.

python -m benchmarks.adapters [--adapter FOLDER] [--rounds 15]

By default it trains one of rank 8 on every projection of SmolLM2-135M, which needs PEFT.
"""

import argparse
import os
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import archc
from archc.sources import find_weights
from benchmarks.quantized import bundle_bytes, decode_speed
from tests import lyon


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--adapter", type=Path, help="one that names its base")
    parser.add_argument("--rounds", type=int, default=15, help="each times the adapted bundle and its base in turn")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        if not (adapter := options.adapter):
            lyon.train(adapter := Path(scratch, "adapter"))
        print("| Base | Size / base's | Tokens a second | Base's | Ratio |")
        print("|---|--:|--:|--:|--:|")
        for quantize in (None, "int4"):
            bundles = [
                archc.build(
                    source, Path(scratch, f"{name}-{quantize}"), quantize=quantize, max_context=128, verify=False
                )
                for name, source in (("adapted", adapter), ("base", find_weights(adapter)))
            ]
            adapted, base = (archc.load(bundle, threads=options.threads) for bundle in bundles)
            rounds = [(decode_speed(adapted), decode_speed(base)) for _ in range(options.rounds)]
            ours, theirs = map(median, zip(*rounds, strict=True))
            size, ratio = bundle_bytes(bundles[0]) / bundle_bytes(bundles[1]), median(a / b for a, b in rounds)
            print(f"| {quantize or 'as stored'} | {size:.3f} | {ours:.0f} | {theirs:.0f} | {ratio:.2f} |", flush=True)
    print(f"\nload average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
