"""The configs of checkpoints whose codes are named `qweight`: those of GPTQ, AWQ and AutoRound."""

from archc.checkpoints.config.keys import Keys
from archc.checkpoints.quantized.schemes import CACHE, ROW, Quantization, Scheme

# How the weights were found, or which kernels should run them.
BOOKKEEPING = """
    lm_head meta damp_* true_sequential act_group_aware mse dataset tokenizer batch_size model_name_or_path
    model_file_base_name model_seqlen block_name_to_quantize module_name_preceding_first_block hyb_act pack_impl
    modules_in_block_to_quantize cache_block_outputs pad_token_id max_input_length backend use_cuda_fp16 *exllama*
"""
# The same for AutoRound, which writes them under every `quant_method`.
TUNING = """
    provider autoround_version model_free iters lr minmax_lr nsamples seqlen train_bs amp gradient_accumulate_steps
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input low_gpu_mem_usage scale_dtype quant_block_list
    to_quant_block_names static_kv_granularity
"""
INHERITED = ("bits", "group_size", "sym", "desc_act", "static_groups")  # by the settings of single modules
FORMAT = ("checkpoint_format", "format")
AUTO_ROUND_PACKINGS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}


def gptq(c: Keys, found: Quantization) -> None:
    c.expect("method", "gptq")
    c.expect("is_marlin_format", False)
    found.packing = c.choice(FORMAT, {"gptq": "gptq", "gptq_v2": "gptq_v2"}, "gptq")
    _add_schemes(c, "dynamic", found)


def awq(c: Keys, found: Quantization) -> None:
    c.ignore("do_fuse", "fuse_max_seq_len", "modules_to_fuse")
    c.expect("method", "awq")
    c.expect("backend", "autoawq", "auto", None)  # llm-awq packs in another order
    for key in ("version", *FORMAT):
        c.expect(key, "gemm", "GEMM")
    found.exclude(c, "modules_to_not_convert")
    found.packing = "awq"
    _add_schemes(c, "dynamic", found)


def auto_round(c: Keys, found: Quantization) -> None:
    found.packing = c.choice("packing_format", AUTO_ROUND_PACKINGS)
    _add_schemes(c, "extra_config", found)


def _add_schemes(c: Keys, overrides: str, found: Quantization) -> None:
    """The config's own scheme, and that of each entry in the section `overrides`."""
    c.ignore(*(BOOKKEEPING + TUNING).split())
    c.expect("pack_dtype", "int32")
    if c.lookup("static_kv_dtype")[1]:
        c.note(CACHE)
    c.defaults = {"bits": 4} if found.packing == "awq" else {}
    found.schemes.add(_scheme(c, found))
    modules = c.section(overrides)
    for name in modules.values:
        keys = modules.section(name)
        keys.defaults = {key: c.lookup(key)[1] for key in INHERITED}
        if keys.lookup("bits")[1] in (16, 32):
            keys.ignore("*")
            found.excluded.add(name)
        else:
            keys.ignore("mse", "damp_*", "scale_dtype")
            found.schemes.add(_scheme(keys, found))


def _scheme(c: Keys, found: Quantization) -> Scheme:
    c.expect("data_type", "int", "int_sym", "int_asym", None)
    c.expect("act_bits", 16, 32, None)  # AutoRound packs in another way for quantised activations
    c.ignore("act_data_type", "act_group_size", "act_sym", "act_dynamic")
    for key in ("super_bits", "super_group_size", "rotation_config"):
        c.expect(key, None)
    code = c.choice("bits", {4: "int4"} if found.packing == "awq" else {4: "int4", 8: "int8"})
    block = ROW if c.lookup("group_size")[1] == -1 else (1, c.count("group_size"))
    symmetric, scattered = _stated(c, "sym"), _stated(c, "desc_act")
    if c.flag("static_groups") and scattered:  # its groups were fixed before the inputs were sorted
        scattered = None
    if found.packing == "awq":  # gptqmodel writes GPTQ's keys here too, with defaults that mean nothing for AWQ
        scattered = False
        if "zero_point" in c:
            symmetric = not c.flag("zero_point")
    return Scheme(code, block, symmetric=symmetric, scattered=scattered)


def _stated(c: Keys, key: str) -> bool | None:
    return None if c.lookup(key)[1] is None else c.flag(key)


def with_side_file(c: Keys, side: Keys) -> None:
    """Complete a GPTQ `quantization_config` from `quantize_config.json`, which GPTQModel reads in its place.

    The tensors show the other settings. If either file says `desc_act`, then `g_idx` must be there and is followed.
    """
    (key, own), (other, theirs) = c.lookup(*FORMAT), side.lookup(*FORMAT)
    if own and theirs and own != theirs:
        raise c.error(key, f"disagrees with `{side.prefix}{other}`")
    given = {key: theirs} | {flag: side.flag(flag) or None for flag in ("desc_act", "static_groups")}
    c.values = {**c.values, **{name: value for name, value in given.items() if value}}
