"""What `doctor` found, as a table and as JSON."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Literal

from vllm_patches.cli.table import table

# "unknown" means that the server gave no evidence either way. Like "fail", it makes the exit status 1.
State = Literal["pass", "fail", "unknown", "skip", "note"]

REPORT_A_BUG = "Report this output and the server's log to vllm-patches. Until then, do not mark spans."
_WIDTH = 110
# Room for the longest state and name, so that every run's table looks alike.
_WIDTHS = (7, 16)


@dataclass(frozen=True)
class Check:
    name: str
    state: State
    detail: str
    remedy: str = ""
    figures: dict[str, float] = field(default_factory=dict)
    # The data-parallel rank, if the server has several.
    rank: int | None = None


@dataclass
class Report:
    vllm_patches: str
    url: str
    vllm: str | None = None
    model: str | None = None
    max_model_len: int | None = None
    kv_cache_dtype: str | None = None
    settings: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not any(check.state in ("fail", "unknown") for check in self.checks)

    def as_json(self) -> str:
        return json.dumps({"ok": self.ok, **dataclasses.asdict(self)})

    def as_table(self) -> str:
        lines = [f"Client: vllm-patches {self.vllm_patches}", f"Server: {self.url}"]
        if self.model is not None:
            lines[-1] += f", vLLM {self.vllm or 'of unknown version'}"
            cache = f", kv_cache_dtype {self.kv_cache_dtype}" if self.kv_cache_dtype else ""
            lines.append(f"Model:  {self.model}, max_model_len {self.max_model_len}{cache}")
        if self.settings:
            lines.append(table([("Given:", ", ".join(self.settings))], _WIDTH))
        for index, check in enumerate(self.checks):
            if index == 0 or check.rank != self.checks[index - 1].rank:
                lines += [""] if check.rank is None else ["", f"Data-parallel rank {check.rank}"]
            lines.append(table(_rows(check), _WIDTH, _WIDTHS))
        return "\n".join([*lines, "", self._verdict()])

    def _verdict(self) -> str:
        if self.ok:
            return "Spans work on this server."
        if any(check.state == "fail" and check.name != "server" for check in self.checks):
            return "Spans do not work as they should on this server."
        return "Whether spans work on this server could not be checked."


def _rows(check: Check) -> list[tuple[str, str, str]]:
    state = check.state.upper() if check.state in ("fail", "unknown") else check.state
    remedy = [("", "", f"What to do: {check.remedy}")] if check.remedy else []
    return [(state, check.name, check.detail), *remedy]
