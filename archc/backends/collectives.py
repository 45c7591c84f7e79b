"""The small library by which the collectives of an ONNX graph call their host. Its source is `collectives.c`."""

import os
import platform
import shlex
import shutil
from hashlib import blake2b
from pathlib import Path

from archc.backends.base import Job
from archc.codegen.tools import run_tool
from archc.errors import UnavailableError

SOURCE = Path(__file__).with_suffix(".c")


def collective_library(job: Job, compiler: list[str] | None = None) -> dict[str, str]:
    """If the graph is a rank's, write the library and return its details. `compiler` is for another machine."""
    if job.options.tensor_parallel == 1:
        return {}
    command = compiler or shlex.split(os.environ.get("CC") or "cc")
    if not shutil.which(command[0]):
        raise UnavailableError(f"--tensor-parallel needs a C compiler: install `{command[0]}`, or set CC")
    name = f"collectives-{blake2b(SOURCE.read_bytes(), digest_size=6).hexdigest()}.so"
    run_tool(
        "compiling the collectives", [*command, "-O2", "-shared", "-fPIC", "-o", job.folder.absolute() / name, SOURCE]
    )
    return {"collective_library": name} | ({} if compiler else {"machine": platform.machine()})
