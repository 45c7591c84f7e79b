"""The files that a verification leaves for CI. They always tell of the latest run."""

from html import escape
from pathlib import Path

from archc.errors import ArchcError
from archc.verification.report.junit import Test, suite
from archc.verification.report.page import page
from archc.verification.report.report import Report
from archc.version import __version__


def write_report(junit: Path | None, html: Path | None, report: Report) -> None:
    if junit:
        _write(junit, report.junit())
    if html:
        _write(html, page(report))


def write_unfinished(junit: Path | None, html: Path | None, name: str, cause: str) -> None:
    if junit:
        _write(junit, suite(name, [Test("verify", "error", cause)], {"archc": __version__}))
    if html:
        title = escape(f"NOT VERIFIED: {name}")
        _write(
            html,
            f'<!doctype html>\n<meta charset="utf-8">\n<title>{title}</title>\n<h1>{title}</h1>\n<p>{escape(cause)}\n',
        )


def _write(path: Path, content: str) -> None:
    if path.is_dir():
        raise ArchcError(f"{path} is a folder; name a file to write")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content, encoding="utf-8", errors="replace")
