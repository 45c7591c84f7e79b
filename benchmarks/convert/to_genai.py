"""CHECKPOINT OUT PRECISION: a model for ONNX Runtime GenAI, by its own builder."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from benchmarks.convert.staging import renamed, staged

# The builder takes these text models only inside their multimodal wrappers.
WRAPPERS: dict[str, dict[str, Any]] = {
    "qwen3_5_moe_text": {
        "model_type": "qwen3_5_moe",
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "vision_config": {"depth": 0},
    },
    "gemma4_text": {"model_type": "gemma4_unified", "architectures": ["Gemma4UnifiedForConditionalGeneration"]},
}


def convert(checkpoint: Path, out: str, precision: str) -> None:
    config = json.loads((checkpoint / "config.json").read_text())
    vocab, tensors = config["vocab_size"], load_file(checkpoint / "model.safetensors")
    if wrapper := WRAPPERS.get(config["model_type"]):
        config = wrapper | {"text_config": config, "tie_word_embeddings": config["tie_word_embeddings"]}
        tensors = renamed(tensors, {r"^model\.(language_model\.)?": "model.language_model."})
    with staged(config, tensors, vocab) as folder:
        # Without an end of its own, Qwen's tokenizer adds one past the vocabulary, which GenAI refuses.
        settings = Path(folder, "tokenizer_config.json")
        settings.write_text(json.dumps(json.loads(settings.read_text()) | {"eos_token": "2"}))
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", folder, "-c", f"{folder}/cache"]
        options = ["hf_token=false", "hf_remote=false", "exclude_embeds=false", "prune_lm_head=true"]
        subprocess.run([*builder, "-o", out, "-p", precision, "-e", "cpu", "--extra_options", *options], check=True)


if __name__ == "__main__":
    convert(Path(sys.argv[1]), *sys.argv[2:])
