"""What the manual says about the code."""

import re
import sys
from types import ModuleType

import numpy as np
import pytest

from archc.backends.onnxruntime import BACKEND
from archc.options import Options
from archc.passes import PASSES
from tests.backends.onnx_graphs import job_for, running
from tests.building import ROOT
from tests.zoo import eager, logits, model, prompts

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def first_column(page):
    return re.findall(r"^\| `([^`]+)` \|", (ROOT / "docs" / page).read_text(), re.MULTILINE)


def test_the_architecture_page_lists_the_folders_and_passes():
    named = first_column("contributing/architecture.md")
    folders = {f"{path.parent.name}/" for path in (ROOT / "archc").glob("*/__init__.py")}
    assert {name for name in named if re.fullmatch(r"\w+/", name)} == folders
    assert named[-len(PASSES) :] == [rewrite.__name__ for rewrite in PASSES]


def anchors(page):
    """GitHub's names for a page's headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.+)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append((path, anchor))
    assert broken == []


def test_the_example_mixer_compiles_as_written(tmp_path, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/adding-a-mixer.md").read_text(), re.DOTALL)
    monkeypatch.setitem(sys.modules, "gla", module := ModuleType("gla"))
    exec(code, vars(module))
    spec = model((module.Gla(heads=3, head_dim=10),))
    job = job_for(spec, Options(max_context=256), tmp_path, BACKEND.formats, fuses_tokenwise=True)
    got = logits(running(job, BACKEND.write(job)), prompts(), "ragged")
    np.testing.assert_allclose(got, logits(eager(spec), prompts()), atol=1e-4)
