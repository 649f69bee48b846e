"""Every method of vLLM that the span cache wraps, by the process that it runs in.

`params` lists the parameters that a wrapper uses. The wrappers are imported only when they are installed.
"""

from vllm_patches.core.notes import note
from vllm_patches.core.patch import Target
from vllm_patches.spans import settings

_ARG_UTILS = "vllm.engine.arg_utils"
_RENDERER = "vllm.renderers.base"
_ONLINE_RENDERER = "vllm.renderers.online_renderer"
_LOGGERS = "vllm.v1.metrics.loggers"
_CORE = "vllm.v1.engine.core"
_EXECUTOR = "vllm.v1.executor.abstract"
_SCHEDULER = "vllm.v1.core.sched.scheduler"
_KV_CACHE_MANAGER = "vllm.v1.core.kv_cache_manager"
_BLOCK_POOL = "vllm.v1.core.block_pool"
_MODEL_RUNNER = "vllm.v1.worker.gpu.model_runner"

_arguments, _inputs, _front_end = (f"{__package__}.{name}" for name in ("arguments", "inputs", "front_end"))
_rendering, _endpoints = f"{__package__}.rendering", f"{__package__}.endpoints"
_start, _scheduler = f"{__package__}.engine_start", f"{__package__}.scheduler"
_connector, _worker = f"{__package__}.connector", f"{__package__}.worker"
_block_pool = f"{__package__}.block_pool"
_metrics, _lora = f"{__package__}.metrics", f"{__package__}.lora"


def _finish_running_from_cli_args(original: object) -> None:
    from vllm_patches.spans.vllm_hooks import arguments

    arguments.finish_running_from_cli_args(original)


def _register_shared_backend(original: object) -> None:
    """A worker in a process of its own has not built the engine's configuration, where this is also done."""
    if settings.SHARE.read():
        from vllm_patches.spans.vllm_hooks import shared_backend

        shared_backend.register()


def _note_what_applied_means(original: object) -> None:
    note("span_cache", "engine", "each engine says at its start whether it reuses spans with its model")


ARGUMENTS = (
    Target(_ARG_UTILS, "EngineArgs.__init__", wrap=f"{_arguments}:init", check=_note_what_applied_means),
    Target(_ARG_UTILS, "AsyncEngineArgs.__init__", wrap=f"{_arguments}:init"),
    Target(_ARG_UTILS, "EngineArgs.add_cli_args", wrap=f"{_arguments}:add_cli_args", params=["parser"]),
    Target(
        _ARG_UTILS,
        "EngineArgs.from_cli_args",
        wrap=f"{_arguments}:from_cli_args",
        params=["args"],
        check=_finish_running_from_cli_args,
    ),
    Target(_ARG_UTILS, "EngineArgs.create_engine_config", wrap=f"{_arguments}:create_engine_config"),
)

FRONT_END = (
    Target(
        _RENDERER,
        "BaseRenderer.render_chat",
        wrap=f"{_rendering}:render_chat",
        params=["conversations", "chat_params", "tok_params"],
    ),
    Target(
        _RENDERER,
        "BaseRenderer.render_chat_async",
        wrap=f"{_rendering}:render_chat_async",
        params=["conversations", "chat_params", "tok_params"],
    ),
    Target(
        _RENDERER,
        "BaseRenderer.render_cmpl",
        wrap=f"{_rendering}:render_cmpl",
        params=["prompts", "tok_params"],
    ),
    Target(
        _RENDERER,
        "BaseRenderer.render_cmpl_async",
        wrap=f"{_rendering}:render_cmpl_async",
        params=["prompts", "tok_params"],
    ),
    Target(
        _ONLINE_RENDERER, "OnlineRenderer.render_chat", wrap=f"{_endpoints}:render_chat", params=["request"]
    ),
    Target(
        _ONLINE_RENDERER,
        "OnlineRenderer.render_completion",
        wrap=f"{_endpoints}:render_completion",
        params=["request"],
    ),
    Target(
        _ONLINE_RENDERER,
        "OnlineRenderer.render_responses",
        wrap=f"{_endpoints}:render_responses",
        params=["request"],
    ),
    Target(
        "vllm.entrypoints.anthropic.serving",
        "AnthropicServingMessages.create_messages",
        wrap=f"{_endpoints}:create_messages",
        params=["request", "raw_request"],
    ),
    Target(
        "vllm.v1.engine.input_processor",
        "InputProcessor.process_inputs",
        wrap=f"{_inputs}:process_inputs",
        params=["request_id", "prompt"],
    ),
)

METRICS = (
    Target("vllm.v1.engine.llm_engine", "LLMEngine.__init__", wrap=f"{_front_end}:start"),
    Target("vllm.v1.engine.async_llm", "AsyncLLM.__init__", wrap=f"{_front_end}:start"),
    Target(
        "vllm.v1.engine.output_processor",
        "OutputProcessor.process_outputs",
        wrap=f"{_front_end}:process_outputs",
        params=["engine_core_outputs"],
    ),
    Target(_LOGGERS, "StatLoggerManager.__init__", wrap=f"{_metrics}:create", params=["vllm_config"]),
    Target(
        _LOGGERS,
        "StatLoggerManager.record",
        wrap=f"{_metrics}:record",
        params=["scheduler_stats", "iteration_stats", "mm_cache_stats", "engine_idx"],
    ),
    Target(_LOGGERS, "StatLoggerManager.log", wrap=f"{_metrics}:log"),
)

ENGINE = (
    Target(_EXECUTOR, "Executor.add_lora", wrap=f"{_lora}:add_lora", params=["lora_request"]),
    Target(_EXECUTOR, "Executor.remove_lora", wrap=f"{_lora}:remove_lora", params=["lora_id"]),
    Target(_CORE, "EngineCore._initialize_kv_caches", wrap=f"{_start}:initialize_kv_caches"),
    Target(_SCHEDULER, "Scheduler.get_kv_connector", wrap=f"{_start}:get_kv_connector"),
    Target(_SCHEDULER, "Scheduler.add_request", wrap=f"{_scheduler}:add_request", params=["request"]),
    Target(_SCHEDULER, "Scheduler.schedule", wrap=f"{_scheduler}:schedule"),
    *(
        Target(
            _SCHEDULER,
            f"Scheduler.{name}",
            wrap=f"{_scheduler}:size_step",
            params=["request", "num_computed_tokens", "num_new_tokens"],
            versions=versions,
        )
        for name, versions in (("_reserve_prefill_lookahead", "<0.36"), ("_clip_prefill_chunk_end", ">=0.36"))
    ),
    Target(
        _SCHEDULER,
        "Scheduler._update_after_schedule",
        wrap=f"{_scheduler}:commit",
        params=["scheduler_output"],
    ),
    Target(_SCHEDULER, "Scheduler._preempt_request", wrap=f"{_scheduler}:preempt", params=["request"]),
    Target(_SCHEDULER, "Scheduler._free_request", wrap=f"{_scheduler}:free_request", params=["request"]),
    Target(
        _SCHEDULER,
        "Scheduler.update_from_output",
        wrap=f"{_scheduler}:update_from_output",
        params=["scheduler_output", "model_runner_output"],
    ),
    Target(
        _SCHEDULER,
        "Scheduler._build_kv_connector_meta",
        wrap=f"{_connector}:build_meta",
        params=["connector", "scheduler_output"],
    ),
    Target(
        _SCHEDULER, "Scheduler._connector_finished", wrap=f"{_connector}:request_finished", params=["request"]
    ),
    Target(
        _SCHEDULER,
        "Scheduler._update_waiting_for_remote_kv",
        wrap=f"{_connector}:loading_ended",
        params=["request"],
    ),
    Target(
        _SCHEDULER,
        "Scheduler._update_requests_with_invalid_blocks",
        wrap=f"{_connector}:find_failed_loads",
        params=["requests", "invalid_block_ids"],
    ),
    Target(
        _KV_CACHE_MANAGER,
        "KVCacheManager.allocate_slots",
        wrap=f"{_scheduler}:allocate_slots",
        params=[
            "request",
            "num_new_tokens",
            "delay_cache_blocks",
            "reserved_blocks",
            "full_sequence_must_fit",
        ],
    ),
    Target(_KV_CACHE_MANAGER, "KVCacheManager.reset_prefix_cache", wrap=f"{_scheduler}:reset_prefix_cache"),
    Target(_KV_CACHE_MANAGER, "KVCacheManager.take_events", wrap=f"{__package__}.kv_events:take_events"),
    Target(
        _KV_CACHE_MANAGER,
        "KVCacheManager.cache_blocks",
        wrap=f"{_scheduler}:cache_blocks",
        params=["request", "num_computed_tokens"],
    ),
    Target(
        _BLOCK_POOL, "BlockPool.free_blocks", wrap=f"{_block_pool}:free_blocks", params=["ordered_blocks"]
    ),
    Target(
        _BLOCK_POOL, "BlockPool.get_new_blocks", wrap=f"{_block_pool}:get_new_blocks", params=["num_blocks"]
    ),
)

WORKER = (
    Target(
        _MODEL_RUNNER,
        "GPUModelRunner.execute_model",
        wrap=f"{_worker}:execute_model",
        params=["scheduler_output"],
        check=_register_shared_backend,
    ),
    Target(
        _MODEL_RUNNER,
        "GPUModelRunner.update_requests",
        wrap=f"{_worker}:update_requests",
        params=["scheduler_output"],
    ),
    Target(
        "vllm.v1.worker.gpu.states",
        "RequestState.add_request",
        wrap=f"{_worker}:add_request",
        params=["req_id", "prompt_len", "all_token_ids"],
    ),
    Target(
        "vllm.v1.worker.gpu.sample.prompt_logprob",
        "PromptLogprobsWorker.compute_prompt_logprobs",
        wrap=f"{__package__}.probe:compute_prompt_logprobs",
    ),
    Target(
        "vllm.v1.worker.gpu.cudagraph_utils",
        "CudaGraphManager.dispatch",
        wrap=f"{__package__}.probe:dispatch",
        params=["num_reqs", "num_tokens"],
    ),
)

# Nothing watches this one: if it is lost, `/v1/spans` is not found, and requests are as before.
ROUTES = Target(
    "vllm.entrypoints.serve",
    "register_vllm_serve_api_routers",
    wrap=f"{__package__}.app:register_routers",
    params=["app"],
)

ALL = (*ARGUMENTS, *FRONT_END, *METRICS, *ENGINE, *WORKER)
