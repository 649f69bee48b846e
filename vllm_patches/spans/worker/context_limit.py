"""How many rows a step can afford, where attention copies each row's context before it reads it.

A request with spans has a row for each gap. The rows share their blocks, but their copies share nothing:
50 rows of 65,536 tokens, with 8 KV heads of 128 in bfloat16, would take 13 GB.
"""

# vLLM sets no memory aside for the copy, so it has to fit in what is left over.
_MAX_BYTES = 1 << 30


def max_context_tokens(free_bytes: int, bytes_per_token: int, page_size: int, max_rows: int) -> int:
    """The most that rows times the longest context may be, for the copy to fit in half of the free memory."""
    tokens = min(free_bytes // 2, _MAX_BYTES) // bytes_per_token
    # Every row is rounded up to whole pages, and the copy has one page more.
    return max(tokens - max_rows * (page_size - 1) - page_size, 0)
