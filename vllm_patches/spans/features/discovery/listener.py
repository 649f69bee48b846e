"""Gives a request that marks nothing the spans that the engine's index finds in it."""

from collections.abc import Callable, Sequence
from typing import cast

from vllm_patches.spans import interfaces
from vllm_patches.spans.engine.events import Change
from vllm_patches.spans.features.discovery.index import Index, Prompt
from vllm_patches.spans.features.discovery.interfaces import PrefixLookup
from vllm_patches.spans.features.discovery.vocabulary import vocabulary_of
from vllm_patches.spans.hooks.engine.adapters import RequestAdapter
from vllm_patches.spans.hooks.engine.listener import Listener
from vllm_patches.spans.interfaces import require_attributes
from vllm_patches.spans.planning.staging import Seen
from vllm_patches.spans.prompt import markers
from vllm_patches.spans.prompt.markers import Marked


class Discovery(Listener):
    def start(self) -> None:
        from vllm.tokenizers import cached_tokenizer_from_config

        self._prefix_cache = cast(PrefixLookup, self.scheduler.kv_cache_manager.coordinator)
        require_attributes((PrefixLookup, self._prefix_cache))
        self.index = Index(
            vocabulary_of(cached_tokenizer_from_config(self.scheduler.vllm_config.model_config))
        )

    def announcement(self) -> str:
        return "text that repeats is reused without markers"

    def find_spans(
        self, request: interfaces.Request, admit: Callable[[Sequence[Marked], Seen], bool]
    ) -> bool:
        """The index learns nothing of a request that is not discovery's business."""
        adapter, admission = RequestAdapter(request, self.scheduler), self.cache.admission
        if request.sampling_params is None or admission.reason_to_run_exactly(adapter):
            return False
        try:
            given = markers.read(adapter.extra_args, adapter.num_prompt_tokens)
        except (TypeError, ValueError):
            return False
        if (
            (given.spans and not given.are_automatic)
            or given.fallback
            or markers.is_turned_off(adapter.extra_args)
        ):
            return False
        prefix_hit = self._prefix_cache.find_longest_cache_hit(
            request.block_hashes, adapter.num_prompt_tokens - 1
        )[1]
        prompt = Prompt(
            admission.tenant(adapter), adapter.prompt_token_ids, prefix_hit, adapter.media, given.spans
        )
        sighting = self.index.see(prompt, admission.policy if given.gap_length is None else None)
        seen = Seen(prefix_hit, sighting.first_length)
        self.index.record(sighting, is_spliced=bool(sighting.spans) and admit(sighting.spans, seen))
        return True

    def document_added(self, tenant: bytes, text: Sequence[int]) -> None:
        self.index.teach(tenant, text)

    def document_removed(self, tenant: bytes, text: Sequence[int]) -> None:
        self.index.forget(tenant, text)

    def invalidated(self, change: Change) -> None:
        if change is not Change.ADAPTER:
            self.index.forget_prompts()
