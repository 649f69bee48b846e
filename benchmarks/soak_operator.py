"""The soak's operator, who loads, pins, lists and removes the documents that its clients are asking about."""

import asyncio
import contextlib
import random
from collections import Counter
from pathlib import Path
from typing import Any

import aiohttp

from tests.spans.helpers import Case, doc, text
from tests.spans.offloading import span_files
from tests.spans.server import Server

DOCUMENTS = [doc(n, 20 + 4 * n) for n in range(24)]
SALTS, ADMIN_KEY = (None, "tenant"), "the-admins-key"
# More would leave the small pool room for hardly any request.
_MOST_PINS = 2


class Operator:
    """`faults` counts what was not as it should be. A document's words are its tokens, in digits."""

    def __init__(self, server: Server, http: aiohttp.ClientSession, folder: Path) -> None:
        self._folder, self.most_files = folder, 0
        self._server, self._http, self._random = server, http, random.Random(1)
        self._ids: dict[tuple[int, str | None], str] = {}
        self._pins: dict[str, None] = {}
        self.counts: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()

    async def learn_ids(self) -> None:
        for salt in SALTS:
            await self._store(list(range(len(DOCUMENTS))), salt, pin=False)
        await self.remove_all()

    async def act(self) -> None:
        rng = self._random
        action, salt = rng.choice(["load", "pin", "remove", "remove", "pin too many"]), rng.choice(SALTS)
        if action == "remove":
            await self._remove(rng.choice(list(self._ids.values())))
        elif action == "pin too many":
            await self._store(list(range(len(DOCUMENTS))), salt, pin=True, status=409)
        else:
            await self._store(rng.sample(range(len(DOCUMENTS)), rng.randint(1, 2)), salt, action == "pin")
        while len(self._pins) > _MOST_PINS:
            await rng.choice([self._remove, self._unpin])(next(iter(self._pins)))
        self._damage_a_file()
        pinned = {key: span for key, span in (await self._list()).items() if span["pinned"]}
        self._expect(pinned.keys() == self._pins.keys(), "the list has other pins than were made")
        self._expect(all("gpu" in span["place"] for span in pinned.values()), "a pinned document was evicted")

    async def check_the_catalogue(self) -> None:
        """On an engine at rest: a document is a whole hit just if it is listed and undamaged."""
        in_pool = sum("gpu" in span["place"] for span in (await self._list()).values())
        self._expect(self._server.metric("span_cache_stored_spans") == in_pool, "a gauge is wrong")
        self._expect(self._server.metric("span_cache_pinned_spans") == len(self._pins), "a gauge is wrong")
        for (number, salt), span_id in self._ids.items():
            is_listed = span_id in await self._list()
            damaged = self._server.metric("span_cache_damaged_files_total")
            too_short = self._server.metric("span_cache_fallbacks_total", reason="spans_too_short")
            is_hit = await self._num_cached_tokens(number, salt) == len(DOCUMENTS[number])
            if self._server.metric("span_cache_fallbacks_total", reason="spans_too_short") > too_short:
                # On a hybrid model, one that is no longer than the anchor is not looked up.
                self.counts["too_short"] += 1
                continue
            # Its files may push out those of the next document.
            await asyncio.sleep(0.1)
            is_hit |= is_listed and self._server.metric("span_cache_damaged_files_total") > damaged
            self._expect(is_listed == is_hit, "the list is not what requests find")

    async def remove_all(self) -> None:
        for span_id in self._ids.values():
            # A block that is on its way to RAM or to a file cannot be removed yet.
            for _ in range(100):
                if not (await self._remove(span_id)).get("left_in"):
                    break
                await asyncio.sleep(0.05)
        self._expect(not await self._list(), "a removed document is listed")

    async def _store(self, numbers: list[int], salt: str | None, pin: bool, status: int = 200) -> None:
        body = {"documents": [" ".join(map(str, DOCUMENTS[n])) for n in numbers], "cache_salt": salt}
        async with self._http.post("/v1/spans", json=body | {"pin": pin}) as response:
            self._expect(response.status == status, f"a call was answered with {response.status}")
            spans = (await response.json()).get("data", ())
        self.counts["refused_pins" if status != 200 else "pins" if pin else "loads"] += 1
        for number, span in zip(numbers, spans, strict=False):
            self._expect(self._ids.setdefault((number, salt), span["id"]) == span["id"], "an id changed")
            self._pins |= {span["id"]: None} if pin else {}

    async def _remove(self, span_id: str) -> dict[str, Any]:
        self._pins.pop(span_id, None)
        async with self._http.delete(f"/v1/spans/{span_id}") as response:
            self._expect(response.status in (200, 404), f"a removal was answered with {response.status}")
            answer = await response.json()
        self.counts["removals_in_use" if answer.get("in_use") else "removals"] += response.status == 200
        return answer

    async def _unpin(self, span_id: str) -> None:
        del self._pins[span_id]
        async with self._http.delete(f"/v1/spans/{span_id}/pin", raise_for_status=True):
            self.counts["unpins"] += 1

    def _damage_a_file(self) -> None:
        """The folder is read twice, since one look can see both a file and the one that took its room."""
        found = sorted(set(span_files(self._folder)) & set(span_files(self._folder)))
        self.most_files = max(self.most_files, len(found))
        if found:
            with contextlib.suppress(FileNotFoundError), self._random.choice(found).open("r+b") as file:
                file.write(bytes(4096))

    async def _list(self) -> dict[str, dict[str, Any]]:
        found = {}
        for salt in SALTS:
            async with self._http.get("/v1/spans", params={"cache_salt": salt or ""}) as response:
                found |= {span["id"]: span for span in (await response.json())["data"]}
        return found

    async def _num_cached_tokens(self, number: int, salt: str | None) -> int:
        case = Case.of(text(self._random.random(), 5), DOCUMENTS[number], text(0, 3))
        body = {"prompt": case.tokens, "max_tokens": 1, "cache_salt": salt}
        body["vllm_xargs"] = case.markers | {"gap_length": 0}
        async with self._http.post("/v1/completions", json=body, raise_for_status=True) as response:
            return ((await response.json())["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)

    def _expect(self, holds: bool, fault: str) -> None:
        if not holds:
            self.faults[fault] += 1
