"""The `tensorrt` target. This module imports nothing, so that the process that builds an engine starts quickly."""
