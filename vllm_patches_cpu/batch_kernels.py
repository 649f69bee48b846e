"""NumPy stand-ins for the kernels that prepare a step's tokens and record its results, all rows at once.

`idx_mapping` gives each row of the batch its request: an index into the runner's tables of request state.
`query_start_loc` gives each row its first token in the batch, and has one more entry for the end.
"""

import numpy as np

from vllm_patches_cpu.stand_in import Array, LeftToInterpreter

Grid = tuple[int, ...]


def spread(counts: Array) -> tuple[Array, Array]:
    """Each item's row and its place in that row. For counts [2, 0, 1] they are [0, 0, 2] and [0, 1, 0]."""
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) - (counts.cumsum() - counts)[rows]


def requests_of(idx_mapping: Array, num_rows: int) -> Array:
    """For kernels that expect no padding rows. NumPy would count their index, -1, from a table's end."""
    requests = idx_mapping[:num_rows].astype(np.int64)
    if (requests < 0).any():
        raise LeftToInterpreter
    return requests


def lengths_of(starts: Array, num_rows: int) -> Array:
    return starts[1 : num_rows + 1] - starts[:num_rows]


def prepare_prefill_inputs(
    grid: Grid,
    input_ids: Array,
    next_prefill_tokens: Array,
    next_prefill_tokens_stride: int,
    num_lookahead: int,
    idx_mapping: Array,
    query_start_loc: Array,
    all_token_ids: Array,
    all_token_ids_stride: int,
    prefill_lens: Array,
    num_computed_tokens: Array,
    block_size: int,
    lookahead_block: int,
) -> None:
    """Rows that are still in their prompt get its next tokens, and note the few that follow those."""
    requests = requests_of(idx_mapping, grid[0])
    remaining = prefill_lens[requests] - num_computed_tokens[requests]
    (prefills,) = np.nonzero(remaining > 0)
    requests, lengths = requests[prefills], lengths_of(query_start_loc, grid[0])[prefills]
    firsts = requests * all_token_ids_stride + num_computed_tokens[requests]
    rows, places = spread(lengths)
    input_ids[query_start_loc[prefills][rows] + places] = all_token_ids[firsts[rows] + places]
    for ahead in range(num_lookahead):
        in_prompt = lengths + ahead < remaining[prefills]
        tokens = np.zeros_like(requests)
        tokens[in_prompt] = all_token_ids[(firsts + lengths + ahead)[in_prompt]]
        next_prefill_tokens[ahead * next_prefill_tokens_stride + requests] = tokens


def prepare_pos_seq_lens(
    grid: Grid,
    pos: Array,
    seq_lens: Array,
    idx_mapping: Array,
    query_start_loc: Array,
    num_computed_tokens: Array,
    max_num_reqs: int,
    block_size: int,
) -> None:
    num_rows = grid[0] - 1
    computed = num_computed_tokens[requests_of(idx_mapping, num_rows)]
    lengths = lengths_of(query_start_loc, num_rows)
    seq_lens[:num_rows] = computed + lengths
    seq_lens[num_rows:max_num_reqs] = 0
    rows, places = spread(lengths)
    pos[query_start_loc[rows] + places] = computed[rows] + places


def combine_sampled_and_draft_tokens(
    grid: Grid,
    input_ids: Array,
    idx_mapping: Array,
    last_sampled_tokens: Array,
    query_start_loc: Array,
    seq_lens: Array,
    prefill_len: Array,
    draft_tokens: Array,
    draft_tokens_stride: int,
    cu_num_logits: Array,
    logits_indices: Array,
    block_size: int,
    num_new_sampled_tokens: int,
) -> None:
    """A row's last tokens get logits. Past the prompt they are its last sampled token, then its drafts."""
    requests, counts = requests_of(idx_mapping, grid[0]), lengths_of(cu_num_logits, grid[0])
    if counts.max() > block_size:
        raise LeftToInterpreter
    firsts = query_start_loc[1 : grid[0] + 1] - counts
    rows, places = spread(counts)
    logits_indices[cu_num_logits[rows] + places] = firsts[rows] + places
    generated = seq_lens[: grid[0]] - prefill_len[requests]
    if num_new_sampled_tokens:
        sampled = (generated > 0) & (generated >= counts)
        input_ids[firsts[sampled]] = last_sampled_tokens[requests[sampled]]
    rows, places = spread((counts - num_new_sampled_tokens).clip(0) * (generated > 0))
    drafts = draft_tokens[requests[rows] * draft_tokens_stride + places]
    input_ids[firsts[rows] + num_new_sampled_tokens + places] = drafts


def get_num_sampled_and_rejected(
    grid: Grid,
    num_sampled: Array,
    num_rejected: Array,
    seq_lens: Array,
    cu_num_logits: Array,
    idx_mapping: Array,
    prefill_len: Array,
    is_single_token: bool = False,
) -> None:
    """Both are 0 for a row that ends before its prompt does."""
    (num_rows,) = grid
    samples = seq_lens[:num_rows] >= prefill_len[requests_of(idx_mapping, num_rows)]
    num_sampled[:num_rows] = samples * (1 if is_single_token else num_sampled[:num_rows])
    num_rejected[:num_rows] = (lengths_of(cu_num_logits, num_rows) - num_sampled[:num_rows]) * samples


def post_update(
    grid: Grid,
    idx_mapping: Array,
    num_computed_tokens: Array,
    last_sampled_tokens: Array,
    output_bin_counts: Array | None,
    output_bin_counts_stride: int,
    sampled_tokens: Array,
    sampled_tokens_stride: int,
    num_sampled: Array,
    num_rejected: Array,
    query_start_loc: Array | None,
    all_token_ids: Array,
    all_token_ids_stride: int,
    total_len: Array,
    draft_tokens: Array | None,
    draft_tokens_out: Array | None,
    num_draft_tokens: int,
) -> None:
    """Appends each request's sampled tokens, and advances its count of computed tokens."""
    (real,) = np.nonzero(idx_mapping[: grid[0]] >= 0)
    requests, counts = idx_mapping[real].astype(np.int64), num_sampled[real]
    if draft_tokens is not None and draft_tokens_out is not None:
        for draft in range(num_draft_tokens):
            drafts = draft_tokens[real * num_draft_tokens + draft]
            draft_tokens_out[requests * num_draft_tokens + draft] = drafts
    rows, places = spread(counts)
    owners, tokens = requests[rows], sampled_tokens[real[rows] * sampled_tokens_stride + places]
    all_token_ids[owners * all_token_ids_stride + total_len[owners] + places] = tokens
    is_last = places == counts[rows] - 1
    last_sampled_tokens[owners[is_last]] = tokens[is_last]
    total_len[requests] += counts
    if output_bin_counts is not None:
        np.add.at(output_bin_counts, owners * output_bin_counts_stride + tokens, 1)
    scheduled = 0 if query_start_loc is None else lengths_of(query_start_loc, grid[0])[real]
    num_computed_tokens[requests] += scheduled - num_rejected[real]
