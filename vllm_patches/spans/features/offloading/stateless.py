"""A span has no recurrent state. vLLM's connector would match none of its blocks without one."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from vllm_patches.spans import interfaces


@contextlib.contextmanager
def looking_up(side: Any, carrier: interfaces.Request, groups: Sequence[int]) -> Iterator[None]:
    """Meanwhile the connector knows only these KV cache groups, which all have full attention."""
    configs = side.config.kv_group_configs
    if len(groups) == len(configs):
        yield
        return
    status = side._req_status[carrier.request_id]
    config = side.config._replace(kv_group_configs=tuple(configs[group] for group in groups))
    states = tuple(status.group_states[group] for group in groups)
    with (
        _changed(side, config=config, _lookup_groups=tuple(range(len(groups))), _sliding_window_groups=()),
        _changed(status, config=config, group_states=states),
    ):
        yield


@contextlib.contextmanager
def _changed(holder: object, **values: object) -> Iterator[None]:
    before = {name: getattr(holder, name) for name in values}
    try:
        for name, value in values.items():
            setattr(holder, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(holder, name, value)
