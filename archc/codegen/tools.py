"""Running compilers and linkers, and where their results are kept between builds."""

import os
import subprocess
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from archc.errors import UnavailableError


def cache_folder(*names: str) -> Path:
    folder = Path(os.environ.get("ARCHC_CACHE") or user_cache_path("archc"), *names).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def run_tool(doing: str, command: list[Any], **more: Any) -> None:
    done = subprocess.run(command, capture_output=True, text=True, **more)
    if done.returncode:
        raise UnavailableError(f"{doing} failed: {done.stderr.strip()[-4000:] or f'exit status {done.returncode}'}")
