"""vLLM's real scheduler with no model. A slot holds a position and a signature of all it depends on."""

import copy
import dataclasses
import functools
from collections import Counter, deque

import numpy as np
import torch
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, KVConnectorOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from tests.spans.passes import TURNS, default_passes
from tests.spans.runner import Runner
from vllm_patches.spans import messages
from vllm_patches.spans.hooks import selection
from vllm_patches.spans.hooks.engine.adapters import block_sizes_of
from vllm_patches.spans.hooks.engine.start import attach as attach_span_cache
from vllm_patches.spans.kv.moves import moves
from vllm_patches.spans.planning.policies import QueryAware

BLOCK = 16
ANCHOR = [1, 3, 4, 5, 6] * 4
# Where fewer tokens than this would be spliced, a span is computed in place.
SHORTEST = 16


def make_scheduler(config, kv_cache_config, blocks, connector=False, spans=True, **options):
    config = copy.copy(config)
    config.scheduler_config = copy.copy(config.scheduler_config)
    vars(config.scheduler_config).update(options, max_num_scheduled_tokens=None, max_num_active_seqs=None)
    config.cache_config = copy.copy(config.cache_config)
    config.cache_config.num_gpu_blocks = blocks
    if connector:
        config.scheduler_config.disable_hybrid_kv_cache_manager = True
        config.kv_transfer_config = KVTransferConfig(
            kv_connector="Loader",
            kv_connector_module_path=__name__,
            kv_role="kv_both",
            kv_load_failure_policy="recompute",
        )
    cls = AsyncScheduler if options.get("async_scheduling") else Scheduler
    pool = dataclasses.replace(kv_cache_config, num_blocks=blocks)
    scheduler = cls(config, pool, StructuredOutputManager(config), BLOCK)
    if spans:
        attach(scheduler, QueryAware(), ANCHOR)
    return scheduler


def attach(scheduler, policy, anchor, max_context_tokens=None):
    """With the features that need no workers."""
    wanted = selection.wanted(scheduler)
    features = [one for one in wanted if one.name not in ("audit", "offloading", "sharing", "mla")]
    attach_span_cache(scheduler, policy, anchor, features, max_context_tokens).admission.stager.turns = TURNS


def make_request(name, tokens, extra_args, max_tokens=1, **options):
    init_none_hash(sha256)
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, extra_args=extra_args)
    return Request(
        name, tokens, params, None, block_hasher=get_request_block_hasher(BLOCK, sha256), **options
    )


class Loader(KVConnectorBase_V1):
    """Loads what a request's `load` attribute says: (up to where, holes, whether asynchronously).

    If the request has `fails_at`, the block with that position fails to load, once.
    """

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.loads, self.heard_of, self._matched_from = [], set(), {}

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        self.heard_of.add(request.request_id)
        end, _, is_async = request.load
        self._matched_from[request.request_id] = num_computed_tokens
        return (end - num_computed_tokens, is_async) if end > num_computed_tokens else (0, False)

    def get_computed_token_gaps(self, request):
        return request.load[1]

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        self.heard_of.add(request.request_id)
        if num_external_tokens:
            start = self._matched_from[request.request_id]
            self.loads.append((request, blocks.get_block_ids(), range(start, start + num_external_tokens)))

    def build_connector_meta(self, scheduler_output):
        self.heard_of.update(scheduler_output.num_scheduled_tokens, scheduler_output.preempted_req_ids)
        self.heard_of.update(new.req_id for new in scheduler_output.scheduled_new_reqs)
        return KVConnectorMetadata()

    def request_finished(self, request, block_ids):
        self.heard_of.add(request.request_id)
        return False, None

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = None


class Simulation:
    def __init__(self, scheduler):
        self.scheduler = scheduler
        managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        self.windows = [getattr(manager, "num_retained_tokens", 10**9) + 1 for manager in managers]
        self.slots, self.expected, self.salts = {}, {}, {}
        self.runner = Runner(block_sizes_of(scheduler), self._splice)
        self.rows = self.runner.rows
        self.in_flight, self.counts = deque(), Counter()

    def sign(self, token, salt, earlier):
        """`earlier(group, window)` gives the signatures that a layer of that group reads."""
        return hash(
            (token, salt, *(tuple(earlier(group, window)) for group, window in enumerate(self.windows)))
        )

    def extend(self, signatures, token, salt):
        signatures.append(
            self.sign(token, salt, lambda _, window: signatures[max(len(signatures) - window + 1, 0) :])
        )

    def expect(self, request, spans, gap):
        """What each of the request's slots must hold, from its spans alone. Without a gap it is probed."""
        tokens, salt = list(request.prompt_token_ids), request.cache_salt

        def attend(spans, passes, stage):
            return _scores(
                self._signatures(tokens, salt, spans, passes), stage.probe.question_start, stage.end
            )

        if spans and gap is None:
            stager = self.scheduler.span_cache.admission.stager
            spans, passes = default_passes(
                tokens,
                spans,
                attend,
                len(ANCHOR),
                1.0,
                TURNS if stager.can_revise else TURNS._replace(reply=()),
            )
        else:
            parts = [range(max(start + gap, 1), min(end, len(tokens) - 1)) for start, end in spans]
            spliced = {position for part in parts if len(part) >= SHORTEST for position in part}
            passes = [{p: token for p, token in enumerate(tokens) if p not in spliced}]
        signatures = self._signatures(tokens, salt, spans, passes)
        for _ in range(request.max_tokens):
            self.extend(signatures, signatures[-1] % 500, salt)
        self.expected[request.request_id], self.salts[request.request_id] = signatures, salt

    def _signatures(self, tokens, salt, spans, passes):
        signatures = [None] * len(tokens)
        for start, end in spans:
            source = []
            for token in ANCHOR + tokens[start:end]:
                self.extend(source, token, salt)
            signatures[start:end] = source[len(ANCHOR) :]
        for position, token in (one for computed in passes for one in sorted(computed.items())):
            earlier = signatures[:position]
            self.extend(earlier, token, salt)
            signatures[position] = earlier[-1]
        return signatures

    def schedule(self):
        scheduler = self.scheduler
        output = scheduler.schedule()
        self.in_flight.append((output, self._execute(output)))

    def deliver(self):
        for outputs in self.scheduler.update_from_output(*self.in_flight.popleft()).values():
            for output in outputs.outputs:
                self.counts.update(messages.take_counts(output))

    def _execute(self, output):
        config = self.scheduler.scheduler_config
        output = self.runner.execute(output)
        assert len(self.rows) <= config.max_num_seqs
        assert sum(output.num_scheduled_tokens.values()) == output.total_num_scheduled_tokens
        assert output.total_num_scheduled_tokens <= config.max_num_batched_tokens

        received, invalid = self._load()
        names = sorted(output.num_scheduled_tokens, key=lambda name: self.rows[name]["at"])
        sampled = [self._forward(name, output.num_scheduled_tokens[name], invalid) for name in names]
        result = dataclasses.replace(EMPTY_MODEL_RUNNER_OUTPUT, req_ids=names, sampled_token_ids=sampled)
        result.prompt_logprobs_dict = {}
        for name, step in getattr(output, "span_steps", {}).items():
            if step.question:
                start, end, *_ = step.question
                found = {p: self.slots[_slot(self._question_table(step), p)][2] for p in range(start, end)}
                scores = messages.ProbeScores(
                    torch.from_numpy(self._by_slot(name, _scores(found, start, end)))
                )
                result.prompt_logprobs_dict[messages.SCORES_PREFIX + name] = scores
        if hasattr(result, "req_id_to_index"):
            result.req_id_to_index = {name: index for index, name in enumerate(names)}
        result.kv_connector_output = (
            KVConnectorOutput(finished_recving=received, invalid_block_ids=invalid)
            if received or invalid
            else None
        )
        return result

    def _splice(self, steps):
        for batch in moves(steps, BLOCK):
            for group in range(batch.num_groups):
                columns = (batch.shifts, batch.sources(group), batch.targets(group))
                for shift, source, target in zip(*(column.tolist() for column in columns), strict=True):
                    assert target >= BLOCK, "spliced into the null block"
                    assert self.slots[source][0] == group
                    self.slots[target] = (group, self.slots[source][1] + shift, self.slots[source][2])

    def _load(self):
        received, invalid = set(), set()
        while self.scheduler.connector and self.scheduler.connector.loads:
            request, (table,), positions = self.scheduler.connector.loads.pop()
            _, holes, is_async = request.load
            if (fails_at := vars(request).pop("fails_at", None)) is not None:
                invalid.add(table[fails_at // BLOCK])
                request.load = (0, [], False)
            for position in positions:
                missing = any(start <= position < end for start, end in holes)
                missing |= table[position // BLOCK] in invalid
                signature = "hole" if missing else self.expected[request.request_id][position]
                self.slots[_slot(table, position)] = (0, position, signature)
            received |= {request.request_id} if is_async else set()
        return received, invalid

    def _question_table(self, step):
        return step.block_ids[0]

    def _by_slot(self, name, scores):
        return scores

    def _earlier(self, name, group, window):
        row = self.rows[name]
        for position in range(max(row["at"] - window + 1, 0), row["at"]):
            *place, signature = self.slots[_slot(row["tables"][group], position)]
            assert place == [group, position]
            yield signature

    def _forward(self, name, count, invalid):
        row = self.rows[name]
        salt = self.salts[row["owner"]]
        for _ in range(count):
            signature = self.sign(row["tokens"][row["at"]], salt, functools.partial(self._earlier, name))
            for group, table in enumerate(row["tables"]):
                self.slots[_slot(table, row["at"])] = (group, row["at"], signature)
            row["at"] += 1
        if row["at"] < len(row["tokens"]):
            return []
        if not invalid.isdisjoint(row["tables"][0]):
            # The scheduler has to throw this token away.
            return [499]
        assert signature == self.expected[name][row["at"] - 1], f"{name} read the wrong KV"
        row["tokens"].append(signature % 500)
        return row["tokens"][-1:]


def _scores(signatures, start, end):
    """Made-up attention from the tokens [start, end). It changes if any KV that they have read does.

    Some tokens attend to one earlier place, about as sharply as in a real model.
    """
    scores = np.zeros(end)
    for position in range(start, end):
        is_sharp, place, weight = np.random.default_rng(signatures[position] % 2**32).random(3)
        place = int(place * position)
        scores[place] = max(scores[place], 0.4 * weight * (is_sharp < min(0.5, position / 1000)))
    return scores


def _slot(table, position):
    return table[position // BLOCK] * BLOCK + position % BLOCK
