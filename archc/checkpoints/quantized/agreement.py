"""Whether the values in a quantised checkpoint's tensors agree with what its config says of them."""

from collections.abc import Iterator, Mapping, Sequence

import torch

from archc.checkpoints.quantized.coded import Coded, Gptq, GptqV2
from archc.checkpoints.quantized.schemes import Quantization
from archc.options import BITS

SAMPLED_MATRICES, SAMPLED_ROWS = 16, 128  # by the check on GPTQ's version
MISREAD_STEPS: dict[type[Coded], int] = {Gptq: 1, GptqV2: -1}


def disagreement(matrix: Coded) -> str | None:
    """How a matrix's tensors contradict its scheme, if they do."""
    scheme, name = matrix.scheme, matrix.entry.name
    if matrix.scales.dtype not in scheme.scales:
        needed = " or ".join(scheme.scales)
        return f"`{matrix.scales.name}` is stored as {matrix.scales.dtype}, but `{name}` needs {needed}"
    if scheme.global_scale and not matrix.global_scale:
        return f"`{name}` has scales on two levels, as in NVFP4, but its global scale is missing"
    if matrix.global_scale and not scheme.global_scale:
        return f"`{matrix.global_scale.name}` is a global scale, but the config's scheme for `{name}` has none"
    return _of_zero_points(matrix) or _of_groups(matrix)


def _of_zero_points(matrix: Coded) -> str | None:
    if not matrix.zeros:
        if isinstance(matrix, GptqV2) or matrix.scheme.symmetric is False:
            return f"`{matrix.entry.name}` cannot be read: its zero points are missing"
        return None
    least, most = matrix.zero_range
    if least == most == _misread_step(matrix):
        return f"`{matrix.zeros.name}` holds symmetric zero points, but {_other_version(matrix)}"
    if matrix.scheme.symmetric and (least or most):
        return (
            f"`{matrix.zeros.name}` has zero points away from the middle of the range, "
            "but the config says that the weights are symmetric"
        )
    return None


def _of_groups(matrix: Coded) -> str | None:
    scheme, index = matrix.scheme, matrix.group_index
    count = -(-matrix.shape[-1] // scheme.block[1])
    if index is None:
        if scheme.scattered and count > 1:
            return (
                f"`{matrix.entry.name}` has no `g_idx` to give each input's group, but the config says that they are "
                "grouped in the order of their activations (`desc_act` or `actorder`)"
            )
    elif (used := len(matrix.groups().unique())) < count:
        return f"`{index.name}` uses only {used:,} of the {count:,} groups that have scales"
    elif scheme.scattered is False and matrix.scattered:
        return (
            f"`{index.name}` scatters the groups, but the config says that the inputs are not reordered "
            "(`desc_act` or `actorder`)"
        )
    return None


def _misread_step(matrix: Coded) -> int | None:
    """By how much GPTQ's zero points come out too high, if they were written in the format's other version."""
    return MISREAD_STEPS.get(type(matrix))


def _other_version(matrix: Coded) -> str:
    said, stored = ("gptq", "gptq_v2") if isinstance(matrix, Gptq) else ("gptq_v2", "gptq")
    return f"they are in the format `{stored}`, and the config declares `{said}`"


def shifted_zero_points(matrices: Sequence[Coded]) -> str | None:
    """Asymmetric GPTQ under the wrong version, which moves every weight by one step of its scale.

    Trained weights lie in a bell around zero. So it is a fault if they lie in a bell around that step.
    """
    matrices = [matrix for matrix in matrices if _misread_step(matrix)]
    if not matrices or not (step := _misread_step(matrices[0])):
        return None
    means, spreads = [], []
    for matrix in matrices[:: -(-len(matrices) // SAMPLED_MATRICES)]:
        steps = matrix.steps(0, min(SAMPLED_ROWS, matrix.shape[-2]))
        means.append(steps.mean(1))
        spreads.append(steps.std() / 2 ** BITS[matrix.scheme.code])
    rows = torch.cat(means)
    bell = torch.stack(spreads).mean() < 0.27  # codes that are spread evenly over their range have 0.29
    sure = rows.std() / len(rows) ** 0.5 < 0.1
    if bell and sure and abs(rows.mean() + step) < 0.25:
        return f"the zero points (`qzeros`) put the weights one step off centre: {_other_version(matrices[0])}"
    return None


def remarks(coded: Mapping[str, Coded], quantization: Quantization, excluded: set[str]) -> Iterator[str]:
    """Where the config is wrong but the tensors can be read in only one way. `excluded` has bare names."""
    if quantization.schemes and not coded:
        yield "the config declares a quantisation, but no matrix is stored in it; they are read as they are stored"
    if listed := [matrix.entry.name for name, matrix in coded.items() if name.removesuffix(".weight") in excluded]:
        yield (
            f"the config excludes {len(listed):,} of the quantised matrices, such as `{listed[0]}`; "
            "they are read as they are stored"
        )
