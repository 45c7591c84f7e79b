"""Cohere 2 (Command R7B and Command A): attention and feed-forward side by side, on one layer-normed input."""

from dataclasses import replace

from archc.blocks import Additive
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.parts import GLOBAL, LOCAL, activation, attention_bias, every, gqa, mlp, model
from archc.checkpoints.families.rotary import rotary

# Settings of Cohere's own code, with the only values that transformers builds.
FIXED = {
    "use_parallel_block": True,
    "use_gated_activation": True,
    "use_qk_norm": False,
    "position_embedding_type": "rope_gptj",
    "rotary_pct": 1,
    "order_of_interleaved_layers": "local_attn_first",
}


def cohere2(c: Keys) -> Model:
    c.expect_each(FIXED)
    c.expect("use_embedding_sharing", c.flag("tie_word_embeddings"))
    c.ignore("use_parallel_embedding")  # how training divided the table among devices
    full, period = gqa(c, **attention_bias(c)), c.count("sliding_window_pattern", default=4)
    c.expect("layer_switch", period)
    local = replace(full, label="local", window=c.count("sliding_window"), rope=rotary(c).full(pairs="adjacent"))
    mixers = c.per_layer("layer_types", {LOCAL: local, GLOBAL: full}) or every(c, period, full, local)
    return model(
        c,
        mixers,
        [mlp(c, activation(c))] * c.depth,
        residual=Additive(norm="layer", parallel=True),
        norm_eps=c.number("layer_norm_eps", default=1e-5),
        logit_gain=c.number("logit_scale", default=0.0625),
    )


DEFAULTS = defaults(256000, 8192, 40, 64, None, 8192, intermediate_size=22528, sliding_window=4096) | {
    "tie_word_embeddings": True
}

FAMILIES = [Family(("cohere2",), cohere2, DEFAULTS)]
