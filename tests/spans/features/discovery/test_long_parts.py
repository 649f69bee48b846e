"""Discovery beside VLLM_V1_SPANS_AUTO_MIN_TOKENS, on an engine under the default policy."""

import pytest

from tests.spans.features.discovery import traffic
from tests.spans.features.discovery.traffic import prose, question, user
from tests.spans.features.library.test_library_engine import as_text, http
from tests.spans.helpers import engine

SETTINGS = {
    "VLLM_V1_SPANS_DISCOVER": "1",
    "VLLM_V1_SPANS_AUTO_MIN_TOKENS": "100",
    "VLLM_V1_SPANS_ROUTES": "1",
}
DOCUMENTS = [prose(number, 140 + 5 * number) for number in range(6)]


@pytest.fixture(scope="module")
def llm(tiny):
    with engine(tiny("llama", chat=traffic.GRANITE), SETTINGS) as started:
        yield started


def reused(llm, content):
    from vllm import SamplingParams

    return llm.chat([user(content)], SamplingParams(max_tokens=1), use_tqdm=False)[0].num_cached_tokens


def as_parts(*texts):
    return [{"type": "text", "text": one} for one in texts]


def test_loaded_documents_joined_in_one_part_are_reused_as_in_a_string(llm):
    texts = [as_text(llm.get_tokenizer().encode(one, add_special_tokens=False)) for one in DOCUMENTS[:3]]
    joined, counts = "\n\n".join([*DOCUMENTS[2::-1], question(0)]), []
    for content in (joined, as_parts(joined)):
        assert llm.reset_prefix_cache()
        http(llm).post("/v1/spans", json={"documents": texts}).raise_for_status()
        counts.append(reused(llm, content))
    assert counts[0] == counts[1] > 250


def test_a_part_that_is_one_document_is_still_reused_at_its_second_sight(llm):
    assert llm.reset_prefix_cache()
    assert reused(llm, as_parts(*DOCUMENTS[3:], question(1))) == 0
    assert reused(llm, as_parts(*DOCUMENTS[:2:-1], question(2))) > 250
