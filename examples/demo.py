"""Questions over a few documents in changing orders: stock vLLM beside the span cache."""

import random

from vllm_patches.bench.data import Example
from vllm_patches.bench.engine import Engine
from vllm_patches.bench.modes import DEFAULT
from vllm_patches.bench.samples import DOCUMENTS, MODEL, QUESTIONS, REVISION


def main() -> None:
    print(f"Starting vLLM with {MODEL} (about a minute; the first run downloads 270 MB) ...", flush=True)
    engine = Engine(MODEL, revision=REVISION, max_model_len=4096)
    rng, names, results = random.Random(0), list(DOCUMENTS)[:5], []
    engine.run(
        [engine.prompt(Example("Ready?", ("A first request, so that neither side pays for it. " * 8,)))],
        DEFAULT,
    )
    for number, (_, question, expected) in enumerate(QUESTIONS[:5], 1):
        # Another document first each time, as from a retriever, is enough to miss the prefix cache.
        order = [names[-number], *rng.sample([name for name in names if name != names[-number]], 4)]
        print(f"[{number}/5] {question}", flush=True)
        prompt = engine.prompt(Example(question, tuple(DOCUMENTS[name] for name in order)))
        sides = {}
        for label, mode in (("span cache", DEFAULT), ("stock vLLM", None)):
            with engine.mode(mode):
                (first,), seconds = engine.run([prompt], mode)
                (whole,), _ = engine.run([prompt], mode, max_tokens=32)
            sides[label] = (seconds, first.num_cached_tokens, " ".join(whole.outputs[0].text.split()))
        results.append((f"{question} (The documents say: {expected}.)", order, len(prompt.token_ids), sides))
    engine.close()

    for question, order, length, sides in results:
        print(f"\n{question}\n  documents: {', '.join(order)}")
        for label, (seconds, reused, answer) in sorted(sides.items(), reverse=True):
            print(f"  {label}  first token {seconds:5.2f} s  reused {reused:4} of {length} tokens  {answer}")
    stock, spans = (
        sum(sides[label][0] for *_, sides in results[1:]) for label in ("stock vLLM", "span cache")
    )
    print(
        f"\nThe first question stored the documents. After it, first tokens came {stock / spans:.1f}x as fast"
    )
    print(f"on this {engine.device}. Stock vLLM here is the same engine, with the patch taken out.")
    print("So small a model errs either way, but reuse is approximate and can change an answer.")
    print("`vllm-patches bench` measures how often.")


if __name__ == "__main__":
    main()
