"""Two data-parallel ranks of a mixture of experts, whose forward passes wait for each other."""

import contextlib
import logging
import os
import signal
import traceback
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.spans.helpers import Case, counter, doc, engine, text
from tests.spans.server import free_port

FIRST = Case.of(text(0, 23), doc(1, 100), doc(2, 77), text(5, 9))
MOVED = Case.of(text(7, 11), doc(2, 77), doc(1, 100), text(5, 9))
GAP, REUSED = 8, 92 + 69
# For the whole of a rank's run. A rank that takes longer has hung.
PATIENCE_SECONDS = 120


def as_vllms_offline_example(rank, port):
    env = {"VLLM_DP_RANK": rank, "VLLM_DP_RANK_LOCAL": rank, "VLLM_DP_SIZE": 2, "VLLM_DP_MASTER_PORT": port}
    return env | {"VLLM_ENABLE_V1_MULTIPROCESSING": 1}, {}


def as_torchrun(rank, port):
    env = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return env, {"data_parallel_size": 2, "distributed_executor_backend": "external_launcher"}


def run_rank(model, env, options, log, together, pipe):
    os.setsid()
    handler = logging.FileHandler(log)
    logging.getLogger("vllm_patches").addHandler(handler)
    # vLLM would spawn the engine if an earlier test has probed for CUDA, and it would lose what tests patch.
    mock.patch("vllm.utils.system_utils.cuda_is_in_bad_fork", lambda: False).start()
    try:
        with engine(model, env={name: str(value) for name, value in env.items()}, **options) as llm:
            FIRST.run(llm, GAP)
            output = MOVED.run(llm, GAP)
            together.wait()
            fallbacks = counter(llm, "fallbacks", reason="configuration")
            pipe.send(SimpleNamespace(output=output, fallbacks=fallbacks, log=log.read_text()))
            signal.pause()
    except Exception:
        pipe.send(traceback.format_exc())


@pytest.fixture
def two_ranks(tiny, tmp_path):
    """Runs both cases on two ranks with the given toggles, each rank in a process group of its own."""
    from vllm.utils.system_utils import get_mp_context

    processes = []

    def run(launch, toggles):
        model, context, port, pipes = tiny("mixtral"), get_mp_context(), free_port(), []
        together = context.Barrier(2)
        for rank, toggle in enumerate(toggles):
            env, options = launch(rank, port)
            ours, theirs = context.Pipe()
            env["VLLM_PATCHES_SPAN_CACHE"] = toggle
            arguments = (model, env, options, tmp_path / f"{rank}.log", together, theirs)
            processes.append(context.Process(target=run_rank, args=arguments))
            processes[-1].start()
            pipes.append(ours)
        results = []
        for pipe in pipes:
            assert pipe.poll(PATIENCE_SECONDS), "a rank hangs"
            results.append(pipe.recv())
            assert not isinstance(results[-1], str), results[-1]
        return results

    yield run
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


@pytest.fixture(scope="module")
def reference(tiny):
    from tests.spans.reference import Reference

    return Reference(tiny("mixtral"), anchor=[1])


@pytest.mark.parametrize("launch", [as_vllms_offline_example, as_torchrun])
def test_ranks_that_agree_both_reuse_spans(two_ranks, reference, launch):
    for rank in two_ranks(launch, toggles=(1, 1)):
        assert rank.output.num_cached_tokens == REUSED
        assert reference.error(rank.output, MOVED.spans, GAP) < 1e-3


@pytest.mark.parametrize("launch", [as_vllms_offline_example, as_torchrun])
def test_with_the_toggle_on_one_rank_both_start_and_run_exactly(two_ranks, reference, monkeypatch, launch):
    monkeypatch.setattr("vllm_patches.spans.hooks.engine.data_parallel._WAIT_SECONDS", 1)
    with_toggle, without = two_ranks(launch, toggles=(1, 0))
    assert max(reference.error(rank.output, [], 0) for rank in (with_toggle, without)) < 1e-3
    assert with_toggle.log.count("data-parallel rank 1 did not join the self-check") == 1
    assert with_toggle.fallbacks == 2


def test_a_rank_that_comes_after_the_others_gave_up_does_not_run_the_pass_alone(monkeypatch):
    from torch.distributed import HashStore

    from vllm_patches.spans.hooks.engine import data_parallel

    monkeypatch.setattr(data_parallel, "_WAIT_SECONDS", 0)
    store = HashStore()
    assert [data_parallel._absent_ranks(store, rank, 2) for rank in (0, 1)] == ["1", "1"]
