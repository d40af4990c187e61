"""Running a project's PEP 517 backend against the target's torch."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import pyproject_hooks

from kbuild import process
from kbuild.environment import Environment
from kbuild.errors import KbuildError
from kbuild.packages import overlays, requirements
from kbuild.packages.installing import Supply
from kbuild.packages.known import known_modules
from kbuild.project import declared
from kbuild.target import numbers

Variables = Callable[[Environment], Mapping[str, str]]
_TAIL_BYTES = 1 << 16
# The backend's warnings are for its project's maintainers, and would bury the progress display.
warnings.filterwarnings("ignore", category=pyproject_hooks.BuildBackendWarning)


def log_tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace").rpartition("\n$ ")[2]


def missing_module(log: Path) -> str:
    """The top-level module whose import failed last, or nothing."""
    return str(["", *re.findall(r"No module named '(\w+)", log_tail(log))][-1])


class Backend:
    def __init__(self, project: Path, base: Environment, supply: Supply, log: Path) -> None:
        self._project, self._base, self._supply, self._log = project, base, supply, log
        self._system = declared.build_system(project)
        self._scripts = declared.script_text(project)
        self._is_setuptools = self._system.build_backend.startswith("setuptools")
        self.notes: list[str] = []
        self.wanted: list[str] = []
        self._add(self._first_requirements())

    def _first_requirements(self) -> list[str]:
        settings = self._supply.settings
        wanted = self._without_torch([*self._system.requires, *settings.build_requires])
        wanted += self._supply.built_pins()
        if self._is_setuptools:
            wanted.append("setuptools")
            if numbers(self._base.require_torch().version) < (2, 3):
                wanted.append("setuptools<70")  # Its cpp_extension imports pkg_resources.packaging.
        # Without ninja a build is slower, but no less right.
        return wanted if settings.offline else [*wanted, "ninja"]

    def _without_torch(self, wanted: Sequence[str]) -> list[str]:
        """The target decides torch's version, and with it that of the packages released beside it."""
        kept = []
        for text in requirements.applying(wanted, self._base):
            name = requirements.name_of(text)
            if name != "torch":
                kept.append(name if name in known_modules("companions").values() else text)
            elif not requirements.parse(text).specifier.contains(
                self._base.require_torch().version, prereleases=True
            ):
                self.notes.append(
                    f"built with the target's torch, not the project's build requirement {text}"
                )
        return kept

    def _add(self, wanted: Sequence[str]) -> None:
        self.wanted += wanted
        self.environment = overlays.with_packages(self._base, self.wanted, self._supply)
        # Before 70.1, setuptools leaves `bdist_wheel` to the wheel package.
        is_old = self._is_setuptools and requirements.unsatisfied(["setuptools>=70.1"], self.environment)
        if is_old and "wheel" not in self.wanted:
            self._add(["wheel"])

    def _supply_missing_module(self) -> bool:
        """Add what the failed script tried to import, if it is well known and not yet tried."""
        missing = missing_module(self._log)
        requirement = known_modules("build").get(missing)
        if not requirement or requirement in self.wanted:
            return False
        self.notes.append(f"added {requirement}: the build script imports {missing} without declaring it")
        self._log.write_text(
            f"kbuild: {self.notes[-1]}\n"
        )  # That failure must not be blamed for a later one.
        self._add([requirement])
        return True

    def _hooks(self, variables: Variables) -> pyproject_hooks.BuildBackendHookCaller:
        def run(
            cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None
        ) -> None:
            env = {**variables(self.environment), **(extra_environ or {})}
            process.run(cmd, log=self._log, cwd=self._project, env=env)

        system = self._system
        return pyproject_hooks.BuildBackendHookCaller(
            str(self._project), system.build_backend, system.backend_path, run, self.environment.python
        )

    def build_wheel(self, folder: Path, variables: Variables) -> Path:
        return folder / self._call(lambda hooks: hooks.build_wheel(str(folder)), variables)

    def prepare_metadata(self, folder: Path, variables: Variables) -> Path:
        """The `.dist-info` folder, made without compiling."""
        return folder / self._call(
            lambda hooks: hooks.prepare_metadata_for_build_wheel(str(folder)), variables
        )

    def _call(
        self, hook: Callable[[pyproject_hooks.BuildBackendHookCaller], str], variables: Variables
    ) -> str:
        # Asking costs an `import torch`, and setuptools can only answer with `setup_requires`.
        must_ask = not self._is_setuptools or "setup_requires" in self._scripts
        while True:
            try:
                if must_ask:
                    self._add(self._without_torch(self._hooks(variables).get_requires_for_build_wheel()))
                    must_ask = False
                return hook(self._hooks(variables))
            except process.CommandError:
                if not self._supply_missing_module():
                    raise
            except pyproject_hooks.BackendUnavailable as error:
                message = f"Cannot load the build backend: {error}. Add its package to `build-requires`."
                raise KbuildError(message, log=self._log) from error
