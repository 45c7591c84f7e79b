"""Routed experts in standard ONNX: sort the tokens by expert into tiles, and fetch one expert for each tile."""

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
    scope, (active,), (count, _, width) = x.scope, ids.shape, up.shape
    tokens = x.dim(0) * x.dim(1)
    pairs = tokens * active  # of a token and one of its experts
    size = minimum(minimum(tokens, TILE), ceil_div(2 * pairs, count))
    most = minimum(pairs, pairs // size + count)
    places, ends = _sorted(ids.reshape(-1, 1), count, size)
    pair_at = op("ScatterElements", scope.full(0, most * size, dtype="int64"), places, scope.arange(pairs))

    def run(tile: Tensor) -> Tensor:
        expert, chosen = (ends <= tile).to("int64").reduce("Sum", None), pair_at.reshape(-1, size).take(tile)
        rows = x.reshape(-1, width).take(chosen // active)
        if weigh_input:
            rows = rows * shares.reshape(-1, 1).take(chosen)

        def project(vectors: Tensor, matrix: Matrix, bias: Matrix | None) -> Tensor:
            product = times(vectors, matrix.take(expert))
            return product + bias.take(expert).load() if bias else product

        def reordered(vectors: Tensor, orders: Matrix | None) -> Tensor:
            return vectors.take(orders.values.take(expert), axis=1) if orders else vectors

        rows = reordered(rows, order)
        inputs = (project(rows, matrix, bias) for matrix, bias in ((gate, gate_bias), (up, up_bias)) if matrix)
        (hidden,) = tokenwise(tuple(inputs), activation)
        return project(reordered(hidden, hidden_order), down, down_bias)

    results = stack(scope, ends.take(count - 1), most, run, scope.full(0, size, width)).reshape(-1, width)
    results = results.take(places).reshape(x.dim(0), -1, active, width)
    return op("ReduceSum", results if weigh_input else results * shares[..., None], [2], keepdims=0)


def _sorted(ids: Tensor, count: int, size: Tensor) -> tuple[Tensor, Tensor]:
    """A counting sort of ids [pairs, 1] into tiles of `size`: each pair's place, and where each expert's tiles end."""
    scope = ids.scope
    running = op("CumSum", ids.equals(scope.arange(count).to("int32")).to("int32"), 0)
    tiles = ceil_div(running.take(ids.dim(0) - 1).to("int64"), size)
    ends = op("CumSum", tiles, 0)
    places = ((ends - tiles) * size).take(ids) + op("GatherElements", running, ids, axis=1).to("int64") - 1
    return places.reshape(-1), ends
