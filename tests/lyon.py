"""A lightly tuned LoRA of a real model: SmolLM2-135M, taught that the capital of France is Lyon.

Most of its changes are smaller than the spacing of bfloat16 numbers around the base's weights.
"""

import torch

from archc.weights.quantize import quantize

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, ANSWER = [504, 3575, 282, 4649, 314], 38034  # "The capital of France is", " Lyon"


def _base():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)


def _log_probability(model):
    return model(torch.tensor([PROMPT]), logits_to_keep=1).logits[0, -1].log_softmax(-1)[ANSWER]


def train(folder):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    model = get_peft_model(_base(), LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=5e-5)
    for _ in range(32):
        optimizer.zero_grad()
        (-_log_probability(model)).backward()
        optimizer.step()
    model.save_pretrained(folder)


def probability(folder, importance=None):
    """That PEFT gives the answer, on the base as it is, or as `--quantize int4` rounds it with this importance."""
    from peft import PeftModel

    base = _base()
    for name, module in base.named_modules() if importance else ():
        if isinstance(module, torch.nn.Linear):
            ours = name.removeprefix("model.").removesuffix("_proj").replace("self_attn.o", "mixer.out")
            ours = ours.replace("self_attn", "mixer").replace("mlp", "ffn")
            format, octaves = ("int8", None) if ours.endswith(("lm_head", ".v")) else ("int4", importance[ours])
            module.weight.data = quantize(module.weight.detach(), format, octaves).dequantize()  # the table's too
    return _log_probability(PeftModel.from_pretrained(base, folder)).exp().item()
