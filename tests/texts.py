"""Tokenizers and conversations for tests of text."""

import json

import numpy as np
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import archc
from archc.runtime.generation.choosing import HostChooser
from archc.runtime.generation.job import Job
from tests.building import tiny, tiny_source

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: "
    "{% generation %}{{ m.content }}{%- endgeneration %}{{ eos_token }}{% endfor %}bot:"
)
START, END = 256, 257
CHOOSE, EXTEND = HostChooser.choose, Job.extend

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
            "required": ["city"],
        },
    },
}


def user(content):
    return {"role": "user", "content": content}


def call(id, **arguments):
    return {"id": id, "type": "function", "function": {"name": "weather", "arguments": arguments}}


def byte_tokenizer():
    """Has a token for each byte, and then <s> and </s>."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


def write(folder, **files):
    """JSON files, named by the keywords."""
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def chatting(folder, **flags):
    """The bundle of a tiny hybrid that has a tokenizer and a chat template."""
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": TEMPLATE}
    settings["added_tokens_decoder"] = {"258": {"content": "<channel|>", "special": True}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    write(folder, generation_config={"eos_token_id": [259], "top_k": 40})
    save_file(archc.module(tiny_source(folder)).state_dict(), folder / "model.safetensors")
    return tiny(folder, weights=folder / "model.safetensors", **flags)


def script(monkeypatch, tokens):
    """Make every model want these tokens. Returns a list that gets the job of each."""
    wanted, jobs = iter(tokens), []

    def choose(chooser, samplers, logits):
        return CHOOSE(chooser, samplers, [100 * np.eye(len(row), dtype=np.float32)[next(wanted)] for row in logits])

    monkeypatch.setattr(HostChooser, "choose", choose)
    monkeypatch.setattr(Job, "extend", lambda job, token: jobs.append(job) or EXTEND(job, token))
    return jobs
