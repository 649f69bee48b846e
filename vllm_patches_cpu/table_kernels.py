"""NumPy stand-ins for the kernels that write and read block tables, of which each KV cache group has one."""

import numpy as np

from vllm_patches_cpu.batch_kernels import Grid, lengths_of, requests_of, spread
from vllm_patches_cpu.stand_in import Array, LeftToInterpreter, table_at


def apply_write(
    grid: Grid,
    output: Array,
    output_stride: Array | int,
    write_indices: Array,
    write_starts: Array,
    write_contents: Array,
    write_cu_lens: Array,
    write_group_ids: Array,
    block_size: int,
    multi_group: bool,
) -> None:
    """Copies runs of values into the rows of one table, or of the tables whose addresses `output` holds."""
    first = 0
    writes = (x[: grid[0]].tolist() for x in (write_indices, write_starts, write_cu_lens))
    for write, (row, start, end) in enumerate(zip(*writes, strict=True)):
        if isinstance(output_stride, np.ndarray):
            group = write_group_ids[write]
            cells = table_at(output[group], row + 1, output_stride[group])[row]
        else:
            cells = output[row * output_stride :]
        cells[start : start + end - first] = write_contents[first:end]
        first = end


def gather_block_tables(
    grid: Grid,
    batch_idx_to_req_idx: Array,
    src_block_table_ptrs: Array,
    dst_block_table_ptrs: Array,
    block_table_strides: Array,
    num_blocks: Array,
    num_blocks_stride: int,
    num_reqs: int,
    num_computed_tokens: Array,
    sliding_window_reach: Array,
    block_sizes: Array,
    mask_sliding_window: bool,
    block_size: int,
) -> None:
    """Padding rows, and blocks that have left a window, become 0. Entries past a row's blocks stay stale."""
    num_groups, num_rows = grid
    requests = requests_of(batch_idx_to_req_idx, min(num_reqs, num_rows))
    for group, stride in enumerate(block_table_strides[:num_groups]):
        source = table_at(src_block_table_ptrs[group], requests.max(initial=-1) + 1, stride)
        target = table_at(dst_block_table_ptrs[group], num_rows, stride)
        counts = num_blocks[group * num_blocks_stride + requests]
        columns = np.arange(counts.max(initial=0))
        blocks = source[requests, : len(columns)]
        if mask_sliding_window and sliding_window_reach[group] > 0:
            oldest = (num_computed_tokens[requests] - sliding_window_reach[group]) // block_sizes[group]
            blocks[columns < oldest[:, None]] = 0
        np.copyto(target[: len(requests), : len(columns)], blocks, where=columns < counts[:, None])
        target[num_reqs:] = 0


def compute_slot_mappings(
    grid: Grid,
    max_num_tokens: int,
    idx_mapping: Array,
    query_start_loc: Array,
    pos: Array,
    block_table_ptrs: Array,
    block_table_strides: Array,
    block_sizes: Array,
    slot_mapping_enabled: Array,
    dcp_sharded: Array,
    slot_mappings: Array,
    slot_mappings_stride: int,
    cp_rank: int,
    cp_size: int,
    cp_interleave: int,
    pad_id: int,
    triton_block_size: int,
) -> None:
    """Each token's place in the KV cache. Padding, and every token of a disabled group, gets `pad_id`."""
    if cp_size != 1:
        raise LeftToInterpreter
    num_groups, num_rows = grid[0], grid[1] - 1
    rows, places = spread(lengths_of(query_start_loc, num_rows))
    is_real = idx_mapping[rows] >= 0
    requests, tokens = idx_mapping[rows][is_real], (query_start_loc[rows] + places)[is_real]
    for group, stride in enumerate(block_table_strides[:num_groups]):
        slots = slot_mappings[group * slot_mappings_stride :]
        slots[query_start_loc[0] : max_num_tokens] = pad_id
        if slot_mapping_enabled[group]:
            table = table_at(block_table_ptrs[group], requests.max(initial=-1) + 1, stride)
            columns, offsets = np.divmod(pos[tokens], block_sizes[group])
            slots[tokens] = table[requests, columns] * block_sizes[group] + offsets
