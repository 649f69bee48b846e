"""The engine's gap policy arguments. They travel to its process in vLLM's `additional_config`."""

import base64
import inspect
import json
import pickle
from typing import Any

from vllm_patches.spans import settings
from vllm_patches.spans.interfaces import Original
from vllm_patches.spans.planning import policies

# Keys of `additional_config`: the checked policy, and arguments that `create_engine_config` has yet to check.
_KEY, _UNCHECKED_KEY = "span_cache_gap_policy", "span_cache_unchecked_gap_policy"
# What a configuration without a name selects. One with neither key is the default policy's.
_POLICY_OF_KEY = {"gap_length": "span_aware", "effort": "query_aware"}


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
        "--gap-policy-name",
        help="query_aware (the default), span_aware, none, a registered name or module:Class.",
    )
    group.add_argument(
        "--gap-policy-config", help="""The policy's arguments, such as '{"gap_length": 16}'."""
    )
    return parser


def from_cli_args(original: Original, cls: Any, args: Any) -> Any:
    engine_args = original(cls, args)
    _choose(engine_args, *_flags(args))
    return engine_args


def finish_running_from_cli_args(original: Any) -> None:
    """Keep the flags of a call to `from_cli_args` that began before it was wrapped.

    `from_cli_args` builds an `EngineArgs`, whose constructor loads vLLM's plugins, which apply this patch. No
    wrapper will see that call, so its arguments and the object that it is building are taken from the stack.
    """
    code = inspect.unwrap(original.__func__).__code__
    frame, callees = inspect.currentframe(), []
    while frame and frame.f_code is not code:
        callees.append(frame)
        frame = frame.f_back
    if frame is None or (flags := _flags(frame.f_locals["args"])) == (None, None):
        return
    objects = (callee.f_locals.get("self") for callee in reversed(callees))
    engine_args = next(one for one in objects if isinstance(one, frame.f_locals["cls"]))
    # An error raised here would only turn the patch off, and a mistaken policy has to stop the start.
    engine_args.additional_config = {**(engine_args.additional_config or {}), _UNCHECKED_KEY: flags}


def create_engine_config(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    if self.block_size is None:
        self.block_size = settings.BLOCK_SIZE.read() or None
    if isinstance(self.additional_config, dict) and _UNCHECKED_KEY in self.additional_config:
        self.additional_config = dict(self.additional_config)
        _choose(self, *self.additional_config.pop(_UNCHECKED_KEY))
    return original(self, *args, **kwargs)


def gap_policy(vllm_config: Any) -> policies.GapPolicy:
    """In the engine's process: the policy that the arguments chose, or else the one that the variables do."""
    additional = vllm_config.additional_config
    chosen = additional.get(_KEY, {}) if isinstance(additional, dict) else {}
    name = chosen.get("name", policies.default_name())
    if "class" in chosen and name not in policies.registered:
        policies.register_gap_policy(name, pickle.loads(base64.b64decode(chosen["class"])))
    return policies.create(name, policies.find(name), chosen.get("config", {}))


def _flags(args: Any) -> tuple[Any, Any]:
    return getattr(args, "gap_policy_name", None), getattr(args, "gap_policy_config", None)


def _choose(engine_args: Any, name: Any, config: Any) -> None:
    """Check a policy and its configuration, and put them where the engine's process will find them."""
    if name is None and config is None:
        return
    try:
        parsed = json.loads(
            config if isinstance(config, str) else json.dumps({} if config is None else config)
        )
    except (TypeError, ValueError):
        parsed = None
    if not isinstance(parsed, dict):
        raise ValueError(f"gap_policy_config must be a JSON object, not {config!r}")
    if name is None:
        name = next((_POLICY_OF_KEY[key] for key in parsed if key in _POLICY_OF_KEY), policies.default_name())
    cls = policies.find(name)
    # Built here too, so that a mistake stops the start before the model loads.
    policies.create(name, cls, parsed)
    chosen = {"name": name, "config": parsed}
    if name in policies.registered:
        import cloudpickle

        # The engine's process has not run the code that registered the class.
        chosen["class"] = base64.b64encode(cloudpickle.dumps(cls)).decode()
    engine_args.additional_config = {**(engine_args.additional_config or {}), _KEY: chosen}
