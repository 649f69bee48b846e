"""Images and videos outside a prompt's spans, on the scheduler's side.

vLLM has the encoder run for the images among the tokens that it offers a request. But a step of ours passes
over spliced tokens for free, so it reaches further. And during a probe vLLM's count stays at the first
splice. So vLLM is asked about the positions that the step would really compute.
"""

import functools
import itertools
from typing import Any, cast

from vllm_patches.spans import interfaces
from vllm_patches.spans.engine.interfaces import Request
from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.spans.hooks.engine.cache import SpanCache
from vllm_patches.spans.hooks.engine.listener import Listener
from vllm_patches.spans.interfaces import Original, require_attributes
from vllm_patches.spans.models.media.interfaces import EncoderScheduler
from vllm_patches.spans.planning.intervals import clip, count_tokens

_MODALITIES = ("image", "video", "vision_chunk")


class MediaListener(Listener):
    def attach(self) -> None:
        require_attributes((EncoderScheduler, self.scheduler))

    def start(self) -> None:
        self.wrap(
            self.scheduler,
            "_try_schedule_encoder_inputs",
            functools.partial(_schedule_encoder_inputs, self.cache),
        )

    def reason_to_run_exactly(self, request: Request) -> FallbackReason | None:
        """Wherever the request's spans lie."""
        features = request.original.mm_features
        is_ruled_out = features and (
            any(feature.modality not in _MODALITIES for feature in features)
            or any(one.end > after.start for one, after in itertools.pairwise(request.media))
            # vLLM would then never start a request with images that takes fewer tokens than its prompt has.
            or not self.scheduler.scheduler_config.enable_chunked_prefill
            or cast(EncoderScheduler, self.scheduler).ec_connector is not None
        )
        return FallbackReason.MULTIMODAL if is_ruled_out else None


def _schedule_encoder_inputs(
    cache: SpanCache,
    original: Original,
    request: interfaces.Request,
    num_computed_tokens: int,
    num_new_tokens: int,
    *args: Any,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Returns what to encode, how many tokens the request may take, and more that passes through."""
    if state := num_new_tokens and cache.states.get(request.request_id):
        # The planner proposes once more, for the number of tokens that this returns.
        num_new_tokens = (
            num_new_tokens if cache.planner.propose(state, num_computed_tokens, num_new_tokens) else 0
        )
    proposal = cache.planner.pending.proposals.get(request.request_id)
    if proposal is None or not num_new_tokens:
        return original(request, num_computed_tokens, num_new_tokens, *args, **kwargs)
    # vLLM lets go of an image once its count has passed it. A probe would hold them all, and then wait for
    # ever for room in the encoder's cache. The original takes hold again of those that this step needs.
    cast(EncoderScheduler, cache.scheduler).encoder_cache_manager.free(request)
    runs = proposal.walk.runs
    start, end = (runs[0][0], runs[-1][1]) if runs else (0, 0)
    to_encode, num_covered, *rest = original(request, start, end - start, *args, **kwargs)
    if start + num_covered < end:
        # The encoder has no room for an image, or the image must not be split. The step stops before it.
        num_new_tokens = count_tokens(clip(runs, start, start + num_covered))
    return to_encode, num_new_tokens, *rest
