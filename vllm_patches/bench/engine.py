"""One engine in this process, which runs as stock vLLM or with the span cache, turn by turn."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import vllm_patches
from vllm_patches.bench import prompts as prompt_builder
from vllm_patches.bench.data import BenchError, Example
from vllm_patches.bench.modes import Mode, Policy
from vllm_patches.core import settings
from vllm_patches.core.log import logger
from vllm_patches.spans.prompt.builder import Prompt


def prepare_environment() -> None:
    """Set the variables that vLLM reads as it is imported."""
    import torch

    if not settings.CPU_PLATFORM.text() and not torch.accelerator.is_available():
        os.environ[settings.CPU_PLATFORM.name] = "1"
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    os.environ.pop("VLLM_V1_SPANS_ENABLED", None)
    os.environ.pop("VLLM_V1_SPANS_DISCOVER", None)
    _switch(on=True)


class Engine:
    def __init__(self, model: str, **options: Any) -> None:
        prepare_environment()
        if settings.CPU_PLATFORM.read():
            options = {"dtype": "float32", "enforce_eager": True, **options}
        from vllm import LLM

        self.llm = LLM(model, **{"max_model_len": -1, "max_logprobs": -1, **options})
        self.scheduler = self.llm.llm_engine.engine_core.engine_core.scheduler
        self._floors, self._sends_markers = 0, True
        self.device = "CPU" if settings.CPU_PLATFORM.read() else _device_name()
        self.dtype = str(self.llm.model_config.dtype).removeprefix("torch.")
        if not hasattr(self.scheduler, "span_cache") or self.scheduler.span_cache.obstacle:
            (record,) = (record for record in vllm_patches.status() if record.name == "span_cache")
            raise BenchError(f"the span cache has no effect here: {record.reason}")

    def close(self) -> None:
        self.llm.llm_engine.engine_core.shutdown()

    @contextlib.contextmanager
    def stock(self) -> Iterator[None]:
        """With vLLM's own methods put back. Markers are then ignored."""
        # A step of any kind clears the rows that the last one left in the runner.
        self.run([Prompt([0], {})])
        level = logger.level
        logger.setLevel("WARNING")
        _switch(on=False)
        try:
            yield
        finally:
            _switch(on=True)
            logger.setLevel(level)

    @contextlib.contextmanager
    def policy(self, policy: Policy) -> Iterator[None]:
        """For the requests that give no gap length."""
        admission = self.scheduler.span_cache.admission
        before = admission.policy
        if policy.instance is not None:
            admission.policy = policy.instance
        try:
            yield
        finally:
            admission.policy = before

    @contextlib.contextmanager
    def discovering(self) -> Iterator[None]:
        """Prompts go without their markers, to an engine that starts with no cache and finds spans itself."""
        from vllm_patches.spans.features.discovery.listener import Discovery

        self.forget()
        cache = self.scheduler.span_cache
        before, discovery = dict(cache.features), Discovery("discovery", cache)
        discovery.start()
        cache.features[discovery.name], self._sends_markers = discovery, False
        try:
            yield
        finally:
            del cache.features[discovery.name]
            cache.features.update(before)
            self._sends_markers = True
            self.forget()

    def mode(self, gap: Mode) -> contextlib.AbstractContextManager[None]:
        """Call `run` inside this, with the same argument: a gap length, a policy, or None for stock vLLM."""
        if isinstance(gap, Policy):
            return self.policy(gap)
        return self.stock() if gap is None else contextlib.nullcontext()

    def forget(self) -> None:
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("the cache could not be emptied")

    def prompt(self, example: Example, preamble: str = "") -> Prompt:
        return prompt_builder.build(self.llm.get_tokenizer(), example, preamble)

    def text(self, output: Any) -> str:
        """Also for an output that vLLM was told not to detokenize."""
        return str(self.llm.get_tokenizer().decode(output.outputs[0].token_ids, skip_special_tokens=True))

    def run(
        self, prompts: Sequence[Prompt], gap: Mode = None, grammars: Sequence[str] = (), **sampling: Any
    ) -> tuple[list[Any], float]:
        """The outputs and their seconds. With one prompt and token, that is the time to first token."""
        from vllm.sampling_params import SamplingParams, StructuredOutputsParams

        options = {"temperature": 0, "max_tokens": 1, **sampling}
        gap_length = {"gap_length": gap} if isinstance(gap, int) else {}
        markers = [one.extra_args if self._sends_markers else {} for one in prompts]
        held_to = [StructuredOutputsParams(regex=one) if one else None for one in grammars]
        params = [
            SamplingParams(extra_args={**one, **gap_length}, structured_outputs=grammar, **options)
            for one, grammar in zip(markers, held_to or [None] * len(prompts), strict=True)
        ]
        inputs = [{"prompt_token_ids": one.token_ids} for one in prompts]
        started = time.perf_counter()
        outputs = self.llm.generate(inputs, params, use_tqdm=False)
        return outputs, time.perf_counter() - started

    def floor(self, prompt: Prompt, new_tokens: int) -> float:
        """Stock vLLM's time for a prefix hit that leaves this many tokens."""
        tokens, size = prompt.token_ids, self.scheduler.block_size
        hit = (len(tokens) - new_tokens) // size * size
        # Shifted by an amount that differs from call to call, so that they are not a hit themselves.
        self._floors += 1
        vocabulary = self.llm.model_config.get_vocab_size()
        fresh = [(token + self._floors) % vocabulary for token in tokens[-new_tokens:]]
        self.run([Prompt(tokens[: hit + 1], {})])
        return self.run([Prompt(tokens[:hit] + fresh, {})])[1]


def _switch(on: bool) -> None:
    os.environ["VLLM_PATCHES_SPAN_CACHE"] = str(int(on))
    vllm_patches.apply_all()


def _device_name() -> str:
    from vllm.platforms import current_platform

    return str(current_platform.get_device_name())
