"""Engines with plugins in format 1 bundles. Their plugin was Python, so they are built again with a plugin library.

Such a bundle has its graph and weights, and in `kernels/` a file for each kind of plugin node: a line of JSON with the
shapes of its results, and then its launch plan in JSON.
"""

import json
from dataclasses import replace
from pathlib import Path

from archc.codegen.gpu.launch_plan import Axis, Cubin, Plan
from archc.codegen.gpu.library import link

VERSION = "1"  # what TensorRT's parser assumes of a plugin node that names none
BATCH: Axis = ("batch", 1)


def write_library(bundle: Path, folder: Path) -> Path:
    plans = {path.stem: _plan(path.read_bytes()) for path in sorted(bundle.glob("kernels/*.plan"))}
    return link(plans, folder, VERSION).path


def _plan(serialized: bytes) -> Plan[Cubin]:
    results, rest = serialized.split(b"\n", 1)
    plan = Plan.from_bytes(rest)
    plan.inputs[plan.sized_by] = replace(plan.inputs[plan.sized_by], lead=(BATCH, ("tokens", 1)))
    outputs = [
        replace(port, lead=(BATCH, ("tokens", type["rate"])) if type["rate"] else (BATCH,), shape=tuple(type["shape"]))
        for port, type in zip(plan.outputs, json.loads(results), strict=True)
    ]
    return replace(plan, outputs=outputs)
