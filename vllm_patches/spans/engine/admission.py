"""From an arriving request to its plan, or to the reason that it runs exactly."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from vllm_patches.spans.engine.events import Events
from vllm_patches.spans.engine.interfaces import Request
from vllm_patches.spans.engine.lora_versions import LoraVersions
from vllm_patches.spans.engine.pool import Pool
from vllm_patches.spans.engine.tenants import LoadedAdapters, Tenant
from vllm_patches.spans.fallbacks import Fallback, FallbackReason
from vllm_patches.spans.planning import costs, intervals, media
from vllm_patches.spans.planning.intervals import Interval
from vllm_patches.spans.planning.keys import Document
from vllm_patches.spans.planning.plan import Plan
from vllm_patches.spans.planning.policies import BUILT_IN, GapPolicy, SpanAware
from vllm_patches.spans.planning.segments import SplicedSegment, places, spliced_segments
from vllm_patches.spans.planning.staging import Prompt, Seen, Staged, Stager
from vllm_patches.spans.prompt import markers


@dataclass
class Admission:
    """`num_other_blocks` are the most that a request or a source needs beside the KV of its tokens."""

    pool: Pool
    policy: GapPolicy
    anchor: Sequence[int]
    max_model_len: int
    vocab_size: int
    stager: Stager
    listeners: Collection[Events] = ()
    lora_versions: LoraVersions = field(default_factory=LoraVersions)
    adapters: LoadedAdapters = field(default_factory=LoadedAdapters)
    num_other_blocks: int = 0

    def admit(
        self, request: Request, spans: Sequence[markers.Marked] = (), seen: Seen | None = None
    ) -> Plan | None:
        """None for a request with nothing to splice. `spans` take the place of any that it marks.

        Whoever found those may also know what was `seen` of the prompt before.
        """
        found = self._read_markers(request)
        if spans:
            found = markers.Markers(list(spans), found.gap_length)
        if not found.spans:
            return None
        if reason := self.reason_to_run_exactly(request):
            raise Fallback(reason)
        if any(media.within(request.media, span.start, span.end) for span in found.spans):
            raise Fallback(FallbackReason.MULTIMODAL)
        policy = self.policy if found.gap_length is None else SpanAware(found.gap_length)
        tenant, prompt = self.tenant(request), request.prompt_token_ids
        staged = Staged(found.spans)
        if policy.probes:
            staged = self.stager.plan(
                policy, Prompt(prompt, found.spans, tenant, request.media, seen or Seen())
            )
        unprobed = self._with_fixed_gaps(policy, request, staged)
        segments = [*unprobed, *(segment for stage in staged.stages for segment in stage.segments)]
        if not segments and found.gap_length is None and type(policy) in BUILT_IN.values():
            raise Fallback(FallbackReason.SPANS_TOO_SHORT)
        if not segments:
            # The request, or a user's own policy, has asked for all of it to be computed.
            return None
        spliced = {segment.span: staged.spans[segment.span] for segment in segments}
        texts = ([*span.head, *prompt[span.start : span.end], *span.tail] for span in spliced.values())
        documents = dict(zip(spliced, self.documents(texts, tenant), strict=True))
        # The blocks before the first splice are exact, and are shared with ordinary requests. But after an
        # adapter's reload, vLLM's hashes for them would find what the old weights computed.
        is_reloaded = self.lora_versions.version(request.lora)
        plan = Plan(
            request.num_prompt_tokens,
            segments,
            places(staged.spans),
            documents,
            stages=staged.stages,
            stage=next(iter(staged.stages), None),
            tenant=tenant,
            is_marked=not spans,
            num_exact_blocks=0 if is_reloaded else segments[0].start // self.pool.block_size,
            num_hash_lookahead_tokens=self.pool.drafting.num_hash_lookahead_tokens,
        )
        for listener in self.listeners:
            plan = listener.planned(plan, request)
        longest_source = max(len(document.tokens) for document in documents.values())
        self.check_room(request.num_prompt_tokens if plan.may_copy else 0, longest_source)
        if not costs.is_affordable(plan):
            raise Fallback(FallbackReason.SPANS_TOO_SHORT)
        return plan

    def reason_to_run_exactly(self, request: Request) -> FallbackReason | None:
        reasons = (listener.reason_to_run_exactly(request) for listener in self.listeners)
        return request.reason_to_run_exactly() or next(filter(None, reasons), None)

    def tenant(self, request: Request) -> Tenant:
        tenant = Tenant(request.extra_hash_keys + self.lora_versions.version(request.lora))
        tenant.cache_salt = request.cache_salt or ""
        if lora := request.lora:
            tenant.adapter_name, tenant.adapter_files = lora.name, self.adapters.seen(lora.id, lora.path)
        return tenant

    def documents(self, texts: Iterable[Sequence[int]], tenant: bytes) -> list[Document]:
        """What the sources of these texts hold, be they marked in a request or loaded ahead of any."""
        block_size = self.pool.block_size
        whole_blocks = self.anchor[: len(self.anchor) - self.stager.num_unshared_anchor_tokens]
        # Under plain bytes for a tenant, the anchor never leaves the pool. A fetched span does not need it.
        anchor = Document(whole_blocks, bytes(tenant), block_size) if whole_blocks else None
        lookahead = self.pool.drafting.num_hash_lookahead_tokens
        return [Document([*self.anchor, *text], tenant, block_size, anchor, lookahead) for text in texts]

    def _with_fixed_gaps(self, policy: GapPolicy, request: Request, staged: Staged) -> list[SplicedSegment]:
        if not (marked := staged.unprobed):
            return []
        gaps = self._choose_gaps(policy, request, places(marked))
        segments = spliced_segments(marked, gaps, request.num_prompt_tokens, len(self.anchor))
        paying = costs.segments_that_pay(segments, marked, self.stager.num_unshared_anchor_tokens)
        if segments and not paying and not staged.stages:
            raise Fallback(FallbackReason.SPANS_TOO_SHORT)
        return paying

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

    def _choose_gaps(self, policy: GapPolicy, request: Request, spans: list[Interval]) -> list[Interval]:
        length = request.num_prompt_tokens
        try:
            gaps = policy.get_gaps(request.with_spans(list(spans)), length, intervals.count_tokens(spans))
            return intervals.checked(gaps, length)
        except Exception as error:
            raise Fallback(FallbackReason.GAP_POLICY) from error

    def check_room(self, num_prompt_tokens: int, longest_source: int) -> None:
        """A request holds one source at a time if it must, so it can finish if its longest one fits."""
        if longest_source >= self.max_model_len:
            raise Fallback(FallbackReason.SPAN_TOO_LONG)
        lengths = (num_prompt_tokens + self.pool.drafting.num_lookahead_tokens, longest_source)
        num_blocks = sum(-(-length // self.pool.block_size) for length in lengths) * self.pool.num_groups
        if num_blocks + self.num_other_blocks > self.pool.num_usable_blocks:
            raise Fallback(FallbackReason.NO_ROOM)
