"""Plans at the released models' sizes: compiled for each GPU, and run where there is one."""

import subprocess
import sys
from itertools import pairwise

import pytest

from archc.codegen.gpu.launch_plan import Plan
from archc.codegen.gpu.plan import compile_plan, compile_plans, draft_plan, shared_memory
from archc.errors import ArchcError
from archc.options import Options
from tests.gpu import evaluator
from tests.gpu.harness import needs_gpu
from tests.gpu.published import PUBLISHED, SLOTS
from tests.operators.case import Case, node_of
from tests.operators.forms import GPU_KERNELS
from tests.operators.operands import recurrence

OPTIONS = Options(dtype="bfloat16")
SMS = (80, 90, 120)  # the last has the least shared memory


def published(name):
    return node_of(PUBLISHED[name](Case(OPTIONS, (0, 1))))


@pytest.mark.parametrize("name", PUBLISHED)
def test_kernels_compile_within_each_gpus_shared_memory(name, request):
    sms = SMS if request.config.getoption("sweep") or name == "Gemma 4 window" else SMS[-1:]
    (plan,) = compile_plans([published(name)], OPTIONS, sms, slots=True)
    assert Plan.from_bytes(plan.to_bytes()) == plan
    for sm in sms:
        kernels = [launch.kernel for launch in plan.schedules[sm].launches]
        assert kernels and all(
            cubin.image.startswith(b"\x7fELF") and cubin.shared <= shared_memory(sm) for cubin in kernels
        )


@pytest.mark.parametrize("name", PUBLISHED)
def test_grids_are_legal_and_the_workspace_is_bounded_and_never_shrinks(name):
    schedule, lengths = draft_plan(published(name), OPTIONS, 90).schedules[90], (1, 2, 5, 17, 64, 513, 8192, 2**17)

    def workspace(batch, tokens):
        return evaluator.offsets(schedule, batch=batch, tokens=tokens)[-1]

    for batch in (1, 3, 64):
        for tokens in lengths:
            grids = [grid for _, grid, _ in evaluator.calls(schedule, batch=batch, tokens=tokens)]
            assert grids and all(0 < x < 2**31 and 0 < y < 2**16 and 0 < z < 2**16 for x, y, z in grids)
        assert all(workspace(batch, a) <= workspace(batch, b) <= workspace(2 * batch, b) for a, b in pairwise(lengths))
    if "index" in name:
        assert workspace(1, 2**17) <= 2**29


def test_a_plan_names_its_operands_and_the_state_that_it_updates():
    plan = draft_plan(node_of(recurrence(Case(OPTIONS, (0, 1)), decays=1, delta=False)), OPTIONS, 90)
    assert [port.name for port in plan.inputs] == ["q", "k", "v", "state", "lengths", "decay"]
    assert [(port.alias, port.row_bytes) for port in plan.outputs] == [(None, 0), (3, 2 * 20 * 36 * 4)]


def test_tiles_shrink_to_fit_tensor_memory(monkeypatch):
    def columns():
        launches = compile_plan(node, OPTIONS, 100).schedules[100].launches
        return max(launch.kernel.tensor_columns for launch in launches)

    node = published("Gemma 4 window")
    most = columns()
    assert 0 < most <= 512
    monkeypatch.setattr("archc.codegen.gpu.plan.TENSOR_COLUMNS", most - 1)
    assert columns() < most


def test_an_old_gpu_is_refused():
    with pytest.raises(ArchcError, match="do not support SM 75"):
        compile_plan(published("Mamba-1"), OPTIONS, 75)


def test_the_launcher_needs_neither_torch_nor_triton():
    check = "import sys, archc.codegen.gpu.launcher; sys.exit(bool({'torch', 'triton'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", check], check=True)


@needs_gpu
@pytest.mark.parametrize(
    "rows", [((SLOTS - 1, 1), (300, 1)), ((SLOTS - 270, 270), (40, 77))], ids=["decode", "prefill"]
)
@pytest.mark.parametrize("name", PUBLISHED)
def test_kernels_match_their_definitions_at_published_sizes(name, rows):
    case = Case(OPTIONS, *rows)
    case.check(PUBLISHED[name](case), GPU_KERNELS)
