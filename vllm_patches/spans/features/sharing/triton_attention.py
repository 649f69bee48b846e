"""Causal paged attention over shared blocks, as one Triton kernel for prefill and for decode.

A shared key lacks a rotation by its block's shift. Rotating the query back by as much gives the same product,
and is done once for each stretch of blocks with one shift. Within a stretch, the loop is ordinary attention.
"""

import math

import torch
import triton
import triton.language as tl

from vllm_patches.spans.features.sharing.shifts import Batch, Rotation, ShiftTable

# With fewer programs than this a GPU is not full, so each row's keys are split among several.
_ENOUGH_PROGRAMS, _NUM_SPLITS = 256, 16
# Rows up to this long are decodes, with or without draft tokens.
_LONGEST_DECODE = 4


@triton.jit
def _find_row(
    query_start_loc: tl.tensor, num_rows: tl.tensor, program: tl.tensor, TOKENS: tl.constexpr
) -> tl.tensor:
    """The programs of row r begin at `query_start_loc[r] // TOKENS + r`, which leaves each row enough."""
    low, high = program * 0, num_rows
    while high - low > 1:
        middle = (low + high) // 2
        has_begun = tl.load(query_start_loc + middle) // TOKENS + middle <= program
        low, high = tl.where(has_begun, middle, low), tl.where(has_begun, high, middle)
    return low


@triton.jit(
    do_not_specialize=["num_rows", "num_splits", "table_stride", "line_stride"],
    do_not_specialize_on_alignment=["query_start_loc", "seq_lens", "block_table"],
)
def attention_kernel(
    output: tl.tensor,
    partial_outputs: tl.tensor,
    partial_totals: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    block_table: tl.tensor,
    lines: tl.tensor,
    line_of_row: tl.tensor,
    partners: tl.tensor,
    frequencies: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    scale: tl.tensor,
    num_rows: tl.tensor,
    num_splits: tl.tensor,
    table_stride: tl.tensor,
    line_stride: tl.tensor,
    query_stride: tl.tensor,
    query_head_stride: tl.tensor,
    output_stride: tl.tensor,
    page_stride: tl.tensor,
    head_stride: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    IS_FP8: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program has one KV head, one split of a row's keys, and up to QUERIES queries: those of the GROUP
    heads that share the KV head, for some consecutive tokens. Logits are in base 2."""
    TOKENS: tl.constexpr = QUERIES // GROUP
    program, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row = _find_row(query_start_loc, num_rows, program, TOKENS)
    row_start = tl.load(query_start_loc + row)
    num_tokens = tl.load(query_start_loc + row + 1) - row_start
    first_token = (program - row_start // TOKENS - row) * TOKENS
    if first_token >= num_tokens:
        return
    num_earlier = tl.load(seq_lens + row) - num_tokens

    lane, dimension = tl.arange(0, QUERIES), tl.arange(0, PADDED_SIZE)
    token, head = first_token + lane // GROUP, kv_head * GROUP + lane % GROUP
    is_query, in_head = (lane < TOKENS * GROUP) & (token < num_tokens), dimension < SIZE
    in_queries = is_query[:, None] & in_head[None, :]
    in_batch = (row_start + token).to(tl.int64)
    own_queries = (queries + in_batch * query_stride + head * query_head_stride)[:, None]
    partner = tl.load(partners + dimension, in_head, 0)
    straight = tl.load(own_queries + dimension[None, :], in_queries, 0.0)
    crossed = tl.load(own_queries + partner[None, :], in_queries, 0.0)
    frequency = tl.load(frequencies + dimension, in_head, 0)
    if IS_FP8:
        scale *= tl.load(key_scale)

    num_keys = num_earlier + tl.minimum(first_token + TOKENS, num_tokens)
    keys_per_split = tl.cdiv(num_keys, num_splits * KEYS) * KEYS
    start = split * keys_per_split
    limit = tl.minimum(start + keys_per_split, num_keys)
    pages = block_table + row.to(tl.int64) * table_stride
    line = lines + tl.load(line_of_row + row).to(tl.int64) * line_stride
    own_cache = cache + kv_head.to(tl.int64) * head_stride

    # Finite, so that a query that has seen no key yet gets weights of 0 and not NaN.
    largest = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    result = tl.zeros([QUERIES, PADDED_SIZE], tl.float32)
    while start < limit:
        entry = line + start // PAGE_SIZE * 2
        shift, end = tl.load(entry), tl.load(entry + 1) * PAGE_SIZE
        end = tl.where(end > start, tl.minimum(end, limit), limit)
        # A full circle is 2**64, so the product wraps to the exact angle.
        angle = (shift.to(tl.int64) * frequency).to(tl.float32) * (6.283185307179586 / 18446744073709551616.0)
        rotated = straight.to(tl.float32) * tl.cos(angle)[None, :]
        rotated = (rotated + crossed.to(tl.float32) * tl.sin(angle)[None, :]).to(straight.dtype)
        for tile in range(start, end, KEYS):
            position = tile + tl.arange(0, KEYS)
            is_key = position < end
            page = tl.load(pages + position // PAGE_SIZE, is_key, 0).to(tl.int64)
            slot = (own_cache + page * page_stride + position % PAGE_SIZE * SLOT_STRIDE)[:, None]
            in_keys = is_key[:, None] & in_head[None, :]
            keys = tl.load(slot + dimension[None, :], in_keys, 0.0).to(straight.dtype)
            values = tl.load(slot + SIZE + dimension[None, :], in_keys, 0.0).to(straight.dtype)
            is_seen = is_key[None, :] & (position[None, :] <= (num_earlier + token)[:, None])
            logits = tl.where(is_seen, tl.dot(rotated, tl.trans(keys)) * scale, float("-inf"))
            new_largest = tl.maximum(largest, tl.max(logits, 1))
            weights, decay = tl.exp2(logits - new_largest[:, None]), tl.exp2(largest - new_largest)
            result = tl.dot(weights.to(values.dtype), values, result * decay[:, None])
            total, largest = total * decay + tl.sum(weights, 1), new_largest
        start = end

    total = tl.maximum(total, 1e-30)
    result /= total[:, None]
    if IS_FP8:
        result *= tl.load(value_scale)
    if num_splits == 1:
        own_output = output + in_batch * output_stride + head * SIZE
        tl.store(own_output[:, None] + dimension[None, :], result, in_queries)
    else:
        part = (in_batch * HEADS + head) * num_splits + split
        tl.store(partial_outputs + part[:, None] * SIZE + dimension[None, :], result, in_queries)
        tl.store(partial_totals + part, largest + tl.log2(total), is_query)


@triton.jit
def merge_kernel(
    output: tl.tensor,
    partial_outputs: tl.tensor,
    partial_totals: tl.tensor,
    output_stride: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Weighs the splits of one token and head by their shares of its attention."""
    token, head, dimension = tl.program_id(0), tl.program_id(1), tl.arange(0, PADDED_SIZE)
    part = (token * HEADS + head) * SPLITS + tl.arange(0, SPLITS)
    totals = tl.load(partial_totals + part)
    weights = tl.exp2(totals - tl.max(totals, 0))
    parts = tl.load(
        partial_outputs + part[:, None] * SIZE + dimension[None, :], dimension[None, :] < SIZE, 0.0
    )
    result = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + token * output_stride + head * SIZE + dimension, result, dimension < SIZE)


def attend(
    output: torch.Tensor,
    queries: torch.Tensor,
    cache: torch.Tensor,
    batch: Batch,
    shifts: ShiftTable,
    rotation: Rotation,
    scale: float,
    fp8_scales: tuple[torch.Tensor, torch.Tensor],
) -> None:
    """`queries` and `output` are [tokens, heads, size]. `cache` is [blocks, KV heads, slots, 2 * size], with
    keys before values. The scales of keys and of values are read only if it is in fp8.

    The launch depends on shapes alone, and the host never waits.
    """
    (num_tokens, num_heads, size), (_, num_kv_heads, page_size, _) = queries.shape, cache.shape
    group, num_rows = num_heads // num_kv_heads, len(batch.seq_lens)
    is_decode, padded_size = batch.max_query_len <= _LONGEST_DECODE, max(triton.next_power_of_2(size), 16)
    # A tile must fit in registers and shared memory.
    is_wide, is_fp8 = padded_size * queries.element_size() > 256, cache.element_size() == 1
    num_queries = max(16 if is_decode or is_wide else 64, triton.next_power_of_2(group))
    num_splits = _NUM_SPLITS if is_decode and num_rows * num_kv_heads < _ENOUGH_PROGRAMS else 1
    num_parts = num_tokens * num_heads * num_splits if num_splits > 1 else 1
    partial_outputs = queries.new_empty(num_parts * size, dtype=torch.float32)
    partial_totals = queries.new_empty(num_parts, dtype=torch.float32)
    shape = {"HEADS": num_heads, "SIZE": size, "PADDED_SIZE": padded_size}
    attention_kernel[num_tokens // (num_queries // group) + num_rows, num_kv_heads, num_splits](
        output,
        partial_outputs,
        partial_totals,
        queries,
        cache,
        batch.query_start_loc,
        batch.seq_lens,
        batch.block_table,
        shifts.lines,
        shifts.line_of_row,
        rotation.partners,
        rotation.frequencies,
        *fp8_scales,
        scale * math.log2(math.e),
        num_rows,
        num_splits,
        batch.block_table.stride(0),
        shifts.lines.stride(0),
        *queries.stride()[:2],
        output.stride(0),
        *cache.stride()[:2],
        SLOT_STRIDE=cache.stride(2),
        PAGE_SIZE=page_size,
        GROUP=group,
        IS_FP8=is_fp8,
        QUERIES=num_queries,
        KEYS=16 if is_wide or (is_decode and is_fp8) else 32,
        num_stages=2,
        # A large tile would spill from the registers of four warps.
        num_warps=8 if num_queries >= 64 else 4,
        **shape,
    )
    if num_splits > 1:
        merge_kernel[num_tokens, num_heads](
            output, partial_outputs, partial_totals, output.stride(0), SPLITS=num_splits, **shape
        )
