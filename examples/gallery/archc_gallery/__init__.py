"""Mixers from recent papers. `pyproject.toml` registers each with archc."""
