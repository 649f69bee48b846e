"""The methods of vLLM that the span cache itself wraps. Each feature declares its own.

`params` lists the parameters that a wrapper uses. The wrappers are imported only when they are installed.
"""

from typing import Any

from vllm_patches.core import front_end
from vllm_patches.core.notes import note
from vllm_patches.core.patch import Target
from vllm_patches.spans.feature import PATCH_NAME, on_objects, part
from vllm_patches.spans.feature_list import FEATURES
from vllm_patches.spans.hooks import compat

_ARG_UTILS = "vllm.engine.arg_utils"
_RENDERER = "vllm.renderers.base"
_ONLINE = "vllm.renderers.online_renderer"
_LOGGERS = "vllm.v1.metrics.loggers"
_CORE = "vllm.v1.engine.core"
_SCHEDULER = "vllm.v1.core.sched.scheduler"
_KV_CACHE_MANAGER = "vllm.v1.core.kv_cache_manager"
_RUNNER = "vllm.v1.worker.gpu"
BEHIND_RUST = (
    "patches do not reach vLLM's Rust front end, so cache_span, automatic marking and the preload have no "
    "effect, there is no /v1/spans, and neither usage nor /metrics has span counts; mark spans with "
    f"span_starts, or set {front_end.VARIABLE}=0"
)


def _wrap(module: str, attribute: str, wrapper: str, *params: str, **options: Any) -> Target:
    return Target(module, attribute, wrap=f"{__package__}.{wrapper}", params=params, **options)


def _scheduler(method: str, wrapper: str, *params: str, **options: Any) -> Target:
    return _wrap(_SCHEDULER, f"Scheduler.{method}", f"engine.{wrapper}", *params, **options)


def _finish_running_from_cli_args(original: object) -> None:
    from vllm_patches.spans.hooks.config import arguments

    arguments.finish_running_from_cli_args(original)


def _note_what_applied_means(original: object) -> None:
    note(PATCH_NAME, "engine", "each engine says at its start whether it reuses spans with its model")
    note(PATCH_NAME, "front end", BEHIND_RUST * front_end.is_rust())


# Without any one of these, no span is reused.
CORE = (
    _wrap(
        "vllm.v1.engine.input_processor",
        "InputProcessor.process_inputs",
        "frontend.inputs:process_inputs",
        "request_id",
        "prompt",
    ),
    _scheduler("get_kv_connector", "start:get_kv_connector"),
    _scheduler("add_request", "scheduler:add_request", "request"),
    _scheduler("schedule", "scheduler:schedule"),
    *(
        _scheduler(
            method,
            "scheduler:size_step",
            "request",
            "num_computed_tokens",
            "num_new_tokens",
            versions=versions,
        )
        for method, versions in compat.LAST_WORD_ON_A_STEPS_SIZE
    ),
    _scheduler("_update_after_schedule", "scheduler:commit", "scheduler_output"),
    _scheduler("_preempt_request", "scheduler:preempt", "request"),
    _scheduler("_free_request", "scheduler:free_request", "request"),
    _scheduler(
        "update_from_output", "scheduler:update_from_output", "scheduler_output", "model_runner_output"
    ),
    _wrap(
        _KV_CACHE_MANAGER,
        "KVCacheManager.allocate_slots",
        "engine.scheduler:allocate_slots",
        *("request", "num_new_tokens", "delay_cache_blocks", "reserved_blocks", "full_sequence_must_fit"),
    ),
    _wrap(_KV_CACHE_MANAGER, "KVCacheManager.reset_prefix_cache", "engine.scheduler:reset_prefix_cache"),
    on_objects(f"{_CORE}:EngineCore", "collective_rpc", "method"),
    _wrap(
        f"{_RUNNER}.model_runner",
        "GPUModelRunner.execute_model",
        "worker.runner:execute_model",
        "scheduler_output",
    ),
    _wrap(
        f"{_RUNNER}.model_runner",
        "GPUModelRunner.update_requests",
        "worker.runner:update_requests",
        "scheduler_output",
    ),
    on_objects(f"{_RUNNER}.model_runner:GPUModelRunner", "prepare_inputs", "scheduler_output"),
    _wrap(
        f"{_RUNNER}.states",
        "RequestState.add_request",
        "worker.runner:add_request",
        "req_id",
        "prompt_len",
        "all_token_ids",
    ),
    _wrap(
        f"{_RUNNER}.sample.prompt_logprob",
        "PromptLogprobsWorker.compute_prompt_logprobs",
        "worker.probe:compute_prompt_logprobs",
    ),
    _wrap(
        f"{_RUNNER}.cudagraph_utils",
        "CudaGraphManager.dispatch",
        "worker.probe:dispatch",
        "num_reqs",
        "num_tokens",
    ),
    on_objects("vllm.v1.attention.backend:AttentionImpl", "forward", "layer", "query"),
)

# Each part serves one API or one convenience, and is left out alone.
PARTS = (
    *part(
        "arguments",
        _wrap(_ARG_UTILS, "EngineArgs.__init__", "config.arguments:init", check=_note_what_applied_means),
        _wrap(_ARG_UTILS, "AsyncEngineArgs.__init__", "config.arguments:init"),
        _wrap(_ARG_UTILS, "EngineArgs.add_cli_args", "config.arguments:add_cli_args", "parser"),
        _wrap(
            _ARG_UTILS,
            "EngineArgs.from_cli_args",
            "config.arguments:from_cli_args",
            "args",
            check=_finish_running_from_cli_args,
        ),
        _wrap(_ARG_UTILS, "EngineArgs.create_engine_config", "config.arguments:create_engine_config"),
    ),
    *part(
        "spare_rows",
        _wrap(_ARG_UTILS, "EngineArgs.create_engine_config", "config.spare_rows:create_engine_config"),
    ),
    *part(
        "chat",
        *(
            _wrap(
                _RENDERER,
                f"BaseRenderer.{name}",
                f"frontend.rendering:{name}",
                "conversations",
                "chat_params",
                "tok_params",
            )
            for name in ("render_chat", "render_chat_async")
        ),
        _wrap(_ONLINE, "OnlineRenderer.render_chat", "frontend.endpoints:render_chat", "request"),
    ),
    *part(
        "completions",
        *(
            _wrap(_RENDERER, f"BaseRenderer.{name}", f"frontend.rendering:{name}", "prompts", "tok_params")
            for name in ("render_cmpl", "render_cmpl_async")
        ),
        _wrap(_ONLINE, "OnlineRenderer.render_completion", "frontend.endpoints:render_completion", "request"),
    ),
    *part(
        "responses",
        _wrap(_ONLINE, "OnlineRenderer.render_responses", "frontend.endpoints:render_responses", "request"),
    ),
    *part(
        "anthropic",
        _wrap(
            "vllm.entrypoints.anthropic.serving",
            "AnthropicServingMessages.create_messages",
            "frontend.endpoints:create_messages",
            "request",
            "raw_request",
        ),
    ),
    *part(
        "start_checks",
        _wrap("vllm.v1.engine.llm_engine", "LLMEngine.__init__", "frontend.checks:start"),
        _wrap("vllm.v1.engine.async_llm", "AsyncLLM.__init__", "frontend.checks:start"),
        _wrap(_CORE, "EngineCore._initialize_kv_caches", "engine.start:initialize_kv_caches"),
    ),
    *part(
        "metrics",
        _wrap(
            "vllm.v1.engine.output_processor",
            "OutputProcessor.process_outputs",
            "frontend.checks:process_outputs",
            "engine_core_outputs",
        ),
        _wrap(_LOGGERS, "StatLoggerManager.__init__", "frontend.metrics:create", "vllm_config"),
        _wrap(
            _LOGGERS,
            "StatLoggerManager.record",
            "frontend.metrics:record",
            *("scheduler_stats", "iteration_stats", "mm_cache_stats", "engine_idx"),
        ),
        _wrap(_LOGGERS, "StatLoggerManager.log", "frontend.metrics:log"),
    ),
    *part(
        "usage",
        _wrap(
            "vllm.entrypoints.serve",
            "register_vllm_serve_api_routers",
            "frontend.usage:register_routers",
            "app",
        ),
        _wrap(
            "vllm.v1.engine.output_processor",
            "OutputProcessor.add_request",
            "frontend.usage:add_request",
            "request",
        ),
        *(
            _wrap(f"vllm.entrypoints.{module}.protocol", f"{name}.__init__", "frontend.usage:init_details")
            for module, name in (
                ("serve.engine", "PromptTokenUsageInfo"),
                ("openai.responses", "InputTokensDetails"),
            )
        ),
        _wrap(
            "vllm.entrypoints.anthropic.serving",
            "AnthropicServingMessages.create_messages",
            "frontend.usage:create_messages",
        ),
    ),
    *part(
        "background_jobs",
        on_objects(f"{_SCHEDULER}:Scheduler", "has_requests"),
        on_objects(f"{_SCHEDULER}:Scheduler", "has_unfinished_requests"),
    ),
)

ALL = (*CORE, *PARTS, *(target for feature in FEATURES for target in feature.targets))

# The wrappers on classes, by the process that watches over them.
_WRAPPERS = [target for target in ALL if target.wrap and "." in target.attribute]
IN_ENGINE = [one for one in _WRAPPERS if one.module.startswith(("vllm.v1.core.", "vllm.v1.executor.", _CORE))]
IN_WORKERS = [one for one in _WRAPPERS if one.module.startswith(_RUNNER)]
IN_FRONT_END = [one for one in _WRAPPERS if one not in (*IN_ENGINE, *IN_WORKERS)]
