"""Routed experts in standard ONNX: sort the tokens by expert into tiles, and fetch one expert for each tile.

A runtime fuses a product with an integer matrix only if the matrix is a constant. So such experts have a product
each, which has no rows if no token chose the expert.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import fx

from archc.codegen.onnx.control import stack
from archc.codegen.onnx.integers import IntegerMatrices
from archc.codegen.onnx.storage import Matrix
from archc.codegen.onnx.tensor import Size, Tensor, ceil_div, minimum, op
from archc.plugins.linear.portable import times
from archc.plugins.tokenwise.portable import tokenwise

TILE = 64  # rows at most

Stack = Matrix | IntegerMatrices


@dataclass(frozen=True)
class Pairs:
    """Pairs of a token and one of its experts, sorted by expert: those of one tile, or all of them."""

    chosen: Tensor  # their indices in the router's ids, flattened
    expert: Tensor  # a tile's one expert, or each pair's
    counts: Tensor | None = None  # of each expert's pairs, if these are all

    def times(self, vectors: Tensor, matrices: Stack) -> Tensor:
        if isinstance(matrices, Matrix):
            return times(vectors, matrices.take(self.expert))
        return matrices.times(vectors, self.counts or ())

    def reordered(self, vectors: Tensor, orders: Matrix | None) -> Tensor:
        if not orders:
            return vectors
        order = orders.values.take(self.expert)
        return op("GatherElements", vectors, order, axis=1) if self.counts else vectors.take(order, axis=1)


def experts(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    *,
    gate: Stack | None,
    up: Stack,
    down: Stack,
    activation: fx.Graph,
    weigh_input: bool,
    gate_bias: Matrix | None,
    up_bias: Matrix | None,
    down_bias: Matrix | None,
    order: Matrix | None,
    hidden_order: Matrix | None,
) -> Tensor:
    (active,), width = ids.shape, up.shape[-1]

    def run(pairs: Pairs) -> Tensor:
        rows = x.reshape(-1, width).take(pairs.chosen // active)
        if weigh_input:
            rows = rows * shares.reshape(-1, 1).take(pairs.chosen)

        def project(vectors: Tensor, matrix: Stack, bias: Matrix | None) -> Tensor:
            product = pairs.times(vectors, matrix)
            return product + bias.take(pairs.expert).load() if bias else product

        rows = pairs.reordered(rows, order)
        inputs = (project(rows, matrix, bias) for matrix, bias in ((gate, gate_bias), (up, up_bias)) if matrix)
        (hidden,) = tokenwise(tuple(inputs), activation)
        return project(pairs.reordered(hidden, hidden_order), down, down_bias)

    results = _by_expert(x, ids, down, run)
    return op("ReduceSum", results if weigh_input else results * shares[..., None], [2], keepdims=0)


def expert_linear(x: Tensor, ids: Tensor, weight: Stack, order: Matrix | None) -> Tensor:
    def run(pairs: Pairs) -> Tensor:
        rows = x.reshape(-1, weight.shape[-1]).take(pairs.chosen if len(x.shape) == 2 else pairs.chosen // ids.shape[0])
        return pairs.times(pairs.reordered(rows, order), weight)

    return _by_expert(x, ids, weight, run)


def _by_expert(x: Tensor, ids: Tensor, last: Stack, run: Callable[[Pairs], Tensor]) -> Tensor:
    """[batch, tokens, active, width] from `run`, which gives the results for some pairs. `last` gives the width."""
    scope, (active,), (count, width, _) = x.scope, ids.shape, last.shape
    tokens = x.dim(0) * x.dim(1)
    pairs = tokens * active

    def pair_at(places: Tensor, room: Tensor) -> Tensor:
        return op("ScatterElements", scope.full(0, room, dtype="int64"), places, scope.arange(pairs))

    if isinstance(last, IntegerMatrices):
        places, counts, _ = _sorted(ids.reshape(-1, 1), count, 1)
        chosen = pair_at(places, pairs)
        results = run(Pairs(chosen, ids.reshape(-1).take(chosen), counts))
    else:
        size = minimum(minimum(tokens, TILE), ceil_div(2 * pairs, count))
        most = minimum(pairs, pairs // size + count)
        places, _, ends = _sorted(ids.reshape(-1, 1), count, size)
        tiles = pair_at(places, most * size).reshape(-1, size)

        def run_tile(tile: Tensor) -> Tensor:
            return run(Pairs(tiles.take(tile), (ends <= tile).to("int64").reduce("Sum", None)))

        results = stack(scope, ends.take(count - 1), most, run_tile, scope.full(0, size, width)).reshape(-1, width)
    return results.take(places).reshape(x.dim(0), -1, active, width)


def _sorted(ids: Tensor, count: int, size: Size) -> tuple[Tensor, Tensor, Tensor]:
    """A counting sort of ids [pairs, 1] into tiles of `size`.

    Gives each pair's place, how many tiles each expert has, and where they end.
    """
    scope = ids.scope
    running = op("CumSum", ids.equals(scope.arange(count).to("int32")).to("int32"), 0)
    tiles = ceil_div(running.take(ids.dim(0) - 1).to("int64"), size)
    ends = op("CumSum", tiles, 0)
    places = ((ends - tiles) * size).take(ids) + op("GatherElements", running, ids, axis=1).to("int64") - 1
    return places.reshape(-1), tiles, ends
