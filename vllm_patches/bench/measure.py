"""The measurements: stock vLLM first, then each gap, on one engine."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from vllm_patches.bench import scores
from vllm_patches.bench.data import BenchError, Example
from vllm_patches.bench.engine import Engine
from vllm_patches.bench.scores import Estimate, estimate
from vllm_patches.spans.prompt.builder import Prompt

ANSWER_TOKENS = 24
Row = dict[str, Any]


@dataclass
class Answers:
    texts: list[str]
    first_tokens: list[Any]
    throughput: Estimate | None
    reused: Estimate | None


def compare(
    engine: Engine, examples: Sequence[Example], gaps: Sequence[int], timed: int, batch: int
) -> list[Row]:
    prompts = [engine.prompt(example) for example in examples]
    for example, prompt in zip(examples, prompts, strict=True):
        if len(prompt.token_ids) + ANSWER_TOKENS > engine.scheduler.max_model_len:
            raise BenchError(
                f"the prompt for {example.question!r} has {len(prompt.token_ids)} tokens, and "
                f"with its answer must fit in {engine.scheduler.max_model_len}"
            )
    # Kernels are compiled, and memory is touched, on first use.
    engine.run(prompts[:1], gaps[0])
    seconds = _times(engine, examples[:timed], gaps)
    stock = answer(engine, prompts, None, batch)
    rows = []
    for gap in (None, *gaps):
        found = stock if gap is None else answer(engine, prompts, gap, batch)
        pairs = [] if gap is None else list(zip(stock.first_tokens, found.first_tokens, strict=True))
        answered = zip(found.texts, examples, strict=True)
        rows.append(
            {
                "gap": gap,
                **{f"{kind}_seconds": estimate(seconds[gap, kind]) for kind in ("cold", "warm", "floor")},
                "warm_speed_up": estimate(seconds[None, "warm"], per=seconds[gap, "warm"]),
                "requests_per_second": found.throughput,
                "tokens_reused": found.reused,
                "first_token_kl": estimate([scores.kl(*pair) for pair in pairs]),
                "top_token_agreement": estimate([a.argmax() == b.argmax() for a, b in pairs]),
                "answer_f1": estimate(
                    [scores.f1(text, one.answers) for text, one in answered if one.answers]
                ),
                "answers": found.texts,
            }
        )
    return rows


def answer(
    engine: Engine, prompts: Sequence[Prompt], gap: int | None, batch: int, tokens: int = ANSWER_TOKENS
) -> Answers:
    """All the questions from an empty cache, `batch` at a time."""
    first_tokens: list[Any] = []
    outputs, sizes, seconds = [], [], []
    with engine.mode(gap), tqdm(total=len(prompts), desc=f"answers, {name(gap)}") as progress:
        engine.forget()
        for start in range(0, len(prompts), batch):
            some = prompts[start : start + batch]
            found, took = engine.run(some, gap, max_tokens=tokens)
            outputs += found
            sizes.append(len(some))
            seconds.append(took)
            # Apart, because a whole distribution takes long to return. These are prefix hits by now.
            first_tokens += map(_distribution, engine.run(some, gap, logprobs=-1, detokenize=False)[0])
            progress.update(len(some))
    reused = estimate([one.num_cached_tokens for one in outputs], per=[len(one.token_ids) for one in prompts])
    return Answers(
        [one.outputs[0].text for one in outputs], first_tokens, estimate(sizes, per=seconds), reused
    )


def name(gap: int | None) -> str:
    return "stock" if gap is None else f"gap {gap}"


def _times(engine: Engine, examples: Sequence[Example], gaps: Sequence[int]) -> dict[Any, list[float]]:
    """Cold is an empty cache. Warm is the same documents again, behind other text."""
    seconds = defaultdict(list)
    for example in tqdm(examples, desc="time to first token"):
        first, again = engine.prompt(example, preamble="Read this.\n"), engine.prompt(example)
        new_tokens = {}
        for gap in (*gaps, None):
            with engine.mode(gap):
                engine.forget()
                seconds[gap, "cold"].append(engine.run([first], gap)[1])
                (output,), took = engine.run([again], gap)
                seconds[gap, "warm"].append(took)
                new_tokens[gap] = len(again.token_ids) - output.num_cached_tokens
        with engine.stock():
            for gap in gaps:
                seconds[gap, "floor"].append(engine.floor(again, new_tokens[gap]))
    return seconds


def _distribution(output: Any) -> Any:
    logprobs = output.outputs[0].logprobs[0]
    result = np.full(max(logprobs) + 1, -np.inf, np.float32)
    result[list(logprobs)] = [entry.logprob for entry in logprobs.values()]
    return result
