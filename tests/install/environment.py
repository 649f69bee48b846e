"""A virtual environment outside the checkout."""

import os
import subprocess
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
SIZE = "VLLM_AR_FLASHINFER_WORKSPACE_BUFFER_SIZE"
PRINT_SIZE = "import vllm.envs; print(vllm.envs.VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE)"

# Each prints the size that vLLM would give a workspace.
WAYS_IN = {
    "import": ("python", "-c", f"import vllm_patches; {PRINT_SIZE}"),
    "plugin": ("python", EXAMPLES / "ways_in/by_plugin.py"),
    "hook": ("vllm-patches", "run", "--", "python", "-c", PRINT_SIZE),
}


class Environment:
    def __init__(self, folder, libraries):
        self.folder, self.libraries = folder, libraries
        self.prefix = folder / "venv"
        venv.create(self.prefix, symlinks=True)
        [self.site_packages] = self.prefix.glob("lib/*/site-packages")
        self.use("without_vllm")

    def use(self, libraries):
        self._using = libraries
        (self.site_packages / "libraries.pth").write_text(f"{self.libraries[libraries]}\n")

    def files(self):
        return {path for path in self.prefix.rglob("*") if not path.is_dir()}

    def run(self, *command, check=True, **variables):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("VLLM_", "PYTHON", "TRITON_"))}
        variables = {**inherited, "PATH": f"{self.prefix}/bin{os.pathsep}{os.environ['PATH']}", **variables}
        done = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def pip(self, action, *arguments):
        """Without vLLM in sight, which halves the time that pip takes."""
        using = self._using
        self.use("without_vllm")
        options = ["-y"] if action == "uninstall" else ["--no-index", "--no-deps", "--no-build-isolation"]
        self.run("python", "-m", "pip", action, *options, *arguments)
        self.use(using)
