"""Packages that add blocks. Each is installed by putting its module and its metadata on the path."""

import re
import shutil
import sys

import pytest

import archc
from archc import grammar
from archc.cli import main
from archc.grammar.registry import registry
from tests.building import ROOT, TINY

GLA = re.findall(r"```python\n(.*?)```", (ROOT / "docs/adding-a-mixer.md").read_text(), re.DOTALL)[0]
SOURCE = TINY.replace("gdn(key_heads = 1, value_heads = 1,", "gla(heads = 2,")


@pytest.fixture
def install(tmp_path, monkeypatch):
    names = []

    def install(code, name="my_mixers", value="Gla"):
        site = tmp_path / name
        (info := site / f"{name}-1.0.dist-info").mkdir(parents=True)
        (site / f"{name}.py").write_text(code)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[archc.blocks]\nmine = {name}:{value}\n")
        monkeypatch.syspath_prepend(site)
        names.append(name)
        registry.cache_clear()
        return site

    yield install
    for name in names:
        sys.modules.pop(name, None)
    registry.cache_clear()


def cli(*arguments):
    with pytest.raises(SystemExit) as exit:
        main(list(map(str, arguments)))
    return exit.value.code


def test_the_command_line_builds_and_verifies_a_packages_mixer(install, tmp_path, capsys):
    site = install(GLA)
    (source := tmp_path / "own.arch").write_text(SOURCE)
    assert cli("cost", source) == cli("build", source, "-o", tmp_path / "out") == 0
    assert cli("verify", tmp_path / "out", "--quick") == 0
    assert "verified" in capsys.readouterr().out

    shutil.rmtree(site)
    registry.cache_clear()
    assert archc.load(tmp_path / "out")([[1, 2]]).shape == (1, 260)
    assert cli("verify", tmp_path / "out") == 3
    assert "needs the package my_mixers" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("code", "value", "message"),
    [
        ("import not_there", "Gla", "ModuleNotFoundError: No module named 'not_there'"),
        (GLA, "Missing", "has no attribute 'Missing'"),
        (GLA, "project", "not a class derived from"),
        (GLA.replace("@dataclass(frozen=True, kw_only=True)\n", ""), "Gla", "needs the decorator"),
        (GLA.replace('keyword = "gla"', ""), "Gla", "its `keyword` must be"),
        (GLA.replace("def lower", "def forward"), "Gla", "no `lower` method"),
        (GLA.replace("slowness: float", "slowness: dict[str, int]"), "Gla", "its option `slowness` must be"),
    ],
    ids=["import", "name", "function", "decorator", "keyword", "lower", "option"],
)
def test_a_broken_package_stops_only_the_sources_that_need_it(install, code, value, message):
    install(code, value=value)
    assert len(grammar.parse(TINY).layers) == 2
    with pytest.raises(grammar.SourceError, match=f"of the package `my_mixers` cannot be used: .*{message}"):
        grammar.parse(SOURCE)


def test_a_keyword_with_two_owners_is_refused(install):
    install(GLA)
    install(GLA, "second")
    install(GLA.replace('"gla"', '"gqa"'), "third")
    with pytest.raises(grammar.SourceError) as error:
        grammar.parse(SOURCE)
    assert "`gla` is defined by both the package `second` and the package `my_mixers`" in str(error.value)
    assert "`gqa` is defined by both archc and the package `third`" in str(error.value)
