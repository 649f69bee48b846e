"""Right answers on the generated sets, for stock vLLM and several policies on one engine.

python -m benchmarks.answers MODEL SET:QUESTIONS[:DOCUMENTS:LENGTH]... [--seed 100] [--modes default 32]

A mode is a gap length, or a policy as `vllm-patches bench --policies` takes it. With "+template" after it,
documents are computed behind the chat template alone, without the anchor's paragraph.
"""

import argparse
import sys

from vllm_patches.bench import measure, sets
from vllm_patches.bench.engine import Engine
from vllm_patches.spans.planning.anchor import opening_tokens

# Of stock's right answers, by set and length of documents, for the default policy.
TARGETS = {("look-alike", 150): 0.95, ("look-alike", 500): 0.9}
MOST_RECOMPUTED = 0.25


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("sets", nargs="+")
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--modes", nargs="+", default=["default", "32"])
    parser.add_argument("--dtype", default="bfloat16")
    arguments = parser.parse_args()
    engine = Engine(arguments.model, dtype=arguments.dtype, max_model_len=8192, kv_cache_memory_bytes=6 << 30)
    admission, tokenizer = engine.scheduler.span_cache.admission, engine.llm.get_tokenizer()
    anchors = {"": admission.anchor, "template": opening_tokens(tokenizer, tokenizer.bos_token_id)}
    missed = False
    for given in arguments.sets:
        name, questions, *shape = given.split(":")
        documents, length = map(int, shape or (sets.DOCUMENTS, sets.LENGTH))
        examples = sets.generate(name, int(questions), arguments.seed, documents, length, name in sets.BEGUN)
        stock = measure.score(engine, examples, None, batch=20)
        print(f"{name}, {documents} documents of {length}: stock {sum(stock['right'])} of {questions} right")
        engine.forget()
        for mode in arguments.modes:
            policy, _, anchor = mode.partition("+")
            admission.anchor = anchors[anchor]
            row = measure.score(engine, examples, int(policy) if policy.isdecimal() else policy, batch=20)
            same = sum(ours == theirs for ours, theirs in zip(row["answers"], stock["answers"], strict=True))
            right, share = sum(row["right"]), row["tokens_recomputed"].mean
            print(
                f"  {mode:20}{right:4} right {same:4} the same as stock {share:5.0%} recomputed", flush=True
            )
            if mode == "default" and (target := TARGETS.get((name, length))):
                missed |= right < target * sum(stock["right"]) or share > MOST_RECOMPUTED
    print("a target was MISSED" if missed else "no target was missed")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
