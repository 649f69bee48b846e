"""`pytest --gpu`: which tests run on a real GPU, and how their engines differ from those on the CPU platform.

Engines stay in float32, so that every tolerance is the same. vLLM then chooses its Triton attention backend.
The tests of low precision name their own types, and get whichever backend vLLM prefers for those.
"""

import pytest

# Files under tests/spans.
FILES = {
    "test_attention_kernel.py",
    "test_block_sizes.py",
    "test_chain.py",
    "test_connectors.py",
    "test_kernel.py",
    "test_latent.py",
    "test_layout.py",
    "test_mla_low_precision.py",
    "test_models.py",
    "test_processes.py",
    "test_query_aware.py",
    "test_reuse.py",
    "test_scheduling.py",
    "test_serve_command.py",
    "test_settings.py",
    "test_sharing.py",
    "test_speculation.py",
    "test_vision.py",
}
LEFT_OUT = {
    "test_two_workers_share": "needs two GPUs",
    "test_the_gpu_backend_runs_a_model_under_the_interpreter": "is about the CPU platform",
    "test_two_workers_choose_what_one_does": "needs two GPUs",
    "test_two_workers_match_one": "needs two GPUs",
    "test_two_ray_workers_match_one": "needs two GPUs",
    "test_each_of_two_data_parallel_ranks_reuses_moved_documents": "needs two GPUs",
    "test_an_engine_that_is_a_ray_actor_reuses_spans": "declares made-up GPUs to Ray",
    "test_a_forked_engine_reuses_spans": "a process that has used CUDA cannot fork",
    "test_the_default_block_size_is_16": "is about the CPU platform",
    "test_the_gpu_benchmark_runs_under_the_interpreter": "is about the CPU platform",
    "test_promise_7_prompt_embeddings_are_exact_and_counted": "hands the model a CPU tensor",
    "test_promise_8_learned_positions_get_exact_output_and_one_warning": "downloads a model",
}

# By default Triton multiplies float32 matrices with 10 bits of mantissa.
ENVIRONMENT = {"VLLM_PATCHES_CPU_PLATFORM": "0", "TRITON_F32_DEFAULT": "ieee"}
# The share of memory is small, since a test's engine can start while another is alive.
ENGINE_OPTIONS = {"enforce_eager": False, "async_scheduling": True, "gpu_memory_utilization": 0.2}
SERVER_ARGUMENTS = ["--async-scheduling", "--gpu-memory-utilization=0.2"]
# Each pass is one graph, and nothing is compiled, which would add to the start of each of dozens of engines.
GRAPHS_WITHOUT_COMPILING = {
    "mode": 0,
    "cudagraph_mode": "FULL",
    "prefill_cudagraph_capture_token_sizes": [16, 64, 256],
}

enabled = False


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the engine and kernel tests on a real GPU")


def pytest_configure(config):
    global enabled
    enabled = config.getoption("gpu")
    if enabled and not config.getoption("collectonly"):
        import torch

        if not torch.cuda.is_available():
            raise pytest.UsageError("no GPU: torch finds no CUDA or ROCm device. `make test` needs none.")


def pytest_ignore_collect(collection_path, config):
    if enabled and collection_path.is_file():
        in_spans = collection_path.is_relative_to(config.rootpath / "tests" / "spans")
        return not (in_spans and collection_path.name in FILES) or None
    return None


def pytest_collection_modifyitems(items):
    for item in items if enabled else ():
        if reason := LEFT_OUT.get(item.originalname):
            item.add_marker(pytest.mark.skip(reason=reason))


def engine_options(given):
    """A test that passes `enforce_eager=False` gets vLLM's own defaults: compiled, with piecewise graphs."""
    graphs = {} if "enforce_eager" in given else {"compilation_config": dict(GRAPHS_WITHOUT_COMPILING)}
    return ENGINE_OPTIONS | graphs | given


def check_engine(config, options):
    """vLLM turns graphs and asynchronous scheduling off by itself where it cannot use them."""
    assert config.device_config.device_type == "cuda"
    assert config.scheduler_config.async_scheduling == options["async_scheduling"]
    assert (config.compilation_config.cudagraph_mode.name == "NONE") == options["enforce_eager"]
