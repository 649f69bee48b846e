"""One registered patch: what the environment wants of it, and where it stands."""

import logging
from dataclasses import dataclass

from vllm_patches.core import imports, settings
from vllm_patches.core.application import Application
from vllm_patches.core.log import logger
from vllm_patches.core.patch import Patch, Status, toggle_of

BROKEN = ("unsupported", "failed")


@dataclass(frozen=True)
class Wish:
    why_off: str = ""
    asked_for: bool = False
    values: tuple[str, ...] = ()
    problem: str = ""


@dataclass
class Entry:
    """`patch` is None for an entry point that did not load, and `load_problem` then says why."""

    name: str
    patch: Patch | None
    load_problem: str = ""
    wish: Wish = Wish("apply_all() has not run")
    application: Application | None = None
    logged: str = ""

    @property
    def toggles(self) -> tuple[str, ...]:
        return (toggle_of(self.name), *(self.patch.aliases if self.patch else ()))

    @property
    def variables(self) -> tuple[str, ...]:
        return (*self.toggles, *(setting.name for setting in (self.patch.settings if self.patch else ())))

    def read_wish(self, enabled: bool) -> Wish:
        """Changes nothing. A malformed setting raises; a patch whose own code raises has only failed."""
        if not enabled:
            return Wish(f"{settings.ENABLED.name} is off; unset it to use any patch")
        toggle = settings.read_toggle(self.toggles)
        try:
            wish = _wish(self.patch, toggle) if self.patch else Wish(problem=self.load_problem)
        except settings.SettingError:
            raise
        except Exception as error:
            wish = Wish(problem=f"reading its settings raised {type(error).__name__}: {error}")
        if toggle is False:
            return Wish(f"turned off; set {self.toggles[0]}=1 to use it")
        return Wish(asked_for=bool(toggle), problem=wish.problem) if wish.problem else wish

    def stand_down_unless(self, wish: Wish) -> None:
        """Keep the application only if it works and its settings are the same. A broken one is tried anew."""
        if wish.why_off or wish.problem != self.wish.problem or wish.values != self.wish.values:
            self.turn_off(wish.why_off)
        elif self.status().state in BROKEN:
            self.application = None
        self.wish = wish

    def arm(self) -> None:
        if self.patch and not (self.application or self.wish.why_off or self.wish.problem):
            self.application = Application(self.patch)

    def turn_off(self, why: str) -> None:
        if self.application:
            self.application.revert()
        self.application, self.wish, self.logged = None, Wish(why), ""

    def status(self) -> Status:
        if self.application:
            return self.application.status()
        if self.wish.problem:
            return Status(
                self.name, "failed", f"{self.wish.problem}; set {self.toggles[0]}=0 to go without it"
            )
        return Status(self.name, "disabled", self.wish.why_off)

    def log_outcome(self) -> None:
        record = self.status()
        if record.state in ("disabled", "pending", self.logged):
            return
        self.logged = record.state
        if record.state == "failed" or (record.state == "unsupported" and self.wish.asked_for):
            level = logging.WARNING
        else:
            level = logging.INFO if imports.module_exists("vllm") else logging.DEBUG
        logger.log(level, "%s: %s%s", record.name, record.state, record.reason and f" ({record.reason})")


def _wish(patch: Patch, toggle: bool | None) -> Wish:
    for setting in patch.settings:
        setting.read()
    values = tuple(setting.text() for setting in patch.settings)
    if toggle is not None:
        return Wish(asked_for=toggle, values=values)
    if not callable(patch.default):
        return (
            Wish(values=values) if patch.default else Wish(f"off by default; set {patch.toggle}=1 to use it")
        )
    if patch.default():
        return Wish(asked_for=True, values=values)
    switch = patch.settings[0].name if patch.settings else f"{patch.toggle}=1"
    return Wish(f"off by default; set {switch} to use it")
