"""The front end's checks: that its own wrappers are in place, and that the engine has the span cache too."""

from collections.abc import Sequence
from typing import Any

from vllm_patches.core.log import logger
from vllm_patches.core.watch import WrapperWatch
from vllm_patches.spans import messages
from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.spans.feature import PATCH_NAME
from vllm_patches.spans.hooks import effect, targets
from vllm_patches.spans.hooks.frontend import metrics, usage
from vllm_patches.spans.interfaces import EngineCoreOutput, Original
from vllm_patches.spans.prompt import markers

_ENGINE_UNPATCHED = (
    "a request with spans reached an engine that does not have the span cache; install vllm-patches and set "
    "VLLM_PATCHES_SPAN_CACHE=1 wherever an engine runs, and keep vllm_patches in VLLM_PLUGINS"
)
_logged_kinds: set[str] = set()


def start(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    """Of `LLMEngine` or `AsyncLLM`."""
    original(self, *args, **kwargs)
    parts = [self.input_processor, self.output_processor, self.renderer, self.logger_manager]
    watch = WrapperWatch(PATCH_NAME, targets.IN_FRONT_END, parts)
    self.input_processor.span_watch = self.output_processor.span_watch = watch
    if problem := _lost_wrapper(self.input_processor):
        effect.stop_if_strict(problem)


def check_wrappers(input_processor: object) -> None:
    """Called before each request is processed."""
    _lost_wrapper(input_processor)


def track(input_processor: Any, request: Any) -> None:
    """Called for each request with spans, once its markers are in its `extra_args`."""
    if input_processor.span_watch.lost:
        params = request.sampling_params
        params.extra_args = {key: one for key, one in params.extra_args.items() if key not in markers.KEYS}
        metrics.count_fallback(FallbackReason.WRAPPER_LOST)
        usage.record_here(messages.Outcome(reason=FallbackReason.WRAPPER_LOST.label))
    else:
        messages.put_header(request, messages.UNREAD_SPANS)


def count_ignored_marker(kind: str, detail: str) -> None:
    """For a marker that has no effect in a request that may still splice."""
    metrics.unreported[f"ignored_markers:{kind}"] += 1
    if kind not in _logged_kinds:
        _logged_kinds.add(kind)
        logger.warning("span_cache: %s; later ones are only counted", detail)


def process_outputs(
    original: Original,
    self: object,
    engine_core_outputs: Sequence[EngineCoreOutput],
    *args: Any,
    **kwargs: Any,
) -> Any:
    # Strict mode stops here and not as a request comes in, where an error would fail only that request.
    if problem := _lost_wrapper(self):
        effect.stop_if_strict(problem)
    for output in engine_core_outputs:
        if output.trace_headers:
            metrics.unreported.update(messages.take_counts(output))
            if outcome := messages.take_outcome(output):
                usage.record(self, output.request_id, outcome)
            # Only a request's first output has prefill statistics.
            if messages.take_header(output, messages.UNREAD_SPANS) and output.prefill_stats:
                metrics.count_fallback(FallbackReason.ENGINE_UNPATCHED)
                usage.record(
                    self, output.request_id, messages.Outcome(reason=FallbackReason.ENGINE_UNPATCHED.label)
                )
                effect.report_none(_ENGINE_UNPATCHED)
                effect.stop_if_strict(_ENGINE_UNPATCHED)
    return original(self, engine_core_outputs, *args, **kwargs)


def _lost_wrapper(processor: Any) -> str:
    # Some programs build a processor of their own, without an engine around it.
    if not hasattr(processor, "span_watch"):
        processor.span_watch = WrapperWatch(PATCH_NAME, targets.IN_FRONT_END, [processor])
    if problem := processor.span_watch.check():
        effect.report_none(problem)
    return problem
