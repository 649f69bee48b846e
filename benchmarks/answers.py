"""Right answers on the generated sets, for stock vLLM and several policies on one engine.

python -m benchmarks.answers MODEL SET:QUESTIONS[:DOCUMENTS:LENGTH]... [--seed 100] [--modes default 32]

A mode is a gap length, or a policy as `vllm-patches bench --policies` takes it. With "+template" after it,
documents are computed behind the chat template alone, without the anchor's paragraph. With "+discovered", the
prompts carry no markers, and the engine finds the documents as they repeat, starting from nothing.
"""

import argparse
import contextlib
import sys

from vllm_patches.bench import measure, sets
from vllm_patches.bench.engine import Engine
from vllm_patches.spans.planning.anchor import opening_tokens

# Of stock's right answers, by set and length of documents, for the default policy.
TARGETS = {("look-alike", 150): 0.95, ("look-alike", 500): 0.9}
MOST_RECOMPUTED = 0.25
# Of the questions, against the same policy with markers.
MOST_LOST_BY_DISCOVERY = 0.03


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("sets", nargs="+")
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--modes", nargs="+", default=["default", "32"])
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--no-stock", action="store_true", help="compare the modes only with each other")
    arguments = parser.parse_args()
    engine = Engine(arguments.model, dtype=arguments.dtype, max_model_len=8192, kv_cache_memory_bytes=6 << 30)
    admission, tokenizer = engine.scheduler.span_cache.admission, engine.llm.get_tokenizer()
    anchors = {"": admission.anchor, "template": opening_tokens(tokenizer, tokenizer.bos_token_id)}
    anchors["discovered"] = anchors[""]
    missed = False
    for given in arguments.sets:
        name, questions, *shape = given.split(":")
        documents, length = map(int, shape or (sets.DOCUMENTS, sets.LENGTH))
        examples = sets.generate(name, int(questions), arguments.seed, documents, length, name in sets.BEGUN)
        print(f"{name}, {questions} questions on {documents} documents of {length}")
        stock = None if arguments.no_stock else measure.score(engine, examples, None, batch=20)
        if stock:
            print(f"  {'stock':20}{sum(stock['right']):4} right")
        engine.forget()
        right = {}
        for mode in arguments.modes:
            policy, _, variant = mode.partition("+")
            admission.anchor = anchors[variant]
            with engine.discovering() if variant == "discovered" else contextlib.nullcontext():
                row = measure.score(engine, examples, int(policy) if policy.isdecimal() else policy, batch=20)
            right[mode], share = sum(row["right"]), row["tokens_recomputed"].mean
            same = (
                f"{sum(map(str.__eq__, row['answers'], stock['answers'])):4} the same as stock"
                if stock
                else ""
            )
            print(f"  {mode:20}{right[mode]:4} right {same} {share:5.0%} recomputed", flush=True)
            if stock and mode == "default" and (target := TARGETS.get((name, length))):
                missed |= right[mode] < target * sum(stock["right"]) or share > MOST_RECOMPUTED
            if variant == "discovered" and policy in right:
                missed |= right[policy] - right[mode] > MOST_LOST_BY_DISCOVERY * len(examples)
    print("a target was MISSED" if missed else "no target was missed")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
