"""What chats and agents compute, in a real chat template. `benchmarks.trace` replays them at length."""

import numpy as np
import pytest

from benchmarks.trace import workloads
from benchmarks.trace.prompts import Template
from benchmarks.trace.replay import Replay
from tests.spans.helpers import environment


def few_peaks(plan):
    draws = np.random.default_rng(plan.stage.key[0]).random(plan.stage.end)
    return np.float32(0.8) * (draws < (2 if plan.repairs else 12) / len(draws))


@pytest.fixture(scope="module")
def template(tiny):
    from transformers import AutoTokenizer

    return Template(AutoTokenizer.from_pretrained(tiny("llama", chat=True)))


def computed(tiny, mode, sent):
    with environment():
        return Replay(tiny("llama", chat=True), few_peaks).computed(mode, sent, 100_000)


def test_follow_ups_cost_no_more_as_the_history_grows(tiny, template):
    sent = workloads.conversations(template, 0)
    stock, ours = (computed(tiny, mode, sent)[-workloads.USERS :] for mode in ("stock", "marked"))
    assert sum(stock) < sum(ours) < 3 * sum(stock)


@pytest.mark.parametrize(("name", "gains"), [("prunes once", False), ("prunes each turn", True)])
def test_with_discovery_an_agent_that_prunes_keeps_its_prefix_hits(tiny, template, name, gains):
    sent = workloads.agents(template, name, 0)[:16]
    stock, ours = (sum(computed(tiny, mode, sent)) for mode in ("stock", "discovered"))
    assert 0 < ours < 0.9 * stock if gains else ours == stock
