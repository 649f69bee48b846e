"""A real `vllm serve`. Only vLLM's plugin entry point brings the patches in."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

from tests import gpu
from tests.spans.helpers import EFFORT, needs_less_effort

# 95 blocks of 16 tokens: a few requests fill it.
SMALL_POOL = ["--block-size=16", "--num-gpu-blocks-override=96", "--max-model-len=768", "--max-num-seqs=32"]


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log: Path

    def metric(self, name, **labels):
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(httpx.get(f"{self.url}/metrics").text)
        samples = [
            sample for family in families for sample in family.samples if sample.name == f"vllm:{name}"
        ]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def reset(self):
        """Empties the cache. vLLM refuses while any block is held."""
        return httpx.post(f"{self.url}/reset_prefix_cache").json()["success"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def serve(model, log, *arguments, spawns=False, **variables):
    """Unless it `spawns` its engines, as it would by itself, it forks them and starts in half the time."""
    port = free_port()
    command = [str(Path(sys.executable).with_name("vllm")), "serve", model, "--served-model-name=model"]
    command += ["--host=127.0.0.1", f"--port={port}", "--dtype=float32"]
    command += gpu.SERVER_ARGUMENTS if gpu.enabled else ["--enforce-eager"]
    command += ["--enable-prompt-tokens-details", "--disable-uvicorn-access-log", *arguments]
    env = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
    if "VLLM_V1_SPANS_ENABLED" not in variables:
        env["VLLM_PATCHES_SPAN_CACHE"] = "1"
    env |= gpu.ENVIRONMENT if gpu.enabled else {"VLLM_PATCHES_CPU_PLATFORM": "1"}
    env |= {} if spawns or gpu.enabled else {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    env |= {"VLLM_SERVER_DEV_MODE": "1", **variables}
    if env.get("VLLM_V1_SPANS_ENABLED") != "0" and needs_less_effort(model, [*env, *arguments]):
        command.append(f'--gap-policy-config={{"effort": {EFFORT}}}')
    with log.open("w") as file:
        process = subprocess.Popen(command, env=env, stdout=file, stderr=file, start_new_session=True)
    try:
        server = Server(f"http://127.0.0.1:{port}", process, log)
        while not _is_up(server):
            if process.poll() is not None:
                raise RuntimeError(f"the server did not start:\n{log.read_text()[-4000:]}")
            time.sleep(0.5)
        yield server
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _is_up(server):
    try:
        return httpx.get(f"{server.url}/health").is_success
    except httpx.TransportError:
        return False
