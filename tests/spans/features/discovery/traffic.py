"""Prompts as applications lay them out, in real chat templates, and an index to send them to."""

import functools
import random

from transformers import AutoTokenizer

from vllm_patches.bench.filler import ENGLISH
from vllm_patches.bench.samples import MODEL, REVISION
from vllm_patches.spans.features.discovery.index import Index, Prompt
from vllm_patches.spans.features.discovery.vocabulary import vocabulary_of
from vllm_patches.spans.planning.policies import QueryAware

# Unlike SmolLM2's, this tokenizer merges a full stop with the line breaks after it. Its template takes
# `documents` and `tools`.
GRANITE = "ibm-granite/granite-4.0-350m"
WORDS = sorted({word for text in ENGLISH.paragraphs for word in " ".join(text).split() if word.isalpha()})


@functools.cache
def tokenizer_of(name):
    return AutoTokenizer.from_pretrained(name, revision=REVISION if name == MODEL else None)


@functools.cache
def _vocabulary(name):
    return vocabulary_of(tokenizer_of(name))


def prose(seed, words=150):
    generator, sentences = random.Random(str(seed)), []
    while words > 0:
        length = generator.randint(6, 18)
        sentences.append(" ".join(generator.choices(WORDS, k=length)).capitalize() + ".")
        words -= length
    return " ".join(sentences)


def question(seed):
    return prose(("question", seed), 1)[:-1] + "?"


def tool(seed):
    generator = random.Random(str(seed))
    names = generator.sample(WORDS, 4)
    properties = {name: {"type": "string", "description": prose((seed, name), 1)} for name in names[1:]}
    parameters = {"type": "object", "properties": properties, "required": names[1:2]}
    function = {"name": f"get_{names[0]}", "description": prose(seed, 30), "parameters": parameters}
    return {"type": "function", "function": function}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def system(content):
    return {"role": "system", "content": content}


def joined(documents, asked):
    context = "\n\n".join(documents)
    return {"messages": [system(f"Answer from this context.\n\n{context}"), user(asked)]}


def with_metadata(documents, asked):
    context = "\n\n".join(f"file_path: /srv/notes/{len(text)}.txt\n\n{text}" for text in documents)
    rule = "-" * 21
    text = (
        f"The context is below.\n{rule}\n{context}\n{rule}\nAnswer from it alone.\nQuery: {asked}\nAnswer: "
    )
    return {"messages": [user(text)]}


def numbered(documents, asked):
    sources = "\n".join(f'<source id="{rank}">{text}</source>' for rank, text in enumerate(documents, 1))
    return {"messages": [user(f"Cite your sources.\n<context>\n{sources}\n</context>\n\n{asked}")]}


def scored(documents, asked):
    scores = random.Random(asked)
    lines = [f"[{rank}] (score {scores.random():.4f})\n{text}" for rank, text in enumerate(documents, 1)]
    return {"messages": [user("\n\n".join([*lines, asked]))]}


def documents_field(documents, asked):
    entries = [{"doc_id": str(rank), "text": text} for rank, text in enumerate(documents, 1)]
    return {"messages": [user(asked)], "documents": entries}


def plain_text(documents, asked):
    return {"prompt": "\n\n".join([*documents, f"Question: {asked}\nAnswer:"])}


class Traffic:
    def __init__(self, model=GRANITE, capacity=1 << 18, probe_effort=None):
        self.tokenizer, self.probe_effort = tokenizer_of(model), probe_effort
        self.index = Index(_vocabulary(model), capacity)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def tokens(self, prompt=None, messages=None, **options):
        render = functools.partial(
            self.tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=True
        )
        return self.encode(prompt or render(messages, **options))

    def spans(self, tokens, tenant=b"", **options):
        sighting = self.index.see(
            Prompt(tenant, tokens, **options), self.probe_effort and QueryAware(self.probe_effort)
        )
        self.index.record(sighting, is_spliced=bool(sighting.spans))
        return sighting.spans

    def send(self, tenant=b"", **body):
        """The text of each span's source."""
        tokens = self.tokens(**body)
        spans = self.spans(tokens, tenant)
        return [self.tokenizer.decode([*one.head, *tokens[one.start : one.end], *one.tail]) for one in spans]
