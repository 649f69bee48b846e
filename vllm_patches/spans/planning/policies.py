"""Gap policies: which tokens of a request's spans are recomputed in place."""

import abc
import inspect
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from vllm_patches.spans import settings
from vllm_patches.spans.planning import repair
from vllm_patches.spans.planning.intervals import Interval
from vllm_patches.spans.prompt.markers import is_integer


class RequestWithSpans(Protocol):
    """vLLM's `Request`, with `spans` added. These are the attributes that a policy is likeliest to need."""

    request_id: str
    prompt_token_ids: Sequence[int]
    num_prompt_tokens: int
    spans: list[tuple[int, int]]


class GapPolicy(abc.ABC):
    """Built once in the engine's process, with the keys of `--gap-policy-config` as keyword arguments.

    A policy chooses gaps in one of two ways: from the scores of the probe that it plans, or, where it plans
    none, by `get_gaps`.
    """

    def plan_probe(self, spans: Sequence[Interval], asked: repair.Asked) -> repair.Probe | None:
        return None

    @property
    def probes(self) -> bool:
        return type(self).plan_probe is not GapPolicy.plan_probe

    @abc.abstractmethod
    def get_gaps(
        self, request: RequestWithSpans, num_computed_tokens: int, num_external_tokens: int
    ) -> list[tuple[int, int]]:
        """Increasing half-open intervals of the prompt to recompute.

        `request` is vLLM's, with `request.spans` added: a list of (start, end). This is called once for
        each request. So that the result cannot depend on what happens to be cached, `num_computed_tokens` is
        always the prompt's length, and `num_external_tokens` the number of its tokens in spans.
        """


class NoGaps(GapPolicy):
    def get_gaps(
        self, request: RequestWithSpans, num_computed_tokens: int, num_external_tokens: int
    ) -> list[tuple[int, int]]:
        return []


class SpanAware(GapPolicy):
    def __init__(self, gap_length: int | None = None) -> None:
        self.gap_length = settings.GAP_LENGTH.read() if gap_length is None else gap_length
        if not is_integer(self.gap_length) or self.gap_length < 0:
            raise ValueError(f"gap_length must be a whole number, 0 or more, not {gap_length!r}")

    def get_gaps(
        self, request: RequestWithSpans, num_computed_tokens: int, num_external_tokens: int
    ) -> list[tuple[int, int]]:
        return [(start, min(start + self.gap_length, end)) for start, end in request.spans]


class QueryAware(GapPolicy):
    """Repairs the tokens that the question attends to (`repair.py`). `effort` scales how many.

    `get_gaps` is used only for a prompt that needs no probe.
    """

    def __init__(self, effort: float = 1.0) -> None:
        if isinstance(effort, bool) or not isinstance(effort, int | float) or not 0 < effort <= 100:
            raise ValueError(f"effort must be a number above 0 and up to 100, not {effort!r}")
        self.effort = effort

    def plan_probe(self, spans: Sequence[Interval], asked: repair.Asked) -> repair.Probe | None:
        return repair.plan_probe(spans, asked, self.effort)

    def get_gaps(
        self, request: RequestWithSpans, num_computed_tokens: int, num_external_tokens: int
    ) -> list[tuple[int, int]]:
        return repair.heads(request.spans)


BUILT_IN: Mapping[str, type[GapPolicy]] = {"none": NoGaps, "span_aware": SpanAware, "query_aware": QueryAware}
registered: dict[str, type[GapPolicy]] = {}


def register_gap_policy(name: str, cls: type[GapPolicy]) -> None:
    """Make `cls` available as `gap_policy_name=name`. Engines started later get it, in whatever process."""
    if not isinstance(name, str) or not name or ":" in name or name in BUILT_IN:
        raise ValueError(
            f"gap policy name {name!r}: expected text without a colon, other than {_list(BUILT_IN)}"
        )
    registered[name] = _checked(cls)


def default_name() -> str:
    if not settings.GAP_POLICY_ENABLE.read():
        return "none"
    # Either variable asks for gaps of a fixed length.
    return "span_aware" if settings.GAP_LENGTH.text() or settings.GAP_POLICY_ENABLE.text() else "query_aware"


def find(name: str) -> type[GapPolicy]:
    known = {**BUILT_IN, **registered}
    if isinstance(name, str) and name in known:
        return known[name]
    if not isinstance(name, str) or ":" not in name:
        raise ValueError(f"unknown gap policy {name!r}; valid names: {_list(known)}, or module:Class")
    try:
        return _checked(pkgutil.resolve_name(name))
    except (ImportError, AttributeError, TypeError) as error:
        raise ValueError(f"gap policy {name!r} cannot be loaded: {error}") from error


def create(name: str, cls: type[GapPolicy], config: Mapping[str, Any]) -> GapPolicy:
    signature = inspect.signature(cls)
    try:
        signature.bind(**config)
    except TypeError as error:
        valid = _list(signature.parameters) or "it takes none"
        raise ValueError(f"gap_policy_config for {name!r}: {error}; valid keys: {valid}") from None
    return cls(**config)


def _checked(cls: object) -> type[GapPolicy]:
    if not (inspect.isclass(cls) and issubclass(cls, GapPolicy)) or inspect.isabstract(cls):
        raise TypeError(f"{cls!r} is not a subclass of GapPolicy that defines get_gaps")
    return cls


def _list(names: Mapping[str, object]) -> str:
    return ", ".join(sorted(names))
