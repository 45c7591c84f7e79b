"""Triton's compiler refuses some code that its interpreter runs, so the ways of scoring are also compiled."""

import pytest

from archc.codegen.gpu.plan import compile_plan
from archc.options import Options
from archc.plugins.attend import attend
from tests.operators.case import Case, node_of
from tests.operators.table import TABLE


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["relative window", "scored decode", "scored blocks", "head alone"])
def test_it_compiles(name):
    (entry,) = (entry for entry in TABLE if (entry.operator, entry.name) == (attend, name))
    case = Case(Options(dtype="bfloat16", max_context=2**15), *entry.rows)
    launches = compile_plan(node_of(entry.build(case)), case.options, 89).schedules[89].launches
    assert ("relative_biases" in {launch.kernel.entry for launch in launches}) == name.startswith("relative")
