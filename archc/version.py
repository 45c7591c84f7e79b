"""The one place that has archc's version. A clone that was never installed has no package metadata."""

__version__ = "0.3.0"
