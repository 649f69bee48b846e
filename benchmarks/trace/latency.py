"""Time to first token for a part of a trace, on a real model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.trace.prompts import Part, Template
from benchmarks.trace.real_text import RealText
from benchmarks.trace.scores import as_prompt
from vllm_patches.bench.engine import Engine


def show(engine: Engine, trace: Sequence[Sequence[Part]], squad: Path, count: int, seed: int) -> None:
    """The last `count` requests, one at a time. The cache starts with what earlier ones would have left."""
    template = Template(engine.llm.get_tokenizer())
    text, earlier, timed = RealText(squad, template, seed), trace[:-count], trace[-count:]
    prompts = [as_prompt(text.request(parts)) for parts in timed]
    seen = {part for parts in earlier for part in parts}
    known = [part for part in dict.fromkeys(one for parts in timed for one in parts) if part in seen]
    systems = dict.fromkeys(
        tuple(one for one in parts if one.kind == "system" and one in seen) for parts in timed
    )
    print(f"The trace's last {count} requests: seconds to the first token")
    for name in ("stock", "marked"):
        with engine.mode(None if name == "stock" else 0):
            engine.forget()
            for system in systems:
                engine.run([as_prompt(template.of_trace([*system, Part("history", 0, 8)], text.text))])
            for part in (one for one in known if one.kind in ("passage", "web") and name != "stock"):
                engine.run([as_prompt(template.of_trace([part, Part("history", 0, 8)], text.text))], 0)
            median, worst = np.percentile([engine.run([prompt])[1] for prompt in prompts], [50, 99])
        print(f"  {name:8} median {median:.2f}, 99th percentile {worst:.2f}", flush=True)
