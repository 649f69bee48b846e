"""Speculative decoding as the engine sees it: which methods can be spliced, and what they ask of a step."""

from collections.abc import Mapping
from typing import Any

from vllm_patches.spans.planning.drafting import Drafting
from vllm_patches.spans.planning.step import Step
from vllm_patches.spans.vllm_hooks import interfaces

_METHODS = ("ngram", "ngram_gpu", "suffix", "draft_model", "eagle", "eagle3", "mtp")
# The classes that vLLM runs for those. Others write KV in ways that `drafter.py` does not confine.
_SPECULATORS = {
    *("NgramGPUSpeculator", "SuffixSpeculator", "StandaloneARSpeculator"),
    *("EagleSpeculator", "MTPSpeculator", "Gemma4Speculator"),
}


def problem_in(config: Any) -> str:
    """Why this engine's speculative decoding rules splicing out, if it does. It completes "since ..."."""
    speculative = config.speculative_config
    if speculative is None:
        return ""
    custom_method = getattr(speculative, "custom_method", None)
    subject = f"speculative decoding with the method {custom_method or speculative.method}"
    if custom_method or speculative.method not in _METHODS:
        return f"{subject} is not supported; use one of {', '.join(_METHODS)}"
    # This attribute came with the release that has all else that is needed.
    if not hasattr(config, "num_hash_lookahead_tokens"):
        return f"{subject} needs vLLM 0.33 or newer"
    if not getattr(config, "use_v2_model_runner", True):
        return f"{subject} runs on the older model runner in this vLLM; upgrade it"
    if variant := _variant(speculative):
        return f"{subject} is not supported with {variant}"
    return ""


def _variant(speculative: Any) -> str:
    if speculative.parallel_drafting:
        return "parallel drafting"
    if speculative.use_multi_module_mtp():
        return "several MTP modules"
    # From vLLM 0.34 on, a checkpoint can name a class of its own.
    if hasattr(speculative, "speculator_config"):
        name = speculative.speculator_config.speculator_class.rpartition(".")[2]
        return "" if name in _SPECULATORS else f"its {name}"
    return ""


def drafting_of(config: Any) -> Drafting:
    if config.speculative_config is None:
        return Drafting()
    return Drafting(
        config.num_lookahead_tokens,
        config.num_hash_lookahead_tokens,
        config.speculative_config.max_num_new_slots_for_drafting,
    )


def correct_drafts(output: interfaces.SchedulerOutput, steps: Mapping[str, Step]) -> None:
    """vLLM tells from a request's scheduled tokens where its step ends, but ours leave out spliced tokens and
    include those of sources."""
    if any(step.is_last for step in steps.values()):
        # It would take a spliced prompt for an unfinished one, and have the drafter propose nothing.
        vars(output)["skip_drafts"] = False
    for request_id in steps:
        # After a failed load, it would take tokens past the prompt's length for drafts to verify.
        output.scheduled_spec_decode_tokens.pop(request_id, None)
