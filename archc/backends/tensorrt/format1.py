"""Engines with plugins in format 1 bundles. Their plugin was Python, so they are built again with a plugin library.

Such a bundle has its graph and weights, and in `kernels/` a file for each kind of plugin node: a line of JSON with the
shapes of its results, and then its launch plan in JSON.
"""

import json
from base64 import b64decode
from pathlib import Path
from typing import Any

from archc.codegen.gpu.library import link
from archc.runtime.launch_plan import Axis, Cubin, Launch, Plan, Port, Schedule

VERSION = "1"  # what TensorRT's parser assumes of a plugin node that names none
BATCH: Axis = ("batch", 1)


def write_library(bundle: Path, folder: Path) -> Path:
    plans = {path.stem: _plan(path.read_bytes()) for path in sorted(bundle.glob("kernels/*.plan"))}
    return link(plans, folder, VERSION).path


def _plan(serialized: bytes) -> Plan[Cubin]:
    results, plan = map(json.loads, serialized.split(b"\n", 1))
    inputs = [
        Port(port["name"], port["dtype"], (BATCH, ("tokens", 1)) if index == plan["sized_by"] else ())
        for index, port in enumerate(plan["inputs"])
    ]
    outputs = [
        Port(**port, lead=(BATCH, ("tokens", it["rate"])) if it["rate"] else (BATCH,), shape=tuple(it["shape"]))
        for port, it in zip(plan["outputs"], results, strict=True)
    ]
    schedules = {
        int(sm): Schedule(list(map(_launch, it["launches"])), it["scratch"], it["turns"])
        for sm, it in plan["schedules"].items()
    }
    return Plan(inputs, outputs, plan["sized_by"], schedules)


def _launch(data: dict[str, Any]) -> Launch[Cubin]:
    cubin = Cubin(**data["kernel"] | {"image": b64decode(data["kernel"]["image"])})
    return Launch(cubin, data["when"], data["grid"], data["pointers"], data["integers"])
