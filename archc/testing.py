"""Verification as an assertion, for pytest."""

from pathlib import Path
from typing import Any

import pytest

from archc.errors import UnavailableError
from archc.verification.report.report import Report
from archc.verification.subjects import verify


def assert_verified(path: str | Path, *, skip_unavailable: bool = False, **options: Any) -> Report:
    """Fail the test with the report's summary unless `archc.verify(path, **options)` passes.

    A check that this machine cannot run is an error, or with `skip_unavailable` a skipped test.
    """
    __tracebackhide__ = True
    try:
        report = verify(path, **options)
    except UnavailableError as error:
        if skip_unavailable:
            pytest.skip(str(error))
        raise
    if not report.passed:
        pytest.fail(report.summary(), pytrace=False)
    return report
