"""A server for any chat template, whose model says what a test gives it, in the tokens of a BPE vocabulary."""

import json
import re
from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

import archc
from archc.bundle.manifest import Text
from archc.checkpoints.text.tiktoken import PATTERN
from archc.runtime.generation.choosing import HostChooser
from archc.runtime.text.tokenizer import Codec
from tests.building import ROOT
from tests.server.serving import in_thread
from tests.texts import CHOOSE, user

OWN_TEMPLATES = ROOT / "archc/checkpoints/text/templates"
VOCAB, TRAINED = 2048, 1600
ARCH = """model speaker {
  vocab = %d
  width = 8
  context = 8K
  stack 1 { ffn = mlp(width = 8) }
}"""
BAR = "\N{FULLWIDTH VERTICAL LINE}"
MARKER = re.compile(
    rf'<\|[\w"]+\|?>|<\w+\|>|<{BAR}[\w▁]+{BAR}>|{BAR}DSML{BAR}|\[/?[A-Z_]{{4,}}\]'
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value)>"
)
STOPS = ["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end_of_msg|>", "<|call|>", "<|return|>"]
STOPS += ["<|observation|>", "<|user|>", "<turn|>", "<|tool_response>", f"<{BAR}end▁of▁sentence{BAR}>", "</s>"]
UNWRITTEN = {"<|channel|>": ["<|constrain|>"], "<|eot_id|>": ["<|python_tag|>"]}  # by the templates of their families
SAMPLES = [
    '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo", "days": [1, 2], "on": true}}\n</tool_call>',
    "<function=f>\n<parameter=a>\nTrue\n</parameter>\n</function>\n [f(a='b', c=None), g()] call:f{a:[{b:1}],c:{}}",
    json.dumps({"a": [{"b": "c", "d": None}, {}], "e": {"f": ["g"]}}, separators=(",", ":")),
    json.dumps({"a": [{"b": "c", "d": False}, {}], "e": {"f": ["g"]}}, indent=2),
]


@cache
def trained(byte_level):
    """Its tokens run across the edges of values and tags, such as `"}}\n` and `>\n`, as those of real ones do."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=not byte_level))
    if byte_level:
        pieces = [pre_tokenizers.Split(Regex(PATTERN), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(pieces), decoders.ByteLevel()
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"▁?\w+|▁?[^\w▁]+|▁+"), "isolated")
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        options = {"special_tokens": [f"<0x{byte:02X}>" for byte in range(256)]}
    corpus = [path.read_text() for path in sorted(OWN_TEMPLATES.iterdir())] + SAMPLES * 20
    tokenizer.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=TRAINED, show_progress=False, **options))
    return json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []})


def codec_for(source):
    """As in released vocabularies, only some of the markers are flagged as special. Gemma's falls back on bytes."""
    tokenizer = Tokenizer.from_str(trained(byte_level="<turn|>" not in source))
    markers = {"<s>", "</s>", *MARKER.findall(source)}
    markers |= {token for sign, tokens in UNWRITTEN.items() if sign in markers for token in tokens}
    for marker in sorted(markers):
        special = "|" in marker or marker in ("<s>", *STOPS)
        tokenizer.add_tokens([AddedToken(marker, special=special, normalized=not special)])
    stop_ids = [tokenizer.token_to_id(stop) for stop in STOPS if stop in markers]
    return Codec(tokenizer, Text(source, {"bos_token": "<s>", "eos_token": "</s>"}, stop_ids))


@cache
def speaker(parent, vocab=VOCAB):
    """The smallest model that will do, since its logits are not used."""
    (folder := parent / "speaker").mkdir()
    (source := folder / "speaker.arch").write_text(ARCH % vocab)
    return archc.load(
        archc.build(source, folder / "out", target="onnx", size="full", max_context=8192, verify=False), threads=1
    )


class Family:
    def __init__(self, server, codec):
        self.server, self.codec, self.wanted, self.masked, self.prompt = server, codec, iter(()), [], []

    def choose(self, chooser, samplers, logits):
        scores = np.zeros_like(*logits)
        scores[id := next(self.wanted, self.codec.text.stop_ids[0])] = 100
        if (tokens := CHOOSE(chooser, samplers, [scores]))[0].id != id:
            self.masked.append(self.codec.decode([id]))
        return tokens

    def send(self, text, **request):
        """The response to a request that the model answers with `text`, and then a stop token."""
        self.wanted, self.masked = iter(self.codec.encode(text)), []
        request = {"messages": [user("Go on.")], "temperature": 0, "max_tokens": len(text) + 20} | request
        connection = self.server.send("/v1/chat/completions", request)
        response = connection.getresponse()
        result = response.status, response.read().decode()
        connection.close()
        return result

    def says(self, text, **request):
        """The message that a client gets, with its `finish_reason`."""
        status, body = self.send(text, **request)
        assert status == 200, body
        if not request.get("stream"):
            (choice,) = json.loads(body)["choices"]
            return choice["message"] | {"finish_reason": choice["finish_reason"]}
        message = {}
        for event in body.split("\n\n")[:-2]:
            (choice,) = json.loads(event.removeprefix("data: "))["choices"]
            message |= {key: message[key] + new if key in message else new for key, new in choice["delta"].items()}
        return message | {"finish_reason": choice["finish_reason"]}

    def prompt_for(self, messages, **request):
        self.says("", messages=messages, **request)
        return self.codec.decode(self.prompt)


@contextmanager
def serving(model, codec):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(model), "codec", codec)
        patch.setattr(model, "stop_ids", codec.text.stop_ids)
        patch.setattr(type(model), "has_tokenizer", True)
        with in_thread(model, rows=1, body_bytes=2**20) as server:
            family, new_job = Family(server, codec), model.new_job

            def noting(prompt, *others, **options):
                family.prompt = prompt.ids
                return new_job(prompt, *others, **options)

            patch.setattr(model, "new_job", noting)
            patch.setattr(HostChooser, "choose", lambda *given: family.choose(*given))
            yield family


def calls_in(message):
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return [(call["name"], json.loads(call["arguments"])) for call in calls]


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters} | more}
