"""Real engines on the CPU platform or, with `pytest --gpu`, on a GPU; and prompts of random tokens."""

import contextlib
import gc
import itertools
import os
import random
import re
from dataclasses import dataclass
from unittest import mock

import vllm_patches
from tests import gpu
from vllm_patches.spans.planning import question, repair

ENVIRONMENT = {
    "VLLM_PATCHES_CPU_PLATFORM": "1",
    "VLLM_PATCHES_SPAN_CACHE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
FIXED_GAPS = {"VLLM_V1_SPANS_GAP_LENGTH": "32"}
# Random weights attend to everything, which the default policy rightly answers by computing exactly. So a
# tiny model's engine has that policy with less effort, and repairs about as much as a real model's does.
EFFORT = 0.15
LESS_EFFORT = {"gap_policy_config": {"effort": EFFORT}}
DEFAULTS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 2048,
    "max_num_seqs": 16,
    "block_size": 16,
    "kv_cache_memory_bytes": 64 << 20,
    "disable_log_stats": False,
}
# SmolLM2's chat template, up to the start of a user's words.
CHAT_ANCHOR = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    "<|im_start|>user\n"
)


@contextlib.contextmanager
def environment(**variables):
    try:
        with mock.patch.dict(os.environ, variables):
            vllm_patches.apply_all()
            yield
    finally:
        vllm_patches.apply_all()


_ENGINE_NUMBERS = itertools.count()


@contextlib.contextmanager
def _with_the_old_heap_frozen():
    """vLLM thaws the heap and collects it several times for each engine, which takes longer than the test."""
    if next(_ENGINE_NUMBERS) % 10 == 0:
        # Earlier engines that were still in use when they were frozen.
        gc.unfreeze()
    gc.collect()
    gc.freeze()
    with mock.patch.multiple(gc, freeze=lambda: None, unfreeze=lambda: None):
        yield


def _keeping_deepseeks_model_type():
    """To load Kimi K2, vLLM renames this class's model type. Models built later would be saved under it."""
    from transformers import DeepseekV3Config

    return mock.patch.object(DeepseekV3Config, "model_type", DeepseekV3Config.model_type)


def needs_less_effort(model, settings):
    """For a tiny model, unless the names of these variables, options or flags choose a policy."""
    is_chosen = any(
        re.search("gap.(policy|length)|^additional_config$", name, re.IGNORECASE) for name in settings
    )
    return os.path.isdir(model) and not is_chosen


def planned_probe(tokens, spans, effort=EFFORT, turns=None, media=()):
    """For spans that are all long and distinct."""
    return repair.plan_probe(spans, question.find(tokens, spans, media, turns or question.Turns()), effort)


@contextlib.contextmanager
def engine(model, env=None, **options):
    options = DEFAULTS | (gpu.engine_options(options) if gpu.enabled else options)
    with environment(**(env or {})), _keeping_deepseeks_model_type(), _with_the_old_heap_frozen():
        from vllm import LLM

        has_tokenizer = not os.path.isdir(model) or os.path.exists(f"{model}/tokenizer.json")
        if os.environ.get("VLLM_PATCHES_SPAN_CACHE") == "1" and needs_less_effort(
            model, [*os.environ, *options]
        ):
            options |= LESS_EFFORT
        # vLLM would inspect each architecture in a new Python.
        with mock.patch(
            "vllm.model_executor.models.registry._run_in_subprocess", lambda function: function()
        ):
            llm = LLM(model, skip_tokenizer_init=not has_tokenizer, **options)
        try:
            if gpu.enabled:
                gpu.check_engine(llm.llm_engine.vllm_config, options)
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


@contextlib.contextmanager
def passes(llm):
    """For each forward pass, the (position, token) pairs that went into the model."""
    (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
    seen, prepare = [], runner.prepare_inputs

    def watch(*args, **kwargs):
        batch = prepare(*args, **kwargs)
        pairs = list(zip(batch.positions.tolist(), batch.input_ids.tolist(), strict=True))
        # Without the padding up to a CUDA graph's size.
        seen.append(sorted(pairs[: batch.num_tokens]))
        return batch

    with mock.patch.object(runner, "prepare_inputs", watch):
        yield seen


def counter(llm, name, **labels):
    found = [m for m in llm.get_metrics() if m.name == f"vllm:span_cache_{name}"]
    return sum(metric.value for metric in found if labels.items() <= metric.labels.items())


def text(seed, length):
    generator = random.Random(str(seed))
    return [generator.randrange(10, 500) for _ in range(length)]


class Doc(list):
    """Tokens that are marked as a span."""


def doc(seed, length):
    return Doc(text(seed, length))


@dataclass
class Case:
    tokens: list
    spans: list

    @classmethod
    def of(cls, *parts):
        tokens, spans = [], []
        for part in parts:
            if isinstance(part, Doc):
                spans.append((len(tokens), len(tokens) + len(part)))
            tokens += part
        return cls(tokens, spans)

    @property
    def markers(self):
        return {
            "span_starts": [start for start, _ in self.spans],
            "cross_span_starts": [end for _, end in self.spans],
        }

    def params(self, gap=None, marked=True, **options):
        from vllm import SamplingParams

        extra = self.markers | ({} if gap is None else {"gap_length": gap}) if marked else None
        defaults = {"temperature": 0, "max_tokens": 3, "logprobs": 10, "ignore_eos": True}
        return SamplingParams(extra_args=extra, **defaults | options)

    def run(self, llm, gap=None, marked=True, salt=None, lora=None, **options):
        prompt = {"prompt_token_ids": self.tokens} | ({"cache_salt": salt} if salt else {})
        return llm.generate(prompt, self.params(gap, marked, **options), lora_request=lora, use_tqdm=False)[0]


def run_all(llm, cases, gap=None, **options):
    prompts = [{"prompt_token_ids": case.tokens} for case in cases]
    return llm.generate(prompts, [case.params(gap, **options) for case in cases], use_tqdm=False)


def difference(one, other):
    """The largest difference between two outputs' top log-probabilities; infinite if their tokens differ."""
    a, b = one.outputs[0], other.outputs[0]
    if list(a.token_ids) != list(b.token_ids):
        return float("inf")
    steps = zip(a.logprobs, b.logprobs, strict=True)
    return max(abs(x[token].logprob - y[token].logprob) for x, y in steps for token in x.keys() & y.keys())


def feature(scheduler, name):
    """The feature's listener in a scheduler's engine."""
    return scheduler.span_cache.features[name]


def last_plan(log):
    """The debug line that maps the latest request."""
    return next(line for line in reversed(log) if "prefix hit" in line)
