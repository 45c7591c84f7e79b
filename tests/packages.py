"""Installing a package for the length of a test, by putting its metadata and its modules on the path."""

import sys
import tomllib
from contextlib import contextmanager

import pytest

from archc.grammar.registry import registry
from tests.building import EXAMPLES

GALLERY = EXAMPLES / "gallery"


@contextmanager
def installed(site, name, blocks, code=None):
    """The package `name` with these entry points. Its metadata goes in `site`, as do its modules unless in `code`."""
    (info := site / f"{name}-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[archc.blocks]\n" + "".join(f"{a} = {b}\n" for a, b in blocks.items()))
    with pytest.MonkeyPatch.context() as patch:
        for folder in filter(None, (site, code)):
            patch.syspath_prepend(folder)
        registry.cache_clear()
        try:
            yield site
        finally:
            registry.cache_clear()
            for module in [module for module in sys.modules if module.partition(".")[0] == name]:
                del sys.modules[module]


def installed_gallery(site):
    """The gallery of this working tree, whatever the environment has."""
    project = tomllib.loads((GALLERY / "pyproject.toml").read_text())["project"]
    return installed(site, "archc_gallery", project["entry-points"]["archc.blocks"], GALLERY)
