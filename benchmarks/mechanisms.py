"""What a mechanism costs on the CPU, beside the plain mixer that it varies.

python -m benchmarks.mechanisms [NAME ...] [--work FOLDER] [--dtype bfloat16] [--rounds 7]

A figure is the time of a mixer's own operators, from the profile of a model of two layers, so projections do not
dilute it. The mixers of a comparison take turns, and each is given its best round.
"""

import argparse
import os
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import archc
from archc.runtime.bench import Bench, Workload
from tests.packages import installed_gallery

PREFILL, DECODE = 512, 16
OPERATORS = ("attend", "append", "write_ring", "accumulate", "recur")
MODEL = """model two_layers {
  vocab = 256
  width = 256
  context = 16K
  mixer timed = MIXER
  stack 2 { mixer = timed }
}
"""


@dataclass(frozen=True)
class Comparison:
    sizes: str  # the options that all its mixers have
    plain: str  # a mixer in the language, with `{}` for those options
    variants: tuple[str, ...]
    depths: tuple[int, ...] = (0, 8192)


GROUPED = "heads = 16, kv_heads = 4, head_dim = 128"
RELATIVE = "relative_rank = 16, relative_extent = 1024"  # Inkling's
COMPARISONS = {
    "scores": Comparison("heads = 8, head_dim = 128", "mha({})", ("alibi({})", "forgetting({})")),
    "narrow": Comparison("heads = 8, head_dim = 64", "mha({})", ("alibi({})", "forgetting({})")),
    "grouped": Comparison(GROUPED, "gqa({})", (f"gqa({{}}, {RELATIVE})", "gqa({}, score_cap = 50)")),
    "window": Comparison(f"{GROUPED}, window = 512", "gqa({})", ("gqa({}, relative_rank = 16)",), depths=(0, 1024)),
    "recurrences": Comparison(
        "heads = 16, head_dim = 128",
        "gdn(key_heads = 16, value_heads = 16, head_dim = 128)",
        ("gdn2({})", "delta_product({})", "delta_product({}, steps = 3)", "rwkv7({})", "mamba3({}, state = 128)"),
        depths=(0,),
    ),
}


def built(mixer: str, dtype: str, work: Path) -> Path:
    """A bundle that is already in `work` is used again."""
    bundle = work / "-".join([*"".join(c if c.isalnum() else " " for c in mixer).split(), dtype])
    if not bundle.exists():
        source = work / "model.arch"
        source.write_text(MODEL.replace("MIXER", mixer))
        archc.build(source, bundle, dtype=dtype, size="full", verify=False)
    return bundle


def microseconds(bundles: list[Path], depth: int, rounds: int, threads: int | None) -> list[dict[str, int]]:
    """For each bundle, by phase. Decoding starts after the prefill."""
    work = Workload(depth, PREFILL, DECODE, batch=1)
    benches, best = [Bench(archc.load(bundle, threads=threads), work) for bundle in bundles], [{} for _ in bundles]
    for bench in benches:
        bench.fill(lambda _: None)
    for phase in ("prefill", "decode"):
        for _, (bench, times) in product(range(rounds), zip(benches, best, strict=True)):
            profile = bench.profile(bench.phases()[phase])
            time = sum(sum(profile.get(operator, {}).values()) for operator in OPERATORS)
            times[phase] = min(time, times.get(phase, time))
        for bench in benches:
            bench.speed(bench.phases()[phase])
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(COMPARISONS)}; all by default")
    parser.add_argument("--work", type=Path, help="keeps the bundles")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--rounds", type=int, default=7, help="0 only builds")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    if unknown := set(options.names) - set(COMPARISONS):
        parser.error(f"there is no comparison {', '.join(sorted(unknown))}")
    print("| Mixer | Depth | Prefill, ms | Over plain | Decode, µs a token | Over plain |\n|---|--:|--:|--:|--:|--:|")
    with TemporaryDirectory() as scratch, installed_gallery(Path(scratch, "gallery")):
        (work := options.work or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for comparison in (COMPARISONS[name] for name in options.names or COMPARISONS):
            mixers = [mixer.format(comparison.sizes) for mixer in (comparison.plain, *comparison.variants)]
            bundles = [built(mixer, options.dtype, work) for mixer in mixers]
            for depth in comparison.depths if options.rounds else ():
                times = microseconds(bundles, depth, options.rounds, options.threads)
                for mixer, own in zip(mixers, times, strict=True):
                    prefill = f"{own['prefill'] / 1000:.2f} | {own['prefill'] / times[0]['prefill']:.2f}"
                    decode = f"{own['decode'] / DECODE:.0f} | {own['decode'] / times[0]['decode']:.2f}"
                    print(f"| `{mixer}` | {depth:,} | {prefill} | {decode} |", flush=True)
    print(f"\nload average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
