"""The engine's start: decide whether this model can be spliced, and say so."""

from collections.abc import Callable
from itertools import chain
from typing import Any

from vllm_patches.core import settings
from vllm_patches.core.log import logger
from vllm_patches.core.registry import registry
from vllm_patches.spans.planning.anchor import anchor_tokens
from vllm_patches.spans.vllm_hooks import arguments, scheduler, support
from vllm_patches.spans.vllm_hooks.support import Obstacle

_starting: list[Any] = []


def initialize_kv_caches(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(self, *args, **kwargs)
    _starting[:] = [self]
    return result


def get_kv_connector(original: Callable[..., Any], self: Any) -> Any:
    if _starting:
        _start(_starting.pop())
    return original(self)


def _start(self: Any) -> None:
    from vllm.v1.core.sched.scheduler import Scheduler

    config = self.vllm_config
    if not isinstance(self.scheduler, Scheduler):
        _run_exactly(self, f"its scheduler, {type(self.scheduler).__name__}, does not extend vLLM's")
        return
    obstacle = next(chain(support.in_config(config), support.in_scheduler(self.scheduler)), None)
    obstacle = obstacle or _self_check(self)
    if obstacle:
        _run_exactly(self, obstacle.reason)
        scheduler.attach(self.scheduler, arguments.gap_policy(config), [], obstacle.label)
    else:
        scheduler.attach(self.scheduler, arguments.gap_policy(config), _anchor(config.model_config))


def _self_check(engine: Any) -> Obstacle | None:
    from vllm_patches.spans.vllm_hooks.worker_start import prepare

    reports = engine.model_executor.collective_rpc(prepare, args=(engine.scheduler.block_size,))
    if failure := next((report.failure for report in reports if report.failure), None):
        return Obstacle("self_check", f"it failed the self-check: {failure}")
    for failure in {report.kernel_failure for report in reports} - {""}:
        logger.warning("span_cache: using the torch splice, since the Triton kernel failed: %s", failure)
    methods = " and ".join(sorted({report.method for report in reports} - {""}))
    text = f"self-check passed (error {max(report.error for report in reports):.0e}), splicing with {methods}"
    if engine.vllm_config.model_config.hf_config.model_type == "gpt_oss":
        text += "; the server renders this model's chats without a template, so mark spans with span_starts"
    registry.note("span_cache", "engine", text)
    logger.info("span_cache: %s", text)
    return None


def _run_exactly(engine: Any, reason: str) -> None:
    text = f"no span is reused with {engine.vllm_config.model_config.model}, since {reason}"
    registry.note("span_cache", "engine", text)
    if settings.STRICT.read():
        engine.model_executor.shutdown()
        raise RuntimeError(f"{settings.STRICT.name} is on, and span_cache has no effect: {text}")
    logger.warning("span_cache: %s. Requests with spans get exact output.", text)


def _anchor(model_config: Any) -> list[int]:
    from vllm.tokenizers import cached_tokenizer_from_config

    tokenizer = cached_tokenizer_from_config(model_config)
    bos = getattr(tokenizer or model_config.hf_text_config, "bos_token_id", None)
    anchor = anchor_tokens(tokenizer, bos)
    return anchor if all(0 <= token < model_config.get_vocab_size() for token in anchor) else []
