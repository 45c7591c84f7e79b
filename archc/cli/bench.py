"""`archc bench`."""

import json
from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

import archc
from archc.cli.common import BundleArgument, Device, Threads, counted


def bench(
    bundle: BundleArgument,
    depth: Annotated[int, counted("Tokens to feed before timing.")] = 0,
    prefill: Annotated[int, counted("Tokens to time in one call.")] = 512,
    decode: Annotated[int, counted("Tokens to time one at a time.")] = 32,
    batch: Annotated[int, counted("Rows, each with its own tokens.")] = 1,
    rounds: Annotated[int, counted("Times to repeat the prefill and the decode.")] = 5,
    choose: Annotated[bool, Option("--choose", help="Time up to each chosen token, not its logits.")] = False,
    threads: Threads = None,
    device: Device = None,
    profile: Annotated[bool, Option("--profile", help="Also give the time by plugin and operator.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Measure prefill and decode, in tokens a second: the median of some rounds, and their spread."""
    from archc.cli.display import Display
    from archc.runtime.bench import Bench, Workload

    work = Workload(depth, prefill, decode, batch, rounds, choose)
    timer = Bench(archc.load(bundle, threads=threads, device=device), work)
    result: dict[str, Any] = asdict(work) | {"threads": threads}
    with Display() as progress:
        progress.status(f"feeding {depth:,} tokens")
        progress.expect(depth)
        timer.fill(progress.advance)
    for name, timing in timer.measure(profile=profile).items():
        result[f"{name}_tokens_per_second"] = timing.median
        result[f"{name}_spread"], result[f"{name}_rounds"] = timing.spread, timing.speeds
        if profile:
            result[f"{name}_microseconds"] = timing.microseconds
        if not as_json:
            span = f"median of {rounds}, from {min(timing.speeds):,.1f} to {max(timing.speeds):,.1f}"
            print(f"{name:<8}{timing.median:>12,.1f} tokens a second ({span}; spread {timing.spread:.0%})")
            _show(timing.microseconds or {})
    if as_json:
        print(json.dumps(result, indent=2))


def _show(plugins: dict[str, dict[str, int]]) -> None:
    total = sum(sum(operators.values()) for operators in plugins.values())
    for plugin, operators in plugins.items():
        time = sum(operators.values())
        largest = ", ".join(f"{name} {own / total:.1%}" for name, own in list(operators.items())[:4])
        print(f"  {plugin:<12}{time / 1000:>10,.2f} ms{time / total:>8.1%}  {largest}")
