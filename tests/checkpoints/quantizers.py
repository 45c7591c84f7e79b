"""Random quantised matrices, packed as each tool documents it. Each packer gives the tensors and what they stand for.

Nothing here uses archc.
"""

import json

import torch
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words(integers, bits, order=None):
    """int32 words along the last axis, the first integer lowest unless `order` lists them."""
    count = 32 // bits
    fields = torch.nn.functional.pad(integers.long(), (0, -integers.shape[-1] % count)).unflatten(-1, (-1, count))
    return (fields[..., order or slice(None)] << bits * torch.arange(count)).sum(-1).int()


def scales_for(outputs, inputs, group, levels, dtype):
    return ((torch.rand(outputs, -(-inputs // group)) + 0.5) * inputs**-0.5 / levels).to(dtype)


def integer_matrix(outputs, inputs, bits, group, dtype, *, symmetric=False, scattered=False, seed=0):
    """Unsigned codes and zero points, scales, each input's group, and the values."""
    group, middle = inputs if group == -1 else group, 2 ** (bits - 1)
    codes, scales = torch.randint(2**bits, (outputs, inputs)), scales_for(outputs, inputs, group, middle, dtype)
    zeros = torch.full(scales.shape, middle) if symmetric else torch.randint(middle - 7, middle + 8, scales.shape)
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(seed)) if scattered else torch.arange(inputs)
    index = order // group
    return codes, zeros, scales, index, (codes - zeros[:, index]) * scales.float()[:, index]


def gptq(module, outputs, inputs, *, bits=4, group=32, version=1, seed=lambda module: 0, **kind):
    matrix = integer_matrix(outputs, inputs, bits, group, torch.half, seed=seed(module), **kind)
    codes, zeros, scales, index, values = matrix
    packed = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - int(version == 1), bits)}
    return packed | {"scales": scales.T, "g_idx": index.int(), "bias": torch.zeros(outputs)}, values


def awq(module, outputs, inputs, *, group=32, **kind):
    codes, zeros, scales, _, values = integer_matrix(outputs, inputs, 4, group, torch.half, **kind)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order), "scales": scales.T}, values


def packed_integers(module, outputs, inputs, *, bits=4, group=32, **kind):
    codes, zeros, scales, index, values = integer_matrix(outputs, inputs, bits, group, torch.bfloat16, **kind)
    tensors = {"weight_packed": words(codes, bits), "weight_scale": scales}
    tensors |= {"weight_shape": torch.tensor([outputs, inputs])}
    tensors |= {} if kind.get("symmetric") else {"weight_zero_point": words(zeros.T, bits).T}
    return tensors | ({"weight_g_idx": index.int()} if kind.get("scattered") else {}), values


def int8_channels(module, outputs, inputs):
    codes, _, scales, _, values = integer_matrix(outputs, inputs, 8, -1, torch.bfloat16, symmetric=True)
    return {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}, values


def fp8(module, outputs, inputs, *, scale_shape=lambda outputs: (), name="weight_scale"):
    codes = (torch.randn(outputs, inputs) * 50).to(torch.float8_e4m3fn)
    scales = (torch.rand(scale_shape(outputs)) + 0.5) * inputs**-0.5 / 50
    tensors = {"weight": codes, name: scales, "input_scale": torch.tensor(0.1)}
    return tensors, codes.float() * scales.reshape(-1, 1)


def nvfp4(module, outputs, inputs):
    codes = torch.randint(16, (outputs, inputs))
    scales, shared = (torch.rand(outputs, inputs // 16) * 448).to(torch.float8_e4m3fn), (torch.rand(()) + 1) / 8000
    tensors = {"weight": (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), "weight_scale": scales, "weight_scale_2": shared}
    return tensors, E2M1[codes] * scales.float().repeat_interleave(16, 1) * shared


def mxfp8(module, outputs, inputs, *, name="weight_scale"):
    """One group of each matrix is all zeros, and has the least exponent, as ModelOpt gives it."""
    codes = (torch.randn(outputs, inputs) * 100).clamp(-448, 448)
    exponents = torch.randint(115, 118, (outputs, inputs // 32))
    codes[0, :32] = exponents[0, 0] = 0
    codes = codes.to(torch.float8_e4m3fn)
    values = codes.float() * 2.0 ** (exponents.repeat_interleave(32, 1) - 127)
    return {"weight": codes, name: exponents.byte()}, values


def rounded_gptq(module, outputs, inputs, *, version=1, group=32):
    """Normal weights, each rounded to the nearest of 16 levels between its group's least and greatest."""
    weights = torch.randn(outputs, inputs // group, group) * inputs**-0.5
    scales = ((weights.amax(2) - weights.amin(2)) / 15).half()
    zeros = (-weights.amin(2) / scales).round()
    codes = (weights / scales[..., None] + zeros[..., None]).round().clamp(0, 15)
    packed = {"qweight": words(codes.flatten(1), 4).T, "qzeros": words(zeros.T - int(version == 1), 4)}
    return packed | {"scales": scales.T}, ((codes - zeros[..., None]) * scales[..., None]).flatten(1)


def mxfp4_blocks(experts, outputs, inputs):
    """gpt-oss's blocks and scales, and the values [experts, outputs, inputs]."""
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    exponents = torch.randint(120, 124, codes.shape[:-1])
    values = E2M1[codes] * 2.0 ** (exponents[..., None] - 127)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), exponents.byte(), values.flatten(2)


def write(folder, tensors, config):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: it.contiguous().clone() for name, it in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def read(folder):
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


def quantize_checkpoint(original, folder, packer, declared, chosen=("_proj", "w1", "w2", "w3")):
    """Write `folder`/packed with the chosen modules replaced, and `folder`/plain with what they stand for."""
    torch.manual_seed(0)
    plain, config = read(original)
    packed = dict(plain)
    for module in (name.removesuffix(".weight") for name in sorted(plain)):
        if module.endswith(chosen):
            tensors, plain[f"{module}.weight"] = packer(module, *packed.pop(f"{module}.weight").shape)
            packed |= {f"{module}.{name}": tensor for name, tensor in tensors.items()}
    quantized = config | {"quantization_config": declared}
    return write(folder / "packed", packed, quantized), write(folder / "plain", plain, config)
