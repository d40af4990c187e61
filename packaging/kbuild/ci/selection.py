"""Which targets a run takes: a small covering subset, or those of the newest torch."""

import json
from collections.abc import Sequence
from pathlib import Path

import msgspec
from packaging.version import Version

from kbuild import progress
from kbuild.files import write_atomically
from kbuild.plan import Cell
from kbuild.settings import Settings
from kbuild.target import Target, minor, numbers
from kbuild.versions import Versions, load_versions


def with_ci_matrix(settings: Settings) -> Settings:
    axes = {axis: getattr(settings.ci, axis) for axis in ("python", "torch", "accel", "format")}
    return msgspec.structs.replace(settings, **{axis: values for axis, values in axes.items() if values})


def covering(cells: Sequence[Cell]) -> list[Cell]:
    """A few cells that between them have each thing that tends to break on its own.

    That is each accelerator major in each format, the oldest and newest Python and torch,
    and a free-threaded Python.
    """

    def ends(axis: str) -> set[tuple[int, ...]]:
        values = [numbers(getattr(cell.target, axis)) for cell in cells]
        return {min(values), max(values)}

    pythons, torches = ends("python"), ends("torch")

    def traits(cell: Cell) -> set[object]:
        target, accel = cell.target, cell.target.accelerator
        found: set[object] = {(target.format, accel.kind, accel.major)}
        if cell.testable:
            found |= {("python", each) for each in pythons & {numbers(target.python)}}
            found |= {("torch", each) for each in torches & {numbers(target.torch)}}
            found |= {"free-threaded"} if target.python.endswith("t") else set()
        return found

    def preference(cell: Cell) -> tuple[object, ...]:
        # Among equals, what is cheapest to build, then the newest.
        target = cell.target
        return target.format == "wheel", target.accel == "cpu", numbers(target.torch), numbers(target.python)

    candidates = {cell: traits(cell) for cell in sorted(cells, key=preference, reverse=True)}
    uncovered = set().union(*candidates.values())
    chosen = set()
    while uncovered:
        best = max(candidates, key=lambda cell: len(candidates[cell] & uncovered))
        chosen.add(best)
        uncovered -= candidates[best]
    return [cell for cell in cells if cell in chosen]


def _newest_on_index(settings: Settings) -> str:
    from kbuild.packages.indexes import find, pip_indexes

    finder = pip_indexes().finder()
    finder.ignore_compatibility = True  # The newest torch may have dropped kbuild's own Python.
    found = [] if settings.offline else find(finder, "torch")
    releases = (Version(package.version) for package in found if package.version)
    return minor(str(max((each for each in releases if not each.is_prerelease), default=Version("0"))))


def _write_table(versions: Versions, path: Path) -> None:
    def inline(value: object) -> str:
        if not isinstance(value, dict):
            return json.dumps(value)
        return "{ " + ", ".join(f"{json.dumps(key)} = {inline(item)}" for key, item in value.items()) + " }"

    write_atomically(
        path, "".join(f"{key} = {inline(item)}\n" for key, item in msgspec.to_builtins(versions).items())
    )


def newest_targets(cells: Sequence[Cell], settings: Settings, table: Path) -> list[Target]:
    """A wheel for each kind of accelerator in the matrix, on the newest torch that pip's sources have.

    `table` is written as a table of versions that has this release. One that kbuild has not heard of
    is taken to ship what the release before it did.
    """
    versions = load_versions(settings.versions)
    known = max(versions.torch, key=numbers)
    torch = max(known, _newest_on_index(settings), key=numbers)
    release = versions.torch[known]
    if torch != known:
        progress.note(f"torch {torch} is newer than the table of versions; assuming the variants of {known}")
    _write_table(msgspec.structs.replace(versions, torch=versions.torch | {torch: release}), table)
    ordinary = [python for python in release.pythons if not python.endswith("t")]
    used = {cell.target.python for cell in cells}
    python = max([each for each in ordinary if each in used] or ordinary, key=numbers)
    kinds = {cell.target.accelerator.kind for cell in cells}
    # The default variant comes last, so that it stands for its kind.
    offered = [Target(python, torch, accel) for accel in (*release.accels, release.default)]
    by_kind = {target.accelerator.kind: target for target in offered}
    return [target for kind, target in by_kind.items() if kind in kinds] or [by_kind["cpu"]]
