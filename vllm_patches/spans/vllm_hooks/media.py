"""Images and videos outside a prompt's spans, on the scheduler's side.

vLLM has the encoder run for the images among the tokens that it offers a request. But a step of ours passes
over spliced tokens for free, so it reaches further. And during a probe vLLM's count stays at the first
splice. So vLLM is asked about the positions that the step would really compute.
"""

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm_patches.spans.planning.intervals import clip, count_tokens
from vllm_patches.spans.planning.media import Media
from vllm_patches.spans.vllm_hooks.interfaces import Request, Scheduler

if TYPE_CHECKING:
    from vllm_patches.spans.vllm_hooks.engine import SpanCache

Original = Callable[..., tuple[Any, ...]]

_MODALITIES = ("image", "video", "vision_chunk")


def media_of(request: Request) -> list[Media]:
    places = ((feature.mm_position, feature.identifier) for feature in request.mm_features)
    return [Media(place.offset, place.offset + place.length, key) for place, key in places]


def rules_out_splicing(request: Request, scheduler: Scheduler) -> bool:
    """Wherever the request's spans lie."""
    return bool(request.mm_features) and (
        any(feature.modality not in _MODALITIES for feature in request.mm_features)
        or any(one.end > after.start for one, after in itertools.pairwise(media_of(request)))
        # vLLM would then never start a request with images that takes fewer tokens than its prompt has.
        or not scheduler.scheduler_config.enable_chunked_prefill
        or scheduler.ec_connector is not None
    )


def attach(cache: "SpanCache") -> None:
    """On the object, so that nothing that happens to the class can remove it."""
    scheduler = cache.scheduler
    vars(scheduler)["_try_schedule_encoder_inputs"] = functools.partial(
        _schedule_encoder_inputs, scheduler._try_schedule_encoder_inputs, cache
    )


def _schedule_encoder_inputs(
    original: Original,
    cache: "SpanCache",
    request: Request,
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
    cache.scheduler.encoder_cache_manager.free(request)
    runs = proposal.walk.runs
    start, end = (runs[0][0], runs[-1][1]) if runs else (0, 0)
    to_encode, num_covered, *rest = original(request, start, end - start, *args, **kwargs)
    if start + num_covered < end:
        # The encoder has no room for an image, or the image must not be split. The step stops before it.
        num_new_tokens = count_tokens(clip(runs, start, start + num_covered))
    return to_encode, num_new_tokens, *rest
