"""Runs a scenario on real vLLM in a process of its own, forked from one that has imported vLLM once.

Scenarios register devices and fill vLLM's caches, which cannot be undone, and an engine in pytest's own
process would have rebound `torch.cuda`.
"""

import functools
import logging
import multiprocessing
import multiprocessing.forkserver
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import pytest

import vllm_patches
from vllm_patches.core.guards import in_range, release_of


def release_is(versions):
    return in_range(release_of(version("vllm")), versions)


def only_on(versions):
    return pytest.mark.skipif(not release_is(versions), reason=f"vLLM {versions} only")


@dataclass
class Outcome:
    returned: object
    error: str
    trace: str
    log: list
    status: dict

    @property
    def value(self):
        if self.error:
            pytest.fail(self.trace, pytrace=False)
        return self.returned

    @property
    def warnings(self):
        return [line for line in self.log if line.startswith("WARNING")]


def stock(scenario, *args, **variables):
    return patched(scenario, *args, VLLM_PATCHES_ENABLED="0", **variables)


def patched(scenario, *args, **variables):
    with ProcessPoolExecutor(1, mp_context=_fork_server()) as pool:
        return pool.submit(_run, scenario, args, variables).result()


@functools.cache
def _fork_server():
    ours = ("VLLM_", "TRITON_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)} | {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_PATCHES_ENABLED": "0",
    }
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "tests.patches.real_vllm"])
    with mock.patch.dict(os.environ, environment, clear=True):
        multiprocessing.forkserver.ensure_running()
    return context


def _run(scenario, args, variables):
    log, returned, error, trace = [], None, "", ""
    handler = logging.Handler()
    handler.emit = lambda record: log.append(f"{record.levelname} {record.getMessage()}")
    logging.getLogger("vllm_patches").addHandler(handler)
    del os.environ["VLLM_PATCHES_ENABLED"]
    os.environ.update(variables)
    try:
        vllm_patches.apply_all()
        returned = scenario(*args)
    except Exception as raised:
        error, trace = f"{type(raised).__name__}: {raised}", traceback.format_exc()
    return Outcome(returned, error, trace, log, {record.name: record for record in vllm_patches.status()})
