"""The CPU platform's attention against its definition, worked out for one query at a time."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch

from vllm_patches_cpu.attention_plan import plan

HEADS, KV_HEADS, HEAD_SIZE, BLOCK_SIZE, BLOCKS = 6, 2, 8, 4, 400
LAYER = SimpleNamespace(_k_scale=torch.tensor(0.5), _v_scale=torch.tensor(2.0))
KINDS = {
    "plain": {},
    "window": {"sliding_window": 9},
    "wide window": {"sliding_window": 70},
    "sinks": {"sinks": torch.linspace(-1, 3, HEADS), "sliding_window": 30},
    "soft cap": {"logits_soft_cap": 1.5},
    "fp8": {"kv_cache_dtype": "fp8_e5m2"},
}


def metadata(rows):
    """Each row is its block table, its first position and its end. A padding row comes last."""
    table = torch.zeros(len(rows) + 1, 100, dtype=torch.int32)
    for index, (blocks, _, _) in enumerate(rows):
        table[index, : len(blocks)] = torch.tensor(blocks)
    starts = [0, *itertools.accumulate(end - start for _, start, end in rows)]
    return SimpleNamespace(
        query_start_loc=torch.tensor([*starts, starts[-1]]),
        seq_lens=torch.tensor([*(end for _, _, end in rows), 0]),
        block_table=table,
    )


def random_rows(rng, window):
    """Tables that are equal, that differ in one early block, that share a prefix, and that share nothing."""
    ids = rng.sample(range(1, BLOCKS), 300)
    tables = [ids[:90], ids[:90], [*ids[:3], ids[90], *ids[4:90]], ids[:20] + ids[100:170], ids[200:290]]
    rows = [(ids[:90], rng.choice([0, 30]), 330), (ids[:90], 0, 11)]
    for _ in range(30):
        start = rng.randrange(rng.choice([40, 350]))
        blocks, end = rng.choice(tables), start + rng.randint(1, 8)
        # vLLM puts the null block where a block has left the window.
        gone = max(start - window + 1, 0) // BLOCK_SIZE if window and rng.random() < 0.5 else 0
        rows.append(([0] * gone + blocks[gone:], start, end))
    return rng.sample(rows, len(rows))


def slots_seen(rows, window):
    for blocks, start, end in rows:
        slots = (torch.tensor(blocks)[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)).flatten()
        for position in range(start, end):
            yield slots[max(position - window + 1, 0) if window else 0 : position + 1]


def attend(query, keys, values, sinks=None, logits_soft_cap=None, **_):
    keys, values = (x.double().repeat_interleave(HEADS // KV_HEADS, 1) for x in (keys, values))
    scores = torch.einsum("hd,thd->ht", query.double(), keys) * 0.4
    if logits_soft_cap:
        scores = torch.tanh(scores / logits_soft_cap) * logits_soft_cap
    if sinks is not None:
        scores = torch.cat((scores, sinks[:, None]), 1)
    return torch.einsum("ht,thd->hd", scores.softmax(1)[:, : len(keys)], values).float()


@pytest.mark.usefixtures("real_vllm")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("with_long_rows", [False, True])
@pytest.mark.parametrize("in_two_parts", [False, True])
def test_each_query_reads_only_what_its_own_row_says(kind, with_long_rows, in_two_parts, monkeypatch):
    """Every slot that no query may see holds NaN, which a mask would not hide."""
    from vllm_patches_cpu.attention import TorchAttention

    if in_two_parts:
        monkeypatch.setattr("vllm_patches_cpu.attention._UNMASKED_FROM_PAIRS", 1)
        monkeypatch.setattr("vllm_patches_cpu.attention._QUERIES_IN_A_MASK", 5)
    options = {"sliding_window": None, "kv_cache_dtype": "auto", **KINDS[kind]}
    attention = TorchAttention(HEADS, HEAD_SIZE, 0.4, KV_HEADS, alibi_slopes=None, **options)
    window, rng = options["sliding_window"], random.Random(kind)
    rows = [row for row in random_rows(rng, window) if with_long_rows or row[2] - row[1] < 20]
    seen = list(slots_seen(rows, window))
    generator = torch.Generator().manual_seed(0)
    keys, values = torch.randn(2, BLOCKS * BLOCK_SIZE, KV_HEADS, HEAD_SIZE, generator=generator)
    cache = torch.full((BLOCKS, BLOCK_SIZE, KV_HEADS, 2 * HEAD_SIZE), torch.nan).transpose(1, 2)
    if kind == "fp8":
        cache = cache.to(torch.float8_e5m2).view(torch.uint8)
        keys, values = (x.to(torch.float8_e5m2).float() for x in (keys, values))
        keys, values = keys * LAYER._k_scale, values * LAYER._v_scale
    slots = torch.full((len(keys),), -1).index_copy(0, torch.cat(seen), torch.cat(seen))
    attention.do_kv_cache_update(LAYER, keys, values, cache, slots)
    query = torch.randn(len(seen), HEADS, HEAD_SIZE, generator=generator)
    output = attention.forward(LAYER, query, None, None, cache, metadata(rows), torch.empty_like(query))
    expected = [attend(one, keys[x], values[x], **options) for one, x in zip(query, seen, strict=True)]
    torch.testing.assert_close(output, torch.stack(expected))


def plan_of(step):
    return plan(step.query_start_loc, step.seq_lens, step.block_table, BLOCK_SIZE, 0, True)


def test_short_rows_of_one_table_share_one_copy_of_its_blocks_and_a_few_calls():
    tables = [list(range(1, 101)), list(range(101, 201))]
    rows = [(table, start, start + 3) for start in range(0, 400, 10) for table in tables]
    contexts = plan_of(metadata(rows))
    assert [context.blocks.tolist() for context in contexts] == [table[:99] for table in tables]
    assert all(len(context.tiles) <= 4 for context in contexts)


def test_layers_share_a_plan_until_the_rows_change_even_in_place():
    step = metadata([([5, 6, 7], 2, 7)])
    assert plan_of(step) is plan_of(step)
    step.block_table[0, 1] = 9
    assert plan_of(step)[0].blocks.tolist() == [5, 9]
    step.seq_lens[0] = 9
    assert plan_of(step)[0].blocks.tolist() == [5, 9, 7]
