"""Quantised tensors under configs that are true of them, and under configs that are not."""

import json
import re
from functools import partial

import pytest
import torch

from archc.checkpoints.config.importer import import_config
from archc.checkpoints.reader import weights_of
from archc.errors import ArchcError
from tests.checkpoints import quantizers as q
from tests.checkpoints.test_quantized import AWQ, GPTQ, MXFP8, NVFP4, compressed, original  # noqa: F401
from tests.oracle import opened, tiny, write_config

V2 = GPTQ | {"checkpoint_format": "gptq_v2"}
SYMMETRIC, SCATTERED = partial(q.gptq, symmetric=True), partial(q.gptq, scattered=True)
# As AutoRound 0.16 writes them.
TUNED = {"autoround_version": "0.16.1", "bits": 4, "group_size": 32, "data_type": "int", "iters": 2, "sym": False}
AUTO_ROUND = TUNED | {"quant_method": "auto-round", "block_name_to_quantize": "model.layers"}
CT_MXFP8 = compressed("mxfp8-quantized", type="float", num_bits=8, scale_dtype="torch.uint8")


def edited(packer, **changes):
    """A packer whose tensors are changed by a function each, or left out for None."""

    def pack(*arguments):
        tensors, values = packer(*arguments)
        kept = {name: tensor for name, tensor in tensors.items() if name not in changes}
        return kept | {name: change(tensors.get(name)) for name, change in changes.items() if change}, values

    return pack


@pytest.fixture
def write(original, tmp_path):  # noqa: F811
    return partial(q.quantize_checkpoint, original, tmp_path)


def assert_exact_and_packed(packed, plain):
    (spec, source), (_, expected) = opened(packed), opened(plain)
    for weight in weights_of(spec).values():
        assert torch.equal(source.read(weight, 0, weight.shape[0]), expected.read(weight, 0, weight.shape[0]))
        assert weight.role != "matrix" or source.format(weight)


TRUE = {
    "symmetric": (SYMMETRIC, GPTQ | {"sym": True, "desc_act": False}),
    "symmetric v2": (partial(SYMMETRIC, version=2), V2 | {"sym": True}),
    "rounded": (q.rounded_gptq, GPTQ | {"sym": False}),
    "rounded v2": (partial(q.rounded_gptq, version=2), V2),
    "an asymmetric override": (q.gptq, GPTQ | {"sym": True, "dynamic": {"+:.*": {"sym": False}}}),
    "static groups": (edited(q.gptq, g_idx=None), GPTQ | {"desc_act": True, "static_groups": True}),
    "one group": (edited(partial(q.gptq, group=-1), g_idx=None), GPTQ | {"desc_act": True, "group_size": -1}),
    "sorted for calibration alone": (partial(q.packed_integers, symmetric=True), compressed(actorder="weight")),
    "MXFP8 of compressed-tensors": (q.mxfp8, CT_MXFP8),
    "MXFP8 of MiniMax": (partial(q.mxfp8, name="weight_scale_inv"), {"quant_method": "mxfp8"}),
    "MXFP8 by layer": (q.mxfp8, {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"x": {"quant_algo": "MXFP8"}}}),
    "AutoRound as GPTQ": (q.gptq, TUNED | GPTQ | {"provider": "auto-round", "desc_act": False}),
    "AutoRound as AWQ": (partial(q.awq, symmetric=True), TUNED | AWQ | {"sym": True, "zero_point": False}),
    "AutoRound's own": (partial(q.rounded_gptq, version=2), AUTO_ROUND | {"packing_format": "auto_round"}),
    "AutoRound's AWQ": (q.awq, AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}),
    "AutoRound's GPTQ": (
        partial(SYMMETRIC, bits=8),
        AUTO_ROUND
        | {"packing_format": "auto_round:auto_gptq", "sym": True}
        | {"extra_config": {".*": {"bits": 8}, "lm_head": {"bits": 16, "data_type": "float"}}},
    ),
}


@pytest.mark.parametrize("case", TRUE)
def test_a_true_config_is_followed(case, write):
    assert_exact_and_packed(*write(*TRUE[case]))


FALSE = {
    "v2 as v1": (partial(SYMMETRIC, version=2), GPTQ | {"sym": True}, "in the format `gptq_v2`"),
    "v2 as v1, with no word of symmetry": (partial(SYMMETRIC, version=2), GPTQ, "in the format `gptq_v2`"),
    "v1 as v2": (SYMMETRIC, V2 | {"sym": True}, "in the format `gptq`"),
    "asymmetric v2 as v1": (partial(q.rounded_gptq, version=2), GPTQ, "one step off centre"),
    "asymmetric v1 as AutoRound's": (q.rounded_gptq, AUTO_ROUND | {"packing_format": "auto_round"}, "off centre"),
    "asymmetric GPTQ": (q.gptq, GPTQ | {"sym": True}, "says that the weights are symmetric"),
    "asymmetric AWQ": (q.awq, AWQ | {"zero_point": False}, "says that the weights are symmetric"),
    "asymmetric words": (q.packed_integers, compressed(symmetric=True), "says that the weights are symmetric"),
    "no g_idx": (edited(SCATTERED, g_idx=None), GPTQ | {"desc_act": True}, "has no `g_idx`"),
    "no weight_g_idx": (partial(q.packed_integers, symmetric=True), compressed(actorder="group"), "has no `g_idx`"),
    "a blank g_idx": (edited(SCATTERED, g_idx=torch.zeros_like), GPTQ | {"desc_act": True}, "uses only 1 of the"),
    "a scattered g_idx": (SCATTERED, GPTQ | {"desc_act": False}, "scatters the groups"),
    "bits": (q.gptq, GPTQ | {"bits": 8}, "qweight` has shape"),
    "group size": (q.gptq, GPTQ | {"group_size": 16}, "scales` has shape"),
    "AWQ as GPTQ": (q.awq, GPTQ, "qweight` has shape"),
    "GPTQ as AWQ": (q.gptq, AWQ, "qweight` has shape"),
    "block size": (q.mxfp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}, "weight_scale` has shape"),
    "exponents as floats": (edited(q.mxfp8, weight_scale=torch.Tensor.float), MXFP8, "needs U8 or F8_E8M0"),
    "the same, compressed": (edited(q.mxfp8, weight_scale=torch.Tensor.float), CT_MXFP8, "needs U8 or F8_E8M0"),
    "floats as bytes": (edited(q.gptq, scales=torch.Tensor.byte), GPTQ, "is stored as U8"),
    "a global scale": (edited(q.mxfp8, weight_scale_2=lambda _: torch.ones(())), MXFP8, "is a global scale"),
    "MXFP8 as NVFP4": (q.mxfp8, NVFP4, "declares no such quantisation"),
}


@pytest.mark.parametrize("case", FALSE)
def test_a_false_config_is_refused(case, write):
    packer, declared, message = FALSE[case]
    with pytest.raises(ArchcError, match=re.escape(message)):
        opened(write(packer, declared)[0])


def test_gptqs_own_file_completes_the_config_and_may_not_contradict_it(write):
    side = json.dumps(V2 | {"desc_act": True})
    packed, plain = write(partial(SCATTERED, version=2), GPTQ | {"desc_act": False})
    (packed / "quantize_config.json").write_text(side)
    assert_exact_and_packed(packed, plain)
    write(q.gptq, GPTQ | {"checkpoint_format": "gptq"})
    with pytest.raises(ArchcError, match=r"checkpoint_format` disagrees with `quantize_config\.json"):
        opened(packed)


def test_tensors_that_read_in_only_one_way_overrule_the_lists_with_a_note(write):
    packed, plain = write(q.nvfp4, NVFP4 | {"ignore": ["lm_head", "model.layers.0.self_attn.o_proj"]})
    assert_exact_and_packed(packed, plain)
    assert ["excludes 1 of the quantised matrices" in note for note in opened(packed)[1].notes] == [True]
    stale, _ = write(q.nvfp4, NVFP4, chosen="nothing")
    assert ["no matrix is stored in it" in note for note in opened(stale)[1].notes] == [True]


@pytest.mark.parametrize(
    "change",
    [
        {"packing_format": "auto_round:llm_compressor"},
        {"act_bits": 8},
        {"data_type": "mx_fp"},
        {"bits": 2},
        {"rotation_config": {"kind": "hadamard"}},
        {"extra_config": {"lm_head": {"bits": 3}}},
    ],
    ids=str,
)
def test_autorounds_other_exports_are_refused_by_name(change, tmp_path):
    declared = AUTO_ROUND | {"packing_format": "auto_round"} | change
    with pytest.raises(ArchcError, match=f"`quantization_config.{next(iter(change))}"):
        import_config(write_config(tmp_path, tiny("llama3", quantization_config=declared)))
