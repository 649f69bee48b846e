"""An environment with one release of vLLM and this checkout, and running tests in it."""

import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

_UV = (sys.executable, "-m", "uv", "--quiet")
_TEST_TOOLS = ("pytest", "pytest-timeout", "hypothesis")


@dataclass(frozen=True)
class Environment:
    folder: Path

    @property
    def site_packages(self) -> Path:
        return next(self.folder.glob("venv/lib/*/site-packages"))

    def install(self, release: str | None, requirements: Sequence[str] = ()) -> bool:
        """Without a release, the newest. Files are linked from uv's cache, so a second time takes seconds."""
        vllm = [f"vllm=={release}"] if release else ["vllm", "--upgrade-package=vllm"]
        packages = [*vllm, *requirements, *_TEST_TOOLS, "--editable", str(ROOT)]
        return self._run(
            *_UV, "venv", "--allow-existing", "--python", sys.executable, self.folder / "venv"
        ) and self._run(*_UV, "pip", "install", "--exact", "--python", self._python, *packages)

    def passes(self, pytest_arguments: Sequence[str]) -> bool:
        return self._run(self._python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *pytest_arguments)

    @property
    def _python(self) -> Path:
        return self.folder / "venv/bin/python"

    def _run(self, *command: str | Path) -> bool:
        # Without bytecode, each new process would compile torch and vLLM again.
        variables = {"VLLM_CACHE_ROOT": str(self.folder / "vllm"), "PYTHONDONTWRITEBYTECODE": ""}
        return subprocess.run(command, cwd=ROOT, env=os.environ | variables).returncode == 0
