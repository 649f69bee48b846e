"""Traffic on vLLM's real scheduler, with no model: what it computes, hits and preempts."""

import dataclasses
import itertools
import random
from collections import Counter, OrderedDict

import torch
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT

from tests.spans.helpers import Case, doc, text
from tests.spans.passes import first_turn, next_turn
from tests.spans.simulation import BLOCK, attach, make_request, make_scheduler
from vllm_patches.spans import messages
from vllm_patches.spans.planning.policies import QueryAware, SpanAware

POLICIES = {"stock": None, "gap 32": SpanAware(32), "default": QueryAware()}
# About as long as a chat template's opening and the anchor's paragraph.
ANCHOR = text("anchor", 148)
SYSTEM, ANSWER = text("system", 23), [6] * 20


class Traffic:
    def __init__(self, configs, policy, blocks, anchor=ANCHOR):
        limits = {"max_num_seqs": 256, "max_num_batched_tokens": 8192}
        self.scheduler = make_scheduler(*configs, blocks + 1, spans=False, **limits)
        self._has_spans = POLICIES[policy] is not None
        if self._has_spans:
            attach(self.scheduler, POLICIES[policy], anchor)
        self.counts, self._names = Counter(), itertools.count()
        self._scores = torch.Generator().manual_seed(0)

    def send(self, cases, clients=1, max_tokens=None):
        """Each client sends the next case when its last has ended. Returns what was counted meanwhile."""
        self.counts, waiting, sent = Counter(), list(reversed(cases)), []
        while waiting or self.scheduler.has_unfinished_requests():
            while waiting and self.scheduler.get_num_unfinished_requests() < clients:
                case = waiting.pop()
                length = max_tokens() if max_tokens else len(ANSWER)
                markers = case.markers if case.spans and self._has_spans else None
                sent.append((case, make_request(str(next(self._names)), case.tokens, markers, length)))
                self.scheduler.add_request(sent[-1][1])
            self._step()
        for case, request in sent:
            self.counts["preempted with spans" if case.spans else "preempted plain"] += (
                request.num_preemptions
            )
        return self.counts

    def _step(self):
        scheduler = self.scheduler
        output = scheduler.schedule()
        self.counts["computed"] += output.total_num_scheduled_tokens
        names = list(output.num_scheduled_tokens)
        tokens = [[] if scheduler.requests[name].is_prefill_chunk else ANSWER[:1] for name in names]
        result = dataclasses.replace(
            EMPTY_MODEL_RUNNER_OUTPUT, req_ids=names, sampled_token_ids=tokens, prompt_logprobs_dict={}
        )
        if hasattr(result, "req_id_to_index"):
            result.req_id_to_index = {name: index for index, name in enumerate(names)}
        for name, step in getattr(output, "span_steps", {}).items():
            if step.question:
                # Peaks that lead to about as much repair as a real question does.
                draws = torch.rand(step.question.end, generator=self._scores)
                num_peaks = 3 if scheduler.span_cache.states[name].plan.repairs else 24
                scores = 0.5 * (draws < min(num_peaks / len(draws), 0.02))
                result.prompt_logprobs_dict[messages.SCORES_PREFIX + name] = messages.ProbeScores(scores)
        for outputs in scheduler.update_from_output(output, result).values():
            for one in outputs.outputs:
                self.counts.update(messages.take_counts(one))


def follow_ups(configs, policy, pool_factor, users=10, turns=5):
    """Tokens computed after the first turn. Users take turns, each talking about their own 8 documents."""
    traffic = Traffic(configs, policy, round(pool_factor * users * 8 * 400 / BLOCK))
    talks = [
        first_turn(SYSTEM, *(doc((user, n), 400) for n in range(8)), text(user, 29)) for user in range(users)
    ]
    traffic.send(talks)
    computed = 0
    for turn in range(1, turns):
        talks = [next_turn(talk, ANSWER, text((user, turn), 25)) for user, talk in enumerate(talks)]
        computed += traffic.send(talks)["computed"]
    return computed


def draw(seed, corpus, zipf, count):
    """For each request, the numbers of 8 different documents. With `zipf` 0 all are equally likely."""
    generator, weights = random.Random(seed), [rank**-zipf for rank in range(1, corpus + 1)]
    requests = []
    for _ in range(count):
        chosen = {}
        while len(chosen) < 8:
            chosen[generator.choices(range(corpus), weights)[0]] = None
        requests.append(list(chosen))
    return requests


def retrieval(requests):
    documents = {number: doc(number, 400) for number in set().union(*requests)}
    return [
        Case.of(SYSTEM, *map(documents.get, numbers), text((index, "question"), 29))
        for index, numbers in enumerate(requests)
    ]


def hit_rate(configs, policy, requests, room, warm_up):
    """The share of documents that were stored already, and the tokens computed. `room` is in documents."""
    traffic, cases = Traffic(configs, policy, room * blocks_of_source(400)), retrieval(requests)
    traffic.send(cases[:warm_up])
    counts = traffic.send(cases[warm_up:])
    return 1 - counts["misses"] / (8 * len(cases[warm_up:])), counts["computed"]


def blocks_of_source(length):
    return -(-(len(ANCHOR) % BLOCK + length) // BLOCK)


def hit_rate_of_spans_alone(requests, room, warm_up):
    """If the pool held nothing but whole documents, and dropped the least recently used."""
    stored, hits = OrderedDict(), 0
    for index, numbers in enumerate(requests):
        hits += (index >= warm_up) * sum(number in stored for number in numbers)
        for number in numbers:
            stored[number] = None
            stored.move_to_end(number)
        while len(stored) > room:
            stored.popitem(last=False)
    return hits / (8 * len(requests[warm_up:]))


def preemptions(configs, policy, seed, count, blocks=3120):
    """Of plain requests, which are half of the traffic of 32 clients. Answers have 10 to 100 tokens."""
    generator, cases = random.Random(seed), retrieval(draw(seed, 200, 0, count))
    cases[::2] = [Case.of(text((seed, n), generator.randrange(200, 2000))) for n in range(len(cases[::2]))]
    lengths = iter([generator.randint(10, 100) for _ in cases])
    return Traffic(configs, policy, blocks).send(cases, 32, lengths.__next__)["preempted plain"]


def cold_cost(configs, policy, spans, length, anchor_length):
    """What one request computes from an empty cache, less one anchor, as a multiple of its prompt."""
    case = Case.of(SYSTEM, *(doc(n, length) for n in range(spans)), text("question", 29))
    traffic = Traffic(configs, policy, 4000, text("anchor", anchor_length))
    counts = traffic.send([case], max_tokens=lambda: 1)
    return (counts["computed"] - anchor_length * bool(counts["stored_tokens"])) / len(case.tokens)
