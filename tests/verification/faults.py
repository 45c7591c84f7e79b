"""Faults that compilers and kernels really have, as edits to the graph on its way to a backend.

Each is planted in layer 1 of a model whose other layers are sound.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pytest
import torch
from safetensors.torch import save_file

import archc
from archc import blocks as b
from archc import grammar, passes
from archc.blocks.model import Layer, Model
from archc.graph.lower import GraphRecorder, results
from archc.ir import ops
from archc.ir.signature import NEXT
from archc.plugins.tokenwise import positions
from archc.weights.recipes import Computed

LAYER = 1


@dataclass(frozen=True)
class Sizes:
    context: int
    head: int
    window: int
    chunk: int
    top: int  # tokens
    block: int
    blocks: int
    latent: int  # the head of compressed attention, and its window
    latent_window: int


MINIATURE = Sizes(context=80, head=32, window=24, chunk=32, top=16, block=8, blocks=4, latent=32, latent_window=24)
# Gemma 4's window, Llama 4's chunk, GLM's and MiniMax-M3's top-k, and DeepSeek-V4's head.
RELEASED = Sizes(
    32768, head=128, window=1024, chunk=8192, top=2048, block=128, blocks=16, latent=512, latent_window=128
)
MLP = b.Mlp(width=96)


def layers(n):
    heads = {"heads": 4, "kv_heads": 2, "head_dim": n.head, "rope": b.Rope()}
    ranks = {"q_rank": 48, "out_groups": 2, "out_rank": 48}
    return {
        "full": Layer(b.Gqa(**heads), MLP),
        "window": Layer(b.Gqa(**heads, window=n.window, sinks=True), MLP),
        "chunk": Layer(b.Gqa(**heads, chunk=n.chunk), MLP),
        "dsa": Layer(b.Gqa(**heads, index=b.Dsa(heads=16, head_dim=n.head, top=n.top)), MLP),
        "msa": Layer(b.Gqa(**heads, index=b.Msa(head_dim=n.head, block=n.block, top=n.blocks)), MLP),
        "csa": Layer(
            b.Compressed(heads=4, head_dim=n.latent, window=n.latent_window, rate=4, overlap=True, **ranks), MLP
        ),
        "gdn": Layer(b.GatedDeltaNet(key_heads=2, value_heads=4, head_dim=n.head), MLP),
        "parallel": Layer(b.Parallel(first=b.Gqa(**heads, branch_gain=0.01), second=b.Gqa(**heads)), MLP),
        "moe": Layer(
            None, b.Moe(experts=16, active=3, width=64, score="sigmoid", router_bias=True, groups=4, top_groups=2)
        ),
        "biased": Layer(None, b.Moe(experts=64, active=8, width=32, score="sigmoid", router_bias=True)),
        "hashed": Layer(None, b.Moe(experts=8, active=3, width=64, hashed=True)),
    }


@dataclass(frozen=True)
class Fault:
    layer: str  # a key of `layers`
    edit: Callable[[Any], None]
    check: str = "residual"  # that must be the first to fail
    position: int | None = None  # the first that can differ in a miniature, where that is known
    trained: Callable[[dict], Any] | None = None  # gives the seeded weights what training gave a released model's


def nodes(graph, op):
    return [node for node in graph.nodes if str(node.target) == op and node.meta["place"].layer == LAYER]


def argument(op, name, change):
    """Replace an argument of the layer's nodes by `change(the node's arguments)`."""

    def edit(graph):
        recorder = GraphRecorder(graph)
        for node in nodes(graph, op):
            with recorder.before(node):
                value = change(recorder.arguments(node))
            node.update_kwarg(name, getattr(value, "node", value))

    return edit


def weight(name, change, scope=f"layers.{LAYER}."):
    def edit(graph):
        (node,) = graph.find_nodes(op="get_attr", target=scope + name)
        old = node.meta["recipe"]
        node.meta["recipe"] = Computed(old.name, old.shape, old.role, lambda s, a, z: change(old.whole(s))[a:z])

    return edit


def stale(state):
    """The state is read but never written."""

    def edit(graph):
        node = results(graph)[f"layers.{LAYER}.mixer.{state}{NEXT}"]
        recorder = GraphRecorder(graph)
        with recorder.before(node):
            node.update_kwarg("new", (recorder.value(node.kwargs["new"]) * 0.0).node)

    return edit


def adjacent_pairs(graph):
    argument("rotate", "stride", lambda _: 2)(graph)
    argument("rotate", "gap", lambda _: 1)(graph)


def padding_in_state(graph):
    """The recurrence takes every row to be as long as the longest."""
    (node,) = nodes(graph, "recur")
    recorder = GraphRecorder(graph)
    with recorder.before(node):
        lengths = recorder.value(node.kwargs["lengths"])
        padded = recorder.call(ops.binary, {"x": lengths, "y": 1000, "fn": "max"}, lengths.type)
    node.update_kwarg("lengths", padded.node)


def late(graph):
    """Attention gives nothing from nine tenths of the context on."""
    (node,) = nodes(graph, "attend")
    recorder, users = GraphRecorder(graph), list(node.users)
    inputs = {it.target: recorder.value(it) for it in graph.find_nodes(op="placeholder")}
    context = node.kwargs["keys"].meta["type"].shape[1]
    with recorder.before(node.next):
        over = positions(inputs["input_ids"], inputs["past"], step=context * 9 // 10).reshape(1, 1).apply("float")
        faded = recorder.value(node) * (-over + 1.0)
    for user in users:
        user.replace_input_with(node, faded.node)


def shared_offset(offset):
    """GLM's routers have biases near 7 and 34."""
    return lambda weights: weights[f"layers.{LAYER}.ffn.router_bias"].add_(offset)


def massive_channel(weights):
    """As large as SmolLM2's, beside blocks that add about 1 to each channel."""
    weights["embedding"][:, 5] = 3e4


NO_ROUTER_BIAS = weight("ffn.router_bias", torch.zeros_like)
FIRST_EXPERTS = argument("choose", "scores", lambda a: a["scores"] * 0.0)
FAULTS = {
    "zeroed attention": Fault("full", weight("mixer.out", torch.zeros_like), position=0),
    "zeroed feed-forward": Fault("full", weight("ffn.down", torch.zeros_like), position=0),
    "zeroed small part": Fault("parallel", weight("mixer.first.out", torch.zeros_like), "part", 0),
    "attention that stops at 90% of the context": Fault("full", late, position=72),
    "window one too short": Fault("window", argument("attend", "window", lambda a: a["window"] - 1), position=23),
    "wrong RoPE pairing": Fault("window", adjacent_pairs, position=1),
    "RoPE turned backwards": Fault("window", argument("rotate", "inverse", lambda _: True), position=1),
    "dropped sink": Fault("window", argument("attend", "sinks", lambda _: None), position=0),
    "scores scaled by half": Fault("window", argument("attend", "scale", lambda a: a["scale"] / 2)),
    "key heads in the wrong order": Fault("window", weight("mixer.k", lambda w: w.roll(len(w) // 2, 0))),
    "norm weight ignored": Fault("window", weight("ffn.pre_norm", torch.ones_like), position=0),
    "sliding window in place of chunks": Fault("chunk", argument("attend", "chunked", lambda _: False), position=32),
    "dense mask in place of top-k": Fault("dsa", argument("attend", "selection", lambda _: None), position=16),
    "index weights with the wrong sign": Fault("dsa", weight("mixer.index.weights", torch.neg), "selection", 16),
    "local block not forced": Fault("msa", argument("select", "local", lambda _: 0), "selection", 32),
    "stale compressor state": Fault("csa", stale("pool.tokens"), position=3),
    "compressor bias shifted": Fault("csa", weight("mixer.pool.bias", lambda w: w.roll(1, 0)), position=3),
    "padding that leaks into state": Fault("gdn", padding_in_state),
    "stale convolution state": Fault("gdn", stale("conv_inputs"), position=1),
    "convolution taps reversed": Fault("gdn", weight("mixer.conv", lambda w: w.flip(0)), position=0),
    "dropped decay": Fault("gdn", argument("recur", "decay", lambda _: None), position=1),
    "swapped experts": Fault("moe", weight("ffn.experts.down", lambda w: w[[1, 0, *range(2, 16)]])),
    "dropped router bias": Fault("moe", NO_ROUTER_BIAS, "groups"),
    "dropped router bias near 7": Fault("moe", NO_ROUTER_BIAS, "groups", trained=shared_offset(7)),
    "dropped router bias near 34": Fault("biased", NO_ROUTER_BIAS, "experts", trained=shared_offset(34)),
    "every token to the first experts": Fault("biased", FIRST_EXPERTS, "experts", 0, shared_offset(34)),
    "zeroed block beside a massive channel": Fault(
        "full", weight("ffn.down", torch.zeros_like), position=0, trained=massive_channel
    ),
    "expert groups ignored": Fault("moe", argument("choose", "among", lambda _: None), "experts"),
    "hash table off by one row": Fault("hashed", weight("ffn.table", lambda w: w.roll(1, 0)), "experts", 0),
}


def source(folder, layer, context=80):
    """A .arch file with `layer` between two small ones."""
    plain = Layer(None, replace(MLP, width=32))
    path = folder / "mutant.arch"
    model = Model(vocab=97, width=128, context=context, layers=(plain, layer, plain), label="mutant")
    path.write_text(grammar.render(model))
    return path


def build_with(edit, source, folder, **options):
    """A bundle that was compiled from a graph with this edit."""

    def plant(graph, _):
        edit(graph)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passes, "PASSES", (plant, *passes.PASSES))
        patch.setattr(passes, "check", lambda *_: None)  # one fault does arithmetic on `lengths`, which has no type
        defaults = {"target": "onnx", "verify": False, "cache_dtype": options.get("dtype")}  # as on the other targets
        return archc.build(source, folder / "bundle", **defaults | options)


def plant(fault, folder, sizes=MINIATURE, **options):
    arch = source(folder, layers(sizes)[fault.layer], sizes.context)
    if fault.trained:
        fault.trained(weights := archc.module(arch, size="full").state_dict())
        save_file(weights, options.setdefault("weights", folder / "weights.safetensors"))
    return build_with(fault.edit, arch, folder, size="full", **options)
