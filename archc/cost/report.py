"""Costs as tables for people, and as data for programs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from archc.cost.ledger import Cost, Ledger
from archc.cost.stages import Stage
from archc.cost.units import in_bytes, in_flops, in_parameters
from archc.counts import format_count

COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "parameters": ("parameters", in_parameters),
    "active": ("active_parameters", in_parameters),
    "weights": ("weight_bytes", in_bytes),
    "growing": ("growing_bytes", in_bytes),
    "fixed": ("fixed_bytes", in_bytes),
    "cache": ("cache_bytes", in_bytes),
    "decode": ("decode_flops", in_flops),
}


@dataclass(frozen=True)
class Estimate:
    source: str
    ledger: Ledger
    batch: int
    plan: list[Stage] | None  # if it has been fitted to a memory
    rank: Ledger | None = None  # of one tensor-parallel rank, whose bytes the plan then has too

    def data(self) -> dict[str, Any]:
        ledger, total = self.ledger, self.ledger.total()
        options = ledger.options
        data = {"source": self.source, "name": ledger.model.label, "layers": len(ledger.model.layers)}
        data |= {"context": options.max_context, "batch": self.batch, "dtype": options.dtype}
        data |= {"cache_dtype": options.cache_dtype, "state_dtype": ledger.state_dtype, "quantize": options.quantize}
        data |= _data(total) | {"memory_bytes": total.memory_bytes(self.batch)}
        data["kinds"] = [{"kind": kind, "layers": n} | _data(cost) for kind, (n, cost) in ledger.by_kind().items()]
        if head := ledger.prediction_head():
            data["prediction_head"] = _data(head)
        if self.rank:
            own, share = self.rank.total(), self.rank.share
            data["tensor_parallel"] = share.ranks
            data["rank"] = {
                **{name: size for name, size in _data(own).items() if name.endswith("_bytes")},
                "memory_bytes": own.memory_bytes(self.batch),
                "all_reduces": len(share.all_reduces),
                "all_gathers": len(share.all_gathers),
                "sent_bytes": share.sent_bytes,
            }
        if self.plan:
            data["stages"] = len(self.plan)
            data["plan"] = [
                {"first_layer": layers.start, "layers": len(layers), "memory_bytes": cost.memory_bytes(self.batch)}
                for layers, cost in self.plan
            ]
        return data


def names(estimates: Sequence[Estimate]) -> list[str]:
    """The models' names, or their sources where names collide."""
    labels = [estimate.ledger.model.label for estimate in estimates]
    return [
        label if labels.count(label) == 1 else estimate.source
        for label, estimate in zip(labels, estimates, strict=True)
    ]


def tables(estimates: Sequence[Estimate], by_kind: bool) -> Iterator[str]:
    """Paragraphs: the settings, several models side by side, each model by kind of layer, and the stages."""
    yield _settings(estimates[0])
    named = list(zip(names(estimates), estimates, strict=True))
    if len(named) > 1:
        first = estimates[0].ledger.total()
        rows = [["model", "layers", *COLUMNS, "cache vs first", "decode vs first"]]
        for name, estimate in named:
            total = estimate.ledger.total()
            shares = _share(total.cache_bytes, first.cache_bytes), _share(total.decode_flops, first.decode_flops)
            rows.append([*_row(name, len(estimate.ledger.model.layers), total), *shares])
        yield _table(rows)
    for name, estimate in named:
        ledger, total = estimate.ledger, estimate.ledger.total()
        if by_kind or len(named) == 1:
            rows = [[name, "layers", *COLUMNS], *(_row(kind, *sums) for kind, sums in ledger.by_kind().items())]
            rows.append(_row("total", len(ledger.model.layers), total))
            if head := ledger.prediction_head():
                rows.append(_row("+ prediction head", 1, head))
            yield _table(rows)
        if estimate.rank:
            yield _rank(name, ledger, estimate.rank, estimate.batch)
        if estimate.plan:
            yield _plan(name, estimate.plan, estimate.batch, ledger.options.tensor_parallel)
        elif estimate.batch > 1 and not estimate.rank:
            yield f"{name} takes {in_bytes(total.memory_bytes(estimate.batch))} with {estimate.batch:,} sequences"


def _settings(estimate: Estimate) -> str:
    options = estimate.ledger.options
    return (
        f"one sequence of {format_count(options.max_context)} tokens; {options.quantize or options.dtype} weights, "
        f"{options.cache_dtype} cache, {estimate.ledger.state_dtype} recurrent state"
    )


def _rank(name: str, whole: Ledger, rank: Ledger, batch: int) -> str:
    share, wholes = rank.share, {kind: cost for kind, (_, cost) in whole.by_kind().items()}
    costs = [(kind, cost, wholes[kind]) for kind, (_, cost) in rank.by_kind().items()]
    rows = [["kind", "weights", "of all", "cache", "of all", "memory"]]
    costs.append(("total", rank.total(), whole.total()))
    if (own_head := rank.prediction_head()) and (head := whole.prediction_head()):
        costs.append(("+ prediction head", own_head, head))
    for kind, own, of_all in costs:
        weights = in_bytes(own.weight_bytes), _share(own.weight_bytes, of_all.weight_bytes)
        cache = (
            in_bytes(batch * own.cache_bytes) if own.cache_bytes else "-",
            _share(own.cache_bytes, of_all.cache_bytes),
        )
        rows.append([kind, *weights, *cache, in_bytes(own.memory_bytes(batch))])
    return (
        f"each of the {share.ranks} ranks of {name} holds, at batch {batch:,}\n{_table(rows)}\n"
        f"and sends {in_bytes(share.sent_bytes)} for each token; all-reduces: {len(share.all_reduces)}, "
        f"all-gathers: {len(share.all_gathers)}"
    )


def _plan(name: str, plan: list[Stage], batch: int, ranks: int) -> str:
    rows = [["stage", "layers", "weights", "cache", "memory"]]
    for number, (layers, cost) in enumerate(plan):
        sizes = cost.weight_bytes, batch * cost.cache_bytes, cost.memory_bytes(batch)
        rows.append([str(number), f"{layers[0]}-{layers[-1]}", *map(in_bytes, sizes)])
    stages = f"{len(plan)} stage{'s' * (len(plan) > 1)}" + f" of {ranks} ranks" * (ranks > 1)
    return f"{name} needs {stages} at batch {batch:,}{', and each rank holds' * (ranks > 1)}\n{_table(rows)}"


def _data(cost: Cost) -> dict[str, Any]:
    return asdict(cost) | {"cache_bytes": cost.cache_bytes}


def _row(name: str, layers: int, cost: Cost) -> list[str]:
    cells = (unit(value) if (value := getattr(cost, field)) else "-" for field, unit in COLUMNS.values())
    return [name, str(layers or "-"), *cells]


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.1%}" if whole else "-"


def _table(rows: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows)
