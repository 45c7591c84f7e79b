"""Keep a matrix packed although the inputs that share a scale are scattered, as GPTQ's `desc_act` leaves them."""

from typing import Any

import torch
from torch import Tensor, fx

from archc.graph.lower import GraphRecorder
from archc.ir.value import Value
from archc.passes.context import Context
from archc.plugins.experts import expert_linear
from archc.plugins.linear import linear, reorder
from archc.weights.recipes import AsStored, Computed


def sort_groups(graph: fx.Graph, context: Context) -> None:
    """linear(x, W) -> linear(reorder(x, order), W[:, order]), where `order` sorts W's inputs by group.

    Projections of one value in one order share the gather, so they can still be merged. Each expert has an order of its
    own, so `experts` takes the orders as operands.
    """
    recorder = GraphRecorder(graph)
    gathers: dict[tuple[fx.Node, bytes], Value] = {}
    for weight in graph.find_nodes(op="get_attr"):
        recipe = weight.meta["recipe"]
        if not isinstance(recipe, AsStored) or (order := context.source.order(recipe.weight)) is None:
            continue
        weight.meta["recipe"] = AsStored(recipe.name, recipe.shape, recipe.role, recipe.weight, by_group=True)
        user: Any
        for user in list(weight.users):
            with recorder.before(user):
                if user.target is linear:
                    key = user.kwargs["x"], order.numpy().tobytes()
                    if key not in gathers:
                        gathers[key] = reorder(recorder.value(user.kwargs["x"]), _declared(recorder, recipe))
                    user.update_kwarg("x", gathers[key].node)
                elif user.target is expert_linear:
                    user.update_kwarg("order", _declared(recorder, recipe).node)
                elif weight is not user.kwargs["gate"]:  # which `choose_storage` keeps packed only in the order of `up`
                    argument = "order" if weight is user.kwargs["up"] else "hidden_order"
                    user.update_kwarg(argument, _declared(recorder, recipe).node)


def _declared(recorder: GraphRecorder, recipe: AsStored) -> Value:
    def order(source: Any, start: int, stop: int) -> Tensor:
        return source.order(recipe.weight)[start:stop].to(torch.int32)

    value = recorder.recipe(Computed(f"{recipe.name}.order", (*recipe.shape[:-2], recipe.shape[-1]), "ids", order))
    value.node.meta["storage"] = "int32"
    return value
