"""What the span cache needs of a request and of vLLM's scheduler. The hooks provide it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from vllm_patches.spans import interfaces
from vllm_patches.spans.engine.pool import BlockTables
from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.spans.messages import Blocks
from vllm_patches.spans.planning.intervals import Interval
from vllm_patches.spans.planning.keys import ApproximateHasher
from vllm_patches.spans.planning.media import Media
from vllm_patches.spans.planning.policies import RequestWithSpans


class Lora(NamedTuple):
    name: str
    path: str
    id: int


class Request(Protocol):
    request_id: str
    num_prompt_tokens: int
    num_computed_tokens: int
    # vLLM's own object.
    original: interfaces.Request

    @property
    def hash_block_size(self) -> int:
        """vLLM has a hash for every so many tokens. A `block_index` below is in the pool's blocks."""

    @property
    def media(self) -> Sequence[Media]: ...

    @property
    def prompt_token_ids(self) -> Sequence[int]: ...

    @property
    def num_tokens(self) -> int:
        """The prompt's tokens and those generated so far."""

    @property
    def max_tokens(self) -> int:
        """The most that it may generate."""

    @property
    def extra_args(self) -> Mapping[str, object]: ...

    @property
    def cache_salt(self) -> str | None: ...

    @property
    def lora(self) -> Lora | None: ...

    @property
    def extra_hash_keys(self) -> bytes:
        """What vLLM adds to the hash of the prompt's first block: the salt, and the LoRA adapter's name."""

    @property
    def is_running(self) -> bool: ...

    @property
    def was_preempted(self) -> bool: ...

    def reason_to_run_exactly(self) -> FallbackReason | None: ...

    def with_spans(self, spans: list[Interval]) -> RequestWithSpans:
        """The request as a gap policy sees it."""

    def rehash_from(self, block_index: int, hasher: ApproximateHasher) -> None: ...

    def block_hash(self, block_index: int) -> bytes: ...

    def block_ids(self) -> Blocks: ...

    def block_tables(self) -> BlockTables:
        """vLLM's own lists, in which a block may be replaced."""

    def publish_block(self, block_index: int) -> None:
        """For one that has replaced another."""

    def publish_blocks(self, num_tokens: int) -> None:
        """Enter the full blocks among the first `num_tokens` in the prefix cache."""

    def unpublish_blocks_from(self, block_index: int) -> None: ...

    def count_cached_tokens(self, spliced: int = 0, holes: int = 0) -> None:
        """Correct vLLM's statistics: spliced tokens count as cached, and a load's holes do not.

        `spliced` is below 0 for tokens of the prefix hit that were computed again.
        """


class StepLimits(Protocol):
    """vLLM's limits for the step that it is scheduling."""

    @property
    def num_running(self) -> int: ...

    @property
    def num_free_rows(self) -> int:
        """The rows of the batch that running requests leave, spare ones included."""

    @property
    def longest_prefill(self) -> int:
        """The length of the longest prompt that is not computed yet."""

    def num_tokens_for_one_request(self, num_scheduled_tokens: int) -> int:
        """The most that one request may take, when others have taken this many. 0 if that is unknown."""
