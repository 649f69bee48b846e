"""SmolLM2-135M in float32 with vLLM's default block size, and a tiny model that takes images."""

import pytest

from tests.spans.helpers import CHAT_ANCHOR, Case, counter, difference, engine
from vllm_patches.bench import prompts, sets
from vllm_patches.bench.samples import DOCUMENTS, MODEL, REVISION
from vllm_patches.spans import Span, build_prompt
from vllm_patches.spans.planning import question
from vllm_patches.spans.planning.anchor import PARAGRAPH
from vllm_patches.spans.prompt import markers

FIRST, SECOND, *_ = DOCUMENTS.values()
QUESTION = "Summarise both documents in detail."


def marked(*texts):
    return [{"type": "text", "text": text, "cache_span": True} for text in texts]


class TestSmolLM:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, real_vllm):
        with engine(MODEL, revision=REVISION, block_size=None, kv_cache_memory_bytes=256 << 20) as started:
            yield started

    @pytest.mark.parametrize("gap", [0, 32, 2000])
    def test_matches_the_reference_past_several_block_boundaries(self, llm, gap):
        from tests.spans.reference import Reference

        tokenizer = llm.get_tokenizer()
        tail = f"\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
        prompt = build_prompt(tokenizer, ["<|im_start|>user\nRead.\n", Span(FIRST), "\n", Span(SECOND), tail])
        spans = markers.read(prompt.extra_args, len(prompt.token_ids)).spans
        case = Case(prompt.token_ids, [(span.start, span.end) for span in spans])
        output = case.run(llm, gap, max_tokens=130)
        reference = Reference(MODEL, tokenizer.encode(CHAT_ANCHOR) + tokenizer.encode(PARAGRAPH), REVISION)
        assert reference.error(output, case.spans, gap) < 1e-3

    @pytest.mark.parametrize("name", ["look-alike", "tool-result"])
    def test_at_the_defaults_it_repairs_what_the_reference_attends_to_and_equals_it(self, llm, name):
        from tests.spans.reference import Reference

        tokenizer = llm.get_tokenizer()
        prompt = prompts.build(tokenizer, *sets.generate(name, 1, documents=3, length=250))
        spans = markers.read(prompt.extra_args, len(prompt.token_ids)).spans
        case = Case(prompt.token_ids, [(span.start, span.end) for span in spans])
        before = counter(llm, "recomputed_tokens")
        output = case.run(llm)
        reference = Reference(MODEL, tokenizer.encode(CHAT_ANCHOR) + tokenizer.encode(PARAGRAPH), REVISION)
        chosen = reference.repaired_by_default(
            case.tokens, case.spans, effort=1.0, turns=question.turns_of(tokenizer)
        )
        assert counter(llm, "recomputed_tokens") - before == len(chosen) < 0.4 * len(case.tokens)
        assert reference.error(output, case.spans, chosen) < 1e-3

    def test_text_that_its_tokenizer_breaks_into_fragments_is_exact_and_counted(self, llm):
        from vllm import SamplingParams

        for name, count in (("look-alike-german", 0), ("look-alike-chinese", 1)):
            prompt = prompts.build(llm.get_tokenizer(), *sets.generate(name, 1, documents=2))
            llm.generate(prompt.token_ids, SamplingParams(max_tokens=1, extra_args=prompt.extra_args))
            assert counter(llm, "fallbacks", reason="text_in_fragments") == count

    def test_llm_chat_shares_sources_with_build_prompt(self, llm):
        from vllm import SamplingParams

        assert llm.reset_prefix_cache()
        prompt = build_prompt(llm.get_tokenizer(), [Span(FIRST), Span(SECOND), "?"])
        llm.generate(prompt.token_ids, SamplingParams(max_tokens=1, extra_args=prompt.extra_args))
        content = [*marked(SECOND, FIRST), {"type": "text", "text": QUESTION}]
        params = SamplingParams(max_tokens=1, extra_args={"gap_length": 32})
        (output,) = llm.chat([{"role": "user", "content": content}], params)
        assert output.num_cached_tokens == len(prompt.token_ids) - 1 - 2 * 32
        assert content[0] == marked(SECOND)[0], "the caller's messages were changed"


def test_promise_7_without_chunked_prefill_a_chat_with_an_image_is_exact_and_counted(real_vllm, tmp_path):
    from PIL import Image
    from vllm import SamplingParams

    from tests.tiny_models import build_with_vision

    image = {"type": "image_pil", "image_pil": Image.new("RGB", (16, 16), "teal")}
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=10)
    with engine(build_with_vision(tmp_path), enable_chunked_prefill=False) as llm:

        def ask(*content):
            assert llm.reset_prefix_cache()
            return llm.chat([{"role": "user", "content": list(content)}], params)[0]

        plain = {"type": "text", "text": FIRST}
        assert difference(ask(image, *marked(FIRST)), ask(image, plain)) < 1e-4
        assert counter(llm, "fallbacks", reason="multimodal") == 1
        ask(*marked(FIRST))
        assert counter(llm, "misses") == 1, "without an image the same model splices"
