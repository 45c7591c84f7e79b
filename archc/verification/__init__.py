"""Checking a bundle, or another tool's ONNX graph, against eager execution on the original weights.

`subjects.py` has the entry point. The reports and their files import no torch.
"""
