"""Finding the user's words in a prompt's tokens, with real chat templates."""

import functools
from dataclasses import replace

import pytest

from vllm_patches.bench import prompts, samples, sets
from vllm_patches.spans import Span, build_prompt
from vllm_patches.spans.planning import question
from vllm_patches.spans.prompt import markers

QUESTION = "What is the door code of the Oslo office?"
FIRST, SECOND, THIRD = list(samples.DOCUMENTS.values())[:3]
# With a tool's result in a user's turn, as Granite's and Qwen's have it.
TOOL_AS_USER = (
    "{% for one in messages %}<|im_start|>{% if one.role == 'tool' %}user\n<tool_response>\n"
    "{{ one.content }}\n</tool_response>{% else %}{{ one.role }}\n{{ one.content }}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PLAIN_WORDS = (
    "{% for one in messages %}### {{ one.role | upper }}:\n{{ one.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}### ASSISTANT:\n{% endif %}"
)


@functools.cache
def load(template=None):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(samples.MODEL, revision=samples.REVISION)
    tokenizer.chat_template = template or tokenizer.chat_template
    return tokenizer


@pytest.fixture(params=[None, TOOL_AS_USER, PLAIN_WORDS], ids=["own", "tool as user", "plain words"])
def tokenizer(request):
    return load(request.param)


def asked(tokenizer, prompt, turns=None):
    """The echo, and the question's own tokens, as text."""
    spans = [(one.start, one.end) for one in markers.read(prompt.extra_args, len(prompt.token_ids)).spans]
    found = question.find(prompt.token_ids, spans, [], turns or question.turns_of(tokenizer))
    return tokenizer.decode(found.echo).strip(), tokenizer.decode(prompt.token_ids[found.start :])


def chat(tokenizer, *messages):
    """Each "@" is a span."""
    messages = [{"role": role, "content": content} for role, content in messages]
    first, *rest = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True).split(
        "@"
    )
    pairs = zip(map(Span, samples.DOCUMENTS.values()), rest, strict=False)
    return build_prompt(tokenizer, [first, *(part for pair in pairs for part in pair)])


@pytest.mark.parametrize("name", ["look-alike", "rules-after", "system-prompt", "two-turns"])
def test_a_question_after_the_documents_needs_no_echo(tokenizer, name):
    (example,) = sets.generate(name, 1)
    echo, own = asked(tokenizer, prompts.build(tokenizer, example))
    assert (echo, example.question in own) == ("", True)


@pytest.mark.parametrize("name", ["question-first", "tool-result"])
def test_a_question_before_them_is_echoed_without_the_system_prompt_or_the_call(tokenizer, name):
    example = replace(sets.generate(name, 1)[0], system=FIRST)
    assert asked(tokenizer, prompts.build(tokenizer, example))[0] == example.question


def test_an_agents_earlier_results_do_not_crowd_its_question_out(tokenizer):
    steps = [("assistant", "I will look."), ("tool", FIRST), ("assistant", "And again."), ("tool", "@\n@")]
    assert asked(tokenizer, chat(tokenizer, ("user", QUESTION), *steps))[0] == QUESTION


def test_labels_between_documents_are_not_echoed_and_words_before_rules_are(tokenizer):
    content = f"{QUESTION}\n@\nThe second document is this:\n@\nAnswer in one short sentence, and be polite."
    assert asked(tokenizer, chat(tokenizer, ("user", content)))[0] == QUESTION


def test_a_request_is_echoed_whole_unless_it_is_very_long_and_a_question_follows(tokenizer):
    assert asked(tokenizer, chat(tokenizer, ("user", f"{THIRD}\n@\n@\n{QUESTION}")))[0] == THIRD
    request = f"{SECOND} {QUESTION} {THIRD}"
    assert asked(tokenizer, chat(tokenizer, ("user", f"{request}\n@\n@")))[0] == request
    echo = asked(tokenizer, chat(tokenizer, ("user", f"{request}\n@\n@\n{QUESTION}")))[0]
    assert (echo[:40], echo[-40:]) == (request[:40], request[-40:])
    assert len(tokenizer.encode(echo)) <= question.USUAL_TOKENS


def test_without_the_users_words_it_is_the_other_text_and_the_end_of_the_last_span(tokenizer):
    echo, own = asked(tokenizer, chat(tokenizer, ("system", QUESTION), ("user", "@\n@")))
    assert (QUESTION in echo, SECOND[-100:] in own) == (True, True)


def test_without_a_template_all_the_text_before_the_spans_is_echoed():
    prompt = build_prompt(load(), [QUESTION, Span(FIRST), Span(SECOND)])
    assert asked(load(), prompt, question.turns_of(None)) == (QUESTION, ".")


def test_an_image_is_not_echoed():
    assert question.find(range(100), [(12, 90)], [(3, 9)], question.Turns()).echo == (0, 1, 2, 9, 10, 11)


def test_beside_a_question_what_was_sent_before_is_echoed_only_by_its_ends():
    new, repeated = (question.find(range(400), [(200, 380)], [], question.Turns(), n).echo for n in (0, 192))
    assert (new, repeated) == ((*range(200),), (*range(32), *range(168, 200)))
