"""The checks in order, for each data-parallel rank."""

import dataclasses
import functools
from collections.abc import Iterator

from vllm_patches.cli import version
from vllm_patches.cli.connection import Connection
from vllm_patches.cli.doctor import answers, prompts
from vllm_patches.cli.doctor.accuracy import Accuracy
from vllm_patches.cli.doctor.chat import Chat
from vllm_patches.cli.doctor.report import Check, Report
from vllm_patches.cli.doctor.reuse import Reuse
from vllm_patches.cli.doctor.server import Server
from vllm_patches.problem import Problem


def examine(connection: Connection, is_quick: bool = False) -> Report:
    report = Report(version.installed(), connection.url)
    rank = None
    try:
        server = Server(connection)
        report.vllm, report.model = server.version, server.model_name
        report.max_model_len, report.kv_cache_dtype = server.max_model_len, server.metrics.kv_cache_dtype
        tokens = _tokens(server)
        ranks = server.count_ranks()
        for number in range(ranks):
            rank = server.rank = number if ranks > 1 else None
            for check in _checks(server, tokens, is_quick):
                report.checks.append(dataclasses.replace(check, rank=rank))
        report.settings = server.metrics.settings()
    except Problem as problem:
        report.checks.append(Check("server", "fail", problem.cause, problem.remedy, rank=rank))
    return report


def _tokens(server: Server) -> prompts.Tokens:
    if server.max_model_len < prompts.SHORTEST_MAX_MODEL_LEN:
        remedy = f"Start the server with a --max-model-len of {prompts.SHORTEST_MAX_MODEL_LEN} or more."
        raise Problem("`max_model_len` is too short for a prompt with two documents.", remedy)
    tokens = server.tokenize(prompts.TEXT, min(server.max_model_len - 1, prompts.MOST_TOKENS))
    return prompts.Tokens(tokens if tokens and len(tokens) > 1 else prompts.made_up_tokens())


def _checks(server: Server, tokens: prompts.Tokens, is_quick: bool) -> Iterator[Check]:
    reuse = Reuse(server, prompts.MovedDocuments(tokens, server.max_model_len))
    chat = Chat(server)
    accuracy = functools.cache(lambda: Accuracy(server, prompts.Probes(tokens, server.max_model_len)))
    reused = reuse.moved_documents_are_reused(
        lambda: accuracy().markers_change_answers(), chat.count_if_reused
    )
    yield reused
    if reused.state == "fail":
        # Where nothing is spliced, the comparisons below would pass and mean nothing.
        return
    yield reuse.gap_policy_leaves_something()
    yield chat.marked_parts_are_reused()
    if is_quick:
        return
    warm, cold = ([reply.answers[0] for reply in replies] for replies in (reuse.warm, reuse.cold))
    yield accuracy().warm_equals_cold(warm, cold)
    yield accuracy().full_gap_equals_unmarked()
    yield accuracy().splice_reads_the_right_kv()
    if not server.rank:
        # Every rank has the same model and policy.
        yield answers.stay_right(server)
    yield reuse.first_token()
