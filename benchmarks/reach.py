"""What the pass `limit_reach` saves on a long prompt: the same model, built with it and without.

python -m benchmarks.reach [--model deepseek_v41] [--tokens 32K] [--threads N] [--folder build/reach]

The two bundles stay in the folder, so a second run only times them. Delete it after a change to archc.
"""

import argparse
from pathlib import Path
from time import perf_counter
from unittest.mock import patch

import numpy as np

import archc
from archc.counts import parse_count


def built(source: Path, folder: Path, tokens: int, *, with_pass: bool) -> Path:
    if not (bundle := folder / f"{source.stem}-{tokens}-{'with' if with_pass else 'without'}").exists():
        from archc import passes

        kept = tuple(rewrite for rewrite in passes.PASSES if with_pass or rewrite is not passes.limit_reach)
        with patch.object(passes, "PASSES", kept):
            archc.build(source, bundle, size="full", dtype="bfloat16", max_context=tokens, verify=False)
    return bundle


def prefill(bundle: Path, tokens: int, threads: int | None) -> tuple[float, np.ndarray]:
    """The tokens a second, and the last one's logits."""
    model = archc.load(bundle, threads=threads)
    ids = np.random.default_rng(0).integers(model.vocab, size=(1, tokens))
    model(ids[:, : model.chunk])  # brings the weights into memory
    start = perf_counter()
    logits = model(ids)
    return tokens / (perf_counter() - start), logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="deepseek_v41", help="one of benchmarks/slices, or a .arch or config file")
    parser.add_argument("--tokens", type=parse_count, default="32K")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--folder", type=Path, default="build/reach")
    parser.add_argument("--build-only", action="store_true")
    given = parser.parse_args()
    sliced = Path(__file__).with_name("slices") / f"{given.model}.json"
    source = sliced if sliced.exists() else Path(given.model)
    bundles = [built(source, given.folder, given.tokens, with_pass=with_pass) for with_pass in (True, False)]
    if not given.build_only:
        (fast, ours), (slow, theirs) = (prefill(bundle, given.tokens, given.threads) for bundle in bundles)
        print(f"prefill of {given.tokens:,} tokens: {fast:,.0f} a second with the pass and {slow:,.0f} without")
        print(f"that is {fast / slow:.2f} times as fast; the logits differ by at most {abs(ours - theirs).max():g}")


if __name__ == "__main__":
    main()
