"""CHECKPOINT OUT: a bfloat16 GGUF, by llama.cpp's converter, which must be on the path with its `gguf-py`.

The benchmarks feed token ids, so the file's vocabulary only numbers them. llama.cpp's server needs one.
"""

import json
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

import convert_hf_to_gguf
import gguf
import torch
from conversion import base, deepseek, qwen
from safetensors.torch import load_file

from benchmarks.convert.staging import Tensors, renamed, staged

# From the names that transformers saves to those of the released checkpoints.
RENAMES = {
    "deepseek_v4": {r"^model\.": "", "embed_tokens": "embed", r"hc_head\.hc": "hc_head", r"attn\.norm": "attn.kv_norm"},
    "kimi_linear": {r"block_sparse_moe(?=\.\w+_proj)": "mlp"},
    "minimax_m3_vl_text": {
        r"indexer\.": "index_",
        r"mlp\.gate\.(?=e_score)": "block_sparse_moe.",
        r"mlp(?=\.(gate|experts|shared_experts)\.)": "block_sparse_moe",
        r"(?<=experts\.)(\d+)\.gate_proj": r"\1.w1",
        r"(?<=experts\.)(\d+)\.down_proj": r"\1.w2",
        r"(?<=experts\.)(\d+)\.up_proj": r"\1.w3",
    },
}


def unfused(tensors: Tensors) -> Tensors:
    """One matrix for each expert, and gate apart from up."""
    for name in [name for name in tensors if name.endswith("_proj")]:
        stem, _, part = name.rpartition(".")
        tensors |= {f"{stem}.{expert}.{part}.weight": matrix for expert, matrix in enumerate(tensors.pop(name))}
    for name in [name for name in tensors if "gate_up" in name]:
        tensors[name.replace("gate_up", "gate")], tensors[name.replace("gate_up", "up")] = tensors.pop(name).chunk(2)
    return tensors


def write_metadata(model: Any, vocab_only: bool, original: Any = base.TextModel.prepare_metadata) -> None:
    with patch.object(model, "set_vocab", lambda: write_vocabulary(model.gguf_writer, model.hparams["vocab_size"])):
        original(model, vocab_only)


def write_vocabulary(writer: Any, size: int) -> None:
    """SentencePiece's control and ASCII tokens, and then numbers. The server would withhold any other byte."""
    kind, fixed = gguf.TokenType, ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(128))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*fixed, *(f"▁{id}" for id in range(len(fixed), size))])
    writer.add_token_types(
        [kind.UNKNOWN, *[kind.CONTROL] * 2, *[kind.BYTE] * 128, *[kind.NORMAL] * (size - len(fixed))]
    )
    writer.add_vocab_size(size)


def write_experts(model: Any, layer: int, part: str, kind: Any) -> list[str]:
    """Replaces the converter's step for DeepSeek-V4's experts, which takes only FP4."""
    names = [f"layers.{layer}.ffn.experts.{n}.{part}.weight" for n in range(model.hparams["n_routed_experts"])]
    stack = torch.stack([base.LazyTorchTensor.to_eager(model.model_tensors[name]()) for name in names])
    name = model.format_tensor_name(kind, layer)
    model.gguf_writer.add_tensor(name, stack.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
    return names


def convert(checkpoint: Path, out: str) -> None:
    config = json.loads((checkpoint / "config.json").read_text())
    family, tensors = config["model_type"], load_file(checkpoint / "model.safetensors")
    tensors = renamed(unfused(tensors) if family == "minimax_m3_vl_text" else tensors, RENAMES.get(family, {}))
    flags = ["--outtype=bf16", f"--outfile={out}", *(["--no-mtp"] if "mtp_num_hidden_layers" in config else [])]
    with (
        staged(config, tensors, config["vocab_size"]) as folder,
        patch.object(sys, "argv", ["convert", folder, *flags]),
        patch.object(base.TextModel, "prepare_metadata", write_metadata),
        patch.object(deepseek.DeepseekV4Model, "_write_mxfp4_expert_tensor", write_experts),
        patch.object(qwen.Qwen3_5TextModel, "_SHARED_INPUT_MERGES", ()),  # ik_llama.cpp reads the parts only
    ):
        convert_hf_to_gguf.main()


if __name__ == "__main__":
    convert(Path(sys.argv[1]), sys.argv[2])
