"""From an arriving request to a job: its plan, documents and keys, or the reason that it runs exactly."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm_patches.spans.planning import plan
from vllm_patches.spans.planning.keys import ApproximateHasher, Document
from vllm_patches.spans.planning.plan import Interval, Skip
from vllm_patches.spans.planning.policies import GapPolicy, SpanAware
from vllm_patches.spans.prompt import markers
from vllm_patches.spans.store.sources import Source


class Fallback(Exception):
    """The request is computed exactly. The argument is the reason's label in the metrics."""


@dataclass(eq=False)
class Job:
    """A request with a plan. It has documents, by span number, or else holes in what a connector loads."""

    request: Any
    skips: list[Skip]
    documents: dict[Any, Document] = field(default_factory=dict)
    holes: list[Interval] = field(default_factory=list)
    loaded: int = 0
    # Where to go back to, until the first hole has been scheduled.
    rewind: int | None = None
    # The workers hold a stand-in for the request, not the request itself.
    standing_in: bool = False
    # By skip number. Always the next few skips, with none left out.
    leases: dict[int, Source] = field(default_factory=dict)
    # For each source that this request has worked on, how much of it was stored before.
    stored: dict[bytes, int] = field(default_factory=dict)
    counted: set[int | None] = field(default_factory=set)


class Intake:
    """`obstacle` is the reason, if there is one, that every request on this engine runs exactly."""

    def __init__(self, scheduler: Any, policy: GapPolicy, anchor: Sequence[int], obstacle: str = "") -> None:
        self._policy, self.anchor, self.obstacle = policy, list(anchor), obstacle
        self._block_size: int = scheduler.block_size
        self._max_length: int = scheduler.max_model_len
        self._vocabulary = range(scheduler.vllm_config.model_config.get_vocab_size())
        groups = len(scheduler.kv_cache_config.kv_cache_groups)
        # Block 0 is vLLM's null block.
        self._pool_blocks = (scheduler.kv_cache_config.num_blocks - 1) // max(groups, 1)

    def admit(self, request: Any) -> Job | None:
        """None for a request with nothing to splice. Otherwise its block hashes become approximate ones."""
        found = self._markers(request)
        if not found.spans:
            return None
        if reason := self.obstacle or _needs_exact(request):
            raise Fallback(reason)
        skips = plan.splices(found.spans, self._gaps(request, found), request.num_tokens, len(self.anchor))
        if not skips:
            return None
        tenant = _tenant(request)
        documents = {}
        for number in {skip.span for skip in skips if skip.span is not None}:
            span = found.spans[number]
            tokens = [*self.anchor, *span.head, *request.prompt_token_ids[span.start : span.end], *span.tail]
            documents[number] = Document(tokens, tenant, self._block_size)
        longest = max(len(document.tokens) for document in documents.values())
        if longest >= self._max_length:
            raise Fallback("span_too_long")
        # With room for the prompt and any one source, a request that is alone always gets through.
        if (
            sum(-(-length // self._block_size) for length in (request.num_tokens, longest))
            > self._pool_blocks
        ):
            raise Fallback("no_room")
        del request.block_hashes[skips[0].start // self._block_size :]
        request._block_hasher = ApproximateHasher(skips, documents, self._block_size, root=tenant)
        request.update_block_hashes()
        return Job(request, skips, documents)

    def _markers(self, request: Any) -> markers.Markers:
        """The front end has checked these, unless it is one that patches do not reach."""
        try:
            found = markers.read(request.sampling_params.extra_args, request.num_prompt_tokens)
            edges = [token for span in found.spans for token in (*span.head, *span.tail)]
            if not all(type(token) is int and token in self._vocabulary for token in edges):
                raise ValueError("a span's edge is not a token")
        except (TypeError, ValueError) as error:
            raise Fallback("bad_markers") from error
        if found.fallback:
            raise Fallback(found.fallback.label)
        return found

    def _gaps(self, request: Any, found: markers.Markers) -> list[Interval]:
        policy = self._policy if found.gap_length is None else SpanAware(found.gap_length)
        request.spans = [(span.start, span.end) for span in found.spans]
        in_spans = sum(span.end - span.start for span in found.spans)
        try:
            return plan.intervals(policy.get_gaps(request, request.num_tokens, in_spans), request.num_tokens)
        except Exception as error:
            raise Fallback("gap_policy") from error


def _needs_exact(request: Any) -> str:
    params = request.sampling_params
    reasons = {
        "prompt_embeds": request.prompt_embeds is not None,
        "multimodal": request.mm_features,
        "prompt_logprobs": params.prompt_logprobs is not None
        or getattr(params, "prompt_logprob_token_ids", None) is not None,
        "skip_reading_prefix_cache": params.skip_reading_prefix_cache,
        "kv_transfer": request.kv_transfer_params,
        "streaming_input": request.resumable,
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def _tenant(request: Any) -> bytes:
    """Whatever vLLM adds to the hash of a prompt's first block: salt, and the LoRA adapter."""
    from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys

    return ascii(generate_block_hash_extra_keys(request, 0, 1, 0)[0]).encode()
