import os
from pathlib import Path

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are tiny, and the tests run side by side


def pytest_addoption(parser):
    parser.addoption(
        "--sweep", action="store_true", help="also run the tests marked `sweep`, which are too slow for CI"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "sweep: runs only with --sweep")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--sweep"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("sweep")])
        items[:] = [item for item in items if not item.get_closest_marker("sweep")]


@pytest.fixture(scope="session")
def shared():
    """A folder with `golden/` checkpoints and `models/published/` configs, which are too large to keep here."""
    if not (folder := os.environ.get("ARCHC_TEST_DATA")):
        pytest.skip("ARCHC_TEST_DATA is not set")
    return Path(folder)
