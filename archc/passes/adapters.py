"""Keep what an adapter changes apart from its base, so that rounding the weights does not lose it."""

from collections import defaultdict
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from archc.graph.lower import GraphRecorder
from archc.graph.memory import torch_dtype
from archc.ir import ops
from archc.ir.op import traits_of
from archc.ir.tracing import inlined
from archc.ir.value import Value
from archc.passes.context import Context
from archc.plugins.experts import expert_linear, experts
from archc.plugins.linear import adapted_linear, linear
from archc.plugins.tokenwise import embed
from archc.weights.branches import Branch
from archc.weights.recipes import Computed, Original, Recipe, Stacked
from archc.weights.source import Source

FUSED_RANKS = range(4, 33)  # that the CPU's `adapted_linear` takes; higher ones fill the panels of a plain product
SHIFT = 2**-0.382  # any number that is far from every simple fraction


def branch_adapters(graph: fx.Graph, context: Context) -> None:
    """linear(x, W + B A) -> linear(x, W) + linear(linear(x, A), B), and likewise for look-ups and experts.

    W is then stored as it would be without the adapter, packed or not. A weight that the adapter replaces, and one
    that any other operator reads, is never quantised, and is float32 unless the build's dtype holds it exactly.
    """
    recorder, source = GraphRecorder(graph), context.source
    branches: dict[fx.Node, Branch] = {}
    for node in graph.find_nodes(op="get_attr"):
        recipe = node.meta["recipe"]
        if not isinstance(recipe, Original) or recipe.role in ("exact", "ids"):
            continue
        branch = source.branch(recipe.weight)
        if branch and all(user.target in (linear, embed, experts) for user in node.users):
            branches[node] = branch
            node.meta["recipe"] = recipe = replace(recipe, weight=branch.base)
        if source.branch(recipe.weight) or source.is_replaced(recipe.weight):
            node.meta["recipe"] = replace(recipe, role="dense" if _is_exact(recipe, context) else "exact")

    on_gpu = context.options.device == "cuda" or context.options.target in ("torch", "tensorrt")
    if on_gpu and context.options.dtype != "float32":
        _shift_grids(recorder, branches)
    siblings = defaultdict(list)
    for node in list(graph.nodes):
        if node.target is linear and node.kwargs["weight"] in branches:
            branch, place = branches[node.kwargs["weight"]], node.meta["place"]
            grouped = len(branch.base.shape) > 2
            fuses = context.options.target == "onnxruntime" and not on_gpu and branch.rank in FUSED_RANKS
            if fuses and not grouped and source.order(branch.base) is None:
                _fuse_projection(recorder, node, branch)
            else:
                siblings[node if grouped else node.kwargs["x"], place.layer, place.wide].append(node)
    for nodes in siblings.values():
        _branch_projections(recorder, nodes, [branches[node.kwargs["weight"]] for node in nodes])
    for node in graph.find_nodes(op="call_function", target=embed):
        if branch := branches.get(node.kwargs["table"]):
            _branch_lookup(recorder, node, branch)
    for node in graph.find_nodes(op="call_function", target=experts):
        matrices = [matrix for name in ("gate", "up", "down") if (matrix := node.kwargs[name])]
        if any(matrix in branches or matrix.meta["recipe"].role != "matrix" for matrix in matrices):
            with recorder.before(node):
                node.replace_all_uses_with(_branched_experts(recorder, node, branches).node)


def _is_exact(recipe: Recipe, context: Context) -> bool:
    """Whether the build's dtype holds every value of it."""
    dtype = torch_dtype(context.options.dtype)
    pieces: Any = recipe.pieces(context.source, "float32")
    return all(torch.equal(piece.to(dtype).float(), piece) for piece in pieces)


def _shift_grids(recorder: GraphRecorder, branches: dict[fx.Node, Branch]) -> None:
    """linear(x, W) -> linear(x c, W) / c, where an adapted result goes straight into a cache or another product.

    A result in 16 bits, plus a small change, would be rounded back to what it was. Divided by c it lies between such
    numbers, and the change tips it as often as it should. All the projections of x do so, and can still be merged.
    """
    products = recorder.graph.find_nodes(op="call_function", target=linear)
    adapted = (node for node in products if node.kwargs["weight"] in branches and _is_rounded_again(node))
    shifted = dict.fromkeys(node.kwargs["x"] for node in adapted)
    groups = [[node for node in products if node.kwargs["x"] is x] for x in shifted]
    for nodes in groups:
        with recorder.before(nodes[0]):
            x = recorder.arguments(nodes[0])["x"] * SHIFT
        for node in nodes:
            with recorder.before(node):
                node.replace_all_uses_with((linear(x, recorder.arguments(node)["weight"]) * (1 / SHIFT)).node)
            recorder.graph.erase_node(node)


def _is_rounded_again(node: fx.Node) -> bool:
    """Whether a plugin reads its elements with no arithmetic in between."""
    return any(
        _is_rounded_again(user) if traits_of(user).view or user.target is ops.concat else not traits_of(user).primitive
        for user in node.users
        if user.op != "output"
    )


def _fuse_projection(recorder: GraphRecorder, node: fx.Node, branch: Branch) -> None:
    with recorder.before(node):
        right, left = recorder.recipe(_right(branch)), recorder.recipe(_transposed(_left(branch)))
        sizes, ranks = branch.base.shape[:1], (branch.rank,)
        total = adapted_linear(**recorder.arguments(node), right=right, left=left, sizes=sizes, ranks=ranks)
        node.replace_all_uses_with(_with_gains(recorder, total, branch).node)


def _with_gains(recorder: GraphRecorder, total: Value, branch: Branch) -> Value:
    return total * recorder.recipe(_gains(branch)) if branch.gains else total


def _branch_projections(recorder: GraphRecorder, nodes: list[fx.Node], branches: list[Branch]) -> None:
    """Projections of one value share one product with all their A, of whose result each B reads its own part.

    Each B is padded with zeros to the whole of that result, so `merge_projections` makes one product of them too.
    """
    rights = tuple(map(_right, branches))
    ranks = list(accumulate((branch.rank for branch in branches), initial=0))
    right = rights[0] if len(rights) == 1 else Stacked.of(rights)
    with recorder.before(nodes[0]):
        reduced = linear(recorder.arguments(nodes[0])["x"], recorder.recipe(right))
    for node, branch, before in zip(nodes, branches, ranks, strict=False):
        with recorder.before(node):
            left = _left(branch, before, ranks[-1] - before - branch.rank)
            total = linear(**recorder.arguments(node)) + linear(reduced, recorder.recipe(left))
            node.replace_all_uses_with(_with_gains(recorder, total, branch).node)


def _branch_lookup(recorder: GraphRecorder, node: fx.Node, branch: Branch) -> None:
    """A row of B A is that row of B, times A."""
    assert not branch.gains, "DoRA is refused for embeddings"
    given = recorder.arguments(node)
    with recorder.before(node):
        reduced = embed(given["ids"], recorder.recipe(_left(branch)))
        change = linear(reduced, recorder.recipe(_transposed(_right(branch))))
        node.replace_all_uses_with((embed(**given) + change).node)


def _branched_experts(recorder: GraphRecorder, node: fx.Node, branches: dict[fx.Node, Branch]) -> Value:
    """`experts` as its separate products, since a branch of `gate` or `up` has to be added before the activation."""
    given = recorder.arguments(node)
    x, ids, shares = given["x"], given["ids"], given["shares"].reshape(-1, 1)

    def project(vectors: Value, name: str) -> Value:
        y = expert_linear(vectors, ids, given[name])
        if branch := branches.get(given[name].node):
            reduced = expert_linear(vectors, ids, recorder.recipe(_right(branch)))
            y = y + expert_linear(reduced, ids, recorder.recipe(_left(branch)))
            if branch.gains:
                y = y * embed(ids, recorder.recipe(_gains(branch)))
        return y + embed(ids, given[f"{name}_bias"]) if given[f"{name}_bias"] else y

    if given["weigh_input"]:
        x, shares = x.reshape(1, -1) * shares, shares * 0.0 + 1.0
    hidden = inlined(given["activation"], [project(x, name) for name in ("gate", "up") if given[name]])
    return ops.mix(shares, project(hidden, "down")).flatten()


def _left(branch: Branch, before: int = 0, after: int = 0) -> Recipe:
    """B, between so many columns of zeros."""

    def read(_: Source, start: int, stop: int) -> Tensor:
        return functional.pad(branch.factors(start, stop)[0], (before, after))

    shape = *branch.base.shape[:-1], before + branch.rank + after
    return Computed(f"{branch.base.name}_lora_b", shape, "dense", read)


def _right(branch: Branch) -> Recipe:
    *stack, _, inputs = branch.base.shape

    def read(_: Source, start: int, stop: int) -> Tensor:
        return branch.factors(start, stop)[1] if stack else branch.factors(0, 1)[1][start:stop]

    return Computed(f"{branch.base.name}_lora_a", (*stack, branch.rank, inputs), "dense", read)


def _transposed(factor: Recipe) -> Recipe:
    def read(source: Source, start: int, stop: int) -> Tensor:
        return factor.whole(source).T[start:stop]

    return Computed(factor.name, factor.shape[::-1], factor.role, read)


def _gains(branch: Branch) -> Recipe:
    def read(source: Source, start: int, stop: int) -> Tensor:
        assert branch.gains
        step = Original.of(branch.base).piece_rows()  # a gain comes from a whole row of the matrix
        return torch.cat([branch.gains(first, min(first + step, stop)) for first in range(start, stop, step)])

    return Computed(f"{branch.base.name}_dora", branch.base.shape[:-1], "exact", read)
