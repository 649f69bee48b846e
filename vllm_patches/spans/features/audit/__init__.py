"""The audit: checks a share of spliced answers against exact computation, in the engine's spare time."""

import contextlib
from enum import Enum

from vllm_patches.core.settings import Setting
from vllm_patches.spans.feature import Feature, Metric, on_objects
from vllm_patches.spans.features.audit.labels import Decoding, Drop, Shape


def _share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise ValueError("a share from 0 to 1, such as 0.01")


AUDIT = Setting("VLLM_V1_SPANS_AUDIT", _share, 0.0)


def _metric(name: str, description: str, label: str = "decoding", values: type[Enum] = Decoding) -> Metric:
    return Metric(
        name, description, label=label, values=lambda: [one.value for one in values if AUDIT.read()]
    )


FEATURE = Feature(
    name="audit",
    switch=AUDIT,
    needs=["background_jobs"],
    listener=f"{__name__}.listener:Auditor",
    targets=[
        on_objects("vllm.v1.core.sched.scheduler:Scheduler", "set_pause_state"),
        on_objects("vllm.v1.core.block_pool:BlockPool", "get_usage"),
        on_objects("vllm.v1.executor.abstract:Executor", "pin_lora"),
    ],
    metrics=[
        _metric("audit_requests", "Spliced requests that were checked against exact computation."),
        _metric("audit_same", "Audited answers that exact computation would have given too."),
        _metric("audit_tokens", "Tokens in audited answers."),
        _metric("audit_divergence", "KL divergence in nats, summed over audited tokens."),
        _metric("audit_shape_requests", "Audited requests, by the shape of their prompt.", "shape", Shape),
        _metric(
            "audit_shape_same", "Those whose answers exact computation would have given too.", "shape", Shape
        ),
        _metric("audit_dropped", "Requests that were chosen for an audit and not checked.", "reason", Drop),
    ],
)
