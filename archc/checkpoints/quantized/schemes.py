"""What a checkpoint's configs say of its quantisation. Its tensors say which of them are quantised.

So the lists of targets and exclusions are not needed, and a matrix may be in any of the schemes that are declared.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from archc.checkpoints.config.keys import Keys

ALL = 2**40  # the side of a block that covers a whole axis
ROW, TENSOR = (1, ALL), (ALL, ALL)
ACTIVATIONS = "activations are not quantised, so the checkpoint's activation scales go unused"
CACHE = "the cache's type is set by --cache-dtype, so the checkpoint's cache scales go unused"


class Scheme(NamedTuple):
    code: str  # as in `archc.weights.formats`
    block: tuple[int, int]  # the rows and inputs that share a scale
    asymmetric: bool = False  # so it must have zero points


MXFP4, NVFP4, FP8_BLOCKS = Scheme("fp4", (1, 32)), Scheme("fp4", (1, 16)), Scheme("fp8", (128, 128))
# Where no config declares anything: those whose tensors can be read in only one way.
UNDECLARED = frozenset({MXFP4, NVFP4, FP8_BLOCKS, Scheme("fp8", TENSOR)})


@dataclass
class Quantization:
    schemes: set[Scheme] = field(default_factory=set)
    packing: str | None = None  # of tensors named `qweight`: gptq, gptq_v2 or awq
    cache: bool = False  # whether the cache was calibrated too

    def read(self, c: Keys) -> None:
        """Add what a `quantization_config` or an `hf_quant_config.json` declares."""
        if "quant_algo" in c.values or "quantization" in c:  # ModelOpt names no method, or the base model's
            c.defaults = {"quant_method": "modelopt"}
            if c.lookup("quant_method")[1] == "fp8":
                _modelopt(c, self)
        if c.values:
            c.choice("quant_method", METHODS)(c, self)
        self.cache |= CACHE in c.notes


def _fp8(c: Keys, found: Quantization) -> None:
    c.expect("fmt", "e4m3", "float8_e4m3fn")
    c.expect("scale_fmt", "ue8m0", "float", None)
    c.expect("expert_dtype", "fp4", "fp8", None)
    c.ignore("modules_to_not_convert", "modules_to_convert", "ignored_layers", "dequantize", "act_per_tensor")
    if c.choice("activation_scheme", {"dynamic": False, "static": True}, "dynamic"):
        c.note(ACTIVATIONS)
    if c.choice("kv_cache_scheme", {None: False, "static": True}):
        c.note(CACHE)
    if c.flag("weight_per_tensor") or "weight_block_size" not in c:
        found.schemes.add(Scheme("fp8", TENSOR))
    found.schemes |= {Scheme("fp8", _block(c, "weight_block_size", FP8_BLOCKS.block)), MXFP4}


def _block(c: Keys, key: str, default: tuple[int, int] | None = None) -> tuple[int, int]:
    match c.indices(key):
        case [rows, columns] if rows and columns:
            return rows, columns
        case None if default:
            return default
    raise c.error(key, "must be two positive numbers")


def _fbgemm(c: Keys, found: Quantization) -> None:
    c.ignore("modules_to_not_convert", "activation_scale_ub")
    c.note(ACTIVATIONS)
    found.schemes.add(Scheme("fp8", ROW))


def _mxfp4(c: Keys, found: Quantization) -> None:
    c.ignore("modules_to_not_convert", "dequantize")
    found.schemes.add(MXFP4)


MODELOPT = {
    None: (),
    "MIXED_PRECISION": (),
    "FP8": (Scheme("fp8", TENSOR),),
    "FP8_PER_CHANNEL_PER_TOKEN": (Scheme("fp8", ROW),),
    "NVFP4": (NVFP4,),
    "W4A16_NVFP4": (NVFP4,),
}


def _modelopt(c: Keys, found: Quantization) -> None:
    c.ignore("producer")
    if "quantization" in c:
        c = c.section("quantization")
    c.ignore("ignore", "exclude_modules", "config_groups")  # the groups repeat what the algorithms say
    layers = c.section("quantized_layers")
    algorithms = [(c, "quant_algo"), (c, "moe_quant_algo")]
    for keys, key in algorithms + [(layers.section(name), "quant_algo") for name in layers.values]:
        schemes = keys.choice(key, MODELOPT)
        found.schemes.update(schemes)
        if NVFP4 in schemes:
            keys.expect("group_size", NVFP4.block[1], None)
        keys.ignore("group_size", "awq_block_size")  # of algorithms that are refused, or have none
        for flag in ("has_zero_point", "pre_quant_scale"):
            keys.expect(flag, False, None)
        if keys.lookup(key)[1] in ("FP8", "NVFP4"):
            c.note(ACTIVATIONS)
    if [key for key in ("kv_cache_quant_algo", "kv_cache_scheme") if c.lookup(key)[1]]:
        c.note(CACHE)


PACKED = "pack-quantized"
COMPRESSED = (PACKED, *(f"{it}-quantized" for it in ("float", "int", "naive", "nvfp4-pack", "mxfp4-pack")))


def _compressed_tensors(c: Keys, found: Quantization) -> None:
    format = c.choice("format", {it: it for it in (*COMPRESSED, "mixed-precision")})
    c.expect("quantization_status", "compressed", "frozen")
    c.ignore("ignore", "global_compression_ratio", "version")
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
        own = group.choice("format", {None: format} | {it: it for it in COMPRESSED})
        if "weights" in group:
            found.schemes.add(_compressed_weights(group.section("weights"), packed=own == PACKED))
        group.ignore("weights")


def _compressed_weights(c: Keys, *, packed: bool) -> Scheme:
    c.ignore("observer", "observer_kwargs", "scale_dtype", "zp_dtype", "actorder")  # the tensors show the last three
    c.expect("dynamic", False)
    kind, bits = c.choice("type", {"int": "int", "float": "fp"}, "int"), c.choice("num_bits", {4: 4, 8: 8}, 8)
    code = "int8" if kind == "int" and not packed else f"{kind}{bits}"  # unpacked integers take a byte each
    if kind == "fp":
        c.expect("symmetric", True)
    strategy = c.choice("strategy", {it: it for it in ("tensor", "channel", "group", "tensor_group", "block")})
    if strategy == "block":
        block = _block(c, "block_structure")
    elif strategy in ("group", "tensor_group"):
        block = 1, c.count("group_size")
    else:
        block = ROW if strategy == "channel" else TENSOR
    c.ignore("block_structure", "group_size")  # of the other strategies
    return Scheme(code, block, asymmetric=not c.flag("symmetric", default=True))


# How the weights were found, or which kernels should run them.
GPTQ_BOOKKEEPING = """
    desc_act sym lm_head meta damp_* static_groups true_sequential act_group_aware mse dataset tokenizer batch_size
    model_name_or_path model_file_base_name model_seqlen block_name_to_quantize module_name_preceding_first_block
    modules_in_block_to_quantize cache_block_outputs pad_token_id max_input_length backend use_cuda_fp16 *exllama*
    hyb_act pack_impl
"""


def _gptq(c: Keys, found: Quantization) -> None:
    c.ignore(*GPTQ_BOOKKEEPING.split())
    c.expect("method", "gptq")
    c.expect("pack_dtype", "int32")
    c.expect("is_marlin_format", False)
    found.packing = c.choice(("checkpoint_format", "format"), {"gptq": "gptq", "gptq_v2": "gptq_v2"}, "gptq")
    overrides = c.section("dynamic")
    for keys in (c, *map(overrides.section, overrides.values)):
        keys.ignore("desc_act", "sym", "mse", "damp_*")
        keys.defaults = {key: c.values.get(key) for key in ("bits", "group_size")}
        found.schemes.add(Scheme(keys.choice("bits", {4: "int4", 8: "int8"}), _group(keys), asymmetric=True))


def _awq(c: Keys, found: Quantization) -> None:
    c.ignore("modules_to_not_convert", "do_fuse", "fuse_max_seq_len", "modules_to_fuse", "exllama_config")
    c.ignore(*GPTQ_BOOKKEEPING.split())  # gptqmodel writes AWQ too
    c.expect("method", "awq")
    c.expect("pack_dtype", "int32")
    c.expect("bits", 4)
    c.expect("zero_point", True)
    c.expect("backend", "autoawq", "auto", None)  # llm-awq packs in another order
    for key in ("version", "format", "checkpoint_format"):
        c.expect(key, "gemm", "GEMM")
    found.packing = "awq"
    found.schemes.add(Scheme("int4", _group(c), asymmetric=True))


def _group(c: Keys) -> tuple[int, int]:
    return ROW if c.lookup("group_size")[1] == -1 else (1, c.count("group_size"))


METHODS = {
    "fp8": _fp8,
    "fbgemm_fp8": _fbgemm,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
}
