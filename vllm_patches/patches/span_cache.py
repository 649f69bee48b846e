"""Compute a document once, and reuse it anywhere in any prompt."""

from vllm_patches.core.patch import Patch, Target
from vllm_patches.spans import settings

_ARGUMENTS = "vllm.engine.arg_utils"
_SCHEDULER = "vllm.v1.core.sched.scheduler"
_MANAGER = "vllm.v1.core.kv_cache_manager"
_RUNNER = "vllm.v1.worker.gpu.model_runner"
_LOGGERS = "vllm.v1.metrics.loggers"


def _wrap(module: str, attribute: str, wrapper: str, params: str = "") -> Target:
    return Target(module, attribute, wrap=f"vllm_patches.spans.engine.{wrapper}", params=params.split())


PATCH = Patch(
    name="span_cache",
    purpose="Compute a marked document once, and reuse it anywhere in any prompt.",
    upstream="https://github.com/omerpaz95/vllm/pull/6",
    remove_when="vLLM can reuse cached KV at another position.",
    versions=">=0.30",
    tested="0.35.0",
    default=False,
    aliases=["VLLM_V1_SPANS_ENABLED"],
    settings=settings.ALL,
    targets=[
        # The front end.
        _wrap(_ARGUMENTS, "EngineArgs.__init__", "arguments:init"),
        _wrap(_ARGUMENTS, "AsyncEngineArgs.__init__", "arguments:init"),
        _wrap(_ARGUMENTS, "EngineArgs.add_cli_args", "arguments:add_cli_args", "parser"),
        _wrap(_ARGUMENTS, "EngineArgs.from_cli_args", "arguments:from_cli_args", "args"),
        _wrap(_ARGUMENTS, "EngineArgs.create_engine_config", "arguments:create_engine_config"),
        _wrap(
            "vllm.renderers.base",
            "BaseRenderer.render_chat",
            "inputs:render_chat",
            "conversations chat_params",
        ),
        _wrap(
            "vllm.renderers.base",
            "BaseRenderer.render_chat_async",
            "inputs:render_chat_async",
            "conversations chat_params",
        ),
        _wrap(
            "vllm.v1.engine.input_processor",
            "InputProcessor.process_inputs",
            "inputs:process_inputs",
            "request_id prompt",
        ),
        _wrap(_LOGGERS, "StatLoggerManager.__init__", "metrics:create", "vllm_config"),
        _wrap(
            _LOGGERS,
            "StatLoggerManager.record",
            "metrics:record",
            "scheduler_stats mm_cache_stats engine_idx",
        ),
        _wrap(_LOGGERS, "StatLoggerManager.log", "metrics:log"),
        # The engine.
        _wrap("vllm.v1.engine.core", "EngineCore.__init__", "start:start_engine"),
        _wrap(_SCHEDULER, "Scheduler.add_request", "scheduler:add_request", "request"),
        _wrap(
            _SCHEDULER,
            "Scheduler._reserve_prefill_lookahead",
            "scheduler:size_step",
            "request num_computed_tokens num_new_tokens",
        ),
        _wrap(_SCHEDULER, "Scheduler._update_after_schedule", "scheduler:commit", "scheduler_output"),
        _wrap(_SCHEDULER, "Scheduler._preempt_request", "scheduler:preempt", "request"),
        _wrap(_SCHEDULER, "Scheduler._free_request", "scheduler:free_request", "request"),
        _wrap(_SCHEDULER, "Scheduler.update_from_output", "scheduler:update_from_output"),
        _wrap(
            _MANAGER,
            "KVCacheManager.allocate_slots",
            "scheduler:allocate_slots",
            "request num_new_tokens delay_cache_blocks reserved_blocks full_sequence_must_fit",
        ),
        _wrap(
            _MANAGER, "KVCacheManager.cache_blocks", "scheduler:cache_blocks", "request num_computed_tokens"
        ),
        _wrap(
            _SCHEDULER,
            "Scheduler._build_kv_connector_meta",
            "connector:build_meta",
            "connector scheduler_output",
        ),
        _wrap(_SCHEDULER, "Scheduler._connector_finished", "connector:request_finished", "request"),
        _wrap(_SCHEDULER, "Scheduler._update_waiting_for_remote_kv", "connector:loading_ended", "request"),
        _wrap(
            _SCHEDULER,
            "Scheduler._update_requests_with_invalid_blocks",
            "connector:find_failed_loads",
            "requests invalid_block_ids num_scheduled_tokens",
        ),
        # The workers.
        _wrap(_RUNNER, "GPUModelRunner.execute_model", "worker:execute_model", "scheduler_output"),
        _wrap(_RUNNER, "GPUModelRunner.update_requests", "worker:update_requests", "scheduler_output"),
        _wrap(
            "vllm.v1.worker.gpu.states",
            "RequestState.add_request",
            "worker:add_request",
            "req_id prompt_len all_token_ids",
        ),
    ],
)
