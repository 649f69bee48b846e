"""Right answers on the generated sets, for stock vLLM and several policies on one engine.

python -m benchmarks.answers MODEL SET:QUESTIONS[:DOCUMENTS:LENGTH]... [--seed 100] [--modes default 32]

A mode is a gap length, or a policy as `vllm-patches bench --policies` takes it. With "+discovered" after it,
the prompts carry no markers, and the engine finds the documents as they repeat, starting from nothing.
"""

import argparse
import contextlib
import sys
from collections import Counter

from vllm_patches.bench import measure, sets
from vllm_patches.bench.engine import Engine

# For the default policy, as shares of the answers that stock vLLM gets right: in one set, and in all.
MOST_LOST, MOST_LOST_IN_ALL = 0.05, 0.02
# Of the tokens of a prompt whose documents are stored.
MOST_COMPUTED, MOST_COMPUTED_OF_PROSE = 1.15, 0.4
PROSE = ("look-alike", "question-first", "tool-result", "rules-after")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("sets", nargs="+")
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--modes", nargs="+", default=["default"])
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument(
        "--per-draw",
        type=int,
        default=1,
        help="questions about each draw of documents; more is quicker on stock",
    )
    arguments = parser.parse_args()
    engine = Engine(arguments.model, dtype=arguments.dtype, max_model_len=8192, kv_cache_memory_bytes=8 << 30)
    missed, num_right, num_lost = [], 0, 0
    for given in arguments.sets:
        name, questions, *shape = given.split(":")
        documents, length = map(int, shape or (sets.DOCUMENTS, sets.LENGTH))
        examples = sets.generate(name, int(questions), arguments.seed, documents, length, arguments.per_draw)
        engine.forget()
        stock = measure.score(engine, examples, None, batch=40)["right"]
        print(
            f"{name}, {questions} questions on {documents} documents of {length}: {sum(stock)} right on stock"
        )
        for mode in arguments.modes:
            policy, _, variant = mode.partition("+")
            with engine.discovering() if variant == "discovered" else contextlib.nullcontext():
                # Discovery learns from one batch for the next, and a turn comes after the last.
                batch = 1 if any(one.history for one in examples) else 10 if variant else 40
                row = measure.score(
                    engine, examples, int(policy) if policy.isdecimal() else policy, batch=batch
                )
            pairs, computed = Counter(zip(stock, row["right"], strict=True)), row["tokens_computed"].mean
            lost, gained = pairs[True, False], pairs[False, True]
            print(f"  {mode:20}{lost:3} lost {gained:3} gained {computed:6.1%} computed", flush=True)
            is_prose = name in PROSE or name.startswith("look-alike")
            most_computed = MOST_COMPUTED_OF_PROSE if is_prose and not variant else MOST_COMPUTED
            if policy == "default" and (lost > MOST_LOST * sum(stock) or computed > most_computed):
                missed.append(f"{name} ({mode})")
            if mode == "default":
                num_right, num_lost = num_right + sum(stock), num_lost + lost
    print(f"In all, the default policy lost {num_lost} of {num_right} right answers.")
    missed += ["all together"] * (num_lost > MOST_LOST_IN_ALL * num_right)
    print(f"MISSED: {', '.join(missed)}" if missed else "No target was missed.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
