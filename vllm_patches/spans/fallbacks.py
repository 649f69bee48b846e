"""Why a request with spans is computed exactly. The tables in the docs are checked against this file."""

from enum import Enum
from typing import NamedTuple


class FallbackReason(Enum):
    """A member's name in lower case is its label in the metrics. Its value says what happened."""

    # These hold for every request on an engine.
    SELF_CHECK = (
        "Spliced KV differs from computed KV, as with learned positions (GPT-2), or the cache cannot be "
        "read. The warning at the start says which."
    )
    MLA = (
        "The model's multi-head latent attention is sparse (DeepSeek V3.2, GLM-5), compressed (DeepSeek "
        "V4), in a packed cache (`fp8_ds_mla`), or run as plain attention (`VLLM_MLA_DISABLE=1`). The "
        "warning at the start says which."
    )
    MAMBA = (
        "The model has Mamba or other recurrent layers, and `VLLM_V1_SPANS_RECURRENT` is off, the weights "
        "failed the recall check, or an option rules it out. The warning at the start says which."
    )
    MROPE = "The model uses M-RoPE, and `--video-pruning-rate` makes its positions depend on the encoder."
    LENGTH_DEPENDENT_ROPE = "The model's RoPE depends on the prompt's length (dynamic NTK, LongRoPE)."
    MODEL = "The model is not a causal decoder with plain attention."
    SPECULATIVE_DECODING = (
        "Spans cannot be spliced under this method of speculative decoding, or not in this vLLM. The warning "
        "at the start names the method."
    )
    NO_PREFIX_CACHING = "Prefix caching is off. Pass `--enable-prefix-caching`."
    KV_CACHE_DTYPE = "The KV cache is quantised to something other than plain fp8. Use `auto` or `fp8`."
    CONFIGURATION = "An engine option rules splicing out. The warning at the start names it."
    WRAPPER_LOST = (
        "Another add-on has replaced or overridden a method that the span cache wraps. The warning names "
        "the method. Remove that add-on, or make it call the method that it replaces."
    )
    INCOMPATIBLE_VLLM = (
        "This vLLM lacks an attribute that the span cache relies on. Upgrade vllm-patches, or use a vLLM "
        "release that it supports."
    )
    ENGINE_UNPATCHED = (
        "The API server has the span cache, but the engine's process does not. Install vllm-patches and set "
        "`VLLM_PATCHES_SPAN_CACHE=1` wherever an engine runs."
    )

    # These hold for one request.
    ROLLOUT = "The conversation is outside the share that `VLLM_V1_SPANS_ROLLOUT` splices."
    NO_ROOM = (
        "The KV cache cannot hold the prompt and a stored copy of its longest span together. Give the KV "
        "cache more memory, or use shorter spans."
    )
    SPAN_TOO_LONG = (
        "A span and the fixed text that it is stored behind (the anchor) reach `max_model_len`. "
        "Split the span."
    )
    SPANS_TOO_SHORT = (
        "No span is long enough to pay, or the spans are short beside the question, which `query_aware` "
        "computes twice. With MLA, the spans can also be too many. Computing the prompt exactly is quicker."
    )
    SPANS_TOO_ALIKE = (
        "The spans repeat much of each other or of the other text, as records, tables and versions of a file "
        "do. Spliced, they would be mixed up. Mark a fixed set of them as one span."
    )
    TEXT_IN_FRAGMENTS = (
        "The model's tokenizer needs more tokens than characters for the spans, as some do for Chinese. "
        "Answers from such text are often near ties, which splicing would tip."
    )
    ATTENTION_TOO_SPREAD = "The probe found that the question needs over half of the spans' tokens repaired."
    TOO_MANY_TURNS = "The conversation has had over 256 turns since its first span."
    PROMPT_LOGPROBS = "The request asks for the prompt's log-probabilities, which need every token."
    SKIP_READING_PREFIX_CACHE = "The request asks not to read the prefix cache."
    MULTIMODAL = (
        "A span holds an image or a video. Or the prompt has audio. Or it has images or videos, and "
        "the model has recurrent layers, chunked prefill is off, an encoder cache connector is on, or "
        "`span_starts` came with a chat, a text prompt or truncation."
    )
    PROMPT_EMBEDS = "The prompt is given as embeddings."
    STREAMING_INPUT = "The prompt arrives in pieces."
    KV_TRANSFER = "The request has `kv_transfer_params`, as in disaggregated prefill."
    KV_HINTS = "The request has `kv_hints`, which only a KV connector that is shown the request can follow."
    GAP_POLICY = "The gap policy raised an error, or did not return a list of intervals."
    PART_NOT_FOUND = "The chat template or truncation left out everything that was marked."
    BAD_MARKERS = "Malformed markers came through a front end that patches do not reach."

    @property
    def label(self) -> str:
        return self.name.lower()

    @property
    def description(self) -> str:
        return self.value


class IgnoredMarker(Enum):
    """Why a marker had no effect, while the request's other markers may have had theirs.

    A member's name in lower case is its label in the metrics.
    """

    UNKNOWN_KEY = "A key resembles one of the span cache's, but is misspelt or in the wrong place."
    TOOL = "`cache_span` is on a tool's definition or on an entry of `documents`."
    NOT_TEXT = (
        "`cache_span` is on a message with no text, on text that vLLM leaves out, or on an earlier output of "
        "the model in the Responses API."
    )
    NO_CHAT_TEMPLATE = (
        "The server made the prompt without a chat template: for gpt-oss, or from token ids in "
        "`kv_transfer_params`. Use `span_starts`."
    )
    BEAM_SEARCH = "The request uses beam search, which passes no markers on."

    @property
    def label(self) -> str:
        return self.name.lower()

    @property
    def description(self) -> str:
        return self.value


class Obstacle(NamedTuple):
    """What keeps an engine from splicing at all. `explanation` completes "no span is reused, since ..."."""

    reason: FallbackReason
    explanation: str


class Fallback(Exception):
    """The request is computed exactly."""

    def __init__(self, reason: FallbackReason) -> None:
        self.reason = reason
