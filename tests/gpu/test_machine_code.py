"""What the cubins of DeepSeek-V4's attention are made of, at its real width. Reading them needs no GPU."""

import re
import subprocess
from functools import cache

import pytest
import triton

from archc.codegen.gpu.plan import compile_plans
from archc.plugins.attend import attend
from benchmarks.gpu import real_width

fused = cache(real_width.fused)


def listings(kind, sm, folder):
    """The resources and instructions of each `flash` kernel in a layer of this kind, as a build would choose them."""
    graph, options = fused("deepseek_v4")
    nodes = graph.find_nodes(op="call_function", target=attend)
    node = next(node for node in nodes if (node.kwargs["selection"] is not None) == (kind == "CSA"))
    (plan,) = compile_plans([node], options, [sm], slots=True)
    images = {launch.kernel.image for launch in plan.schedules[sm].launches if launch.kernel.entry == "flash"}
    assert images
    for image in images:
        (folder / "flash.cubin").write_bytes(image)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", folder / "flash.cubin"]
        yield subprocess.run(command, capture_output=True, text=True, check=True).stdout


def products(listing):
    """HMMA is `mma.sync`, HGMMA is SM 90's `wgmma`, and UTCHMMA is SM 100's `tcgen05.mma`."""
    return set(re.findall(r"\b(HMMA|HGMMA|UTCHMMA)\b", listing))


@pytest.mark.parametrize("kind", ["CSA", "HCA"])
def test_on_sm_90_it_spills_no_register(kind, tmp_path):
    for listing in listings(kind, 90, tmp_path):
        assert re.findall(r"STACK:(\d+)", listing) == ["0"]
        assert products(listing) == {"HGMMA"}


@pytest.mark.parametrize("kind", ["CSA", pytest.param("HCA", marks=pytest.mark.sweep)])
def test_on_sm_100_it_multiplies_in_tensor_memory(kind, tmp_path):
    for listing in listings(kind, 100, tmp_path):
        assert products(listing) == {"UTCHMMA"}
