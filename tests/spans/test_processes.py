"""The engine and its workers in processes of their own."""

import multiprocessing
import os

import pytest

from tests.spans.helpers import Case, difference, doc, engine, run_all, scheduler_of, text
from vllm_patches.spans import GapPolicy, register_gap_policy

CASES = [Case.of(text(n, 23), doc(n % 2, 100), doc(2, 77), text(5, 9)) for n in range(3)]
# The first case's documents in the other order, and how many of their tokens are reused at a gap of 8.
MOVED, REUSED = Case.of(text(7, 11), doc(2, 77), doc(0, 100), text(5, 9)), 69 + 92


@pytest.fixture(scope="module")
def one_worker(tiny):
    with engine(tiny("llama")) as llm:
        return run_all(llm, CASES, max_tokens=20)


@pytest.fixture
def local_ray(real_vllm, monkeypatch):
    import ray

    # The first keeps Ray on loopback. Its API server, even with no dashboard, probes for cloud metadata.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *args, **kwargs: None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    ray.init(address="local", num_cpus=2, num_gpus=2, include_dashboard=False, object_store_memory=100 << 20)
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    yield
    ray.shutdown()


def check(llm, one_worker, reference):
    outputs = run_all(llm, CASES, max_tokens=20)
    assert max(difference(*pair) for pair in zip(outputs, one_worker, strict=True)) < 1e-4
    assert reference.error(outputs[0], CASES[0].spans) < 1e-3


def check_reuse(llm, reference):
    cold, warm = CASES[0].run(llm, 8), MOVED.run(llm, 8)
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, REUSED)
    assert reference.error(warm, MOVED.spans, 8) < 1e-3


@pytest.mark.parametrize(
    ("kind", "start_method"),
    [("tensor_parallel_size", "spawn"), ("tensor_parallel_size", "fork"), ("pipeline_parallel_size", "fork")],
)
def test_two_workers_match_one(tiny, one_worker, reference, kind, start_method):
    with engine(tiny("llama"), env={"VLLM_WORKER_MULTIPROC_METHOD": start_method}, **{kind: 2}) as llm:
        check(llm, one_worker, reference)


def test_two_ray_workers_match_one(tiny, one_worker, reference, local_ray):
    with engine(tiny("llama"), tensor_parallel_size=2, distributed_executor_backend="ray") as llm:
        check(llm, one_worker, reference)


def test_a_spawned_engine_splices_with_a_policy_registered_in_the_parent(tiny, reference):
    parent = os.getpid()

    class Elsewhere(GapPolicy):
        def get_gaps(self, request, num_computed_tokens, num_external_tokens):
            return [(start, start + (5 if os.getpid() != parent else 50)) for start, _ in request.spans]

    register_gap_policy("elsewhere", Elsewhere)
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    with engine(tiny("llama"), env=env, gap_policy_name="elsewhere") as llm:
        cold, warm = CASES[0].run(llm), CASES[2].run(llm)
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, 95 + 72)
    assert reference.error(warm, CASES[2].spans, 5) < 1e-3


def test_the_default_block_size_is_16(tiny):
    with engine(tiny("llama"), block_size=None) as llm:
        assert scheduler_of(llm).block_size == 16


def test_an_engine_in_this_process_reuses_spans_at_the_default_block_size(tiny, reference):
    with engine(tiny("llama"), block_size=None) as llm:
        check_reuse(llm, reference)


def test_a_forked_engine_reuses_spans(tiny, reference):
    with engine(tiny("llama"), env={"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}, block_size=None) as llm:
        (process,) = llm.llm_engine.engine_core.resources.engine_manager.processes
        assert isinstance(process, multiprocessing.context.ForkProcess)
        check_reuse(llm, reference)


def test_an_engine_that_is_a_ray_actor_reuses_spans(tiny, reference, local_ray):
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with engine(tiny("llama"), env=env, data_parallel_backend="ray") as llm:
        assert len(llm.llm_engine.engine_core.resources.engine_manager.local_engine_actors) == 1
        check_reuse(llm, reference)
