"""The patches of this process: which are on, and when each gets its next chance to apply."""

import sys
from collections.abc import Collection
from importlib.metadata import EntryPoint

from vllm_patches.core import arguments, discovery, housekeeping, imports, settings, spelling
from vllm_patches.core.application import Application
from vllm_patches.core.entry import BROKEN, Entry
from vllm_patches.core.install import forget_names_of
from vllm_patches.core.log import logger
from vllm_patches.core.patch import Patch, Status
from vllm_patches.core.reimports import Reimports


class Registry:
    def __init__(self) -> None:
        self._entries: dict[str, Entry] = {}
        self._housekeeping: list[Application] = []
        self._housekeeping_for: object = None
        self._hooked: set[str] = set()
        self._reimports = Reimports(self._on_reimport)
        self._warned: set[str] = set()
        self._unloaded: list[EntryPoint] | None = None
        self._armed = False

    @property
    def patches(self) -> list[Patch]:
        return [entry.patch for entry in self._entries.values() if entry.patch]

    def register(self, patch: Patch) -> None:
        self._add(patch)
        if self._armed:
            self.apply_all()

    def apply_all(self) -> list[Status]:
        self._load_entry_points()
        # Read everything first, so that a malformed value changes nothing.
        enabled, *_ = [setting.read() for setting in settings.GLOBAL]
        configurations = [(entry, entry.read_configuration(enabled)) for entry in self._entries.values()]
        self._armed = True
        self._keep_house(enabled)
        self.warn_of_unknown_variables(only_misspelt=True)
        if enabled and settings.plugin_is_shut_out() and "VLLM_PLUGINS" not in self._warned:
            self._warned.add("VLLM_PLUGINS")
            logger.warning(
                "VLLM_PLUGINS leaves out vllm_patches, so spawned engines may be unpatched; add it"
            )
        # All that goes, goes first: it may hold a target that another patch now wants.
        for entry, configuration in reversed(configurations):
            entry.stand_down_unless(configuration)
        for entry, _ in configurations:
            entry.arm()
        return self.status()

    def status(self) -> list[Status]:
        self._advance()
        return [entry.status() for entry in self._entries.values()]

    def revert_all(self) -> None:
        self._armed = False
        for entry in reversed(self._entries.values()):
            entry.turn_off("revert_all() undid it; apply_all() arms it again")
        self._stop_keeping_house()
        self._reimports.stop()

    def asked_for(self, name: str) -> bool:
        """Whether the user turned this patch on, as opposed to leaving it at its default."""
        return self._entries[name].configuration.asked_for

    def stops_strict_mode(self, record: Status) -> bool:
        return record.state in BROKEN and not self._entries[record.name].is_excused(record)

    def waiting_for(self, name: str) -> list[str]:
        """The modules that a patch has yet to change."""
        application = self._entries[name].application
        return list(dict.fromkeys(target.module for target in application.waiting)) if application else []

    def why_without(self, name: str, part: str) -> str:
        """Why a part of an applied patch is left out in this process. Empty if it is not."""
        application = self._entries[name].application
        return application.without.get(part, "") if application else ""

    def note(self, name: str, topic: str, text: str) -> None:
        """Let an applied patch say in its status what it has done. A later note on a topic replaces it."""
        if application := self._entries[name].application:
            application.notes[topic] = text

    def set_without_effect(self, name: str, record: Status | None) -> None:
        """Let a patch that is in place show in its status that it has no effect after all, or take it back.

        It then falls to the patch to stop vLLM in strict mode.
        """
        if application := self._entries[name].application:
            application.without_effect = record

    def warn_once(self, name: str, problem: str, consequence: str) -> None:
        self._entries[name].warn_once(problem, consequence)

    def enforce_strict(self) -> None:
        """Like `status`, this also logs what has gone wrong since the last look."""
        own = [entry.application.without_effect for entry in self._entries.values() if entry.application]
        broken = [record for record in self.status() if self.stops_strict_mode(record) and record not in own]
        if broken and settings.STRICT.read():
            reasons = "; ".join(f"{record.name} is {record.state}: {record.reason}" for record in broken)
            raise RuntimeError(f"{settings.STRICT.name} is on, and {reasons}")

    def warn_of_unknown_variables(self, *, only_misspelt: bool = False) -> None:
        """Until vLLM starts, a name that resembles none of ours may belong to a patch that comes later."""
        for name, meant in spelling.unknown_names(self._variables(), self.patches):
            if name not in self._warned and (meant or not only_misspelt) and not self._unloaded:
                self._warned.add(name)
                hint = f"did you mean {meant}?" if meant else "`vllm-patches status` lists the toggles"
                logger.warning("%s is not a setting and has no effect; %s", name, hint)

    def _add(self, patch: Patch) -> None:
        if not isinstance(patch, Patch):
            raise TypeError(f"register() takes a Patch, not {patch!r}")
        known = self._entries.get(patch.name)
        if known and known.patch:
            if known.patch != patch:
                raise ValueError(f"another patch is already registered as {patch.name!r}")
        elif patch.toggle in self._variables() and not known:
            raise ValueError(f"patch name {patch.name!r} is reserved: {patch.toggle} has another meaning")
        else:
            self._entries[patch.name] = Entry(patch.name, patch)

    def _load_entry_points(self) -> None:
        if self._unloaded is None:
            self._unloaded = discovery.find()
        # Picked one at a time, because a patch module may call `register` and so re-enter here.
        while point := next((p for p in self._unloaded if not discovery.half_built_module(p)), None):
            self._unloaded.remove(point)
            try:
                self._add(discovery.load(point))
            except (Exception, SystemExit) as error:
                name = discovery.name_of(point)
                while name in self._entries:
                    name += "_plugin"
                problem = f"loading {point.value} raised {type(error).__name__}: {error}"
                self._entries[name] = Entry(name, None, problem)
        for point in self._unloaded:
            self._hook(discovery.half_built_module(point) or "")

    def _variables(self) -> set[str]:
        names = {setting.name for setting in settings.GLOBAL}
        return names.union(*(entry.variables for entry in self._entries.values()))

    def _keep_house(self, enabled: bool) -> None:
        # vLLM would call a service's variables unknown too, and can be told to stop for that.
        names = self._variables() | spelling.service_variables(self.patches)
        if self._housekeeping_for != (names, enabled):
            self._stop_keeping_house()
            self._housekeeping_for = (names, enabled)
            self._housekeeping.append(Application(housekeeping.declare_variables(names)))
            if any(patch.arguments for patch in self.patches):
                stand_in = arguments.stand_in(self._unclaimed_arguments, self._warn_of_ignored_arguments)
                self._housekeeping.append(Application(stand_in))
            if enabled:
                self._housekeeping.append(Application(housekeeping.check_after_start(self.enforce_strict)))

    def _unclaimed_arguments(self) -> list[str]:
        return [name for entry in self._entries.values() for name in entry.unclaimed_arguments]

    def _warn_of_ignored_arguments(self, given: Collection[str]) -> None:
        for entry in self._entries.values():
            if names := [name for name in entry.unclaimed_arguments if name in given]:
                record = entry.status()
                entry.warn_once(
                    f"ignoring {', '.join(names)}", f"The patch is {record.state}: {record.reason}"
                )

    def _stop_keeping_house(self) -> None:
        self._housekeeping_for = None
        while self._housekeeping:
            self._housekeeping.pop().revert()

    def _hook(self, module: str) -> None:
        if module not in self._hooked and not imports.is_imported(module):
            self._hooked.add(module)
            imports.after_import(module, self._on_import)

    def _on_import(self, module: str) -> None:
        self._hooked.discard(module)
        if self._armed and self._unloaded:
            try:
                self.apply_all()
            except settings.SettingError as error:
                # Raising would break someone else's import. It is raised again when vLLM starts.
                logger.error("%s", error)
        # An import hook runs just before importlib marks the module as finished.
        self._advance(module if imports.is_half_built(module) else "")

    def _on_reimport(self, module: str) -> None:
        forget_names_of(sys.modules.get(module))
        for application in self._applications():
            application.wait_again_for(module)
        self._on_import(module)

    def _applications(self) -> list[Application]:
        return [*self._housekeeping, *(e.application for e in self._entries.values() if e.application)]

    def _advance(self, just_imported: str = "") -> None:
        entries = list(self._entries.values())
        for application in self._applications():
            application.advance(just_imported)
            self._reimports.watch(target.module for target in application.reached)
            for target in list(application.waiting):
                self._hook(target.module)
        for entry in entries:
            entry.log_outcome()


registry = Registry()
