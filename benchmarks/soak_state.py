"""A scheduler for the soak's server, which shows what the engine is holding on to.

After each reset of the prefix cache it writes the size of every collection that can be reached from the span
cache or the KV connector, without a list of them that could go stale.
"""

import json
import os
from collections import deque
from collections.abc import Iterator, Mapping
from enum import Enum
from pathlib import Path

from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

_FOLLOWED = ("vllm_patches.spans.", "vllm.distributed.kv_transfer.", "vllm.v1.kv_offload.")


class Scheduler(AsyncScheduler):
    def reset_prefix_cache(self, *args: bool, **kwargs: bool) -> bool:
        was_reset = super().reset_prefix_cache(*args, **kwargs)
        roots = {"span_cache": self.span_cache, "connector": self.connector}
        roots |= {"requests": self.requests, "deferred_frees": self.deferred_frees}
        # The soak's worker is in the engine's process.
        roots["worker_connector"] = get_kv_transfer_group()
        Path(os.environ["SOAK_STATE_FILE"]).write_text(json.dumps(dict(sizes(roots))))
        return was_reset


def sizes(roots: Mapping[str, object]) -> Iterator[tuple[str, int]]:
    left, seen = deque(roots.items()), set()
    while left:
        path, found = left.popleft()
        if id(found) in seen or isinstance(found, str | bytes | Enum):
            continue
        seen.add(id(found))
        if isinstance(found, dict | list | set | deque):
            yield path, len(found)
        if type(found).__module__.startswith(_FOLLOWED):
            left += ((f"{path}.{name}", value) for name, value in getattr(found, "__dict__", {}).items())
        elif isinstance(found, list | tuple):
            # Such as the connector's tiers.
            objects = (one for one in found if type(one).__module__.startswith(_FOLLOWED))
            left += ((f"{path}[{index}]", one) for index, one in enumerate(objects))
