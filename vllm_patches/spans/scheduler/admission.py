"""From an arriving request to its plan, or to the reason that it runs exactly."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.spans.planning import intervals
from vllm_patches.spans.planning.intervals import Interval
from vllm_patches.spans.planning.keys import ApproximateHasher, Document
from vllm_patches.spans.planning.plan import Plan
from vllm_patches.spans.planning.policies import GapPolicy, SpanAware
from vllm_patches.spans.planning.segments import spliced_segments
from vllm_patches.spans.prompt import markers
from vllm_patches.spans.scheduler.interfaces import Request
from vllm_patches.spans.scheduler.lora_versions import LoraVersions
from vllm_patches.spans.store.pool import Pool


class Fallback(Exception):
    """The request is computed exactly."""

    def __init__(self, reason: FallbackReason) -> None:
        self.reason = reason


@dataclass
class Admission:
    pool: Pool
    policy: GapPolicy
    anchor: Sequence[int]
    max_model_len: int
    vocab_size: int
    lora_versions: LoraVersions = field(default_factory=LoraVersions)

    def admit(self, request: Request) -> Plan | None:
        """None for a request with nothing to splice. Otherwise its block hashes become approximate ones."""
        found = self._read_markers(request)
        if not found.spans:
            return None
        if reason := request.reason_to_run_exactly():
            raise Fallback(reason)
        spans = [(span.start, span.end) for span in found.spans]
        gaps = self._choose_gaps(request, spans, found.gap_length)
        segments = spliced_segments(found.spans, gaps, request.num_prompt_tokens, len(self.anchor))
        if not segments:
            return None
        lora_version, block_size = self.lora_versions.version(request.lora), self.pool.block_size
        tenant = request.extra_hash_keys + lora_version
        documents = {}
        for number in {segment.span for segment in segments}:
            span = found.spans[number]
            tokens = [*self.anchor, *span.head, *request.prompt_token_ids[span.start : span.end], *span.tail]
            documents[number] = Document(tokens, tenant, block_size)
        self._check_room(request, max(len(document.tokens) for document in documents.values()))
        # The blocks before the first splice are exact, and are shared with ordinary requests. But after an
        # adapter's reload, vLLM's hashes for them would find what the old weights computed.
        first_block = 0 if lora_version else segments[0].start // block_size
        request.rehash_from(first_block, ApproximateHasher(segments, documents, block_size, root=tenant))
        return Plan(request.num_prompt_tokens, segments, spans, documents)

    def _read_markers(self, request: Request) -> markers.Markers:
        """The front end has checked these, unless it is one that patches do not reach."""
        try:
            found = markers.read(request.extra_args, request.num_prompt_tokens)
            edges = [token for span in found.spans for token in (*span.head, *span.tail)]
            if not all(type(token) is int and 0 <= token < self.vocab_size for token in edges):
                raise ValueError("a span's edge is not a token")
        except (TypeError, ValueError) as error:
            raise Fallback(FallbackReason.BAD_MARKERS) from error
        if found.fallback:
            raise Fallback(found.fallback)
        return found

    def _choose_gaps(self, request: Request, spans: list[Interval], gap_length: int | None) -> list[Interval]:
        policy = self.policy if gap_length is None else SpanAware(gap_length)
        length = request.num_prompt_tokens
        try:
            gaps = policy.get_gaps(request.with_spans(list(spans)), length, intervals.count_tokens(spans))
            return intervals.checked(gaps, length)
        except Exception as error:
            raise Fallback(FallbackReason.GAP_POLICY) from error

    def _check_room(self, request: Request, longest_source: int) -> None:
        """A request holds one source at a time if it must, so it can finish if its longest one fits."""
        if longest_source >= self.max_model_len:
            raise Fallback(FallbackReason.SPAN_TOO_LONG)
        lengths = (request.num_prompt_tokens, longest_source)
        num_blocks = sum(-(-length // self.pool.block_size) for length in lengths) * self.pool.num_groups
        if num_blocks > self.pool.num_usable_blocks:
            raise Fallback(FallbackReason.NO_ROOM)
