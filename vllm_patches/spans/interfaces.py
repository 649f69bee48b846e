"""The attributes of vLLM's objects that the span cache relies on. A feature has such a module of its own.

Each Protocol stands for one of vLLM's classes. mypy checks the hooks against it, the engine checks the live
objects against it at its start, and `make compatibility` checks the source of every release.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, MutableSequence, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from vllm_patches.core.patch import Unsupported
from vllm_patches.core.signatures import call_misfit, signature_of, without_first
from vllm_patches.spans.messages import Blocks

if TYPE_CHECKING:
    import torch

T = TypeVar("T", bound=type)
# What a wrapper is given first: the function that it stands in front of.
Original = Callable[..., Any]
# vLLM's class for the cache of any kind of recurrent layer.
RECURRENT_CACHE = "MambaManager"

# From each Protocol to vLLM's class, as "module:Class", and to the releases in which it is so (empty: all).
VLLM_CLASSES: dict[type, str] = {}
VLLM_VERSIONS: dict[type, str] = {}


def describes(vllm_class: str, versions: str = "") -> Callable[[T], T]:
    def record(protocol: T) -> T:
        VLLM_CLASSES[protocol], VLLM_VERSIONS[protocol] = vllm_class, versions
        return protocol

    return record


def attributes_of(protocol: type) -> list[str]:
    methods = [name for name, value in vars(protocol).items() if callable(value) and "__" not in name]
    return [*vars(protocol).get("__annotations__", ()), *methods]


def private_methods_of(protocol: type) -> dict[str, inspect.Signature]:
    """With their parameters after `self`. vLLM changes those freely, so they are checked with the name."""
    names = (name for name in attributes_of(protocol) if name.startswith("_") and name in vars(protocol))
    return {name: without_first(inspect.signature(vars(protocol)[name])) for name in names}


def missing_attributes(*pairs: tuple[type, object]) -> list[str]:
    """For pairs of a Protocol and an object, what each object lacks, as "Class.attribute".

    A private method whose parameters have changed is followed by the expected ones and its own.
    """
    missing = []
    for protocol, instance in pairs:
        owner = type(instance).__name__
        missing += [f"{owner}.{name}" for name in attributes_of(protocol) if not hasattr(instance, name)]
        for name, expected in private_methods_of(protocol).items():
            found = signature_of(getattr(instance, name, None))
            if found and (problem := call_misfit(found, expected)):
                missing.append(f"{owner}.{name}{problem}")
    return missing


def require_attributes(*pairs: tuple[type, object]) -> None:
    """Each object must have all that its Protocol lists."""
    if missing := missing_attributes(*pairs):
        raise Unsupported(f"this vLLM has no {', '.join(missing)}")


class Block(Protocol):
    block_id: int
    ref_cnt: int
    block_hash: bytes | None


@describes("vllm.sampling_params:SamplingParams")
class SamplingParams(Protocol):
    extra_args: dict[str, Any] | None
    logprob_token_ids: list[int] | None
    prompt_logprobs: int | None
    skip_reading_prefix_cache: bool | None


@describes("vllm.lora.request:LoRARequest")
class LoRARequest(Protocol):
    lora_name: str
    lora_path: str
    lora_int_id: int
    load_inplace: bool


@describes("vllm.v1.metrics.stats:PrefillStats")
class PrefillStats(Protocol):
    num_prompt_tokens: int
    num_local_cached_tokens: int
    num_external_cached_tokens: int

    def set(self, prompt_tokens: int, local_cached: int, external_cached: int, /) -> None: ...


@describes("vllm.v1.metrics.stats:PrefixCacheStats")
class PrefixCacheStats(Protocol):
    hits: int


@describes("vllm.multimodal.inputs:PlaceholderRange")
class PlaceholderRange(Protocol):
    offset: int
    length: int


@describes("vllm.multimodal.inputs:MultiModalFeatureSpec")
class MultiModalFeature(Protocol):
    modality: str
    identifier: str
    mm_position: PlaceholderRange


@describes("vllm.v1.request:Request")
class Request(Protocol):
    request_id: str
    status: Enum
    sampling_params: SamplingParams | None
    prompt_token_ids: list[int]
    all_token_ids: Sequence[int]
    num_prompt_tokens: int
    num_tokens: int
    num_computed_tokens: int
    num_preemptions: int
    max_tokens: int
    prompt_embeds: object
    mm_features: Sequence[MultiModalFeature]
    kv_transfer_params: Mapping[str, object] | None
    resumable: bool
    cache_salt: str | None
    lora_request: LoRARequest | None
    trace_headers: Mapping[str, str] | None
    prefill_stats: PrefillStats | None
    block_hashes: list[bytes]
    _block_hasher: Callable[[Any], list[bytes]] | None

    def update_block_hashes(self) -> None: ...


@describes("vllm.v1.core.block_pool:BlockPool")
class BlockPool(Protocol):
    hash_block_size: int
    blocks: Sequence[Block]

    def evict_blocks(self, block_ids: set[int], /) -> None: ...
    def get_num_free_blocks(self) -> int: ...
    def get_cached_block(self, block_hash: bytes, groups: list[int], /) -> list[Block] | None: ...
    def get_new_blocks(self, num_blocks: int, /) -> list[Block]: ...
    def touch(self, blocks: Sequence[Block], /) -> None: ...
    def free_blocks(self, blocks: Iterable[Block], /) -> None: ...
    def cache_full_blocks(
        self, request: Request, blocks: list[Block], first: int, end: int, block_size: int, group: int, /
    ) -> None: ...


@describes("vllm.v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager")
class GroupManager(Protocol):
    block_size: int
    new_block_ids: list[int]
    req_to_blocks: Mapping[str, list[Block]]


@describes("vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator")
class Coordinator(Protocol):
    single_type_managers: Sequence[GroupManager]


@describes("vllm.v1.core.kv_cache_manager:KVCacheManager")
class KVCacheManager(Protocol):
    block_pool: BlockPool
    coordinator: Coordinator
    prefix_cache_stats: PrefixCacheStats | None

    def get_block_ids(self, request_id: str, /) -> Blocks: ...
    def cache_blocks(self, request: Request, num_computed_tokens: int, /) -> None: ...
    def evict_blocks(self, block_ids: set[int], /) -> None: ...


class KVCacheGroup(Protocol):
    """Only live objects are checked, since the class was `KVCacheGroupSpec` before vLLM 0.35."""

    layer_names: Sequence[str]


@describes("vllm.v1.kv_cache_interface:KVCacheConfig")
class KVCacheConfig(Protocol):
    num_blocks: int
    kv_cache_groups: Sequence[KVCacheGroup]


@describes("vllm.config.scheduler:SchedulerConfig")
class SchedulerConfig(Protocol):
    max_num_batched_tokens: int
    long_prefill_token_threshold: int
    enable_chunked_prefill: bool


@describes("vllm.v1.core.sched.scheduler:Scheduler")
class Scheduler(Protocol):
    vllm_config: Any
    scheduler_config: SchedulerConfig
    kv_cache_config: KVCacheConfig
    kv_cache_manager: KVCacheManager
    connector: Any
    connector_prefix_cache_stats: PrefixCacheStats | None
    block_size: int
    max_model_len: int
    max_num_scheduled_tokens: int
    max_num_running_reqs: int
    num_waiting_for_streaming_input: int
    use_pp: bool
    requests: Mapping[str, Request]
    running: Sequence[Request]
    needs_kv_cache_zeroing: bool
    defer_block_free: bool
    sched_step_seq: int
    processed_step_seq: int
    deferred_frees: MutableSequence[tuple[int, list[Block]]]

    def has_unfinished_requests(self) -> bool: ...


@describes("vllm.v1.core.sched.scheduler:Scheduler")
class PausingScheduler(Protocol):
    """Only background jobs need this."""

    pause_state: Enum

    def get_request_counts(self) -> tuple[int, int]: ...


@describes("vllm.v1.core.sched.output:NewRequestData")
class NewRequestData(Protocol):
    req_id: str
    prompt_token_ids: list[int]
    prefill_token_ids: list[int]
    mm_features: Sequence[MultiModalFeature]
    sampling_params: SamplingParams | None
    lora_request: LoRARequest | None
    block_ids: Blocks
    num_computed_tokens: int


@describes("vllm.v1.core.sched.output:SchedulerOutput")
class SchedulerOutput(Protocol):
    scheduled_new_reqs: list[NewRequestData]
    scheduled_cached_reqs: Any
    num_scheduled_tokens: dict[str, int]
    total_num_scheduled_tokens: int
    scheduled_encoder_inputs: dict[str, list[int]]
    scheduled_spec_decode_tokens: dict[str, list[int]]
    finished_req_ids: set[str]
    preempted_req_ids: set[str] | None
    kv_connector_metadata: object


@describes("vllm.v1.outputs:ModelRunnerOutput")
class ModelRunnerOutput(Protocol):
    req_ids: list[str]
    sampled_token_ids: list[list[int]]
    logprobs: Any
    prompt_logprobs_dict: dict[str, Any]


@describes("vllm.v1.engine:EngineCoreOutput")
class EngineCoreOutput(Protocol):
    request_id: str
    trace_headers: Mapping[str, str] | None
    prefill_stats: PrefillStats | None


@describes("vllm.v1.worker.gpu.states:RequestState")
class RunnerRequests(Protocol):
    req_id_to_index: Mapping[str, int]
    all_token_ids: Any
    prefill_len: Any


@describes("vllm.model_executor.layers.attention.attention:Attention")
class Attention(Protocol):
    kv_cache: "torch.Tensor"
    kv_cache_dtype: str
    kv_sharing_target_layer_name: str | None
    num_kv_heads: int
    head_size: int
    head_size_v: int
    num_heads: int
    sliding_window: int | None
    impl: Any


@describes("vllm.v1.kv_cache_interface:AttentionSpec")
class AttentionSpec(Protocol):
    num_head_slots: int | None


@describes("vllm.v1.attention.backend:AttentionBackend")
class AttentionBackend(Protocol):
    def get_name(self) -> str: ...


@describes("vllm.v1.worker.utils:AttentionGroup")
class AttentionGroup(Protocol):
    backend: AttentionBackend
    layer_names: Sequence[str]
    kv_cache_spec: AttentionSpec

    def get_metadata_builder(self) -> Any: ...


@describes("vllm.config.attention:AttentionConfig")
class AttentionConfig(Protocol):
    use_trtllm_attention: bool | None


@describes("vllm.v1.attention.backends.flashinfer:FlashInferMetadataBuilder")
class FlashInferBuilder(Protocol):
    attention_config: AttentionConfig
    cache_dtype: str
    q_data_type_prefill: "torch.dtype"
    num_qo_heads: int
    num_kv_heads: int
    head_dim: int
    page_size: int
    has_sinks: bool


@describes("vllm.config.compilation:CompilationConfig")
class CompilationConfig(Protocol):
    static_forward_context: Mapping[str, Attention]


@describes("vllm.v1.worker.gpu.kv_connector:KVConnector")
class RunnerConnector(Protocol):
    def set_disabled(self, disabled: bool, /) -> None: ...


@describes("vllm.v1.worker.gpu.model_runner:GPUModelRunner")
class ModelRunner(Protocol):
    req_states: RunnerRequests
    prepare_inputs: Callable[..., Any]
    device: "torch.device"
    model_state: object
    vocab_size: int
    max_model_len: int
    max_num_reqs: int
    max_num_tokens: int
    kv_cache_config: KVCacheConfig
    compilation_config: CompilationConfig
    attn_groups: Sequence[Sequence[AttentionGroup]]
    kv_connector: RunnerConnector
    model_config: Any
    is_last_pp_rank: bool
    cudagraph_manager: Any
    prompt_logprobs_worker: Any

    def get_model(self) -> "torch.nn.Module": ...
    def _remove_request(self, req_id: str, /) -> bool: ...


@describes("vllm.v1.worker.gpu_worker:Worker")
class Worker(Protocol):
    model_runner: ModelRunner

    def execute_model(self, scheduler_output: SchedulerOutput, /) -> object: ...
    def sample_tokens(self, grammar_output: None, /) -> object: ...


@describes("vllm.v1.worker.gpu.input_batch:InputBatch")
class InputBatch(Protocol):
    req_ids: list[str]
    query_start_loc_np: Sequence[int]


@describes("vllm.renderers.base:BaseRenderer")
class Renderer(Protocol):
    tokenizer: object
    default_cmpl_tok_params: object
    _executor: object


@describes("vllm.renderers.params:TokenizeParams")
class TokenizeParams(Protocol):
    truncate_prompt_tokens: int | None

    def _truncation_slice(self, tokenizer: object, length: int, /) -> slice | None: ...


@describes("vllm.entrypoints.anthropic.serving:AnthropicServingMessages")
class AnthropicMessages(Protocol):
    _merge_inline_system: bool
    to_chat_completion_request: Callable[..., object]
