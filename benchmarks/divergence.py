"""First-token KL from stock vLLM. Unlike `vllm-patches bench`, it generates no answers, and so is quick.

python -m benchmarks.divergence MODEL FILE [--questions 100] [--seed 0] [--modes default 32]
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from vllm_patches.bench import data, measure, modes, scores
from vllm_patches.bench.engine import Engine

TARGET = 0.04


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("file", type=Path)
    parser.add_argument("--questions", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--modes", nargs="+", default=["default", "32"], help="gap lengths and policies")
    parser.add_argument("--dtype", default="bfloat16")
    arguments = parser.parse_args()
    engine = Engine(arguments.model, dtype=arguments.dtype, kv_cache_memory_bytes=8 << 30)
    examples = [
        replace(one, answer_tokens=1)
        for one in data.load(arguments.file, 4, arguments.questions, arguments.seed)
    ]
    stock = measure.answer(engine, examples, None, batch=4, timed=False).first_tokens
    engine.forget()
    missed = False
    for name in arguments.modes:
        mode = int(name) if name.isdecimal() else modes.policy(name)
        found = measure.answer(engine, examples, mode, batch=4, timed=False)
        pairs = list(zip(stock, found.first_tokens, strict=True))
        kl = scores.estimate([scores.kl(*pair) for pair in pairs])
        same = sum(exact.argmax() == ours.argmax() for exact, ours in pairs) / len(pairs)
        print(
            f"{name:10} KL {kl.mean:.3f} ({kl.low:.3f}-{kl.high:.3f}), same top token {same:.0%}, "
            f"{found.recomputed.mean:.0%} recomputed",
            flush=True,
        )
        missed |= name == "default" and kl.mean > TARGET
    print(f"target {TARGET} for the default: {'MISSED' if missed else 'met'}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
