"""CONFIG OUT: a bfloat16 checkpoint with seeded random weights. A hub id in place of CONFIG is downloaded."""

import shutil
import sys
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM


def randomise(config: Path, out: Path) -> None:
    """Matrices keep activations at unit scale; at the usual 0.02, routers and indexers would all choose alike."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(config), dtype=torch.bfloat16)
    for weight in model.state_dict().values():
        if weight.ndim > 1 and weight.is_floating_point():
            weight[:] = torch.randn(weight.shape) * weight.size(-1) ** -0.5
        elif weight.ndim > 1:  # a table from token to its distinct experts
            tokens, active = weight.shape
            weight[:] = torch.rand(tokens, model.config.n_routed_experts).argsort()[:, :active]
    model.save_pretrained(out)
    shutil.copyfile(config, out / "config.json")  # as released, not as transformers rewrites it


if __name__ == "__main__":
    source, out = sys.argv[1:]
    if source.endswith(".json"):
        randomise(Path(source), Path(out))
    else:
        snapshot_download(source, local_dir=out, allow_patterns=["*config.json", "tokenizer.json", "*.safetensors"])
