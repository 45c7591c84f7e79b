"""GPT-2: learned positions, LayerNorm, and matrices that are stored with their inputs first."""

from dataclasses import replace
from functools import partial

from archc.blocks import Additive, Mha, Mlp
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.parts import UNGATED, UNGATED_GELU, model
from archc.checkpoints.tensors.layouts import Rule, columns, names, parts, transposed

SPELLINGS = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
}


def gpt2(c: Keys) -> Model:
    c.aliases = SPELLINGS
    c.ignore("n_ctx", "reorder_and_upcast_attn", "summary_*")  # an old mask's size, a precision, and a classifier
    width, heads = c.count("hidden_size"), c.count("num_attention_heads")
    if width % heads:
        raise c.error("n_head", f"must divide `n_embd` ({width})")
    scale = None if c.flag("scale_attn_weights", default=True) else 1.0
    attention = Mha(label="global", heads=heads, head_dim=width // heads, scale=scale, qkv_bias=True, out_bias=True)
    mixers = [attention] * c.depth
    if c.flag("scale_attn_by_inverse_layer_idx"):
        scale = scale or attention.head_dim**-0.5
        mixers = [replace(attention, scale=scale / number) for number in range(1, c.depth + 1)]
    activation = c.choice("activation_function", UNGATED_GELU | UNGATED, "gelu_new")
    dense = Mlp(label="dense", width=c.count_or_none("n_inner") or 4 * width, activation=activation, bias=True)
    residual, eps = Additive(norm="layer", norm_bias=True), c.number("layer_norm_epsilon", default=1e-5)
    return model(c, mixers, [dense] * c.depth, residual=residual, norm_eps=eps, learned_positions=True)


def _projection(ours: str, theirs: str) -> dict[str, Rule]:
    return {ours: Rule(f"{theirs}.weight", transposed()), f"{ours}_bias": Rule(f"{theirs}.bias")}


def _joined(letter: str) -> dict[str, Rule]:
    """One matrix makes the queries, keys and values."""
    which = "qkv".index(letter)
    return {
        letter: Rule("c_attn.weight", transposed(partial(columns, which=which, among=3))),
        f"{letter}_bias": Rule("c_attn.bias", parts(which, of=lambda mixer: [mixer.heads * mixer.head_dim] * 3)),
    }


NAMES = {
    **names("", "", {"layers": "h", "embedding": "wte.weight", "positions": "wpe.weight", "final.norm": "ln_f.weight"}),
    **names("", "", {"mixer.pre_norm": "ln_1.weight", "ffn.pre_norm": "ln_2.weight"}),
    **names("attention.", "attn.", _joined("q") | _joined("k") | _joined("v") | _projection("out", "c_proj")),
    **names("mlp.", "mlp.", _projection("up", "c_fc") | _projection("down", "c_proj")),
}

FAMILIES = [Family(("gpt2",), gpt2, defaults(50257, 768, 12, 12, None, 1024, tie_word_embeddings=True), NAMES)]
