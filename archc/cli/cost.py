"""`archc cost`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from archc.cli.common import Overrides, SourceArguments, counted
from archc.errors import ArchcError
from archc.options import CACHE_DTYPES, DTYPES, MOST_RANKS, QUANTIZATIONS, Options, one_of


def cost(
    sources: SourceArguments,
    context: Annotated[int, counted("Tokens in a sequence; may be past the model's own.")] = 128 * 1024,
    dtype: Annotated[str, Option(help="float32, bfloat16 or float16.")] = "bfloat16",
    cache_dtype: Annotated[str | None, Option(help="A dtype, or float8; by default --dtype.")] = None,
    state_dtype: Annotated[str, Option(help="Of recurrent state. A bundle always uses float32.")] = "float32",
    quantize: Annotated[str | None, Option(help="Price matrices as int8 or int4.")] = None,
    batch: Annotated[int, counted("Sequences held at once.")] = 1,
    fit: Annotated[str | None, Option(metavar="80G", help="Plan pipeline stages that each fit this memory.")] = None,
    tensor_parallel: Annotated[int, Option(help="Also show what each of this many ranks holds and sends.")] = 1,
    by_kind: Annotated[bool, Option("--by-kind", help="Break each of several models down by kind of layer.")] = False,
    set: Overrides = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON document.")] = False,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw costs from 1K to 1M: .png, .svg or .pdf.")] = None,
) -> None:
    """Count parameters, cache and state bytes, and the FLOPs to decode a token."""
    from archc.cost import Ledger, report, stages
    from archc.cost.ranks import UNSPLIT
    from archc.sources import resolve

    one_of("dtype", dtype, DTYPES)
    one_of("cache dtype", cache_dtype, CACHE_DTYPES)
    one_of("state dtype", state_dtype, DTYPES)
    one_of("quantization", quantize, QUANTIZATIONS)
    if min(context, batch) < 1:
        raise ArchcError("--context and --batch must be at least 1")
    if not 1 <= tensor_parallel <= MOST_RANKS:
        raise ArchcError(f"--tensor-parallel must be from 1 to {MOST_RANKS}, not {tensor_parallel}")
    memory = None if fit is None else _memory(fit)
    options = Options(dtype=dtype, cache_dtype=cache_dtype or dtype, quantize=quantize, max_context=context)
    options = replace(
        options, packed_lookups=bool(quantize), mixed_int4=quantize == "int4", tensor_parallel=tensor_parallel
    )
    estimates = []
    for source in sources:
        model = resolve(source, set or ()).model
        share, rank = UNSPLIT, None
        if tensor_parallel > 1:
            from archc.passes.rank_share import share_of  # which imports torch

            rank = Ledger(model, options, state_dtype, share=(share := share_of(model, options)))
        plan = None if memory is None else stages.fit(model, options, memory, batch, state_dtype, share)
        estimates.append(report.Estimate(source, Ledger(model, options, state_dtype), batch, plan, rank))
    if plot:
        from archc.cost.plot import plot as save_plot

        save_plot(list(zip(report.names(estimates), (estimate.ledger for estimate in estimates), strict=True)), plot)
    if as_json:
        print(json.dumps([estimate.data() for estimate in estimates], indent=2))
    else:
        print(*report.tables(estimates, by_kind), *[f"wrote {plot}"] * bool(plot), sep="\n\n")


def _memory(text: str) -> int:
    from archc.cost.units import parse_bytes

    try:
        return parse_bytes(text)
    except ValueError:
        raise ArchcError(f"--fit takes a size, such as 80G, 1.5T or 512M, not `{text}`") from None
