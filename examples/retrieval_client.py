"""Answers questions over a folder of text files, through any OpenAI-compatible server.

    VLLM_PATCHES_SPAN_CACHE=1 vllm serve MODEL --enable-prompt-tokens-details
    python examples/retrieval_client.py FOLDER "A question?" "Another?"

The only line that knows of the span cache is the one with "cache_span". A stock server ignores that key.
"""

import argparse
import re
import time
from pathlib import Path

from openai import APIConnectionError, OpenAI


def retrieve(question: str, documents: list[str], count: int = 3) -> list[str]:
    """Stands in for a real retriever: the documents that share the most words with the question."""
    words = set(re.findall(r"\w{4,}", question.lower()))
    return sorted(documents, key=lambda text: -sum(word in text.lower() for word in words))[:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="each .txt or .md file in it is a document")
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    arguments = parser.parse_args()
    files = sorted([*arguments.folder.glob("*.txt"), *arguments.folder.glob("*.md")])
    if not files:
        parser.error(f"{arguments.folder} has no .txt or .md files")
    documents = [file.read_text(encoding="utf-8-sig", errors="replace") for file in files]

    client = OpenAI(base_url=arguments.url, api_key="none")
    try:
        model = client.models.list().data[0].id
    except APIConnectionError:
        parser.error(f"no server answers at {arguments.url}")
    for question in arguments.questions:
        content = [
            {"type": "text", "text": text, "cache_span": True} for text in retrieve(question, documents)
        ]
        content.append({"type": "text", "text": f"Answer from the documents above. {question}"})
        started = time.monotonic()
        reply = client.chat.completions.create(
            model=model, messages=[{"role": "user", "content": content}], temperature=0, max_tokens=40
        )
        seconds = time.monotonic() - started
        details = reply.usage.prompt_tokens_details
        reused = f"{details.cached_tokens if details else '?'} of {reply.usage.prompt_tokens} tokens reused"
        print(f"{question}\n  {reply.choices[0].message.content}\n  ({reused}, {seconds:.2f} s)")


if __name__ == "__main__":
    main()
