"""Loops and branches, and the ways of cutting a length into pieces that every dialect accepts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from archc.codegen.onnx.tensor import Scope, Size, Tensor, ceil_div, maximum, minimum, where
from archc.ir.onnx_types import ELEMENT_TYPES
from archc.ir.types import Shape

Body = Callable[..., Sequence[Tensor]]
Branch = Callable[[Tensor], Tensor]


def loop(scope: Scope, turns: Size, body: Body, *carried: Tensor) -> list[Tensor]:
    """Run `body(turn, *carried)`, which returns what is carried on and then results to stack along a new first axis.

    `scope` is the innermost one that the body reads.
    """
    if isinstance(turns, int) and turns == 1:
        results = body(scope.constant(0, "int64"), *carried)
        return [*results[: len(carried)], *(x[None] for x in results[len(carried) :])]
    inner = scope.inner()
    turn, going = inner.input("int64", ()), inner.input("bool", ())
    results = body(turn, *(inner.input(x.dtype) for x in carried))
    _finish(inner, [going, *results])
    operands = [scope.tensor(turns), scope.constant(True, "bool"), *carried]
    return scope.emit("Loop", operands, [x.dtype for x in results], body=inner.graph)


def branch(condition: Tensor, operand: Tensor, body: Branch, otherwise: Branch, *shape: Size) -> Tensor:
    """`body(operand)` if the scalar `condition` holds, or else `otherwise(operand)`.

    Only what depends on `operand` is in a branch. The rest is computed either way.

    A result that other nodes read needs its `shape`, with a size that is computed. In a call that is the largest so
    far, OpenVINO 2026.5 may give an `If`'s memory to a later tensor before it is read, unless such a reshape follows.
    """
    scope = max(condition.scope, operand.scope, key=lambda scope: scope.depth)
    graphs = {}
    for name, compute in (("then_branch", body), ("else_branch", otherwise)):
        inner = scope.inner()
        result = compute(replace(operand, scope=inner))
        _finish(inner, [result])
        graphs[name] = inner.graph
    (chosen,) = scope.emit("If", [condition], [result.dtype], None, **graphs)
    return chosen.reshape(*shape) if shape and not scope.dialect.fixed_shapes else chosen


def stack(scope: Scope, needed: Size, most: Size, body: Callable[[Tensor], Tensor], filler: Tensor) -> Tensor:
    """`body(turn)` for the `needed` turns, stacked. Where shapes are fixed, `filler` makes them up to `most`."""
    if scope.dialect.fixed_shapes and isinstance(needed, Tensor):
        return loop(scope, most, lambda turn: [branch(turn < needed, turn, body, lambda _: filler)])[0]
    return loop(scope, needed, lambda turn: [body(turn)])[0]


def pieces(length: Tensor, longest: int | None, size: Any) -> tuple[Size, Size]:
    """How many pieces of at most `size` cover a length that depends on the data, and the size to give them."""
    size = maximum(size, 1)
    if length.scope.dialect.fixed_shapes:
        return (1, longest) if longest and size >= longest else (ceil_div(length, size), size)
    number = ceil_div(length, size)
    return number, maximum(ceil_div(length, maximum(number, 1)), 1)


@dataclass(frozen=True)
class TokenTile:
    """Some consecutive tokens of every row. The last tile may reach past the last token."""

    tokens: Tensor  # their indices
    size: Tensor
    _last: Tensor | None  # None if the tile is all the tokens

    @property
    def planned(self) -> Size:
        """The size to divide a loop's room by."""
        return self.size.scope.dialect.most_tokens or self.size

    def of(self, x: Tensor) -> Tensor:
        """x [batch, tokens, ...] for this tile."""
        return x.take(minimum(self.tokens, self._last), 1) if self._last else x

    def real(self, lengths: Tensor) -> Tensor:
        """[batch, size]: which tokens are not padding."""
        return self.tokens < lengths[:, None]


def by_tiles(like: Tensor, most: int, shape: Shape, body: Body, *carried: Tensor) -> list[Tensor]:
    """Loop over the tokens of `like`, at most `most` at once.

    `body(tile, *carried)` returns what is carried on, then a result [batch, tile, *shape]. So does this, with the
    tiles' results joined.
    """
    scope, tokens = like.scope, like.dim(1)
    if scope.dialect.most_tokens and not carried:  # memory is bounded as it is, and TensorRT crashes on such loops
        return [body(TokenTile(scope.arange(tokens), tokens, None))[0].reshape(0, 0, *shape)]
    turns = ceil_div(tokens, most)
    size = ceil_div(tokens, turns)

    def step(turn: Tensor, *state: Tensor) -> Sequence[Tensor]:
        *state_after, result = body(TokenTile(turn * size + scope.arange(size), size, tokens - 1), *state)
        return *state_after, result.reshape(0, 0, -1)

    *final, stacked = loop(scope, turns, step, *carried)
    joined = stacked.transpose(1, 0, 2, 3).reshape(0, -1, *shape)
    return [*final, joined.take(scope.arange(tokens), 1)]  # on the length of a slice here, TensorRT recurses forever


def by_tokens(step: Body, lengths: Tensor, operands: Sequence[Tensor], *states: Tensor) -> list[Tensor]:
    """A recurrence, a token at a time. Returns the results [batch, tokens, size] and then the new states.

    `step(*operands, *states)` gets one token of each operand, as [batch, *shape], and returns that token's result and
    then the states. A row's states stay as they are from its length on.
    """
    like = operands[0]

    def turn(token: Tensor, *old: Tensor) -> list[Tensor]:
        result, *new = step(*(replace(x.take(token, 1), shape=x.shape) for x in operands), *map(_shaped, old, states))
        real = ((token < lengths).reshape(-1, *[1] * len(state.shape)) for state in states)
        return [*map(where, real, new, old), result.reshape(0, -1)]

    *final, stacked = loop(like.scope, like.dim(1), turn, *states)
    return [stacked.reshape(like.dim(1), like.dim(0), -1).transpose(1, 0, 2), *final]


def _shaped(x: Tensor, like: Tensor) -> Tensor:
    return replace(x, shape=like.shape)


def _finish(scope: Scope, results: Sequence[Tensor]) -> None:
    """Each result of a body must be made in it, and be a tensor of its own."""
    for x in results:
        if x.scope is not scope or any(
            x.variable is declared for declared in (*scope.graph.inputs, *scope.graph.outputs)
        ):
            (x,) = scope.emit("Identity", [x], [x.dtype])
        x.variable.dtype = ELEMENT_TYPES[x.dtype]
        scope.graph.outputs.append(x.variable)
