"""`python -m tests.cuda_platform.configure FOLDER` takes each case as far as it gets without a device.

It reads `cases.json`, and writes `stock.json` and `patched.json`. It never imports vllm_patches: vLLM does,
as a plugin.
"""

import copy
import json
import multiprocessing
import os
import pickle
import sys
import traceback
from pathlib import Path
from unittest import mock

from tests.cuda_platform import h100

SWITCHES = {"stock": {"VLLM_PATCHES_ENABLED": "0"}, "patched": {"VLLM_PATCHES_SPAN_CACHE": "1"}}
GRAPH_SIZES = (
    "compile_ranges_endpoints",
    "cudagraph_capture_sizes",
    "prefill_cudagraph_capture_token_sizes",
    "decode_cudagraph_capture_request_sizes",
)


def refuse_the_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        # No `except Exception` may hide it.
        raise SystemExit(f"building a configuration used the network: {event} {arguments}")


def attention_backend(config):
    """What vLLM's attention layer asks of the platform, which refuses a backend that cannot serve it."""
    from vllm.config import set_current_vllm_config
    from vllm.v1.attention.selector import get_attn_backend

    model, scheme = config.model_config, getattr(config.quant_config, "kv_cache_scheme", None) or {}
    with set_current_vllm_config(config):
        return get_attn_backend(
            model.get_head_size(),
            model.dtype,
            config.cache_config.cache_dtype,
            use_per_head_quant_scales=scheme.get("strategy") == "attn_head",
        ).__name__


def summary(config):
    scheduler, graphs = config.scheduler_config, config.compilation_config
    return {
        "rows": scheduler.max_num_seqs,
        "seats": getattr(scheduler, "max_num_active_seqs", None) or scheduler.max_num_seqs,
        "tokens": scheduler.max_num_batched_tokens,
        "graph_mode": graphs.cudagraph_mode.name,
        "drafter_graphs": getattr(config, "get_draft_decode_cudagraph_request_sizes", list)(),
        **{name: copy.copy(getattr(graphs, name, None)) for name in GRAPH_SIZES},
    }


def configure(arguments):
    from vllm import EngineArgs
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext

    engine_args = EngineArgs(**copy.deepcopy(arguments))
    config = engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    # The engine's process gets a copy, and finalises it again after its handshake.
    in_engine = pickle.loads(pickle.dumps(config))
    in_engine.__post_init__()
    return {
        "platform": type(current_platform).__name__,
        "front_end": summary(config),
        "engine": summary(in_engine),
        "built_again": summary(engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER)),
        "backend": attention_backend(in_engine),
        "wrapped": hasattr(EngineArgs.create_engine_config, "__wrapped__"),
    }


def configure_all(folder, name):
    os.environ.update(SWITCHES[name])
    results = {}
    for case_name, case in json.loads((folder / "cases.json").read_text()).items():
        try:
            with mock.patch.dict(os.environ, case["variables"]):
                results[case_name] = configure(case["arguments"])
        except Exception:
            results[case_name] = {"error": traceback.format_exc()}
    (folder / f"{name}.json").write_text(json.dumps(results))


def main(folder):
    sys.addaudithook(refuse_the_network)
    h100.install()
    # The slow imports are done once, before the fork. None of them loads the plugins.
    import vllm.engine.arg_utils
    import vllm.model_executor.models.llama
    import vllm.model_executor.models.registry

    # vLLM inspects a model's class in a new process, which would have no H100.
    vllm.model_executor.models.registry._run_in_subprocess = lambda function: function()
    if "vllm_patches" in sys.modules:
        sys.exit("the patches were imported before any engine's arguments were read")
    fork = multiprocessing.get_context("fork")
    runs = [fork.Process(target=configure_all, args=(folder, name)) for name in SWITCHES]
    for run in runs:
        run.start()
    for run in runs:
        run.join()
    sys.exit(any(run.exitcode for run in runs))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
