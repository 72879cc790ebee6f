"""Adds the compiled kernels to the wheel. If no compiler can be had, the wheel is pure Python."""

import runpy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        script = runpy.run_path(str(Path(self.root, "scripts", "build_kernels.py")))
        build = script["build"]
        self._scratch = TemporaryDirectory()
        if version == "editable":
            build()
            return
        scratch = Path(self._scratch.name)
        for library in build(scratch / "bertsmith"):
            build_data["force_include"][str(library)] = library.relative_to(scratch).as_posix()
            # The libraries have a plain C interface, so one wheel serves every release of Python and PyTorch.
            build_data["tag"] = f"py3-none-{script['sets'].this_platform()}"
            build_data["pure_python"] = False

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
