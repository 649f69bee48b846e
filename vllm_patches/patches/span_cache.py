"""Compute a document once, and reuse it anywhere in any prompt."""

from vllm_patches.core.patch import Patch, Target
from vllm_patches.spans import settings

# For each class: its method, our wrapper in `spans.engine`, and the parameters that the wrapper relies on.
_WRAPS = {
    "vllm.engine.arg_utils:EngineArgs": [
        "__init__ arguments:init",
        "add_cli_args arguments:add_cli_args parser",
        "from_cli_args arguments:from_cli_args args",
        "create_engine_config arguments:create_engine_config",
    ],
    "vllm.engine.arg_utils:AsyncEngineArgs": ["__init__ arguments:init"],
    "vllm.renderers.base:BaseRenderer": [
        "render_chat inputs:render_chat conversations chat_params",
        "render_chat_async inputs:render_chat_async conversations chat_params",
    ],
    "vllm.renderers.online_renderer:OnlineRenderer": [
        "render_chat inputs:render_request request",
        "render_completion inputs:render_request request",
    ],
    "vllm.v1.engine.input_processor:InputProcessor": [
        "process_inputs inputs:process_inputs request_id prompt"
    ],
    "vllm.v1.metrics.loggers:StatLoggerManager": [
        "__init__ metrics:create vllm_config",
        "record metrics:record scheduler_stats mm_cache_stats engine_idx",
        "log metrics:log",
    ],
    "vllm.v1.engine.core:EngineCore": ["__init__ engine_start:start_engine"],
    "vllm.v1.core.sched.scheduler:Scheduler": [
        "add_request scheduler:add_request request",
        "_reserve_prefill_lookahead scheduler:size_step request num_computed_tokens num_new_tokens",
        "_update_after_schedule scheduler:commit scheduler_output",
        "_preempt_request scheduler:preempt request",
        "_free_request scheduler:free_request request",
        "update_from_output scheduler:update_from_output",
        "_build_kv_connector_meta connector:build_meta connector scheduler_output",
        "_connector_finished connector:request_finished request",
        "_update_waiting_for_remote_kv connector:loading_ended request",
        "_update_requests_with_invalid_blocks connector:find_failed_loads requests num_scheduled_tokens",
    ],
    "vllm.v1.core.kv_cache_manager:KVCacheManager": [
        "allocate_slots scheduler:allocate_slots delay_cache_blocks reserved_blocks full_sequence_must_fit",
        "cache_blocks scheduler:cache_blocks request num_computed_tokens",
    ],
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner": [
        "execute_model worker:execute_model scheduler_output",
        "update_requests worker:update_requests scheduler_output",
    ],
    "vllm.v1.worker.gpu.states:RequestState": [
        "add_request worker:add_request req_id prompt_len all_token_ids"
    ],
}


def _target(owner: str, method: str, wrapper: str, *params: str) -> Target:
    module, cls = owner.split(":")
    return Target(module, f"{cls}.{method}", wrap=f"vllm_patches.spans.vllm_hooks.{wrapper}", params=params)


PATCH = Patch(
    name="span_cache",
    purpose="Compute a marked document once, and reuse it anywhere in any prompt.",
    upstream="https://github.com/omerpaz95/vllm/pull/6",
    remove_when="vLLM can reuse cached KV at another position",
    versions=">=0.30",
    tested="0.35.0",
    default=False,
    aliases=["VLLM_V1_SPANS_ENABLED"],
    settings=settings.ALL,
    targets=[_target(owner, *line.split()) for owner, lines in _WRAPS.items() for line in lines],
)
