"""Takes the runtime's files from the repository's own package, or from the copy of them in an sdist."""

from pathlib import Path
from runpy import run_path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HERE = Path(__file__).resolve().parent
ROOT = HERE if (HERE / "PKG-INFO").exists() else HERE.parents[1]


def version() -> str:
    return run_path(str(ROOT / "archc/version.py"))["__version__"] + "+runtime"


class RuntimeFiles(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise ValueError("the runtime cannot be installed with --editable, since its files are copied")
        package = ROOT / "archc"
        paths = {path for pattern in self.config["files"] for path in package.glob(pattern)}
        for path in sorted(paths - {package / name for name in self.config["without"]}):
            build_data["force_include"][str(path)] = path.relative_to(ROOT).as_posix()
        beside_metadata = build_data["extra_metadata" if self.target_name == "wheel" else "force_include"]
        beside_metadata[str(ROOT / "LICENSE")] = "LICENSE"
