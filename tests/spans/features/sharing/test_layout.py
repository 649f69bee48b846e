"""Where a segment's tokens go when whole blocks are shared."""

import itertools
import random

from vllm_patches.spans.features.sharing import layout as sharing
from vllm_patches.spans.planning import repair
from vllm_patches.spans.planning.intervals import count_tokens
from vllm_patches.spans.planning.plan import Plan
from vllm_patches.spans.planning.segments import SplicedSegment
from vllm_patches.spans.planning.stages import Stage

SIZE = 4
SEGMENTS = [
    SplicedSegment(start, start + length, 0, offset)
    for start, offset, length in itertools.product(range(1, 10), range(9), range(1, 20))
]


def true_positions(segment, position=0):
    """For each slot that gets a key, the position that the key is rotated to."""
    placement, found = sharing.place(segment, SIZE), {}
    first, count, shift = placement.shared
    for within in range(count * SIZE):
        found[first * SIZE + within] = placement.first_source_block * SIZE + within + shift
    for start, end, offset, _, extra_shift, _ in placement.copies(([],), position):
        for slot in range(start, end):
            assert slot not in found, "a shared block is written, or a slot is written twice"
            found[slot] = offset + slot - start + (start - offset + extra_shift)
    return found


def test_at_any_alignment_a_segments_slots_hold_each_of_its_tokens_once():
    for segment in SEGMENTS:
        found, own = true_positions(segment), list(range(segment.start, segment.end))
        assert sorted(found) == sorted(found.values()) == own
        slots = sharing.slots_by_position([segment], 40, SIZE)
        assert [found.get(slot, slot) for slot in slots] == list(range(40))


def test_under_two_blocks_worth_is_copied_and_nothing_if_all_is_aligned():
    for segment in SEGMENTS:
        copied = sum(end - start for start, end, _ in sharing.place(segment, SIZE).leftovers)
        assert copied <= 2 * (SIZE - 1)
    assert sharing.place(SplicedSegment(8, 20, 0, 4), SIZE) == ((2, 3, 4), 1, [])


def test_slots_within_a_prefix_hit_are_not_written_and_the_others_get_the_same_tokens():
    for segment in SEGMENTS:
        hit = -(-segment.start // SIZE) * SIZE
        whole = true_positions(segment)
        assert true_positions(segment, hit) == {slot: at for slot, at in whole.items() if slot >= hit}


def test_no_usual_choice_of_gaps_leaves_fewer_shared_blocks_than_were_counted_on():
    rng, num_with_a_bound = random.Random(0), 0
    for _ in range(200):
        size, spans = rng.choice([4, 16, 64]), [(0, 0)]
        for _ in range(rng.randint(2, 6)):
            start = spans[-1][1] + rng.randint(1, 9)
            spans.append((start, start + rng.randint(16, 3000)))
        spans, length = spans[1:], spans[-1][1] + 5
        probe = repair.plan_probe(spans, repair.Asked(spans[-1][1]), rng.choice([0.1, 1, 3]))
        segments = [SplicedSegment(*span, n, rng.randrange(99)) for n, span in enumerate(spans)]
        stage = Stage(spans[0][0], length, probe, segments=segments)
        plan = Plan(length, segments, spans, stages=[stage], stage=stage)
        least = sharing.least_shared_blocks(plan, size)
        chosen = repair.choose_gaps(probe, [0.5 * (rng.random() < 20 / length) for _ in range(length)])
        if not chosen or count_tokens(chosen) > 2 * probe.usual_tokens:
            continue
        assert sharing.num_shared_blocks(plan.with_choices({stage.key: chosen}), size) >= least
        num_with_a_bound += least > 0
    assert num_with_a_bound > 100
