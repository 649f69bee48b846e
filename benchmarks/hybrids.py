"""What can be measured of hybrid models without a trained one, with Granite's dense model in its place.

python -m benchmarks.hybrids recall
python -m benchmarks.hybrids blocks --text FILE

`recall` runs the start's check under the default policy, and with nothing repaired. `blocks` counts tokens
and memory on a model with Qwen3-Next's states and KV, for documents made from FILE, in SQuAD's format.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_patches.bench.data import Example
from vllm_patches.bench.engine import Engine
from vllm_patches.spans.planning import repair
from vllm_patches.spans.planning.policies import NoGaps, QueryAware
from vllm_patches.spans.prompt.builder import Prompt

GRANITE = "ibm-granite/granite-4.0-350m"
DOCUMENTS, LENGTH, QUESTIONS, MOST_COMPUTED = 8, 2000, 5, 0.25
# Qwen3-Next has 12 times these layers, in the sizes of its config class. Only what is not cached is smaller.
_REPEATS = 12
_SMALLER = {"num_hidden_layers": 4, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 64}
_OPTIONS = {"max_model_len": 20_000, "kv_cache_memory_bytes": 4 << 30}


def passes_only_with_repair() -> bool:
    from vllm_patches.spans.models.recurrent import recall

    engine, passed = Engine(GRANITE, **_OPTIONS), []
    for name, policy in (("The default policy", QueryAware()), ("Nothing repaired", NoGaps())):
        started, result = time.monotonic(), recall.check(engine.scheduler.span_cache, policy)
        print(f"{name}: {result} ({time.monotonic() - started:.0f} s)", flush=True)
        passed.append(result.has_passed)
    engine.close()
    return passed == [True, False]


def examples(file: Path, tokenizer: Any, seed: int) -> Iterator[Example]:
    """Each has the same documents in another order."""
    paragraphs = (one for article in json.loads(file.read_text())["data"] for one in article["paragraphs"])
    documents, questions, rng = [], [], random.Random(seed)
    for _ in range(DOCUMENTS):
        tokens: list[int] = []
        while len(tokens) < LENGTH:
            paragraph = next(paragraphs)
            tokens += tokenizer.encode(paragraph["context"] + "\n", add_special_tokens=False)
            questions += [one["question"] for one in paragraph["qas"] if len(tokens) <= LENGTH]
        documents.append(tokenizer.decode(tokens[:LENGTH]))
    for number, question in enumerate(rng.sample(questions, 1 + QUESTIONS)):
        first, *others = documents[number:] + documents[:number]
        yield Example(question, (first, *rng.sample(others, len(others))))


def scored_by_granite(file: Path, seed: int) -> list[tuple[Prompt, Any]]:
    engine, scores = Engine(GRANITE, **_OPTIONS), []

    def record(probe: repair.Probe, found: Any, *_: object) -> object:
        scores.append(found.copy())
        return repair.heads(probe.stretches)

    engine.scheduler.span_cache.planner.probes.choose_gaps = record
    prompts = list(map(engine.prompt, examples(file, engine.llm.get_tokenizer(), seed)))
    for prompt in prompts:
        engine.run([prompt])
    engine.close()
    return list(zip(prompts, scores, strict=True))


def shaped_like_qwen3_next(folder: str) -> Engine:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    tokenizer.save_pretrained(folder)
    options = _SMALLER | {"vocab_size": len(tokenizer), "architectures": ["Qwen3NextForCausalLM"]}
    options |= {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 64}
    transformers.AutoConfig.for_model("qwen3_next", **options).save_pretrained(folder)
    os.environ["VLLM_V1_SPANS_RECURRENT"] = "force"
    types = {"dtype": "bfloat16", "mamba_ssm_cache_dtype": "bfloat16"}
    return Engine(folder, load_format="dummy", **types, **_OPTIONS)


def computes_little(file: Path, seed: int) -> bool:
    from tests.spans.helpers import passes

    scored = scored_by_granite(file, seed)
    with tempfile.TemporaryDirectory() as folder:
        engine = shaped_like_qwen3_next(folder)
    cache, counts = engine.scheduler.span_cache, {"stock": [], "spans": []}
    for prompt, scores in scored:
        cache.planner.probes.choose_gaps = lambda probe, *_, scores=scores: repair.choose_gaps(probe, scores)
        for name, one in (("stock", Prompt(prompt.token_ids, {})), ("spans", prompt)):
            with passes(engine.llm) as seen:
                engine.run([one])
            counts[name].append(sum(map(len, seen)))
    pool, groups = cache.admission.pool, engine.scheduler.kv_cache_config.kv_cache_groups
    (document,) = cache.admission.documents([[0] * LENGTH], b"")
    mib = _REPEATS * _OPTIONS["kv_cache_memory_bytes"] / engine.scheduler.kv_cache_config.num_blocks / 2**20
    state = len(pool.block_sizes.recurrent) * mib
    print(f"Blocks of {pool.block_size} tokens take {mib:.1f} MiB, in {len(groups)} groups.")
    print(f"A stored span of {LENGTH} tokens takes {len(document.hashes) * mib:.0f} MiB.")
    as_prefix = -(-LENGTH // pool.block_size) * mib
    print(f"As a prefix on stock it takes {as_prefix:.0f} MiB, and {state:.0f} MiB for a state.")
    for name, (cold, *warm) in counts.items():
        print(f"{name}: {cold} tokens cold, and warm {warm}, {statistics.mean(warm):.0f} on average")
    engine.close()
    return sum(counts["spans"][1:]) <= MOST_COMPUTED * sum(counts["stock"][1:])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["recall", "blocks"])
    parser.add_argument("--text", type=Path)
    parser.add_argument("--seed", type=int, default=100)
    arguments = parser.parse_args()
    if arguments.part == "blocks" and not arguments.text:
        parser.error("blocks needs --text")
    is_met = computes_little(arguments.text, arguments.seed) if arguments.text else passes_only_with_repair()
    print("The target is met." if is_met else "The target is MISSED.")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
