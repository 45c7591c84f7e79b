"""Every form of every operator against its definition."""

from importlib import import_module
from pkgutil import iter_modules

import pytest

from archc import plugins
from archc.ir import ops
from archc.ir.op import Op
from archc.options import Options
from archc.plugins.attend import attend_latent
from archc.plugins.cache import read_rows, write_rows
from archc.plugins.collective import COLLECTIVE_OPS
from archc.plugins.linear import adapted_linear
from archc.plugins.tokenwise import PRIMITIVES
from tests.gpu.harness import kernels_of
from tests.operators.case import Case, node_of
from tests.operators.forms import FORMS, OLD_ARM
from tests.operators.layouts import LAYOUTS
from tests.operators.table import TABLE

ENTRIES = [*TABLE, *LAYOUTS]
PLUGINS = [import_module(f"archc.plugins.{plugin.name}") for plugin in iter_modules(plugins.__path__)]
OPERATORS = {*PRIMITIVES, *(value for plugin in PLUGINS for value in vars(plugin).values() if isinstance(value, Op))}
OPERATORS -= set(COLLECTIVE_OPS)  # which a host runs
# The forms that do not exist, since a pass rewrites the operator first, or makes it for one target alone.
ABSENT = {
    ops.phases: ("portable", "cpu", "gpu"),
    attend_latent: ("portable", "cpu"),
    adapted_linear: ("portable", "gpu"),
    read_rows: ("cpu",),
    write_rows: ("cpu",),
}


def default_dtypes(entry, form):
    if entry.size not in (None, form.sizes):
        return ()
    return [dtype for dtype in entry.dtypes if dtype in form.dtypes] or entry.dtypes[:1]


RUNS = [
    pytest.param(
        entry,
        form,
        dtype,
        id=f"{entry.operator}-{entry.name}-{form.name}-{dtype}",
        marks=[*form.marks, *([] if dtype in default_dtypes(entry, form) else [pytest.mark.sweep])],
    )
    for entry in ENTRIES
    for form in FORMS
    if form.kind not in ABSENT.get(entry.operator, ())
    for dtype in entry.dtypes
    if form.takes(entry, dtype)
]


def built(entry, form, dtype):
    case = Case(Options(dtype=dtype, max_context=2**15, **entry.options | form.options), *entry.rows)
    return case, entry.build(case)


@pytest.fixture(scope="module")
def prepared(request):
    runs = [item.callspec.params for item in request.session.items if "prepared" in item.fixturenames]
    for form in FORMS:
        cases = (built(**run) for run in runs if run["form"] is form)
        form.prepare((case, node_of(result)) for case, result in cases)


@pytest.mark.usefixtures("prepared")
@pytest.mark.parametrize(("entry", "form", "dtype"), RUNS)
def test_matches_the_definition(entry, form, dtype, monkeypatch):
    for name, value in entry.patches.items():
        monkeypatch.setattr(name, value)
    case, result = built(entry, form, dtype)
    node = node_of(result)
    assert entry.operator in {inner.target for inner in node.kwargs.get("body", node.graph).nodes} | {node.target}
    if entry.launches and form.kind == "gpu":
        assert kernels_of(case, result) == entry.launches
    case.check(result, form, entry.tolerances.get(form.kind))


@pytest.mark.parametrize("form", [form for form in FORMS if form is not OLD_ARM], ids=lambda form: form.name)
def test_every_operator_has_a_case_that_runs_whenever_the_form_does(form):
    needed = {operator for operator in OPERATORS if form.kind not in ABSENT.get(operator, ())}
    taken = (entry for entry in ENTRIES for dtype in default_dtypes(entry, form) if form.takes(entry, dtype))
    missing = needed - {entry.operator for entry in taken}
    assert not missing, f"add {sorted(map(str, missing))} to tests/operators/table.py"
