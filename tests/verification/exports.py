"""Small graphs of transformers' Llama, traced with each tool's interface, and faults to plant in them."""

from copy import deepcopy

import onnx
import pytest
import torch

from tests.oracle import tiny, write_checkpoint

LAYERS = 3
NAMES = [(layer, kind) for layer in range(LAYERS) for kind in ("key", "value")]
USUAL = ("past_key_values.{}.{}", "present.{}.{}")
TRACER_WARNINGS = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)


def write_llama(folder, **changes):
    config = tiny("llama3", without=["rope_scaling"], num_hidden_layers=LAYERS, max_position_embeddings=64)
    return folder, write_checkpoint(folder, config | changes)


class Traceable(torch.nn.Module):
    """`fault` is in the layer `at`, or in all of them."""

    def __init__(self, model, inputs, fault, at, last_only):
        super().__init__()
        self.model, self.inputs, self.fault, self.at, self.last_only = model, inputs, fault, at, last_only

    def forward(self, *arguments):
        given, past = dict(zip(self.inputs, arguments, strict=False)), arguments[len(self.inputs) :]
        body, present = self.model.model, []
        x = given["inputs_embeds"] if "inputs_embeds" in given else body.embed_tokens(given["input_ids"])
        before = past[0].shape[2] if past else 0
        places = torch.arange(before + x.shape[1])[None]
        for index, layer in enumerate(body.layers):
            fault = self.fault if self.at in (None, index) else None
            positions = self.positions(given.get("position_ids", places[:, before:]), places[:, before:], fault)
            visible = self.visible(places, places[:, before:], given.get("attention_mask"), fault)
            x = layer(
                x,
                past_key_values=Cache(past, present, fault) if past else None,
                attention_mask=(1 - visible.float()) * -1e9,
                position_embeddings=body.rotary_emb(x, positions),
            )
        return self.model.lm_head(body.norm(x[:, -1:] if self.last_only else x)), *present

    def positions(self, positions, places, fault):
        match fault:
            case "ignores the positions" | "ignores both":
                return places + 0 * positions  # which keeps the input in the graph
            case "positions that start again at each call":
                return positions - positions[:, :1]
            case "a table too short":
                return torch.arange(50)[positions]
            case "positions that stop at 511":
                return positions.clamp(max=511)
        return positions

    def visible(self, keys, queries, mask, fault):
        keys, queries = keys[:, None, None], queries[:, None, :, None]
        visible = keys <= queries + int(fault == "sees the next token")
        window = getattr(self.model.config, "sliding_window", None)
        if window := {"a window that the model lacks": 40, "no window": None}.get(fault, window):
            visible = visible & (keys > queries - window - int(fault == "a window one too long"))
        if mask is None:
            return visible
        return visible & (mask[:, None, None] >= (0 if fault in ("ignores the mask", "ignores both") else 1))


class Cache:
    def __init__(self, past, present, fault):
        self.past, self.present, self.fault = past, present, fault

    def update(self, keys, values, layer, *args, **kwargs):
        old = self.past[2 * layer : 2 * layer + 2]
        if self.fault == "reads the first row's cache":
            old = [entries[:1].expand_as(entries) for entries in old]
        whole = [torch.cat(pair, 2) for pair in zip(old, (keys, values), strict=True)]
        if self.fault == "a stale cache":
            self.present += [whole[0], torch.cat([old[1], values * 0], 2)]
        elif self.fault == "a cache that does not grow":
            self.present += [whole[0], old[1] * 1]
        else:
            self.present += whole
        return whole


def changed(model, fault, at):
    """A copy with the fault, if it is one of weights or settings."""
    model = deepcopy(model).requires_grad_(False)
    layer = model.model.layers[at or 0]
    match fault:
        case "a scaled matrix":
            layer.mlp.down_proj.weight *= 1.05
        case "a transposed matrix":
            layer.self_attn.o_proj.weight.copy_(layer.self_attn.o_proj.weight.T.clone())
        case "a transposed query matrix":
            layer.self_attn.q_proj.weight.copy_(layer.self_attn.q_proj.weight.T.clone())
        case "the mixer's epsilon":
            layer.input_layernorm.variance_epsilon = 0.01
        case "the feed-forward's epsilon":
            layer.post_attention_layernorm.variance_epsilon = 0.01
        case "the last epsilon":
            model.model.norm.variance_epsilon = 0.01
        case "another activation":
            layer.mlp.act_fn = torch.nn.GELU()
        case "a scaled embedding":
            model.model.embed_tokens.weight *= 1.02
    return model


def export(
    path,
    model,
    fault=None,
    at=None,
    *,
    inputs=("input_ids", "position_ids", "attention_mask"),
    names=USUAL,
    last_only=False,
    tokens=3,
    dynamo=False,
):
    """`names` are those of the cache, if it has one. With `tokens=1` the graph takes no other number."""
    old, new = ([pattern.format(*name) for name in NAMES] for pattern in names) if names else ([], [])
    model, before = changed(model, fault, at), 4 * bool(names)
    past = torch.zeros(2, model.config.num_key_value_heads, before, model.model.layers[0].self_attn.head_dim)
    ids = torch.arange(before, before + tokens).repeat(2, 1)
    samples = {"input_ids": ids, "position_ids": ids.clone(), "inputs_embeds": model.model.embed_tokens(ids)}
    samples["attention_mask"] = torch.ones(2, before + tokens, dtype=torch.int64)
    axes = {name: {0: "batch", 1: "tokens"} if tokens > 1 else {0: "batch"} for name in inputs}
    axes |= {name: {0: "batch", 1: "total"} for name in inputs if name == "attention_mask"}
    axes |= {name: {0: "batch", 2: "past"} for name in old}
    open_axes = [dict.fromkeys(sizes, torch.export.Dim.DYNAMIC) for sizes in axes.values()]
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        Traceable(model, inputs, fault, at, last_only).eval(),
        (*(samples[name] for name in inputs), *(past.to(model.dtype, copy=True) for _ in old)),
        path,
        input_names=[*inputs, *old],
        output_names=["logits", *new],
        dynamo=dynamo,
        **{"dynamic_shapes": (tuple(open_axes),)} if dynamo else {"dynamic_axes": axes},
    )
    if last_only:
        graph = onnx.load(path)
        graph.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 1
        onnx.save(graph, path)
    return path


def quantized(path, steps=31):
    """Round each matrix of the graph to integers, which it multiplies back."""
    model = onnx.load(path)
    for tensor in [tensor for tensor in model.graph.initializer if "MatMul" in tensor.name]:
        name, matrix = tensor.name, onnx.numpy_helper.to_array(tensor)
        scale = abs(matrix).max() / steps
        tensor.CopyFrom(onnx.numpy_helper.from_array((matrix / scale).round().astype("int8"), f"{name}.codes"))
        model.graph.initializer.append(onnx.numpy_helper.from_array(scale, f"{name}.scale"))
        model.graph.node.insert(0, onnx.helper.make_node("DequantizeLinear", [tensor.name, f"{name}.scale"], [name]))
    onnx.save(model, path)
    return path


def place(mismatch):
    return mismatch.layer, *(block.name for block in mismatch.blocks)
