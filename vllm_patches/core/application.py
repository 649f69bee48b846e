"""One enabled patch in one process, from armed to applied (or not)."""

import contextlib
import sys
from collections.abc import Iterator

import wrapt

from vllm_patches.core import guards, imports, objects
from vllm_patches.core.install import Conflict, install, is_in_place, layers_of
from vllm_patches.core.log import logger
from vllm_patches.core.patch import NotNeeded, Patch, Status, Target, Undo, Unsupported


class Application:
    def __init__(self, patch: Patch) -> None:
        self.patch = patch
        self.waiting = list(patch.targets)
        self.reached: list[Target] = []
        self.notes: dict[str, str] = {}
        # Set by a patch that is in place, but has found that it cannot have its effect.
        self.without_effect: Status | None = None
        self._changing: list[Target] = []
        # The parts that are left out, each with the reason.
        self.without: dict[str, str] = {}
        # Each change, after the part that it belongs to.
        self._undo: list[tuple[str, Undo]] = []
        self._not_needed: list[str] = []
        self._stopped: Status | None = None
        self._guarded_for: tuple[str | None] | None = None
        self._caveat = ""

    def advance(self, just_imported: str = "") -> None:
        """Change every target whose module is ready. Never raises: this runs inside vLLM's imports."""
        if not self.waiting:
            return
        try:
            version = guards.vllm_version()
            if self._guarded_for != (version,):
                self._guard(version)
            # Picked one at a time, because changing a target can import a module and so re-enter here.
            while target := self._take_ready(just_imported):
                self.reached.append(target)
                self._changing.append(target)
                try:
                    with self._stopping_only_its_part(target):
                        self._change(target, version, fresh=target.module == just_imported)
                finally:
                    self._changing.remove(target)
        except Unsupported as error:
            self._stopped = Status(self.patch.name, "unsupported", str(error))
        except Conflict as error:
            self._stopped = Status(self.patch.name, "failed", str(error))
        except Exception as error:
            reason = f"{type(error).__name__}: {error}; set {self.patch.toggle}=0 to go without it"
            self._stopped = Status(self.patch.name, "failed", reason)
        if self._stopped:
            self.revert()

    def wait_again_for(self, module: str) -> None:
        """The module has run again. Its old classes stay patched, since other modules may hold them."""
        self.waiting += [target for target in self.reached if target.module == module]
        self.reached = [target for target in self.reached if target.module != module]

    def revert(self, part: str | None = None) -> None:
        """All of the patch, or one part."""

        def stays(name: str) -> bool:
            return part is not None and name != part

        self.waiting = [target for target in self.waiting if stays(target.part)]
        self.reached = [target for target in self.reached if stays(target.part)]
        undone = [undo for name, undo in self._undo if not stays(name)]
        self._undo = [change for change in self._undo if stays(change[0])]
        objects.declare(self.patch.name, [*self.reached, *self.waiting])
        for undo in reversed(undone):
            try:
                undo()
            except Exception as error:
                logger.warning("%s: one of its changes could not be undone: %r", self.patch.name, error)

    @contextlib.contextmanager
    def _stopping_only_its_part(self, target: Target) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not target.part:
                raise
            is_explained = isinstance(error, Unsupported | Conflict)
            self.without[target.part] = str(error) if is_explained else f"{type(error).__name__}: {error}"
            self.revert(target.part)

    @property
    def is_changing_vllm(self) -> bool:
        return bool(self._undo)

    def replaced_wrapper(self) -> str:
        return next(filter(None, (layer.replaced() for layer in layers_of(self.patch.name))), "")

    def status(self) -> Status:
        if self._stopped:
            return self._stopped
        name = self.patch.name
        if self._undo and (problem := self.replaced_wrapper()):
            return Status(name, "failed", problem)
        if self.without_effect:
            return self.without_effect
        if self._undo:
            parts = [f"without {part}: {why}" for part, why in self.without.items()]
            parts += [*self.notes.values(), *(f"not_needed: {why}" for why in self._not_needed), self._caveat]
            return Status(name, "applied", "; ".join(filter(None, parts)))
        if to_come := self.waiting or self._changing:
            return Status(name, "pending", f"it applies when {to_come[0].module} is imported")
        if self._not_needed:
            return Status(name, "not_needed", "; ".join(self._not_needed))
        return Status(name, "unsupported", f"this vLLM has none of its targets; {guards.UPGRADE}")

    def _take_ready(self, just_imported: str) -> Target | None:
        for target in list(self.waiting):
            if target.module == just_imported or imports.is_imported(target.module):
                # Another thread's import may have taken it first.
                with contextlib.suppress(ValueError):
                    self.waiting.remove(target)
                    return target
        return None

    def _guard(self, version: str | None) -> None:
        self._caveat = guards.check_patch(self.patch, version)
        self._guarded_for = (version,)
        for target in list(self.waiting):
            if target.part in self.without:
                continue
            if not guards.is_declared_for(target, version):
                self.waiting.remove(target)
            elif not imports.module_exists(target.module):
                self.waiting.remove(target)
                with self._stopping_only_its_part(target):
                    _absent(target, version)
        objects.declare(self.patch.name, [*self.reached, *self.waiting])

    def _change(self, target: Target, version: str | None, *, fresh: bool) -> None:
        try:
            parent, name, original = wrapt.resolve_path(sys.modules[target.module], target.attribute)
        except AttributeError:
            _absent(target, version)
            return
        if is_in_place(self.patch.name, target, parent, original):
            return
        try:
            if target.check:
                target.check(original)
            guards.check_signature(target, original)
            if not target.on_objects:
                undo = install(self.patch.name, target, parent, name, original, fresh=fresh)
                self._undo.append((target.part, undo))
        except NotNeeded as why:
            if str(why) not in self._not_needed:
                self._not_needed.append(str(why))


def _absent(target: Target, version: str | None) -> None:
    if not guards.may_be_absent(target, version):
        raise Unsupported(f"{target} does not exist; {guards.UPGRADE}")
