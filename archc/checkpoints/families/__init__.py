"""The importers, a module for each maker or line of models. Each lists its `FAMILIES`."""

from archc.checkpoints.families import (
    deepseek,
    deepseek_v4,
    gemma,
    glm_next,
    hunyuan,
    jamba,
    kimi,
    ling,
    llama,
    llama4,
    minimax,
    nemotron,
    phi,
    qwen,
    qwen4,
)

_MODULES = (llama, llama4, qwen, deepseek, deepseek_v4, kimi, minimax, gemma, nemotron, jamba, phi)
_MODULES += (qwen4, glm_next, hunyuan, ling)
_ALL = [family for module in _MODULES for family in module.FAMILIES]

FAMILIES = {name: family for family in _ALL for name in family.model_types}
WRAPPERS = {name: family for family in _ALL for name in family.wrappers}
