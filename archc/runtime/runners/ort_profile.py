"""Time by operator, from ONNX Runtime's own profiler."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from archc.errors import ArchcError
from archc.runtime.runners.base import Arrays, Profile

# Finds archc's operator in a node's name: `layers.3/mixer/attend/MatMul_7` in standard ONNX, or
# `attend_3/MatMul_7` in an older bundle, and `layers.3.attend#2` as a plugin.
OPERATOR = re.compile(r"(?:layers\.\w+\.|(?:[a-z_.\d]+/)*)([a-z_]+?)(?:_\d+)?(?:[/#]|_kernel_time)")


def read_profile(path: Path, steps: int) -> Profile:
    """Of the last `steps` steps, which follow as many that warmed the session up."""
    events = json.loads(path.read_bytes())
    starts = sorted(event["ts"] for event in events if event["name"] == "model_run")
    if len(starts) != 2 * steps:
        raise ArchcError("ONNX Runtime's profiler ran out of room for events; lower --prefill or --decode")
    counted = starts[steps]
    return own_times([event for event in events if event["name"].endswith("_kernel_time") and event["ts"] >= counted])


def own_times(events: list[dict[str, Any]]) -> Profile:
    """Each node's time, less that of the nodes in its body."""
    times, enclosing = Profile(), list[tuple[int, tuple[str, str]]]()
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        while enclosing and enclosing[-1][0] <= event["ts"]:
            enclosing.pop()
        named = OPERATOR.match(event["name"])
        key = named[1] if named else "other", event["args"]["op_name"]
        times[key] += event["dur"]
        if enclosing:
            times[enclosing[-1][1]] -= event["dur"]
        enclosing.append((event["ts"] + event["dur"], key))
    return +times


def by_step(profile: Profile, steps: dict[str, list[str]], calls: list[Arrays]) -> Profile:
    """Divide the time of the CPU's nodes among their steps, in proportion to the ticks that each counted."""
    ticks = Profile()
    for name, labels in steps.items():
        for label, count in zip(labels, np.sum([call[name] for call in calls], 0).tolist(), strict=True):
            operator, _, kernel = label.partition(" ")
            ticks[operator, kernel] += count
    time = profile.pop(("other", "Run"))
    return profile + Profile({key: max(1, time * count // ticks.total()) for key, count in ticks.items()})
