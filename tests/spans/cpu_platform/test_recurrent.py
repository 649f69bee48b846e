"""The stand-ins for recurrent layers, on stock vLLM against `transformers`."""

import pytest

from tests.spans.helpers import Case, engine, run_all, scheduler_of, text


@pytest.mark.parametrize("name", ["lfm2", "granite-4-h", "qwen3.5"])
def test_chunked_prefill_decoding_and_prefix_hits_match_transformers(tiny, name):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny(name))
    cases = [Case(text(1, 150), []), Case(text(2, 1), []), Case(text(3, 77), [])]
    with engine(tiny(name), {"VLLM_PATCHES_SPAN_CACHE": "0"}, max_num_batched_tokens=100) as llm:
        outputs = run_all(llm, cases, marked=False, max_tokens=20)
        outputs.append(cases[0].run(llm, marked=False))
        assert (
            outputs[-1].num_cached_tokens
            == 150 // scheduler_of(llm).block_size * scheduler_of(llm).block_size
            > 0
        )
    for output in outputs:
        answer = output.outputs[0]
        with torch.no_grad():
            logits = model(torch.tensor([[*output.prompt_token_ids, *answer.token_ids[:-1]]])).logits[0]
        expected = logits[-len(answer.token_ids) :].log_softmax(-1)
        for step, row in zip(answer.logprobs, expected, strict=True):
            assert max(abs(found.logprob - row[token]) for token, found in step.items()) < 2e-4
