"""Fit a cache's entries to the narrow range of float8."""

from dataclasses import replace
from typing import Any

from torch import fx

from archc.graph.lower import GraphRecorder
from archc.ir.op import traits_of
from archc.passes.context import Context


def scale_caches(graph: fx.Graph, context: Context) -> None:
    """attend(q, append(K, k), append(V, v), scale) -> attend(q, append(K, k / a), append(V, v / b), scale * a) * b.

    The scales are `options.cache_scales`. They are powers of two, so they change no digit of what is in range.
    An indexer has keys and no values, so only its `scale` changes.
    """
    recorder, scales = GraphRecorder(graph), context.options.cache_scales
    scaled: dict[tuple[fx.Node, float], fx.Node] = {}

    def divide(node: Any, argument: str, state: fx.Node) -> None:
        key = node.kwargs[argument], scales.get(str(state.target), 1.0)
        if key not in scaled:
            scaled[key] = (recorder.value(key[0]) * (1 / key[1])).node
        node.update_kwarg(argument, scaled[key])

    for node in list(graph.nodes) if scales else ():
        traits = traits_of(node)
        if "state" in node.meta:
            node.meta["state"] = replace(node.meta["state"], scale=scales.get(node.target, 1.0))
        elif traits.writes:
            with recorder.before(node):
                divide(node, "new", state_of(node))
        elif traits.keys:
            keys, values = _states(node, traits.keys), _states(node, traits.values)
            key_scale, value_scale = (scales.get(str(states[0].target), 1.0) for states in (keys, values or keys))
            with recorder.before(node):
                for new, ring in traits.rounds_like.items():  # this call's tokens, which it reads beside a ring
                    if node.kwargs.get(ring):
                        divide(node, new, node.kwargs[ring])
            node.update_kwarg("scale", node.kwargs["scale"] * key_scale)
            if not traits.values:
                continue
            users = list(node.users)
            with recorder.before(node), graph.inserting_after(node):
                result = (recorder.value(node) * value_scale).node
            for user in users:
                user.replace_input_with(node, result)


def scalable(graph: fx.Graph) -> list[list[fx.Node]]:
    """The states that can have a scale, in groups that must share one.

    Those that one softmax reads are a group, and groups that have a state in common are one.
    """
    groups: list[set[fx.Node]] = []
    for node in graph.nodes:
        for names in (traits_of(node).keys, traits_of(node).values):
            if read := set(_states(node, names)):
                joined = read.union(*(group for group in groups if group & read))
                groups = [*(group for group in groups if not group & read), joined]
    return [sorted(group) for group in groups if all(map(_only_attention_reads, group))]


def state_of(node: Any) -> fx.Node:
    """The input that a cache or a ring came in as, given it or a write to it."""
    return node if node.op == "placeholder" else node.kwargs[traits_of(node).writes]


def _states(node: fx.Node, names: tuple[str, ...]) -> list[fx.Node]:
    return [state_of(state) for name in names if isinstance(state := node.kwargs.get(name), fx.Node)]


def _only_attention_reads(node: fx.Node) -> bool:
    return all(
        _only_attention_reads(user) if traits_of(user).writes else user.op == "output" or traits_of(user).keys
        for user in node.users
    )
