"""First-token KL for several anchors.

python -m benchmarks.anchors MODEL [--data FILE] [--questions 100] [--gap 32] [--dtype bfloat16]
"""

import argparse
from pathlib import Path

from vllm_patches.bench import data, measure, scores
from vllm_patches.bench.engine import Engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--questions", type=int, default=100)
    parser.add_argument("--gap", type=int, default=32)
    parser.add_argument("--dtype", default="bfloat16")
    arguments = parser.parse_args()
    engine = Engine(arguments.model, dtype=arguments.dtype)
    tokenizer, admission = engine.llm.get_tokenizer(), engine.scheduler.span_cache.admission

    def opening(system: str, user: str = "") -> list[int]:
        messages = [{"role": "system", "content": system}] * bool(system)
        messages.append({"role": "user", "content": user + "\0"})
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        return tokenizer.encode(text[: text.index("\0")], add_special_tokens=False)

    anchors = {
        "none": [],
        "the start token": [tokenizer.bos_token_id],
        "the chat template": opening(""),
        "the template, with a generic system prompt": opening("You are a helpful assistant."),
        "the template, and a line that introduces documents": opening("", "Here are some documents.\n\n"),
        "the template, and an unrelated paragraph": opening(
            "",
            "The committee met on Tuesday to review last year's accounts. Several members asked for more "
            "time, and the vote was put off until the spring.\n\n",
        ),
    }
    prompts = [engine.prompt(example) for example in data.load(arguments.data, 4, arguments.questions)]
    stock = measure.answer(engine, prompts, None, batch=4, tokens=1).first_tokens
    for label, admission.anchor in anchors.items():
        found = measure.answer(engine, prompts, arguments.gap, batch=4, tokens=1).first_tokens
        pairs = list(zip(stock, found, strict=True))
        kl = scores.estimate([scores.kl(*pair) for pair in pairs])
        interval = f"{kl.mean:.3f} ({kl.low:.3f}-{kl.high:.3f})"
        same = sum(a.argmax() == b.argmax() for a, b in pairs) / len(pairs)
        print(
            f"{label:52}{len(admission.anchor):3} tokens  KL {interval}  same top token {same:.0%}",
            flush=True,
        )
    engine.close()


if __name__ == "__main__":
    main()
