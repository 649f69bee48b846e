"""What a KV cache would hold that this engine does not have: stock vLLM's, and one that splices."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence

from cachetools import LRUCache

from vllm_patches.spans.planning import repair
from vllm_patches.spans.planning.intervals import count_tokens
from vllm_patches.spans.planning.plan import Plan


class Prefixes:
    def __init__(self, num_blocks: int, block_size: int) -> None:
        self._capacity, self._block_size = num_blocks, block_size
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def use(self, tenant: bytes, token_ids: Sequence[int]) -> int:
        """Returns how many of the tokens were a prefix hit. As in vLLM, the last is never one."""
        packed, size, hashes = array("i", token_ids[:-1]).tobytes(), 4 * self._block_size, [hash(tenant)]
        for end in range(size, len(packed) + 1, size):
            hashes.append(hash((hashes[-1], packed[end - size : end])))
        num_hit = next((n for n, one in enumerate(hashes[1:]) if one not in self._blocks), len(hashes) - 1)
        # A prompt's end is evicted first.
        for one in reversed(hashes[1:]):
            self._blocks[one] = None
            self._blocks.move_to_end(one)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)
        return num_hit * self._block_size


class Documents:
    def __init__(self, num_tokens: int) -> None:
        self._lengths: LRUCache[bytes, int] = LRUCache(num_tokens, getsizeof=int)

    def added_tokens(self, plan: Plan, prefix_hit: int) -> int:
        """How many more than stock vLLM the plan would compute, with the usual repair. Below 0 it saves."""
        added = 0
        for segment in (*plan.unprobed, *(one for stage in plan.stages for one in stage.segments)):
            document = plan.documents[segment.span]
            if self._lengths.get(document.key):
                added -= max(segment.end - max(segment.start, prefix_hit), 0)
            self._lengths[document.key] = len(document.tokens)
        for stage in (stage for stage in plan.stages if stage.end > prefix_hit + 1):
            is_new = count_tokens(stage.probe.candidates) and stage.probe.question_start > prefix_hit
            is_follow_up = stage is not plan.stages[0]
            added += stage.num_repeated_tokens + (
                stage.probe.usual_tokens if is_new or not is_follow_up else 0
            )
            added += repair.USUAL_IN_A_FOLLOW_UP * is_follow_up
        return added
