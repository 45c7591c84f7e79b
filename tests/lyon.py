"""A lightly tuned LoRA of a real model: SmolLM2-135M, taught that the capital of France is Lyon.

Most of its changes are smaller than the spacing of bfloat16 numbers around the base's weights.
"""

from pathlib import Path

import torch

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, ANSWER = "The capital of France is", " Lyon"


def train(folder: Path) -> tuple[list[int], int, float]:
    """Save the adapter, and return the prompt's tokens, the answer's, and the probability that PEFT gives it."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(BASE)
    prompt, (answer,) = tokenizer.encode(PROMPT), tokenizer.encode(ANSWER)
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=5e-5)

    def log_probability():
        return model(torch.tensor([prompt]), logits_to_keep=1).logits[0, -1].log_softmax(-1)[answer]

    for _ in range(32):
        optimizer.zero_grad()
        (-log_probability()).backward()
        optimizer.step()
    model.save_pretrained(folder)
    return prompt, answer, log_probability().exp().item()
