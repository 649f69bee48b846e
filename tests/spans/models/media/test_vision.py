"""Vision models, with M-RoPE and with plain RoPE: text alone, and images outside the spans."""

import functools
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest

from tests.spans.features.audit.test_audit import audited, idle
from tests.spans.helpers import Case, counter, difference, doc, engine, last_plan, scheduler_of, text
from tests.spans.offloading import RAM, empty_the_pool, run_counting
from tests.spans.test_models import NEAR, far
from tests.spans.test_query_aware import DEBUG, chosen_by, repaired
from vllm_patches.spans.features.eviction.expendable import is_copy

A, B, C = doc("a", 100), doc("b", 77), doc("c", 90)
FIRST = "The lighthouse on Skerry Point was built from granite, and its lamp burned whale oil until 1887."
SECOND = "The ferry to Holm leaves at nine in summer, and in winter only when the wind is from the west."
OPTIONS = {"max_model_len": 3072, "limit_mm_per_prompt": {"image": 8, "video": 0}}


@dataclass
class WithImages:
    """`sent` has one placeholder for each image, as a client's prompt does."""

    sent: Case
    images: list

    @classmethod
    def of(cls, *parts):
        from tests.tiny_vision_models import IMAGE, VISION_END, VISION_START

        tokens = (part if isinstance(part, list) else [VISION_START, IMAGE, VISION_END] for part in parts)
        return cls(Case.of(*tokens), [part for part in parts if not isinstance(part, list)])

    @property
    def prompt(self):
        return {"prompt_token_ids": self.sent.tokens, "multi_modal_data": {"image": self.images}}

    def run(self, llm, gap=None, marked=True):
        return llm.generate(self.prompt, self.sent.params(gap, marked), use_tqdm=False)[0]

    def expanded(self, output):
        return located(output, [self.sent.tokens[start:end] for start, end in self.sent.spans])

    def error(self, reference, output, gap):
        return reference.seeing(self.images).error(output, self.expanded(output).spans, gap)


def located(output, documents):
    """The prompt that the engine saw, with the last appearance of each document as a span."""
    tokens, spans = list(output.prompt_token_ids), []
    for document in reversed(documents):
        limit = spans[0][0] if spans else len(tokens)
        start = max(i for i in range(limit) if tokens[i : i + len(document)] == document)
        spans.insert(0, (start, start + len(document)))
    return Case(tokens, spans)


def picture(*args):
    from tests.tiny_vision_models import picture

    return picture(*args)


@pytest.fixture(scope="module")
def folder(real_vllm, tmp_path_factory):
    from tests.tiny_vision_models import build

    return functools.cache(lambda name: build(name, tmp_path_factory.mktemp(name)))


def reference_for(llm):
    from tests.spans.models.media.vision_reference import VisionReference

    return VisionReference(llm.llm_engine.model_config.model, scheduler_of(llm).span_cache.admission.anchor)


class TestEachFamily:
    @pytest.fixture(
        scope="class", params=[pytest.param("qwen2.5-vl", marks=pytest.mark.matrix), "qwen3-vl", "llava"]
    )
    @classmethod
    def shared(cls, folder, request):
        with engine(folder(request.param), DEBUG, **OPTIONS) as llm:
            assert llm.llm_engine.model_config.uses_mrope == (request.param != "llava")
            yield llm, reference_for(llm)

    @pytest.fixture
    def llm(self, shared):
        assert shared[0].reset_prefix_cache(), "a block is still held"
        return shared[0]

    @pytest.fixture
    def reference(self, shared):
        return shared[1].seeing()

    def test_text_matches_the_reference_near_and_far(self, llm, reference):
        near, distant = NEAR.run(llm, 0), far(2500).run(llm, 8)
        assert reference.error(near, NEAR.spans, 0) < 1e-3
        assert reference.error(near, [], 0) > 1e-2, "exact output would pass too"
        assert distant.num_cached_tokens >= 82 + 92
        assert reference.error(distant, far(2500).spans, 8) < 1e-3

    def test_with_images_before_between_and_after_the_spans_warm_equals_cold(self, llm, reference):
        case = WithImages.of(picture(1), A, picture(2, 32, 64), B, text(1, 5), C, picture(3), text(2, 9))
        cold = case.run(llm, 8)
        assert case.error(reference, cold, 8) < 1e-3
        assert reference.error(cold, [], 0) > 1e-2, "exact output would pass too"
        assert llm.reset_prefix_cache()
        Case.of(text(3, 7), C, B, A, text(4, 3)).run(llm, 8)
        warm = case.run(llm, 8)
        assert warm.num_cached_tokens == 92 + 69 + 82
        assert difference(warm, cold) < 1e-4

    def test_a_full_gap_equals_stock(self, llm):
        case = WithImages.of(text(0, 5), picture(1), A, picture(2), B, text(2, 9))
        full = case.run(llm, 100)
        assert llm.reset_prefix_cache()
        assert difference(full, case.run(llm, marked=False)) < 1e-4

    def test_the_same_text_with_two_images_gives_each_its_own_result(self, llm, reference):
        one, other = (WithImages.of(text(0, 23), A, picture(seed), B, text(2, 40)) for seed in (1, 2))
        first, second, again = one.run(llm, 8), other.run(llm, 8), one.run(llm, 8)
        assert first.prompt_token_ids == second.prompt_token_ids
        assert max(one.error(reference, first, 8), other.error(reference, second, 8)) < 1e-3
        assert one.error(reference, second, 8) > 1e-2, "the two images look alike"
        assert again.num_cached_tokens >= len(again.prompt_token_ids) - 16
        assert difference(again, first) < 1e-4

    def test_a_prompt_whose_copies_were_evicted_takes_the_rest_from_the_cache(self, llm, reference, log):
        case = WithImages.of(text(0, 23), A, picture(1), text(1, 40), B, text(2, 60))
        case.run(llm, 8)
        pool = scheduler_of(llm).kv_cache_manager.block_pool
        pool.evict_blocks({block.block_id for block in pool.blocks if is_copy(block)})
        output = case.run(llm, 8)
        assert ", cached " in last_plan(log)
        assert case.error(reference, output, 8) < 1e-3

    def test_query_aware_chooses_for_each_image_what_the_reference_does(self, llm, reference, log):
        for seed in (1, 2):
            case = WithImages.of(text(0, 23), A, picture(3), B, C, picture(seed), text(2, 11))
            probed = counter(llm, "probed_tokens")
            output = case.run(llm)
            assert counter(llm, "probed_tokens") > probed, "the other image's choice was used"
            gaps = repaired(log, case.expanded(output))
            assert gaps == chosen_by(reference.seeing(case.images), case.expanded(output)) != set()
            assert case.error(reference, output, gaps) < 1e-3

    def test_a_chat_with_image_parts_reuses_the_marked_parts_and_loads_each_image_once(self, llm, reference):
        from vllm.multimodal.media import MediaConnector
        from vllm.multimodal.utils import encode_image_url

        images = [picture(1), picture(2, 32, 64)]
        one, other = (
            {"type": "image_url", "image_url": {"url": encode_image_url(x, format="PNG")}} for x in images
        )
        first, second = ({"type": "text", "text": x, "cache_span": True} for x in (FIRST, SECOND))
        unmarked, question = {"type": "text", "text": FIRST + "\n"}, {"type": "text", "text": "\nWhen?"}
        documents = [llm.get_tokenizer().encode(x) for x in (FIRST, SECOND)]

        def ask(*content):
            params = Case([], []).params(marked=False)
            params.extra_args = {"gap_length": 4}
            return llm.chat([{"role": "user", "content": list(content)}], params, use_tqdm=False)[0]

        ask(second, question, first, question)
        hits, fetch = counter(llm, "hits"), MediaConnector.fetch_image
        with mock.patch.object(MediaConnector, "fetch_image", autospec=True, side_effect=fetch) as fetched:
            output = ask(unmarked, one, first, other, second, question)
        assert (counter(llm, "hits") - hits, fetched.call_count) == (2, 2)
        assert reference.seeing(images).error(output, located(output, documents).spans, 4) < 1e-3

    def test_a_span_that_holds_an_image_is_exact_and_counted(self, llm, reference):
        from tests.tiny_vision_models import IMAGE

        before = counter(llm, "fallbacks", reason="multimodal")
        case = WithImages.of(text(0, 23), A, picture(1), B, text(2, 9))
        for span in ((23, 200), (case.sent.tokens.index(IMAGE), 200)):
            case.sent.spans = [span]
            assert reference.seeing(case.images).error(case.run(llm, 0), [], 0) < 1e-3
        assert counter(llm, "fallbacks", reason="multimodal") == before + 2


def test_an_image_that_opens_the_prompt_does_not_keep_its_spans_apart(folder):
    from tests.tiny_vision_models import IMAGE

    with engine(folder("llava"), **OPTIONS) as llm:
        for seed in (1, 2):
            case = WithImages(Case.of([IMAGE], A, text(2, 9)), [picture(seed)])
            output = case.run(llm, 8)
        assert output.num_cached_tokens == 92
        assert case.error(reference_for(llm), output, 8) < 1e-3


@pytest.mark.parametrize("whole_images", [False, True])
def test_requests_whose_images_overflow_the_encoders_cache_all_end_right(folder, whole_images):
    """The cache holds 64 tokens: one image. A probe and its repair then each need every image encoded."""
    cases = [
        WithImages.of(
            *(text(n, 9), A, picture((n, 1), 64, 40), doc(n, 150), picture((n, 2), 48, 48)),
            *(B, C, picture((n, 3), 40, 56), text(n, 11)),
        )
        for n in range(2)
    ]
    options = {"max_num_batched_tokens": 64, "disable_chunked_mm_input": whole_images}
    with engine(folder("qwen3-vl"), async_scheduling=True, **OPTIONS | options) as llm:
        assert scheduler_of(llm).encoder_cache_manager.cache_size == 64
        outputs = llm.generate([x.prompt for x in cases], [x.sent.params() for x in cases], use_tqdm=False)
        assert llm.reset_prefix_cache(), "a block is still held"
        reference = reference_for(llm)
    for case, output in zip(cases, outputs, strict=True):
        gaps = chosen_by(reference.seeing(case.images), case.expanded(output))
        assert case.error(reference, output, gaps) < 1e-3


def test_a_span_after_a_video(folder):
    from tests.tiny_vision_models import VIDEO, VISION_END, VISION_START

    video = np.stack([np.asarray(picture(seed)) for seed in range(2)])
    case = Case.of(text(0, 9), [VISION_START, VIDEO, VISION_END], A, text(2, 9))
    metadata = {"fps": 2.0, "total_num_frames": 2, "frames_indices": [0, 1], "do_sample_frames": False}
    with engine(folder("qwen2.5-vl")) as llm:
        prompt = {"prompt_token_ids": case.tokens, "multi_modal_data": {"video": (video, metadata)}}
        (output,) = llm.generate(prompt, case.params(8), use_tqdm=False)
        reference = reference_for(llm).seeing(video=video)
    assert reference.error(output, located(output, [A]).spans, 8) < 1e-3
    assert reference.error(output, [], 0) > 1e-2, "exact output would pass too"


def test_the_audit_checks_text_under_mrope_and_says_that_it_skips_images(folder, log):
    with engine(folder("qwen3-vl"), {"VLLM_V1_SPANS_AUDIT": "1"}, **OPTIONS) as llm:
        before = audited()
        WithImages.of(text(0, 23), A, picture(1), text(2, 9)).run(llm)
        # Behind the anchor itself, a span's stored KV is exact.
        Case.of(scheduler_of(llm).span_cache.admission.anchor, B, text(2, 9)).run(llm, 32)
        idle(llm)
        found = audited() - before
    assert found.pop("divergence:greedy", 0) < 1e-5
    assert found == {"dropped:multimodal": 1, "requests:greedy": 1, "same:greedy": 1, "tokens:greedy": 3}
    assert sum("not audited" in line for line in log) == 1


def test_spans_come_back_from_ram_into_a_prompt_with_other_images(folder):
    case = WithImages.of(picture(1), text(0, 9), A, picture(2, 32, 64), B, C, text(2, 11))
    with engine(folder("qwen2.5-vl"), **RAM, **OPTIONS) as llm:
        WithImages.of(text(1, 5), C, picture(3), B, A, text(3, 9)).run(llm)
        empty_the_pool(llm)
        output, found = run_counting(llm, case)
        reference = reference_for(llm).seeing(case.images)
    assert found == {"ram": 3}
    assert case.error(reference, output, chosen_by(reference, case.expanded(output))) < 1e-3


def test_pruning_videos_under_mrope_gets_exact_output_and_a_reason(folder, log):
    with engine(folder("qwen2.5-vl"), video_pruning_rate=0.5, **OPTIONS) as llm:
        assert difference(NEAR.run(llm, 0, salt="marked"), NEAR.run(llm, marked=False)) < 1e-4
        assert counter(llm, "fallbacks", reason="mrope") == 1
    (warning,) = (line for line in log if line.startswith("WARNING"))
    assert "M-RoPE" in warning


def test_eagle_beside_images_changes_no_result(folder, tmp_path):
    from tests.spans import drafters

    target, config = drafters.build("eagle3", lambda _: folder("qwen3-vl"), tmp_path)
    case = WithImages.of(picture(1), A, picture(2, 32, 64), B, C, text(2, 11))
    with engine(target, speculative_config=config, **OPTIONS) as llm:
        output = case.run(llm)
        assert counter(llm, "misses") == 3
        reference = reference_for(llm).seeing(case.images)
    assert case.error(reference, output, chosen_by(reference, case.expanded(output))) < 1e-3
