"""A report as one HTML page that needs no other file and runs no script."""

from importlib.resources import files
from math import log10

from jinja2 import Environment, StrictUndefined

from archc.verification.report.report import Report

DECADES = 3  # below the tolerance that the map of errors tells apart


def page(report: Report) -> str:
    template = files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template).render(report=report, colour=_colour)


def _colour(share: float) -> str:
    """For an error that is this share of its tolerance."""
    if share > 1:
        return "#d1242f"
    if not share:
        return "#f6f8fa"
    return f"hsl(210 70% {92 - 62 * max(0.0, 1 + log10(share) / DECADES):.0f}%)"
