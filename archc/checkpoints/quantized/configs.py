"""Reading each quantiser's config."""

from archc.checkpoints.config.keys import Keys
from archc.checkpoints.quantized.gptq_configs import auto_round, awq, gptq
from archc.checkpoints.quantized.schemes import (
    ACTIVATIONS,
    CACHE,
    EXPONENTS,
    FLOAT_SCALES,
    FP4_EXPERTS,
    FP8_BLOCKS,
    MXFP4,
    MXFP8,
    NVFP4,
    ROW,
    TENSOR,
    Quantization,
    Scheme,
)


def read_quantization(c: Keys, found: Quantization) -> None:
    """Add what a `quantization_config` or an `hf_quant_config.json` declares."""
    if "quant_algo" in c.values or "quantization" in c:  # ModelOpt names no method, or the base model's
        c.defaults = {"quant_method": "modelopt"}
        if c.lookup("quant_method")[1] in ("fp8", "mxfp8"):
            _modelopt(c, found)
    if c.values:
        c.choice("quant_method", METHODS)(c, found)
    found.cache |= CACHE in c.notes


def _fp8(c: Keys, found: Quantization) -> None:
    c.expect("fmt", "e4m3", "float8_e4m3fn")
    c.expect("scale_fmt", "ue8m0", "float", None)
    c.ignore("modules_to_convert", "dequantize", "act_per_tensor")
    found.exclude(c, "modules_to_not_convert", "ignored_layers")
    if c.choice("activation_scheme", {"dynamic": False, "static": True}, "dynamic"):
        c.note(ACTIVATIONS)
    if c.choice("kv_cache_scheme", {None: False, "static": True}):
        c.note(CACHE)
    if c.lookup("quant_method")[1] == "mxfp8":
        c.expect("weight_block_size", list(MXFP8.block), None)
        found.schemes.add(MXFP8)
        return
    if c.flag("weight_per_tensor") or "weight_block_size" not in c:
        found.schemes.add(FP8_BLOCKS._replace(block=TENSOR))
    found.schemes.add(FP8_BLOCKS._replace(block=_block(c, "weight_block_size", FP8_BLOCKS.block)))
    if c.choice("expert_dtype", {"fp4": True, "fp8": False, None: True}):
        found.schemes.add(FP4_EXPERTS)


def _block(c: Keys, key: str, default: tuple[int, int] | None = None) -> tuple[int, int]:
    match c.indices(key):
        case [rows, columns] if rows and columns:
            return rows, columns
        case None if default:
            return default
    raise c.error(key, "must be two positive numbers")


def _fbgemm(c: Keys, found: Quantization) -> None:
    c.ignore("activation_scale_ub")
    found.exclude(c, "modules_to_not_convert")
    c.note(ACTIVATIONS)
    found.schemes.add(Scheme("fp8", ROW))


def _mxfp4(c: Keys, found: Quantization) -> None:
    c.ignore("dequantize")
    found.exclude(c, "modules_to_not_convert")
    found.schemes.add(MXFP4)


MODELOPT = {
    None: (),
    "MIXED_PRECISION": (),
    "FP8": (Scheme("fp8", TENSOR),),
    "FP8_PER_CHANNEL_PER_TOKEN": (Scheme("fp8", ROW),),
    "MXFP8": (MXFP8,),
    "NVFP4": (NVFP4,),
    "W4A16_NVFP4": (NVFP4,),
}


def _modelopt(c: Keys, found: Quantization) -> None:
    c.ignore("producer")
    if "quantization" in c:
        c = c.section("quantization")
    c.ignore("config_groups")  # they repeat what the algorithms say
    found.exclude(c, "ignore", "exclude_modules")
    layers = c.section("quantized_layers")
    algorithms = [(c, "quant_algo"), (c, "moe_quant_algo")]
    for keys, key in algorithms + [(layers.section(name), "quant_algo") for name in layers.values]:
        schemes = keys.choice(key, MODELOPT)
        found.schemes.update(schemes)
        for grouped in {NVFP4, MXFP8}.intersection(schemes):
            keys.expect("group_size", grouped.block[1], None)
        keys.ignore("group_size", "awq_block_size")  # of algorithms that are refused, or have none
        for flag in ("has_zero_point", "pre_quant_scale"):
            keys.expect(flag, False, None)
        if keys.lookup(key)[1] in ("FP8", "NVFP4"):
            c.note(ACTIVATIONS)
    if [key for key in ("kv_cache_quant_algo", "kv_cache_scheme") if c.lookup(key)[1]]:
        c.note(CACHE)


PACKED = "pack-quantized"
COMPRESSED = (PACKED, *(f"{kind}-quantized" for kind in ("float", "int", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8")))
ACTORDER = {"group": True, "dynamic": True, True: True, "weight": False, "static": False, False: False, None: None}


def _compressed_tensors(c: Keys, found: Quantization) -> None:
    format = c.choice("format", {word: word for word in (*COMPRESSED, "mixed-precision")})
    c.expect("quantization_status", "compressed", "frozen")
    c.ignore("global_compression_ratio", "version", "provider")
    found.exclude(c, "ignore")
    for key in ("sparsity_config", "moe_sparsity_config", "transform_config"):
        c.expect(key, None, {})
    if c.lookup("kv_cache_scheme")[1]:
        c.note(CACHE)
    groups = c.section("config_groups")
    for group in map(groups.section, groups.values):
        group.ignore("targets")
        group.expect("output_activations", None)
        activations = group.section("input_activations")
        activations.ignore("*")
        if activations.values and activations.values.get("dynamic") is not True:
            c.note(ACTIVATIONS)
        own = group.choice("format", {None: format} | {word: word for word in COMPRESSED})
        if "weights" in group:
            found.schemes.add(_compressed_weights(group.section("weights"), own))
        group.ignore("weights")


def _compressed_weights(c: Keys, format: str) -> Scheme:
    c.ignore("observer", "observer_kwargs", "zp_dtype")
    c.expect("dynamic", False)
    kind, bits = c.choice("type", {"int": "int", "float": "fp"}, "int"), c.choice("num_bits", {4: 4, 8: 8}, 8)
    code = "int8" if kind == "int" and format != PACKED else f"{kind}{bits}"  # unpacked integers take a byte each
    if kind == "fp":
        c.expect("symmetric", True)
    strategy = c.choice("strategy", {word: word for word in ("tensor", "channel", "group", "tensor_group", "block")})
    if strategy == "block":
        block = _block(c, "block_structure")
    elif strategy in ("group", "tensor_group"):
        block = 1, c.count("group_size")
    else:
        block = ROW if strategy == "channel" else TENSOR
    c.ignore("block_structure", "group_size")  # of the other strategies
    if (code, block) == NVFP4[:2]:
        scales = NVFP4.scales
    elif format.startswith("mx") or c.lookup("scale_dtype")[1] in ("torch.uint8", "torch.float8_e8m0fnu"):
        scales = EXPONENTS
    else:  # a model's scales take its own dtype when it is loaded and saved, whatever `scale_dtype` says
        scales = FP8_BLOCKS.scales if kind == "fp" else FLOAT_SCALES
    c.ignore("scale_dtype")
    global_scale = strategy == "tensor_group" or scales == NVFP4.scales
    return Scheme(code, block, scales, global_scale, c.flag("symmetric", default=True), c.choice("actorder", ACTORDER))


METHODS = {
    "fp8": _fp8,
    "mxfp8": _fp8,
    "fbgemm_fp8": _fbgemm,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "gptq": gptq,
    "awq": awq,
    "auto-round": auto_round,
}
