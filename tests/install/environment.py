"""A virtual environment outside the checkout."""

import configparser
import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import time
import venv
from importlib import metadata
from pathlib import Path

import httpx
from packaging.requirements import Requirement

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
        # pip installs nothing but this package here, so what it would have fetched is linked in.
        self._required = folder / "required"
        self._required.mkdir()
        for path in _required_paths():
            (self._required / path.name).symlink_to(path)
        self.use("without_vllm")

    def use(self, libraries):
        self._using = libraries
        (self.site_packages / "libraries.pth").write_text(f"{self.libraries[libraries]}\n{self._required}\n")

    def files(self):
        return {path for path in self.prefix.rglob("*") if not path.is_dir()}

    def _variables(self, **variables):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("VLLM_", "PYTHON", "TRITON_"))}
        return {**inherited, "PATH": f"{self.prefix}/bin{os.pathsep}{os.environ['PATH']}", **variables}

    def run(self, *command, check=True, **variables):
        variables = self._variables(**variables)
        done = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    @contextlib.contextmanager
    def serve(self, model, **variables):
        """Yields the URL of `vllm serve MODEL`, with no more added than a CPU and loopback need."""
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        url, log = f"http://127.0.0.1:{port}", self.folder / "server.log"
        # vLLM is linked in and not installed, so this environment's Python runs the real `vllm` script.
        command = ["python", Path(sys.executable).with_name("vllm"), "serve", model]
        command += ["--host=127.0.0.1", f"--port={port}", "--enforce-eager"]
        variables = self._variables(VLLM_PATCHES_CPU_PLATFORM="1", **variables)
        with log.open("w") as file:
            process = subprocess.Popen(
                command, cwd=self.folder, env=variables, stdout=file, stderr=file, start_new_session=True
            )
        try:
            while not _is_up(url):
                assert process.poll() is None, log.read_text()[-4000:]
                time.sleep(0.5)
            yield url
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def pip(self, action, *arguments):
        """Without vLLM in sight, which halves the time that pip takes."""
        using = self._using
        self.use("without_vllm")
        options = ["-y"] if action == "uninstall" else ["--no-index", "--no-deps", "--no-build-isolation"]
        self.run("python", "-m", "pip", action, *options, *arguments)
        self.use(using)


@functools.cache
def _required_paths():
    """The installed modules of setup.cfg's `install_requires`, and of whatever those require."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    waiting, paths = setup["options"]["install_requires"].strip().splitlines(), set()
    while waiting:
        requirement = Requirement(waiting.pop())
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            found = metadata.distribution(requirement.name)
            names = {file.parts[0] for file in found.files} - {"..", "__pycache__"}
            paths |= {found.locate_file(name) for name in names}
            waiting += found.requires or []
    return paths


def _is_up(url):
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False
