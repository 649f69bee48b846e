"""One registered patch: what the environment wants of it, and where it stands."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from vllm_patches.core import imports, settings
from vllm_patches.core.application import Application
from vllm_patches.core.log import logger
from vllm_patches.core.patch import Patch, Status, toggle_of

BROKEN = ("unsupported", "failed")


@dataclass(frozen=True)
class Configuration:
    """What the environment asks of a patch.

    why_off: empty if the patch is on.
    asked_for: the user turned it on, as opposed to leaving it at its default.
    values: the text of its settings, to notice when one changes.
    problem: why its settings could not be read.
    ignored: settings that are given although it is off by default, and so have no effect.
    """

    why_off: str = ""
    asked_for: bool = False
    values: tuple[str, ...] = ()
    problem: str = ""
    ignored: tuple[str, ...] = ()


@dataclass
class Entry:
    """`patch` is None for an entry point that did not load, and `load_problem` then says why."""

    name: str
    patch: Patch | None
    load_problem: str = ""
    configuration: Configuration = Configuration("apply_all() has not run")
    application: Application | None = None
    logged: str = ""
    warned_of: set[str] = field(default_factory=set)

    @property
    def toggles(self) -> tuple[str, ...]:
        return (toggle_of(self.name), *(self.patch.aliases if self.patch else ()))

    @property
    def variables(self) -> tuple[str, ...]:
        return (*self.toggles, *(setting.name for setting in (self.patch.settings if self.patch else ())))

    @property
    def unclaimed_arguments(self) -> Sequence[str]:
        application = self.application
        is_applied = application and application.is_changing_vllm and "arguments" not in application.without
        return self.patch.arguments if self.patch and not is_applied else ()

    def read_configuration(self, enabled: bool) -> Configuration:
        """Changes nothing. A malformed setting raises; a patch whose own code raises has only failed."""
        if not enabled:
            return Configuration(f"{settings.ENABLED.name} is off; unset it to use any patch")
        toggle = settings.read_toggle(self.toggles)
        try:
            configuration = (
                _configuration_of(self.patch, toggle)
                if self.patch
                else Configuration(problem=self.load_problem)
            )
        except settings.SettingError:
            raise
        except Exception as error:
            configuration = Configuration(
                problem=f"reading its settings raised {type(error).__name__}: {error}"
            )
        if toggle is False:
            return Configuration(f"turned off; set {self.toggles[0]}=1 to use it")
        return (
            Configuration(asked_for=bool(toggle), problem=configuration.problem)
            if configuration.problem
            else configuration
        )

    def stand_down_unless(self, configuration: Configuration) -> None:
        """Keep the application only if it works and its settings are the same. A broken one is tried anew."""
        if configuration.ignored and configuration.ignored != self.configuration.ignored:
            names = ", ".join(configuration.ignored)
            logger.warning("%s: ignoring %s, since it is %s", self.name, names, configuration.why_off)
        if (
            configuration.why_off
            or configuration.problem != self.configuration.problem
            or configuration.values != self.configuration.values
        ):
            self.turn_off(configuration.why_off)
        elif self.status().state in BROKEN and not (self.application and self.application.is_changing_vllm):
            self.application = None
        self.configuration = configuration
        # Of what is still wrong, one warning is enough. Anything else may be reported anew.
        self.warned_of &= {self.application.replaced_wrapper()} if self.application else set()

    def arm(self) -> None:
        if self.patch and not (self.application or self.configuration.why_off or self.configuration.problem):
            self.application = Application(self.patch)

    def turn_off(self, why: str) -> None:
        if self.application:
            self.application.revert()
        self.application, self.configuration, self.logged = None, Configuration(why), ""

    def status(self) -> Status:
        if self.application:
            return self.application.status()
        if self.configuration.problem:
            return Status(
                self.name, "failed", f"{self.configuration.problem}; set {self.toggles[0]}=0 to go without it"
            )
        return Status(self.name, "disabled", self.configuration.why_off)

    def is_excused(self, record: Status) -> bool:
        is_optional = bool(self.patch and self.patch.optional and not self.configuration.asked_for)
        return is_optional and record.state == "unsupported"

    def warn_once(self, problem: str, consequence: str) -> None:
        if problem not in self.warned_of:
            self.warned_of.add(problem)
            logger.warning("%s: %s. %s", self.name, problem, consequence)

    def log_outcome(self) -> None:
        record = self.status()
        for part, why in self.application.without.items() if self.application else ():
            self.warn_once(f"without {part}: {why}", "The rest of the patch is unaffected.")
        if record.state in ("disabled", "pending", self.logged):
            return
        if self.application and self.application.is_changing_vllm and record.state in BROKEN:
            if problem := self.application.replaced_wrapper():
                self.warn_once(problem, "Remove the add-on that replaced it, or make it call the original.")
            return
        self.logged = record.state
        if record.state == "failed" or (record.state == "unsupported" and self.configuration.asked_for):
            level = logging.WARNING
        else:
            level = logging.INFO if imports.module_exists("vllm") else logging.DEBUG
        logger.log(level, "%s: %s%s", record.name, record.state, record.reason and f" ({record.reason})")


def _configuration_of(patch: Patch, toggle: bool | None) -> Configuration:
    for setting in patch.settings:
        setting.read()
    values = tuple(setting.text() for setting in patch.settings)
    if toggle is not None:
        return Configuration(asked_for=toggle, values=values)
    if any(setting.read() for setting in patch.implied_by):
        return Configuration(asked_for=True, values=values)
    if not patch.default:
        given = (setting for setting in patch.settings if setting.text() and setting.read())
        ignored = tuple(setting.name for setting in given if not setting.clients_read_too)
        return Configuration(f"off by default; set {patch.toggle}=1 to use it", ignored=ignored)
    if not callable(patch.default):
        return Configuration(values=values)
    if patch.default():
        return Configuration(asked_for=True, values=values)
    switch = patch.settings[0].name if patch.settings else f"{patch.toggle}=1"
    return Configuration(f"off by default; set {switch} to use it")
