"""The Markdown tables and the plot."""

from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean, median

from matplotlib.figure import Figure

from benchmarks.results import SPEEDS, Cell, Results
from benchmarks.suites import SUITES


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.4g}"


def columns(cell: Cell) -> dict[str, str]:
    best, ratio = cell.best_peer, cell.ratio
    others = [f"{name}: {number(median(values))}" for name, values in cell.peers.items() if name != best]
    others += [f"{name}: {number(value)} (one round)" for name, value in cell.outpaced.items()]
    others += [f"{name}: not measured" for name in cell.missing]
    share = cell.bandwidth_share
    return {
        "Model": cell.model,
        "Weights": cell.precision,
        "Depth": f"{cell.depth:,}" if cell.depth else "",
        "Work": cell.measure if cell.measure in SPEEDS else "",
        "archc": number(median(cell.ours)) if cell.ours else "failed",
        "Against": f"{number(median(cell.peers[best]))} ({best})" if best else "",
        "Ratio": f"**{ratio:.2f}**" if ratio else "",
        "Spread": f"{(max(cell.ours) - min(cell.ours)) / median(cell.ours):.0%}" if len(cell.ours) > 1 else "",
        "Target": f"{cell.target:.3g}",
        "Of bandwidth": f"{share:.0%}" if share else "",
        "Others": "; ".join(others),
    }


def table(rows: list[dict[str, str]]) -> Iterator[str]:
    heads = [head for head in rows[0] if any(row[head] for row in rows)]
    for line in (heads, ["---"] * len(heads), *([row[head] for head in heads] for row in rows)):
        yield f"| {' | '.join(line)} |"


def means(cells: list[Cell]) -> Iterator[str]:
    for speed in SPEEDS:
        chosen = [cell for cell in cells if cell.measure == speed]
        if ratios := [cell.ratio for cell in chosen if cell.ratio]:
            yield f"- Geometric mean, {speed} ({len(ratios)} of {len(chosen)}): **{geometric_mean(ratios):.2f}**"


def markdown(results: Results) -> Iterator[str]:
    yield from ("# Benchmark results", "", "A ratio above 1 means that archc is the better.", "")
    yield from table([{name: str(value) for name, value in results.machine.items()}])
    for name, suite in SUITES.items():
        if cells := results.of(name):
            yield from ("", f"## {suite.title}", "", *table([columns(cell) for cell in cells]))
            yield from ("", *means(cells))


def plot(results: Results, path: Path) -> None:
    """archc beside the fastest peer, at the greatest depth that each slice was measured at."""
    deepest = {(cell.model, cell.measure): cell for cell in results.of("deep") if cell.ratio}
    if not deepest:
        return
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    for axes, measure in zip(figure.subplots(1, 2), SPEEDS, strict=True):
        cells = [cell for key, cell in sorted(deepest.items()) if key[1] == measure]
        places = range(len(cells))
        ours, theirs = [median(c.ours) for c in cells], [median(c.peers[c.best_peer or ""]) for c in cells]
        bars = axes.barh([place - 0.2 for place in places], ours, 0.4, label="archc", color="#1f6feb")
        axes.barh([place + 0.2 for place in places], theirs, 0.4, label="fastest peer", color="#afb8c1")
        axes.bar_label(bars, [f"{cell.ratio:.1f}x" for cell in cells], padding=3, fontweight="bold")
        axes.set_yticks(places, [f"{cell.model} ({cell.depth // 1024}K)" for cell in cells])
        axes.set(title=measure.capitalize(), xlabel="tokens a second", xmargin=0.12, yinverted=True)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(f"Long context in bfloat16: {results.machine['CPU']}, threads: {results.machine['threads']}")
    figure.savefig(path, dpi=150)


def write(results: Results) -> None:
    results.path.with_suffix(".md").write_text("\n".join(markdown(results)) + "\n")
    plot(results, results.path.with_suffix(".png"))
