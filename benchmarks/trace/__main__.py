"""Prompt tokens computed on a real trace, in conversations and by agents, beside stock vLLM.

python -m benchmarks.trace TRACE SQUAD [retrieval] [conversations] [agents] [latency] [--seed 100]

TRACE is RAGPulse, as lines of JSON with `parts`. SQUAD gives the text on which a real model's scores are
recorded. That is done once, into the file `--scores`.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.trace import latency, scores, workloads
from benchmarks.trace.prompts import Part, Sent, Template, made_up, read_trace
from benchmarks.trace.replay import Replay
from vllm_patches.bench.engine import Engine, prepare_environment
from vllm_patches.traffic.simulation import MARKED, MODES

PARTS = ("retrieval", "conversations", "agents", "latency")
GRANITE = "ibm-granite/granite-4.0-350m"
ROOMY, TIGHT = 10_000_000, 200_000
# The tiny model's KV takes this much for a token, and RAM holds five times what the tight pool does.
BYTES_PER_TOKEN = 1024
POOLS = {"roomy": (ROOMY, 0), "tight": (TIGHT, 0), "offloading": (TIGHT, 5 * TIGHT * BYTES_PER_TOKEN)}
LEAST_GAIN = {"marked": 1.85, "discovered": 1.6}
MOST_FOLLOW_UP, MOST_CONVERSATION, MOST_AGENT = 3, 1.25, 1.1


def retrieval(
    replay: Replay, template: Template, trace: list[list[Part]], pools: list[str], seed: int
) -> Iterator[str]:
    sent = [
        Sent(template.of_trace(parts, lambda one: made_up((seed, one.id), one.length))) for parts in trace
    ]
    print(f"{len(sent)} requests of the trace: times fewer tokens than stock")
    for pool in pools:
        stock = sum(replay.computed("stock", sent, *POOLS[pool]))
        gains = {mode: stock / sum(replay.computed(mode, sent, *POOLS[pool])) for mode in MODES[1:]}
        print(
            f"  {pool:11}",
            *(f"{mode} {gain:.2f}" for mode, gain in gains.items()),
            f"(stock {stock})",
            flush=True,
        )
        if pool == "roomy":
            unrepaired = sum(replay.computed(MARKED, sent, ROOMY, gap_length=0))
            print(f"  {'':11} marked {stock / unrepaired:.2f} without probes and repairs", flush=True)
            yield from (f"the trace, {mode}" for mode in gains if gains[mode] < LEAST_GAIN[mode])


def conversations(replay: Replay, template: Template, seed: int) -> Iterator[str]:
    sent, users = workloads.conversations(template, seed), workloads.USERS
    size = users * workloads.DOCUMENTS * workloads.LENGTH
    print(
        "Conversations from an empty cache, in a pool of so many times their documents: times stock's tokens"
    )
    for factor in (1.0, 1.05, 1.1, 1.15, 1.2, 1.3, 1.5, 2.0, 4.0):
        stock, ours = (replay.computed(mode, sent, int(factor * size)) for mode in MODES[:2])
        print(f"  {factor:4}: {sum(ours) / sum(stock):.2f} (stock {sum(stock)})", flush=True)
        yield from [f"conversations in {factor}"] * (sum(ours) > MOST_CONVERSATION * sum(stock))
    for turn in range(1, workloads.TURNS):
        theirs, own = (statistics.mean(one[turn * users : (turn + 1) * users]) for one in (stock, ours))
        print(f"  follow-up {turn}: {own:.0f} tokens, {own / theirs:.2f} times stock's {theirs:.0f}")
        yield from [f"follow-up {turn}"] * (own > MOST_FOLLOW_UP * theirs)


def agents(replay: Replay, template: Template, seed: int) -> Iterator[str]:
    print("Agents, and chats that retrieve in each turn: times stock's tokens")
    kinds = {name: workloads.agents(template, name, seed) for name in workloads.AGENTS}
    for name, is_in_system in (("retrieves into system", True), ("retrieves into its turn", False)):
        kinds[name] = workloads.chats_with_retrieval(template, is_in_system, seed)
    for name, sent in kinds.items():
        stock, *ours = (sum(replay.computed(mode, sent, 5 * TIGHT)) for mode in MODES)
        costs = dict(zip(MODES[1:], (one / stock for one in ours), strict=True))
        print(f"  {name:24}", *(f"{mode} {cost:.2f}" for mode, cost in costs.items()), flush=True)
        yield from (f"an agent that {name}, {mode}" for mode, cost in costs.items() if cost > MOST_AGENT)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("squad", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--model", default=GRANITE, help="for the scores, the chat template and the latency")
    parser.add_argument("--scores", type=Path, help="default: a file in build/, named for the model and seed")
    parser.add_argument("--pools", nargs="+", choices=POOLS, default=list(POOLS))
    parser.add_argument("--requests", type=int, help="only the trace's first")
    parser.add_argument("--timed", type=int, default=40, help="how many requests `latency` times")
    parser.add_argument("--seed", type=int, default=100)
    arguments = parser.parse_args()
    chosen, model, seed = arguments.parts or PARTS, arguments.model, arguments.seed
    if not set(chosen) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    for path in (path for path in (arguments.trace, arguments.squad) if not path.is_file()):
        parser.error(f"there is no file {path}")
    trace = read_trace(arguments.trace)[: arguments.requests]
    path = arguments.scores or Path("build", f"scores-{Path(model).name}-{seed}.json")
    replayed = [part for part in chosen if part != "latency"]
    if "latency" in chosen or not path.exists():
        engine = Engine(model, dtype="float32", max_model_len=8192, kv_cache_memory_bytes=8 << 30)
        if replayed and not path.exists():
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps(scores.record(engine, trace, arguments.squad, seed)))
        if "latency" in chosen:
            latency.show(engine, trace, arguments.squad, arguments.timed, seed)
        engine.close()
    missed = list(replay_parts(replayed, arguments, trace, scores.TypicalScores(path))) if replayed else []
    print(f"MISSED: {'; '.join(missed)}" if missed else "No target was missed.")
    return int(bool(missed))


def replay_parts(
    parts: list[str], arguments: argparse.Namespace, trace: list[list[Part]], typical: scores.TypicalScores
) -> Iterator[str]:
    """Yields the targets that are missed."""
    prepare_environment()
    from transformers import AutoTokenizer

    from tests import tiny_models

    with tempfile.TemporaryDirectory() as folder:
        replay = Replay(tiny_models.build("llama", folder, arguments.model), typical)
        template, seed = Template(AutoTokenizer.from_pretrained(folder)), arguments.seed
        if "conversations" in parts:
            yield from conversations(replay, template, seed)
        if "agents" in parts:
            yield from agents(replay, template, seed)
        if "retrieval" in parts:
            yield from retrieval(replay, template, trace, arguments.pools, seed)


if __name__ == "__main__":
    sys.exit(main())
