"""The chunked delta rule on the inputs that strain it."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from archc.options import Options
from archc.plugins.recur import gpu_chunk_products, gpu_chunks
from tests.gpu.cases import recurrence
from tests.gpu.harness import GPU, TOLERANCE, Case

# What becomes of random queries and keys, and the scale of the log decays.
STRAINS = {
    "equal keys": (torch.ones_like, 1e-4),
    "a repeated token": (lambda x: x[:, :1].expand_as(x), 3e-3),
    "nearly a repeated token": (lambda x: x[:, :1] + x / 50, 1e-4),
    "steep decays": (torch.abs, 30),
}


@triton.jit
def _rounded_to_bfloat16(x, t):
    return (x.to(tl.float32).to(tl.int32, bitcast=True) + 0x8000 & -0x10000).to(tl.float32, bitcast=True)


def imitate_bfloat16(monkeypatch):
    """The interpreter's bfloat16 is wrong, so it gets that build's tile, with operands rounded but kept in float32."""
    usual = gpu_chunks._tile

    def tile(plan, problem):
        return replace(usual(SimpleNamespace(dtype="bfloat16", shared=plan.shared), problem), dtype=tl.float32)

    monkeypatch.setattr(gpu_chunks, "_tile", tile)
    monkeypatch.setattr(gpu_chunk_products, "_operand", _rounded_to_bfloat16)


@pytest.mark.parametrize("decays", [1, 20])
@pytest.mark.parametrize("strain", STRAINS)
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_holds_the_usual_tolerance(decays, strain, dtype, monkeypatch):
    if imitated := dtype == "bfloat16" and not GPU:
        imitate_bfloat16(monkeypatch)
    keys, steep = STRAINS[strain]
    case = Case(Options(dtype="float16" if imitated else dtype), (0, 64))
    case.check(recurrence(case, decays, True, keys=keys, steep=steep), TOLERANCE[dtype])
