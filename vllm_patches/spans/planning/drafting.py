"""What a drafter, the part of speculative decoding that proposes tokens, asks of the scheduler."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from vllm_patches.spans.planning.proposal import Budget, Proposal


class Drafting(NamedTuple):
    """All are 0 without speculative decoding, and for drafters that have no KV of their own.

    num_lookahead_tokens: the slots past a row's end that vLLM allocates for the drafter's KV.
    num_hash_lookahead_tokens: the drafter's KV at a position depends on this many later tokens, so a block's
        hash covers them too.
    num_tokens_per_row: the drafter adds this many tokens to each row, within the step's budget.
    """

    num_lookahead_tokens: int = 0
    num_hash_lookahead_tokens: int = 0
    num_tokens_per_row: int = 0


def with_rows_charged(propose: Callable[[Budget], Proposal], budget: Budget, drafting: Drafting) -> Proposal:
    """vLLM charges a request for the drafter's tokens in one row. Those of its extra rows are added to the
    tokens that it is told of, so that they leave the step's budget too."""
    proposal = propose(budget)
    charge = proposal.num_extra_rows * drafting.num_tokens_per_row
    if proposal.num_tokens + charge > budget.num_tokens:
        # A row takes at least one token, so this leaves the request some.
        proposal = propose(
            budget._replace(num_tokens=budget.num_tokens - charge, num_rows=proposal.num_extra_rows + 1)
        )
        charge = proposal.num_extra_rows * drafting.num_tokens_per_row
    return dataclasses.replace(proposal, num_tokens=proposal.num_tokens + charge) if charge else proposal
