"""Routed experts in standard ONNX: sort the tokens by expert into tiles, and fetch one expert for each tile."""

from collections.abc import Callable

from torch import fx

from archc.codegen.onnx.control import stack
from archc.codegen.onnx.storage import Matrix
from archc.codegen.onnx.tensor import Tensor, ceil_div, minimum, op
from archc.plugins.linear.portable import times
from archc.plugins.tokenwise.portable import tokenwise

TILE = 64  # rows at most


def experts(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    *,
    gate: Matrix | None,
    up: Matrix,
    down: Matrix,
    activation: fx.Graph,
    weigh_input: bool,
    gate_bias: Matrix | None,
    up_bias: Matrix | None,
    down_bias: Matrix | None,
    order: Matrix | None,
    hidden_order: Matrix | None,
) -> Tensor:
    (active,), (count, _, width) = ids.shape, up.shape

    def run(expert: Tensor, chosen: Tensor) -> Tensor:
        rows = x.reshape(-1, width).take(chosen // active)
        if weigh_input:
            rows = rows * shares.reshape(-1, 1).take(chosen)

        def project(vectors: Tensor, matrix: Matrix, bias: Matrix | None) -> Tensor:
            product = times(vectors, matrix.take(expert))
            return product + bias.take(expert).load() if bias else product

        rows = _reordered(rows, order, expert)
        inputs = (project(rows, matrix, bias) for matrix, bias in ((gate, gate_bias), (up, up_bias)) if matrix)
        (hidden,) = tokenwise(tuple(inputs), activation)
        return project(_reordered(hidden, hidden_order, expert), down, down_bias)

    results = _by_expert(x, ids, count, width, run)
    return op("ReduceSum", results if weigh_input else results * shares[..., None], [2], keepdims=0)


def expert_linear(x: Tensor, ids: Tensor, weight: Matrix, order: Matrix | None) -> Tensor:
    count, outputs, inputs = weight.shape

    def run(expert: Tensor, chosen: Tensor) -> Tensor:
        rows = x.reshape(-1, inputs).take(chosen if len(x.shape) == 2 else chosen // ids.shape[0])
        return times(_reordered(rows, order, expert), weight.take(expert))

    return _by_expert(x, ids, count, outputs, run)


def _by_expert(x: Tensor, ids: Tensor, count: int, width: int, run: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """[batch, tokens, active, width] from `run`, which gives the results of one expert for a tile of pairs."""
    scope, (active,) = x.scope, ids.shape
    tokens = x.dim(0) * x.dim(1)
    pairs = tokens * active  # of a token and one of its experts
    size = minimum(minimum(tokens, TILE), ceil_div(2 * pairs, count))
    most = minimum(pairs, pairs // size + count)
    places, ends = _sorted(ids.reshape(-1, 1), count, size)
    pair_at = op("ScatterElements", scope.full(0, most * size, dtype="int64"), places, scope.arange(pairs))

    def run_tile(tile: Tensor) -> Tensor:
        return run((ends <= tile).to("int64").reduce("Sum", None), pair_at.reshape(-1, size).take(tile))

    results = stack(scope, ends.take(count - 1), most, run_tile, scope.full(0, size, width)).reshape(-1, width)
    return results.take(places).reshape(x.dim(0), -1, active, width)


def _reordered(vectors: Tensor, orders: Matrix | None, expert: Tensor) -> Tensor:
    return vectors.take(orders.values.take(expert), axis=1) if orders else vectors


def _sorted(ids: Tensor, count: int, size: Tensor) -> tuple[Tensor, Tensor]:
    """A counting sort of ids [pairs, 1] into tiles of `size`: each pair's place, and where each expert's tiles end."""
    scope = ids.scope
    running = op("CumSum", ids.equals(scope.arange(count).to("int32")).to("int32"), 0)
    tiles = ceil_div(running.take(ids.dim(0) - 1).to("int64"), size)
    ends = op("CumSum", tiles, 0)
    places = ((ends - tiles) * size).take(ids) + op("GatherElements", running, ids, axis=1).to("int64") - 1
    return places.reshape(-1), ends
