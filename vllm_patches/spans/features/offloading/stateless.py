"""A span has no recurrent state. vLLM's connector would match none of its blocks without one."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from vllm_patches.core.temporarily import replaced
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
        replaced(side, config=config, _lookup_groups=tuple(range(len(groups))), _sliding_window_groups=()),
        replaced(status, config=config, group_states=states),
    ):
        yield
