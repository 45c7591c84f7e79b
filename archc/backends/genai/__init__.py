"""`--genai`: the files with which ONNX Runtime GenAI opens a bundle of the `onnxruntime` or `onnx` target."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from archc.backends.genai import buffers, text
from archc.backends.genai.graph import MASK, rewritten
from archc.bundle.manifest import MANIFEST, Bundle
from archc.errors import ArchcError
from archc.ir.signature import IDS, LOGITS
from archc.options import Options
from archc.runtime.runners.onnx_format import MODEL_FILE

CONFIG_FILE, GRAPH_FILE = "genai_config.json", "genai.onnx"


def check_genai(options: Options, stages: int) -> None:
    """Refuse the options that GenAI cannot serve."""
    refused = {
        f"--target {options.target}": (options.target not in ("onnxruntime", "onnx"), "it runs ONNX graphs"),
        "--device cuda": (options.device == "cuda", "the graph is made for its CPU provider"),
        "--graph-only": (options.graph_only, "it needs the weights"),
        "--stages": (stages != 1, "it runs one graph"),
    }
    for flag, (given, reason) in refused.items():
        if given:
            raise ArchcError(f"--genai does not go with {flag}, since {reason}")


def add_genai_files(bundle: Bundle, note: Callable[[str], None]) -> None:
    """Add GenAI's files to a bundle that has just been written, and to its details what each buffer holds."""
    library, state = bundle.details.get("library"), bundle.signature.state
    held = buffers.assign(state, as_bytes=bool(library))
    tokens = text.write_settings(bundle, note)
    (bundle.path / GRAPH_FILE).write_bytes(rewritten(bundle.path / MODEL_FILE, state, held, tokens["pad_token_id"]))
    inputs, outputs = {"input_ids": IDS, "attention_mask": MASK}, {"logits": LOGITS}
    for kind in buffers.KINDS:
        inputs[f"past_{kind}_names"] = buffers.INPUT.format(kind)
        outputs[f"present_{kind}_names"] = buffers.OUTPUT.format(kind)
    decoder = {
        "filename": GRAPH_FILE,
        # Nodes of kernels plan their own memory.
        "session_options": {"custom_ops_library": library, "enable_mem_pattern": False} if library else {},
        "inputs": inputs,
        "outputs": outputs,
        "num_hidden_layers": sum(buffer.kind == buffers.KEY for buffer in held),
        "num_key_value_heads": held[0].shape[0],
        "head_size": held[0].shape[-1],
    }
    context, vocab = bundle.options.max_context, bundle.signature.vocab
    config: dict[str, Any] = {
        "model": {"type": "decoder", "vocab_size": vocab, "context_length": context, **tokens, "decoder": decoder},
        "search": {"max_length": context, "past_present_share_buffer": True, **text.sampling(bundle, note)},
    }
    (bundle.path / CONFIG_FILE).write_text(json.dumps(config, indent=1) + "\n")
    (bundle.path / MANIFEST).unlink()  # or the new one would list it
    holders = {buffer.input: buffer.holds for buffer in held}
    replace(bundle, details=bundle.details | {"genai": holders}).save(bundle.files)
