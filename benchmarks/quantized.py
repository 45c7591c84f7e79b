"""The size and decoding speed of 4-bit checkpoints' bundles, beside `--quantize int4` of the same model.

python -m benchmarks.quantized [--layers 6] [--rounds 7]

The model has TinyLlama's layers with random codes. Its vocabulary is small, so that the head has about the share of the
weights that it has in a 7B model: a checkpoint keeps its head in 16 bits, and `--quantize` takes it to 8.
"""

import argparse
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

import archc
from archc.runtime.bench import Bench, Workload

WIDTH, HIDDEN, KEYS = 2048, 5632, 256
PROJECTIONS = {
    "self_attn": {"q": (WIDTH, WIDTH), "k": (KEYS, WIDTH), "v": (KEYS, WIDTH), "o": (WIDTH, WIDTH)},
    "mlp": {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)},
}
WORK = Workload(depth=0, prefill=8, decode=48, batch=1)


def _words(*shape: int) -> Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def _scales(*shape: int) -> Tensor:
    return (torch.rand(shape) + 1) / 512


def _nvfp4(outputs: int, inputs: int) -> dict[str, Tensor]:
    codes, scales = _words(outputs, inputs // 8).view(torch.uint8), _scales(outputs, inputs // 16) * 2**15
    return {"weight": codes, "weight_scale": scales.to(torch.float8_e4m3fn), "weight_scale_2": torch.tensor(2.0**-15)}


def _compressed(outputs: int, inputs: int) -> dict[str, Tensor]:
    return {"weight_packed": _words(outputs, inputs // 8), "weight_scale": _scales(outputs, inputs // 32).bfloat16()}


def _awq(outputs: int, inputs: int, group: int = 128) -> dict[str, Tensor]:
    zeros, scales = _words(inputs // group, outputs // 8), _scales(inputs // group, outputs).half()
    return {"qweight": _words(inputs, outputs // 8), "qzeros": zeros, "scales": scales}


def _gptq(outputs: int, inputs: int, group: int) -> dict[str, Tensor]:
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
    return _awq(outputs, inputs, group) | {"qweight": _words(inputs // 8, outputs), "g_idx": (order // group).int()}


class Kind(NamedTuple):
    dtype: str
    matrix: Callable[[int, int], dict[str, Tensor]]
    declared: dict[str, Any]


GROUPS = {"group_0": {"weights": {"num_bits": 4, "strategy": "group", "group_size": 32}}}
KINDS = {
    "NVFP4": Kind("bfloat16", _nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "compressed-tensors INT4, group 32": Kind(
        "bfloat16",
        _compressed,
        {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": GROUPS},
    ),
    "AWQ, group 128": Kind("float16", _awq, {"quant_method": "awq", "group_size": 128}),
    "GPTQ, group 32, asymmetric and scattered": Kind(
        "float16", partial(_gptq, group=32), {"quant_method": "gptq", "bits": 4, "group_size": 32}
    ),
}


def write_checkpoint(folder: Path, kind: Kind, layers: int, vocab: int) -> Path:
    dtype = getattr(torch, kind.dtype)
    tensors = {"model.embed_tokens.weight": torch.randn(vocab, WIDTH), "model.norm.weight": torch.ones(WIDTH)}
    tensors["lm_head.weight"] = torch.randn(vocab, WIDTH) * WIDTH**-0.5
    for norm in ("input", "post_attention"):
        tensors |= {f"model.layers.{layer}.{norm}_layernorm.weight": torch.ones(WIDTH) for layer in range(layers)}
    tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    for block, projections in PROJECTIONS.items():
        for name, shape in projections.items():
            for part, tensor in kind.matrix(*shape).items():
                tensors |= {f"model.layers.{at}.{block}.{name}_proj.{part}": tensor.clone() for at in range(layers)}
    sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_hidden_layers": layers, "vocab_size": vocab}
    heads = {"num_attention_heads": WIDTH // 64, "num_key_value_heads": KEYS // 64}
    config = {"model_type": "llama", "dtype": kind.dtype, "quantization_config": kind.declared} | sizes | heads
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def bundle_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def decode_speed(model: Any) -> float:
    bench = Bench(model, WORK)
    bench.fill(lambda _: None)
    return [bench.speed(phase) for phase in bench.phases().values()][-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--vocab", type=int, default=3072)
    parser.add_argument("--rounds", type=int, default=7, help="each times a checkpoint and its baseline in turn")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    build = partial(archc.build, max_context=128, verify=False)
    print("| Checkpoint | dtype | Bundle / checkpoint | Tokens a second | `--quantize int4` | Ratio |")
    print("|---|---|--:|--:|--:|--:|")
    with TemporaryDirectory() as scratch:
        baselines = {}
        for number, (name, kind) in enumerate(KINDS.items()):
            checkpoint = write_checkpoint(Path(scratch, str(number)), kind, options.layers, options.vocab)
            bundle = build(checkpoint, checkpoint.with_suffix(".bundle"))
            if kind.dtype not in baselines:  # from the config alone, so on seeded weights
                rounded = build(checkpoint / "config.json", Path(scratch, kind.dtype), size="full", quantize="int4")
                baselines[kind.dtype] = archc.load(rounded, threads=options.threads)
            model = archc.load(bundle, threads=options.threads)
            rounds = [(decode_speed(model), decode_speed(baselines[kind.dtype])) for _ in range(options.rounds)]
            ours, theirs = map(median, zip(*rounds, strict=True))
            size, ratio = bundle_bytes(bundle) / bundle_bytes(checkpoint), median(a / b for a, b in rounds)
            print(f"| {name} | {kind.dtype} | {size:.3f} | {ours:.0f} | {theirs:.0f} | {ratio:.2f} |", flush=True)
    print(f"\nload average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
