"""Cache and decode work against context, for several models."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from archc.cost.ledger import Ledger
from archc.cost.units import in_bytes, in_flops
from archc.counts import format_count
from archc.errors import ArchcError

CONTEXTS = [2**power for power in range(10, 21)]
FORMATS = (".png", ".svg", ".pdf")
DASHES = ("-", "--", ":", "-.")  # so that curves which coincide both show


def draw(ledgers: Sequence[tuple[str, Ledger]]) -> Figure:
    """One curve for each named model, with its ledger's options but for the context."""
    figure = Figure(figsize=(12, 4.8), layout="constrained")
    cache, work = figure.subplots(1, 2)
    for number, (_, ledger) in enumerate(ledgers):
        options = (replace(ledger.options, max_context=context) for context in CONTEXTS)
        costs = [Ledger(ledger.model, variant, ledger.state_dtype).total() for variant in options]
        style = {"color": colormaps["tab10"](number % 10), "linestyle": DASHES[number % len(DASHES)], "linewidth": 2}
        cache.plot(CONTEXTS, [cost.cache_bytes for cost in costs], **style)
        work.plot(CONTEXTS, [cost.decode_flops for cost in costs], **style)
    cache.set_title(f"Cache ({ledgers[0][1].options.cache_dtype}) and state of one sequence")
    work.set_title("Work to decode one token")
    for axes, base, subs, unit in ((cache, 4, (1,), in_bytes), (work, 10, (1, 2, 5), in_flops)):
        axes.set_xscale("log", base=2)
        axes.set_xticks(CONTEXTS, map(format_count, CONTEXTS))
        axes.set_xlabel("context (tokens)")
        if any(max(line.get_ydata()) for line in axes.lines):
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(base, subs, numticks=30))
        axes.yaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _, unit=unit: unit(value)))
        axes.grid(alpha=0.3)
    for text in figure.legend(cache.lines, [name for name, _ in ledgers], loc="outside right center").get_texts():
        text.set_parse_math(False)
    return figure


def plot(ledgers: Sequence[tuple[str, Ledger]], path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise ArchcError(f"cannot plot to {path}; its name must end in {', '.join(FORMATS)}")
    path.parent.mkdir(parents=True, exist_ok=True)
    draw(ledgers).savefig(path, dpi=130)
