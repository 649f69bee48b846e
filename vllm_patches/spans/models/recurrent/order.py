"""The order of a batch's rows. vLLM sorts them by length, but a chain's must follow each other."""

from collections.abc import Mapping, Sequence
from typing import Any

from vllm_patches.spans.interfaces import Original


class WithChains(dict[str, int]):
    """A step's number of tokens for each row, and the ids of each chain's rows."""

    def __init__(self, num_tokens: Mapping[str, int], chains: Sequence[Sequence[str]]) -> None:
        super().__init__(num_tokens)
        self.chains = chains


def sort_batch_req_ids(
    original: Original, num_tokens_per_req: Mapping[str, int], *args: Any, **kwargs: Any
) -> list[str]:
    """Chains come last, since kernels expect the decodes first."""
    ids = original(num_tokens_per_req, *args, **kwargs)
    if not isinstance(num_tokens_per_req, WithChains):
        return ids
    chained = dict.fromkeys(row for chain in num_tokens_per_req.chains for row in chain)
    return [*(row for row in ids if row not in chained), *chained]
