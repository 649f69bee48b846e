"""`vllm-router` in front of real servers."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import httpx

from tests.spans.server import free_port


@contextlib.contextmanager
def router(servers, log, *arguments):
    port = free_port()
    command = [Path(sys.executable).with_name("vllm-router"), "--host=127.0.0.1", f"--port={port}"]
    command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}", *arguments]
    command += ["--worker-startup-check-interval=1", "--worker-urls", *(server.url for server in servers)]
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file)
    try:
        while not _is_up(url := f"http://127.0.0.1:{port}"):
            if process.poll() is not None:
                raise RuntimeError(f"the router did not start:\n{log.read_text()[-4000:]}")
            time.sleep(0.2)
        yield url
    finally:
        process.kill()
        process.wait()


def _is_up(url):
    with contextlib.suppress(httpx.TransportError):
        return bool(httpx.get(f"{url}/health"))
    return False
