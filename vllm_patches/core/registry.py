"""The patches of this process: which are on, and when each gets its next chance to apply."""

import logging
import sys
from dataclasses import dataclass
from types import ModuleType

import wrapt

from vllm_patches.core import guards, housekeeping, settings
from vllm_patches.core.application import Application
from vllm_patches.core.log import logger
from vllm_patches.core.patch import Patch, Status

BROKEN = ("unsupported", "failed")


@dataclass
class _Entry:
    patch: Patch
    application: Application | None = None
    why_off: str = "apply_all() has not run"
    asked_for: bool = False
    values: tuple[str, ...] = ()
    logged: str = ""

    def status(self) -> Status:
        if self.application:
            return self.application.status()
        return Status(self.patch.name, "disabled", self.why_off)

    def turn_off(self, why: str) -> None:
        if self.application:
            self.application.revert()
        self.application, self.why_off, self.logged = None, why, ""


class Registry:
    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._housekeeping: list[Application] = []
        self._housekeeping_for: object = None
        self._hooked: set[str] = set()
        self._warned: set[str] = set()
        self._armed = False

    @property
    def patches(self) -> list[Patch]:
        return [entry.patch for entry in self._entries.values()]

    def register(self, patch: Patch) -> None:
        if not isinstance(patch, Patch):
            raise TypeError(f"register() takes a Patch, not {patch!r}")
        if patch.toggle in (setting.name for setting in settings.GLOBAL):
            raise ValueError(f"patch name {patch.name!r} is reserved: {patch.toggle} has another meaning")
        if self._entries.setdefault(patch.name, _Entry(patch)).patch != patch:
            raise ValueError(f"another patch is already registered as {patch.name!r}")
        if self._armed:
            self.apply_all()

    def apply_all(self) -> list[Status]:
        # Read everything first, so that a malformed value changes nothing.
        enabled, strict, _ = (setting.read() for setting in settings.GLOBAL)
        wishes = [(entry, *_wish(entry.patch, enabled)) for entry in self._entries.values()]
        self._armed = True
        self._keep_house(strict)
        for entry, why_off, asked_for in wishes:
            values = tuple(setting.text() for setting in entry.patch.settings)
            if why_off or values != entry.values:
                entry.turn_off(why_off)
            entry.asked_for, entry.values = asked_for, values
            if not why_off and not entry.application:
                entry.application = Application(entry.patch)
        return self.status()

    def status(self) -> list[Status]:
        self._advance()
        return [entry.status() for entry in self._entries.values()]

    def revert_all(self) -> None:
        self._armed = False
        for entry in reversed(self._entries.values()):
            entry.turn_off("revert_all() undid it; apply_all() arms it again")
        self._stop_keeping_house()

    def asked_for(self, name: str) -> bool:
        """Whether the user turned this patch on, as opposed to leaving it at its default."""
        return self._entries[name].asked_for

    def note(self, name: str, topic: str, text: str) -> None:
        """Let an applied patch say in its status what it has done. A later note on a topic replaces it."""
        if application := self._entries[name].application:
            application.notes[topic] = text

    def enforce_strict(self) -> None:
        broken = [record for record in self.status() if record.state in BROKEN]
        if broken and settings.STRICT.read():
            reasons = "; ".join(f"{record.name} is {record.state}: {record.reason}" for record in broken)
            raise RuntimeError(f"{settings.STRICT.name} is on, and {reasons}")

    def _keep_house(self, strict: bool) -> None:
        names = {setting.name for setting in settings.GLOBAL}
        for patch in self.patches:
            names.update((patch.toggle, *patch.aliases, *(setting.name for setting in patch.settings)))
        for message in set(settings.misspellings(names)) - self._warned:
            self._warned.add(message)
            logger.warning(message)
        if self._housekeeping_for != (names, strict):
            self._stop_keeping_house()
            self._housekeeping_for = (names, strict)
            self._housekeeping.append(Application(housekeeping.declare_variables(names)))
            if strict:
                self._housekeeping.append(Application(housekeeping.check_after_start(self.enforce_strict)))

    def _stop_keeping_house(self) -> None:
        self._housekeeping_for = None
        while self._housekeeping:
            self._housekeeping.pop().revert()

    def _advance(self, module: ModuleType | None = None) -> None:
        # Every hook advances every patch, which picks up modules that were half built when we were armed.
        just_imported = [module.__name__] if module else []
        self._hooked.difference_update(just_imported)
        entries = list(self._entries.values())
        for application in [*self._housekeeping, *(e.application for e in entries if e.application)]:
            application.advance(just_imported)
            for name in {target.module for target in application.waiting}:
                if name not in self._hooked and name not in sys.modules:
                    self._hooked.add(name)
                    wrapt.register_post_import_hook(self._advance, name)
        for entry in entries:
            _log_outcome(entry)


def _wish(patch: Patch, enabled: bool) -> tuple[str, bool]:
    """Why the patch is off (empty if it is on), and whether it was asked for by name."""
    if not enabled:
        return f"{settings.ENABLED.name} is off; unset it to use any patch", False
    for setting in patch.settings:
        setting.read()
    toggle = settings.read_toggle((patch.toggle, *patch.aliases))
    if toggle is not None:
        return "" if toggle else f"turned off; set {patch.toggle}=1 to use it", toggle
    if callable(patch.default):
        wanted = patch.default()
        switch = patch.settings[0].name if patch.settings else f"{patch.toggle}=1"
        return "" if wanted else f"off by default; set {switch} to use it", wanted
    return "" if patch.default else f"off by default; set {patch.toggle}=1 to use it", False


def _log_outcome(entry: _Entry) -> None:
    record = entry.status()
    if record.state in ("disabled", "pending", entry.logged):
        return
    entry.logged = record.state
    if record.state == "failed" or (record.state == "unsupported" and entry.asked_for):
        level = logging.WARNING
    else:
        level = logging.INFO if guards.module_exists("vllm") else logging.DEBUG
    logger.log(level, "%s: %s%s", record.name, record.state, record.reason and f" ({record.reason})")


registry = Registry()
