"""The engine's gap policy arguments. They travel to its process in vLLM's `additional_config`."""

import base64
import json
import pickle
from collections.abc import Callable
from typing import Any

from vllm_patches.spans import settings
from vllm_patches.spans.planning import policies

Original = Callable[..., Any]

_KEY = "span_cache_gap_policy"


def init(
    original: Original,
    self: Any,
    *args: Any,
    gap_policy_name: Any = None,
    gap_policy_config: Any = None,
    **kwargs: Any,
) -> None:
    original(self, *args, **kwargs)
    _choose(self, gap_policy_name, gap_policy_config)


def add_cli_args(original: Original, parser: Any, *args: Any, **kwargs: Any) -> Any:
    parser = original(parser, *args, **kwargs)
    group = parser.add_argument_group("SpanCache", "The span cache of vllm-patches.")
    group.add_argument(
        "--gap-policy-name", help="none, span_aware (the default), a registered name or module:Class."
    )
    group.add_argument(
        "--gap-policy-config", help="""The policy's arguments, such as '{"gap_length": 16}'."""
    )
    return parser


def from_cli_args(original: Original, cls: Any, args: Any) -> Any:
    engine_args = original(cls, args)
    _choose(engine_args, getattr(args, "gap_policy_name", None), getattr(args, "gap_policy_config", None))
    return engine_args


def create_engine_config(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    if self.block_size is None:
        self.block_size = settings.BLOCK_SIZE.read() or None
    return original(self, *args, **kwargs)


def gap_policy(vllm_config: Any) -> policies.GapPolicy:
    additional = vllm_config.additional_config
    chosen = additional.get(_KEY, {}) if isinstance(additional, dict) else {}
    name = chosen.get("name", policies.default_name())
    if "class" in chosen and name not in policies.registered:
        policies.register_gap_policy(name, pickle.loads(base64.b64decode(chosen["class"])))
    return policies.create(name, policies.find(name), chosen.get("config", {}))


def _choose(engine_args: Any, name: Any, config: Any) -> None:
    if name is None and config is None:
        return
    name = "span_aware" if name is None else name
    try:
        parsed = json.loads(
            config if isinstance(config, str) else json.dumps({} if config is None else config)
        )
    except (TypeError, ValueError):
        parsed = None
    if not isinstance(parsed, dict):
        raise ValueError(f"gap_policy_config must be a JSON object, not {config!r}")
    cls = policies.find(name)
    # Built here too, so that a mistake stops the start before the model loads.
    policies.create(name, cls, parsed)
    chosen = {"name": name, "config": parsed}
    if name in policies.registered:
        import cloudpickle

        chosen["class"] = base64.b64encode(cloudpickle.dumps(cls)).decode()
    engine_args.additional_config = {**(engine_args.additional_config or {}), _KEY: chosen}
