"""The instructions that this machine's processor has."""

import sys
from pathlib import Path

CPUINFO = Path("/proc/cpuinfo")


def present_flags() -> set[str]:
    """As Linux names them: x86 lists them as `flags`, and Arm as `Features`. Other systems give none."""
    lines = CPUINFO.read_text().splitlines() if sys.platform == "linux" else []
    return {flag for line in lines if line.startswith(("flags", "Features")) for flag in line.partition(":")[2].split()}
