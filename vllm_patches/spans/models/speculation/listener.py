"""Speculative decoding as the engine sees it: which methods can be spliced, and what they ask of a step."""

from collections.abc import Iterator, Mapping
from typing import Any

from vllm_patches.spans import interfaces
from vllm_patches.spans.fallbacks import FallbackReason, Obstacle
from vllm_patches.spans.hooks import compat
from vllm_patches.spans.hooks.engine.listener import Listener
from vllm_patches.spans.messages import Step

_METHODS = ("ngram", "ngram_gpu", "suffix", "draft_model", "eagle", "eagle3", "mtp")
# The classes that vLLM runs for those. Others write KV in ways that `worker.py` does not confine.
_SPECULATORS = {
    *("NgramGPUSpeculator", "SuffixSpeculator", "StandaloneARSpeculator"),
    *("EagleSpeculator", "MTPSpeculator", "Gemma4Speculator"),
}


def obstacles(config: Any) -> Iterator[Obstacle]:
    if problem := problem_in(config):
        yield Obstacle(FallbackReason.SPECULATIVE_DECODING, problem)


def problem_in(config: Any) -> str:
    """Why this engine's speculative decoding rules splicing out, if it does. It completes "since ..."."""
    speculative = config.speculative_config
    if speculative is None:
        return ""
    custom_method = getattr(speculative, "custom_method", None)
    subject = f"speculative decoding with the method {custom_method or speculative.method}"
    if custom_method or speculative.method not in _METHODS:
        return f"{subject} is not supported; use one of {', '.join(_METHODS)}"
    if not compat.hashes_a_drafters_lookahead(config):
        return f"{subject} needs vLLM 0.33 or newer"
    if compat.uses_older_model_runner(config):
        return f"{subject} runs on the older model runner in this vLLM; upgrade it"
    if variant := _variant(speculative):
        return f"{subject} is not supported with {variant}"
    return ""


def _variant(speculative: Any) -> str:
    if speculative.parallel_drafting:
        return "parallel drafting"
    if speculative.use_multi_module_mtp():
        return "several MTP modules"
    name = compat.speculator_class(speculative)
    return f"its {name}" if name and name not in _SPECULATORS else ""


class SpeculationListener(Listener):
    def step_built(self, output: interfaces.SchedulerOutput, steps: Mapping[str, Step]) -> None:
        """vLLM tells from a request's scheduled tokens where its step ends, but ours leave out spliced tokens
        and include those of sources."""
        if any(step.is_last for step in steps.values()):
            # It would take a spliced prompt for an unfinished one, and have the drafter propose nothing.
            vars(output)["skip_drafts"] = False
        for request_id in steps:
            # After a failed load, it would take tokens past the prompt's length for drafts to verify.
            output.scheduled_spec_decode_tokens.pop(request_id, None)
