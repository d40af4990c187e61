"""From settings to the list of targets, and which build serves each."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import product
from pathlib import Path

import msgspec
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from kbuild import axes
from kbuild.conda import contract
from kbuild.environment import Environment, active_environment, inspect_environment
from kbuild.errors import MachineError, UsageError
from kbuild.project.declared import requires_python
from kbuild.settings import Settings, matches
from kbuild.target import Accel, Format, Target, minor, numbers
from kbuild.versions import load_versions

OLDEST_STABLE_ABI = (2, 9)


class Cell(msgspec.Struct, frozen=True):
    target: Target
    # The target whose build makes the artifact: this one, except on the stable ABI.
    build: Target
    # False for a stable-ABI build that no torch release can run, such as one for an older ROCm.
    testable: bool = True


class Skip(msgspec.Struct, frozen=True):
    id: str
    reason: str


class Plan(msgspec.Struct, frozen=True):
    cells: list[Cell]
    skipped: list[Skip]
    # The user's environment, when the wheel targets are its Python and torch.
    environment: Environment | None = None

    def builds(self) -> dict[Target, list[Cell]]:
        grouped: dict[Target, list[Cell]] = {}
        for cell in self.cells:
            grouped.setdefault(cell.build, []).append(cell)
        return grouped


def has_matrix(settings: Settings) -> bool:
    return bool(settings.python or settings.torch or settings.accel or settings.only)


def make_plan(settings: Settings, project: Path | None = None) -> Plan:
    """Raises when nothing is left to build."""
    if settings.stable_abi and numbers(settings.stable_abi)[:2] < OLDEST_STABLE_ABI:
        raise UsageError('stable-abi is the oldest torch to support, such as "2.10"; the ABI began in 2.9.')
    only = [Target.parse(target_id) for target_id in settings.only]
    formats: list[Format] = list(dict.fromkeys(settings.format or [t.format for t in only] or ["wheel"]))
    if formats == ["conda"] and (asked := contract.requested_target()):
        settings = msgspec.structs.replace(
            settings, python=[asked.python], torch=[asked.torch], accel=[asked.accel]
        )
    environment = inspect_environment(settings.env) if settings.env else None
    if not environment and not has_matrix(settings) and "wheel" in formats:
        environment = active_environment()
    planner = _Planner(settings, environment, requires_python(project) if project else "")
    if not only or environment or settings.python or settings.torch or settings.accel:
        for format in formats:
            planner.add_matrix(format)
    # An id outside the matrix is still a target, if torch shipped it.
    for target in only:
        if not environment and target.id not in planner.targets:
            planner.add(target)
    return planner.finish([target.id for target in only])


@cache
def _admits(pythons: str, python: str) -> bool:
    try:
        # Also as its last patch release, so that `>=3.11.4` admits 3.11.
        return any(SpecifierSet(pythons).filter([minor(python), f"{minor(python)}.99"]))
    except InvalidSpecifier:
        return True


def _found_version(accel: Accel) -> Accel:
    from kbuild.toolchain.installed import installed_toolkits

    if toolkits := installed_toolkits(accel.kind):
        return toolkits[0].accel
    variable, example = ("CUDA_HOME", "cu130") if accel.kind == "cuda" else ("ROCM_PATH", "rocm7.2")
    raise MachineError(
        f"No {accel.kind} toolkit was found. Set {variable}, or name a version: --accel {example}."
    )


class _Planner:
    def __init__(self, settings: Settings, environment: Environment | None, pythons: str) -> None:
        self.settings = settings
        self.environment = environment
        self.project_pythons = pythons
        self.targets: dict[str, Target] = {}
        self.untestable: set[str] = set()
        self.skipped: dict[str, tuple[Target, str]] = {}
        self._shipped: dict[Format, set[Target]] = {}

    def shipped(self, format: Format) -> set[Target]:
        if format not in self._shipped:
            if format == "conda":
                from kbuild.conda.channel import shipped_targets

                self._shipped[format] = shipped_targets(self.settings)
            else:
                self._shipped[format] = {
                    Target(python, torch, accel)
                    for torch, release in load_versions(self.settings.versions).torch.items()
                    for python, accel in product(release.pythons, release.accels)
                }
        return self._shipped[format]

    def is_stable(self, format: Format) -> bool:
        return bool(self.settings.stable_abi) and format == "wheel"

    def add_matrix(self, format: Format) -> None:
        accels = [Accel.parse(word) for text in self.settings.accel for word in re.split(r"[, ]+", text)]
        if self.environment:
            self._add_environment(self.environment, accels, format)
            return
        shipped = self.shipped(format)
        pythons = axes.expand("python", self.settings.python, (target.python for target in shipped))
        torches = axes.expand("torch", self.settings.torch, (target.torch for target in shipped))
        choices: Sequence[Accel | None] = accels
        for accel in choices or [None]:
            is_plain = bool(accel and accel.kind != "cpu" and not accel.version)
            found = _found_version(accel) if accel and is_plain else accel
            near = is_plain and not self.is_stable(format)
            wanted = [
                self._complete(python, torch, found, format, near)
                for torch, python in product(torches, pythons)
            ]
            for target in wanted:
                self.add(target)
            if self.is_stable(format) and not any(target.id in self.targets for target in wanted):
                self._add_build_only(wanted)

    def _add_environment(self, environment: Environment, accels: list[Accel], format: Format) -> None:
        torch = environment.require_torch()
        asked = [Target.parse(target_id).accelerator for target_id in self.settings.only]
        for accel in asked or accels or [torch.accel]:
            if accel.kind != "cpu" and not accel.version:
                follows_torch = accel.kind == torch.accel.kind and not self.is_stable(format)
                accel = torch.accel if follows_torch else _found_version(accel)
            target = Target(environment.version, minor(torch.version), str(accel), format)
            usable = accel.kind == "cpu" or (accel.kind, accel.major) == (torch.accel.kind, torch.accel.major)
            if format == "conda":
                self.add(target)
            elif reason := self._below_floor(target):
                self.skipped[target.id] = (target, reason)
            elif usable or self.is_stable(format):
                self.targets[target.id] = target
                self.untestable |= set() if usable else {target.id}
            else:
                reason = f"the environment's torch {torch.version} is a {torch.accel} build"
                self.skipped[target.id] = (target, reason)

    def _add_build_only(self, wanted: list[Target]) -> None:
        """The stable ABI compiles against a CPU torch, so it needs no torch for its accelerator."""
        for target in wanted:
            if not self._why_not(msgspec.structs.replace(target, accel="cpu")):
                del self.skipped[target.id]
                self.targets[target.id] = target
                self.untestable.add(target.id)
                return

    def _complete(
        self, python: str | None, torch: str | None, accel: Accel | None, format: Format, near: bool
    ) -> Target:
        """Fill each omitted axis with the newest value that fits. With `near`, the CUDA minor may move."""

        if python and torch and accel and not near:
            return Target(python, torch, str(accel), format)

        def rank(candidate: Target) -> tuple[object, ...]:
            its = candidate.accelerator
            same_major = accel is not None and (its.kind, its.major) == (accel.kind, accel.major)
            return (
                torch is None or candidate.torch == minor(torch),
                python is None or candidate.python == python,
                not self._refused_by_project(candidate),
                accel is None or its == accel or (near and same_major),
                numbers(candidate.torch),
                its == accel or (accel is None and its.kind == "cuda"),
                -abs(axes.as_number(its.version) - axes.as_number(accel.version)) if accel else 0,
                numbers(its.version),
                axes.order(candidate.python),
            )

        shipped = self.shipped(format)
        if not shipped:
            raise UsageError(f"The channels ({', '.join(self.settings.channels)}) have no pytorch package.")
        release = minor(torch or "")
        same_release = [target for target in shipped if target.torch == release]
        best = max(same_release or shipped, key=rank)
        if accel is None or (
            near and (best.accelerator.kind, best.accelerator.major) == (accel.kind, accel.major)
        ):
            accel = best.accelerator
        return Target(python or best.python, torch or best.torch, str(accel), format)

    def _below_floor(self, target: Target) -> str:
        floor = self.settings.stable_abi
        below = floor and numbers(target.torch)[:2] < numbers(floor)[:2]
        return f"the project's stable ABI begins at torch {floor}" if below else ""

    def _refused_by_project(self, target: Target) -> str:
        fits = _admits(self.project_pythons, target.python)
        return self._below_floor(target) if fits else f"the project requires Python {self.project_pythons}"

    def _why_not(self, target: Target) -> str:
        torch = minor(target.torch)
        release = [other for other in self.shipped(target.format) if other.torch == torch]
        where = "the channels have" if target.format == "conda" else f"torch {torch} has"
        what = f"pytorch {torch}" if target.format == "conda" else "build"
        if not release:
            if target.format == "conda":
                return f"the channels have no pytorch {torch}"
            return f"torch {torch} is not in the table of versions; add it with `versions`, or use --env"
        if target.accel not in (accels := {other.accel for other in release}):
            return f"{where} no {what} for {target.accel}, only for {', '.join(sorted(accels))}"
        if target.python not in (
            pythons := {other.python for other in release if other.accel == target.accel}
        ):
            listed = ", ".join(sorted(pythons, key=lambda python: (numbers(python), python)))
            return f"{where} no {what} for Python {target.python}, only for {listed}"
        return self._refused_by_project(target)

    def add(self, target: Target) -> None:
        if reason := self._why_not(target):
            self.skipped[target.id] = (target, reason)
        elif self.targets.setdefault(target.id, target) != target:
            both = f"{self.targets[target.id].torch} and {target.torch}"
            raise UsageError(f"torch {both} would share one wheel name. List one of them.")

    def _selected(self) -> Iterator[Target]:
        for target in self.targets.values():
            if self.settings.include and not matches(target, self.settings.include):
                self.skipped[target.id] = (target, "no include pattern matches it")
            elif matches(target, self.settings.exclude):
                self.skipped[target.id] = (target, "an exclude pattern matches it")
            else:
                yield target

    def finish(self, only: list[str]) -> Plan:
        builders: dict[object, Target] = {}
        cells = []
        for target in self._selected():
            shares = (target.accel, "" if self.settings.abi3 else target.python)
            build = builders.setdefault(shares, target) if self.is_stable(target.format) else target
            cells.append(Cell(target, build, target.id not in self.untestable))
        cells = [cell for cell in cells if not only or cell.target.id in only]
        skipped = [entry for target_id, entry in self.skipped.items() if not only or target_id in only]
        if not cells:
            raise UsageError(self._nothing_left(skipped))
        return Plan(cells, [Skip(target.id, reason) for target, reason in skipped], self.environment)

    def _nothing_left(self, skipped: list[tuple[Target, str]]) -> str:
        if not skipped:
            return f"No target is left. The environment offers: {', '.join(self.targets)}."
        asked = skipped[0][0]

        possible = [
            other
            for other in self.shipped(asked.format)
            if other.id not in self.skipped and not self._refused_by_project(other)
        ]
        lines = ["No target is left.", *(f"  {target.id}: {reason}" for target, reason in skipped[:5])]
        nearest = ", ".join(other.id for other in sorted(possible, key=partial(axes.distance, asked))[:3])
        return "\n".join([*lines, f"The nearest that exist: {nearest}"] if nearest else lines)
