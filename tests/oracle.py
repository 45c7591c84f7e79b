"""Checkpoints with random weights written by transformers, whose one-shot forward pass is the reference."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from archc.checkpoints.config.importer import import_config
from archc.checkpoints.reader import Checkpoint

DATA = Path(__file__).parent / "data"
TINY = sorted(path.stem for path in (DATA / "tiny").glob("*.json"))
NEXT = sorted(path.stem for path in (DATA / "next").glob("*.json"))
NEWEST = sorted(path.stem for path in (DATA / "newest").glob("*.json"))
GOLDEN = ("deepseek_v4", "gemma4", "glm_5_2", "kimi_k3", "llama4", "minimax_m3", "nemotron3", "qwen3_6")


def config_path(name):
    return DATA / ("next" if name in NEXT else "newest" if name in NEWEST else "tiny") / f"{name}.json"


def tiny(name, without=(), **changes):
    """A config of tests/data/tiny, next or newest, less some keys and with others changed."""
    config = json.loads(config_path(name).read_text()) | changes
    return {key: value for key, value in config.items() if key not in without}


def golden(request, name):
    """The folder of a golden checkpoint. Skips the test if it is not here."""
    return DATA / name if (DATA / name).is_dir() else request.getfixturevalue("shared") / "golden" / name


def write_config(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


def skip_unless_known(config):
    """Skip the test if transformers lacks this model. It may know a wrapper and not the text model inside."""
    known, text = pytest.importorskip("transformers").CONFIG_MAPPING, config.get("text_config") or {}
    inner = [text["model_type"]] if config["model_type"] == "mistral3" and "model_type" in text else []
    for model_type in (config["model_type"], *inner):
        if model_type not in known:
            pytest.skip(f"this version of transformers has no {model_type}")


def write_checkpoint(folder, config, seed=0, **saving):
    """Save a model with every parameter and stored buffer random, and return it.

    `config` is a dict or the name of a tiny one. `config.json` is as transformers respells it.
    """
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    config = tiny(config) if isinstance(config, str) else json.loads(json.dumps(config))  # transformers edits it
    skip_unless_known(config)
    auto = AutoModelForImageTextToText if config.keys() & {"text_config", "vision_config"} else AutoModelForCausalLM
    model = auto.from_config(AutoConfig.for_model(**config), attn_implementation="eager")
    randomize(model, seed).save_pretrained(folder, **saving)
    return model


def randomize(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith(("slope_rate", "_decay")):  # Lightning attention's tables follow from the architecture
            continue
        if name.endswith("tid2eid"):
            order = torch.rand(len(tensor), model.config.n_routed_experts, generator=generator).argsort()
            tensor.copy_(order[:, : tensor.shape[1]])
        elif not tensor.is_floating_point():  # the constants of a hash
            continue
        elif name.endswith(("forget_gate.A_log", "forget_gate.dt_bias")):
            # A bounded decay has a long memory only if its input is well below 0. With a short one, the output's norm
            # magnifies rounding until transformers' chunked and recurrent forms differ by more than the tolerance.
            tensor.copy_(noise * 0.3 if name.endswith("A_log") else noise * 1.5 - 3)
        elif name.endswith("A_log"):
            tensor.copy_(noise - 2)  # a long memory
        elif name.endswith("q_norm.weight") and model.config.model_type.startswith("gemma4"):
            tensor.copy_(noise * 0.05 + 0.25)  # its scores are unscaled, and a sharp softmax magnifies rounding
        elif tensor.ndim > 1:
            tensor.copy_(noise * tensor.shape[-1] ** -0.5)
        else:
            tensor.copy_(noise * 0.2 + float((tensor == 1).all()))
    if model.config.model_type == "glm_moe_dsa":  # the released model's epsilon, where transformers has DeepSeek's
        for name, module in model.named_modules():
            if name.endswith("_a_layernorm"):
                module.variance_epsilon = model.config.rms_norm_eps
    return model.eval()


def reference_logits(model, ids, **inputs):
    with torch.no_grad():
        return model(torch.from_numpy(np.asarray(ids)), use_cache=False, **inputs).logits.numpy()


def opened(folder):
    """A checkpoint's model and its weights."""
    model = import_config(folder / "config.json").model
    return model, Checkpoint(folder, model)
