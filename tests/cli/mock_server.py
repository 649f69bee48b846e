"""A small stand-in for `vllm serve` on loopback, with switches for each way that a server can differ or fail.

Its model adds up a random vector for each token and the one before it, and favours the latest. A span's first
tokens have not seen what came before, so splicing changes the answer a little, as it does in a real model.
"""

import contextlib
import functools
import json
import re
import threading
import time
import zlib
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

VOCABULARY = 64


class Refusal(Exception):
    """The HTTP status, and the message."""


@functools.cache
def _vector(seed):
    return np.random.default_rng(seed).normal(size=VOCABULARY)


def _tokenize(text):
    return [3 + zlib.crc32(word.encode()) % 5000 for word in text.split()]


@dataclass
class MockVllm:
    # How it was started.
    span_cache: bool = True
    max_model_len: int = 1024
    max_logprobs: int = 20
    gap_length: int = 32
    shortest_span: int = 0
    mamba_block_size: int | None = None
    ranks: int = 1
    api_key: str = ""
    usage_details: bool = False
    tokenizer: bool = True
    chat_template: bool = True
    metrics: str = "quiet"  # Or "busy", "off", "hidden" or "another replica's".
    rounding: float = 0.0
    seconds_per_token: float = 0.0
    chaotic_model: bool = False
    discovery: bool = False
    can_read: bool = True
    # What is wrong with it.
    fallback: str = ""
    faulty_rank: int | None = None
    fault: str = ""

    received: list = field(default_factory=list)
    _stored: set = field(default_factory=set)
    _counters: Counter = field(default_factory=Counter)
    _random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def __call__(self, path, headers, body):
        self.received.append((path, headers, body))
        try:
            if (
                self.api_key
                and path.startswith("/v1")
                and headers["Authorization"] != f"Bearer {self.api_key}"
            ):
                return 401, {"error": "Unauthorized"}
            if path == "/version":
                return 200, {"version": "0.35.0"}
            if path == "/v1/models":
                base = {"id": "base", "owned_by": "vllm", "parent": None, "max_model_len": self.max_model_len}
                return 200, {"data": [{"id": "adapter", "owned_by": "vllm", "parent": "base"}, base]}
            if path == "/metrics" and self.metrics != "hidden":
                return 200, self._metrics_page()
            if path == "/v1/completions":
                return 200, self._completions(body, self._rank(headers))
            if path in ("/v1/chat/completions", "/v1/responses"):
                return 200, self._chat(body, self._rank(headers))
            raise Refusal(404, "Not Found")
        except Refusal as refusal:
            return refusal.args[0], {"error": {"message": refusal.args[1]}}

    def _rank(self, headers):
        rank = int(headers.get("X-data-parallel-rank", len(self.received) % self.ranks))
        if rank >= self.ranks:
            raise Refusal(400, f"data_parallel_rank {rank} is out of range [0, {self.ranks}).")
        return rank

    def _metrics_page(self):
        if self.metrics == "off":
            return "process_open_fds 9.0\n"
        if self.metrics == "busy":
            self._counters.update(generated=7, reused=0 if self.fallback else 1000)
            self._counters["multimodal"] += len(self.received) % 9 == 0
        counters = Counter() if self.metrics == "another replica's" else self._counters
        lines = [f'vllm:generation_tokens_total{{engine="0"}} {counters["generated"]:e}']
        labels = f'cache_dtype="fp8",mamba_block_size="{self.mamba_block_size}",mamba_cache_dtype="auto"'
        lines.append(f"vllm:cache_config_info{{{labels}}} 1.0")
        if self.span_cache:
            lines.append(f'vllm:span_cache_reused_tokens_total{{engine="0"}} {counters["reused"]:.1f}')
            for reason in counters.keys() - {"generated", "reused"}:
                labels = f'engine="0",reason="{reason}"'
                lines.append(f"vllm:span_cache_fallbacks_total{{{labels}}} {counters[reason]:.1f}")
        return "\n".join(lines)

    def _completions(self, body, rank):
        prompts, marks = body["prompt"], body.get("vllm_xargs") or {}
        if isinstance(prompts, str):
            if not self.tokenizer:
                raise Refusal(400, "Tokenizer not available when `skip_tokenizer_init=True`")
            prompts = _tokenize(prompts)[: body["truncate_prompt_tokens"]]
        if (top := body.get("logprobs", 0)) > self.max_logprobs:
            message = f"Requested sample logprobs of {top}, which is greater than max allowed: "
            raise Refusal(400, f"{message}{self.max_logprobs}")
        starts = marks.get("span_starts", [])
        if self.span_cache and min(starts, default=0) < 0:
            raise Refusal(400, "span_starts has -1, outside the prompt's 1 tokens")
        spans = list(zip(starts, [*starts[1:], *marks.get("cross_span_starts", [])], strict=False))
        choices = []
        for index, prompt in enumerate(prompts if isinstance(prompts[0], list) else [prompts]):
            if self.discovery and not starts and marks.get("span_cache", True):
                spans = [(len(prompt) - 5, len(prompt) - 1)]
            logprobs, reused = self._generate(body, prompt, spans, rank)
            likeliest = {f"token_id:{token}": logprobs[token] for token in np.argsort(-logprobs)[: top or 1]}
            choices.append(
                {"index": index, "logprobs": {"top_logprobs": [likeliest]}, "prompt_token_ids": prompt}
            )
        details = {"cached_tokens": reused} if self.usage_details else None
        return {"choices": choices, "usage": {"prompt_tokens_details": details}}

    def _chat(self, body, rank):
        if not self.chat_template:
            raise Refusal(400, "you must provide a chat template")
        if "structured_outputs" in body:
            return {"choices": [{"message": {"content": self._read(body)}}]}
        # A long system prompt, which is a prefix hit from a salt's second chat on.
        prompt, spans, template = [1] * (self.max_model_len // 4), [], (rank, body["cache_salt"], "template")
        prefix_hit = len(prompt) * (template in self._stored)
        self._stored.add(template)
        for part in (body.get("messages") or body["input"])[0]["content"]:
            start = len(prompt)
            prompt += _tokenize(part["text"])
            if part["cache_span"] and self.fault != "ignores cache_span":
                spans.append((start, len(prompt)))
        details = {"cached_tokens": prefix_hit + self._generate(body, [*prompt, 2], spans, rank)[1]}
        if "input" in body:
            return {"usage": {"input_tokens_details": details}}
        return {"usage": {"prompt_tokens_details": details if self.usage_details else None}}

    def _read(self, body):
        """Finds the sentence that the grammar asks for."""
        parts = [part for message in body["messages"] for part in message["content"]]
        text = " ".join(part["text"] for part in parts)
        if len(_tokenize(text)) >= self.max_model_len:
            raise Refusal(400, f"This model's maximum context length is {self.max_model_len} tokens.")
        is_mixed_up = self.fault == "loses a question before the spans" and parts[-1].get("cache_span")
        found = re.search(body["structured_outputs"]["regex"], text)
        return found[0] if self.can_read and not is_mixed_up else found[0].replace(found[1], "1111")

    def _generate(self, body, prompt, spans, rank):
        """The first token's log-probabilities, and how many span tokens were reused."""
        if body["model"] != "base":
            raise Refusal(404, "doctor should ask the base model")
        if len(prompt) >= self.max_model_len:
            raise Refusal(400, f"This model's maximum context length is {self.max_model_len} tokens.")
        fault, fallback = (self.fault, self.fallback) if self.faulty_rank in (None, rank) else ("", "")
        gap = (body.get("vllm_xargs") or {}).get("gap_length")
        if spans and fault == "engine dies":
            raise Refusal(500, "EngineCore encountered an issue.")
        if gap is None and fault == "gap policy raises":
            fallback = "gap_policy"
        if gap is None and fault == "attention is spread":
            fallback = "attention_too_spread"
        if any(0 < end - start - (gap or 0) < self.shortest_span for start, end in spans):
            fallback = "spans_too_short"
        if spans and fallback:
            self._counters[fallback] += 1
        own, before = list(prompt), [0, *prompt[:-1]]
        reused, cut_off = 0, []
        for start, end in spans if self.span_cache and not fallback else ():
            first = start + (self.gap_length if gap is None else gap)
            first = min(first, end - 1) if fault == "gap falls short" else first
            source = (rank, body["cache_salt"], *prompt[start:end])
            warm = source in self._stored and fault != "stores nothing"
            self._stored.add(source)
            reused += warm * max(end - first, 0)
            cut_off += range(first, end)
            if first == start or (fault == "gap falls short" and first == end - 1):
                before[first : min(first + 16, end)] = [0] * (min(first + 16, end) - first)
            if fault == "wrong KV" or (warm and fault == "stored KV decays"):
                own[first:end] = [token + 1 for token in own[first:end]]
        self._counters.update(generated=1, reused=reused)
        if body.get("prompt") == [prompt]:
            # Only a prompt that is sent alone is timed.
            time.sleep(self.seconds_per_token * (len(prompt) - reused))
        latest = list(zip(own, before, strict=True))[:-13:-1]
        logits = sum(
            0.85**age * (_vector(one) + _vector(other + 9999)) for age, (one, other) in enumerate(latest)
        )
        if self.chaotic_model:
            logits = _vector(hash((*own, *before, *cut_off)) % 2**32)
        if fault == "ignores the prompt":
            logits = _vector(0)
        logits = logits + self.rounding * self._random.normal(size=VOCABULARY)
        logits *= np.nan if spans and fault == "not a number" else 1
        return logits - np.log(np.exp(logits).sum()), reused


@contextlib.contextmanager
def listen(answer):
    """Yields a server's URL. `answer(path, headers, body)` gives a status, a body and any headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body, *headers = answer(self.path, self.headers, json.loads(sent) if sent else None)
            if status is not None:
                self.send_response(status)
                for header in headers:
                    self.send_header(*header)
                self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        do_POST = do_DELETE = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
