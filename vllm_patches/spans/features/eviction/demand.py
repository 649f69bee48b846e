"""What comes again in an engine's traffic: whole conversations, or their documents in other prompts."""

from array import array
from collections.abc import Sequence

from cachetools import LRUCache

from vllm_patches.spans.planning.plan import Plan

_MAX_REMEMBERED = 1 << 15
# A follow-up that finds nothing loses about as much as this many prompts whose documents are stored too late.
_WEIGHT_OF_FOLLOW_UP = 4
# So that the balance follows a change in the traffic.
_LIMIT = 64


class Demand:
    def __init__(self) -> None:
        # By hash. A collision changes only what is evicted.
        self._openings: LRUCache[int, None] = LRUCache(_MAX_REMEMBERED)
        self._uses: LRUCache[bytes, int] = LRUCache(_MAX_REMEMBERED)
        self._balance = 0

    @property
    def has_seen_spans(self) -> bool:
        return bool(self._openings)

    @property
    def favours_conversations(self) -> bool:
        """Also at the start, since keeping them is what stock vLLM does."""
        return self._balance >= 0

    def is_proven(self, document_key: bytes) -> bool:
        return self._uses.get(document_key, 0) > 1

    def see(self, plan: Plan, token_ids: Sequence[int]) -> bool:
        """Returns whether the prompt continues or repeats an earlier one."""
        end = plan.spliced[-1].end if not plan.stages else plan.stages[0].end
        opening = hash((plan.tenant, array("i", token_ids[:end]).tobytes()))
        is_continued, self._openings[opening] = opening in self._openings, None
        keys = {document.key for document in plan.documents.values()}
        if is_continued:
            self._balance = min(self._balance + _WEIGHT_OF_FOLLOW_UP, _LIMIT)
        elif any(key in self._uses for key in keys):
            self._balance = max(self._balance - 1, -_LIMIT)
        for key in keys:
            self._uses[key] = self._uses.get(key, 1) if is_continued else self._uses.get(key, 0) + 1
        return is_continued
