"""What a full pool costs: tokens, hits and preemptions on vLLM's real scheduler, with no model, beside stock.

python -m benchmarks.load [--seed 100]
"""

import argparse
import itertools
import sys
from typing import Any

from vllm_patches.bench.engine import Engine
from vllm_patches.bench.samples import MODEL, REVISION

WITH_SPANS = ("gap 32", "default")


def measure(configs: Any, seed: int) -> dict[str, bool]:
    from tests.spans import traffic

    met = {}
    print("Follow-ups of 10 users: tokens computed, and times stock")
    for factor in (1.0, 1.2, 1.3, 1.4, 1.6, 2.0):
        stock, *ours = (traffic.follow_ups(configs, policy, factor) for policy in traffic.POLICIES)
        print(f"  pool {factor}: stock {stock}, gap 32 {ours[0] / stock:.2f}, default {ours[1] / stock:.2f}")
        if factor >= 1.4:
            met[f"follow-ups in a pool of {factor}"] = ours[0] <= 1.3 * stock

    print("Retrieval of 8 documents: hit rate, and tokens computed as a share of stock's")
    for name, corpus, zipf, room in (("uniform", 100, 0, 200), ("Zipf 1.2", 1000, 1.2, 150)):
        requests = traffic.draw(seed, corpus, zipf, 400)
        alone = traffic.hit_rate_of_spans_alone(requests, room, warm_up=100)
        found = {one: traffic.hit_rate(configs, one, requests, room, warm_up=100) for one in traffic.POLICIES}
        ours = (f"{one} {found[one][0]:.1%} ({found[one][1] / found['stock'][1]:.2f})" for one in WITH_SPANS)
        print(f"  {name}: spans alone {alone:.1%},", ", ".join(ours))
        met[f"{name} hits"] = found["gap 32"][0] >= alone - 0.05

    preempted = {one: traffic.preemptions(configs, one, seed, 400) for one in traffic.POLICIES}
    print("Preemptions of plain requests:", preempted)
    met["preemptions"] = preempted["gap 32"] <= preempted["stock"]

    print("From an empty cache: tokens computed, less one anchor, as a multiple of stock's")
    shapes = ((4096, 1), (256, 16), (100, 40), (80, 48), (64, 64), (8, 500))
    for (spans, length), anchor in itertools.product(shapes, (148, 639)):
        costs = {one: traffic.cold_cost(configs, one, spans, length, anchor) for one in WITH_SPANS}
        print(f"  {spans} spans of {length}, anchor {anchor}:", *(f"{k} {v:.2f}" for k, v in costs.items()))
        met[f"{spans} cold spans, anchor {anchor}"] = max(costs.values()) <= 2
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=100)
    seed = parser.parse_args().seed
    scheduler = Engine(MODEL, revision=REVISION, block_size=16).scheduler
    met = measure((scheduler.vllm_config, scheduler.kv_cache_config), seed)
    missed = [target for target, passed in met.items() if not passed]
    print(f"MISSED: {', '.join(missed)}" if missed else "Every target is met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
