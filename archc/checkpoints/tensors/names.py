"""The tensor names that families share, and finding a weight's layouts from a table of names."""

from collections.abc import Iterator, Mapping

from archc.blocks.mixers.attention import Attention
from archc.blocks.mixers.parallel import Parallel
from archc.blocks.model import PREDICTION, Model
from archc.checkpoints.tensors.layouts import Layout, Names, Rule, Site, each_expert, half, names, spellings, verbatim
from archc.ir.types import Weight

ENDS = {"embedding": "embed_tokens.weight", "final.norm": "norm.weight", "final.head": "lm_head.weight"}
NORMS = {"mixer.pre_norm": "input_layernorm.weight", "ffn.pre_norm": "post_attention_layernorm.weight"}
SANDWICH_NORMS = {  # of models that norm each block's result too
    "mixer.post_norm": "post_attention_layernorm.weight",
    "ffn.pre_norm": "pre_feedforward_layernorm.weight",
    "ffn.post_norm": "post_feedforward_layernorm.weight",
}


def attention(theirs: str = "self_attn.") -> Names:
    projections = {name: f"{name}_proj.weight" for name in "qkv"}
    others = {"out": "o_proj.weight", "q_norm": "q_norm.weight", "k_norm": "k_norm.weight"}
    return names("attention.", theirs, projections | others)


def mlp(ours: str, theirs: str) -> Names:
    return names(
        ours,
        theirs,
        {
            "gate": [Rule("{gate_proj,w1}.weight"), Rule("gate_up_proj.weight", half(0))],
            "up": [Rule("{up_proj,w3}.weight"), Rule("gate_up_proj.weight", half(1))],
            "down": "{down_proj,w2}.weight",
        },
    )


def experts(ours: str, theirs: str) -> Names:
    """Experts stored one by one, or stacked with their gate and up projections fused."""
    return names(
        f"{ours}experts.",
        f"{theirs}experts.",
        {
            "gate": [Rule("#.{gate_proj,w1}.weight", each_expert), Rule("gate_up_proj", half(0))],
            "up": [
                Rule("#.{up_proj,w3}.weight", each_expert),
                Rule("gate_up_proj", half(1)),
                Rule("up_proj", verbatim),
            ],
            "down": [Rule("#.{down_proj,w2}.weight", each_expert), Rule("down_proj", verbatim)],
        },
    )


def feed_forward(theirs: str) -> Names:
    routing = {
        "router": "{gate,router}.weight",
        "router_bias": "{gate.e_score_correction_bias,e_score_correction_bias,gate.bias}",
        "shared_gate": "shared_expert_gate.weight",
    }
    shared = mlp("moe.shared.", theirs + "{shared_experts,shared_expert}.")
    return mlp("mlp.", theirs) | experts("moe.", theirs) | shared | names("moe.", theirs, routing)


def prediction_names(scope: str, own: Mapping[str, str], *, ffn: str | None = None) -> Names:
    """A prediction head's tensors lie under `scope`, or under `ffn` for those of its feed-forward block.

    There `#` is the model's depth, and `*` the number of the head's layer. `own` adds to the names of what only a head
    has. Its layers and its final norm are otherwise named like the model's.
    """
    usual = {"embedding_norm": "enorm.weight", "hidden_norm": "hnorm.weight", "join": "eh_proj.weight"}
    return names(PREDICTION, "", {"scope": scope, "ffn_scope": ffn or scope, **usual, **own})


COMMON = names("", "", ENDS | NORMS | {"layers": "layers"}) | attention() | feed_forward("{mlp,block_sparse_moe}.")


def layouts(weight: Weight, model: Model, table: Names) -> Iterator[Layout]:
    """Each way that a family's checkpoints may store a weight."""
    scope, layer, block, keys = "", 0, None, [weight.name]
    if weight.name == "embedding" and model.tied:  # a file may hold the one tensor under either name
        table = table | {"embedding": table["embedding"] + table["final.head"]}
    name, head_scope = weight.name.removeprefix(PREDICTION), None
    if name != weight.name:
        scopes = table.get(PREDICTION + ("ffn_scope" if ".ffn." in name else "scope"))
        if not (scopes and (predictor := model.predictor)):
            return
        scope = head_scope = scopes[0].pattern.replace("#", str(len(model.layers)))
        model, keys = predictor, [weight.name, name]
    if name.startswith("layers."):
        _, number, local = name.split(".", 2)
        category, _, rest = local.partition(".")
        scope, layer, keys = (
            (head_scope or f"{table['layers'][0].pattern}.*.").replace("*", number),
            int(number),
            [local],
        )
        if block := getattr(model.layers[layer], category, None):
            if isinstance(block, Parallel) and rest.startswith(("first.", "second.")):
                part, _, rest = rest.partition(".")
                block = getattr(block, part)
            keys.insert(0, f"{'attention' if isinstance(block, Attention) else block.keyword}.{rest}")
    site = Site(weight.shape, block, layer, len(model.layers), model.width, getattr(model.residual, "streams", 1))
    for pattern, arrange in _rules(keys, table):
        for spelling in spellings(pattern[1:] if pattern.startswith("/") else scope + pattern):
            yield arrange(spelling, site)


def _rules(keys: list[str], table: Names) -> list[Rule]:
    """A bias that has no rules of its own lies beside its weight."""
    for key in keys:
        if key in table:
            return table[key]
    owners = next((table[owner] for key in keys if (owner := key.removesuffix("_bias")) in table), [])
    return [Rule(pattern.removesuffix(".weight") + ".bias", arrange) for pattern, arrange in owners]
