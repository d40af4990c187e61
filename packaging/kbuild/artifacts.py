"""Choosing which artifacts of an output folder to test or benchmark, and with what source."""

import re
from pathlib import Path

import msgspec
from packaging.tags import Tag, compatible_tags, cpython_tags
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version

from kbuild import manifest
from kbuild.environment import Environment, active_environment, inspect_environment
from kbuild.errors import UsageError
from kbuild.files import sha256
from kbuild.manifest import Artifact, Record, Stage
from kbuild.packages import requirements
from kbuild.plan import make_plan
from kbuild.project.declared import script_text
from kbuild.project.source import Source, is_fetchable, is_project, open_project
from kbuild.settings import Settings, matches
from kbuild.target import Accel, Target, minor, numbers
from kbuild.testing.bundle import read_bundle
from kbuild.wheel.contents import read_metadata

_ELSEWHERE = "built elsewhere"


class Selection(msgspec.Struct, frozen=True):
    records: list[Record]
    # The user's environment, when the records are for its Python and torch.
    environment: Environment | None


def source_for(
    project: str | None, folder: Path, *, offline: bool, needed: bool = True
) -> tuple[Source | None, str]:
    """PROJECT if given; else the bundle, the source that the manifest names, or the working folder.

    The second value is the bundle's folder of tests, if it has one.
    """
    if project:
        return open_project(project, offline=offline), ""
    if bundled := read_bundle(folder):
        return bundled
    records = manifest.read_manifest(folder).targets
    labels = {record.provenance.source for record in records if record.provenance}
    if len(labels) == 1 and is_fetchable(label := min(labels)):
        return (open_project(label, offline=offline) if needed else None), ""
    if not is_project(Path()):
        return None, ""
    here = open_project(".")
    scripts = canonicalize_name(script_text(here.project))
    is_named = any(record.artifact and record.artifact.name in scripts for record in records)
    if needed and labels and here.label not in labels and not is_named:
        raise UsageError(
            f"{folder} was built from {min(labels)}, and the working folder seems to hold another project. "
            "Give PROJECT."
        )
    return here, ""


def _wheel_parts(path: Path) -> tuple[str, Version, frozenset[Tag]]:
    try:
        name, version, _, tags = parse_wheel_filename(path.name)
    except InvalidWheelFilename as error:
        raise UsageError(f"{error}. Give the file its original name.") from error
    return name, version, tags


def _loose_wheels(folder: Path, known: list[Record]) -> list[Record]:
    """Wheels that no manifest describes. They can be tried, and stay recorded as not built here."""
    if failed := [record.id for record in known if record.built.status == "failed"]:
        # Whatever wheel lies there is an earlier build's.
        raise UsageError(f"The last build of {failed[0]} in {folder} failed. Build it again first.")
    records = []
    for path in sorted(folder.glob("*.whl")):
        name, version, _ = _wheel_parts(path)
        accel = re.search(r"(cpu|cu\d{3}|rocm\d+(\.\d+)+)$", version.local or "")
        record = Record.of(Target("0.0", "0.0", accel[0] if accel else "cpu"))
        record.built = Stage(status="not-run", detail=_ELSEWHERE)
        floor = "" if "torch" in (version.local or "torch") else "2.9"
        record.artifact = Artifact(
            file=path.name,
            name=name,
            version=str(version),
            sha256=sha256(path),
            size=path.stat().st_size,
            stable_abi=floor,
        )
        records.append(record)
    return records


def _serves(record: Record, folder: Path, target: Target) -> bool:
    """Whether the record's artifact installs and runs on `target`'s Python and torch."""
    assert record.artifact is not None
    if record.format != "wheel" or target.format != "wheel":
        return record.id == target.id
    python = numbers(target.python)
    supported = {
        *cpython_tags(python, ["cp" + target.python.replace(".", "")], ["any"]),
        *compatible_tags(python, platforms=["any"]),
    }
    pairs = {(tag.interpreter, tag.abi) for tag in supported}
    if not any((tag.interpreter, tag.abi) in pairs for tag in _wheel_parts(Path(record.artifact.file))[2]):
        return False
    if not (folder / record.artifact.file).is_file():
        return True  # Installing it reports that.
    declared = map(
        requirements.parse,
        requirements.declared_in(read_metadata(folder / record.artifact.file)),
    )
    ranges = [each.specifier for each in declared if each.name.lower() == "torch" and not each.marker]
    return all(specifier.contains(target.torch, prereleases=True) for specifier in ranges)


def _record_for(target: Target, built: list[Record], folder: Path, torch: str = "") -> Record | None:
    exact = msgspec.structs.replace(target, torch=torch or target.torch)
    fitting = [record for record in built if record.accel == target.accel and _serves(record, folder, exact)]
    own = next((record for record in fitting if record.id == target.id), None)
    return own or (fitting[-1].shared_with(target) if fitting else None)


def _for_environment(
    environment: Environment, built: list[Record], folder: Path, settings: Settings
) -> list[Record]:
    torch = environment.require_torch()
    asked = [Accel.parse(text) for text in settings.accel]
    records = []
    for accel in map(Accel.parse, dict.fromkeys(record.accel for record in built)):
        runs = accel.kind == "cpu" or (accel.kind, accel.major) == (torch.accel.kind, torch.accel.major)
        wanted = any(each.kind == accel.kind and each.version in ("", accel.version) for each in asked)
        target = Target(environment.version, minor(torch.version), str(accel))
        record = _record_for(target, built, folder, torch.version)
        # A stable-ABI GPU wheel also runs its CPU kernels under another variant of torch.
        is_last_resort = (
            bool(record and record.artifact and record.artifact.stable_abi)
            and len({each.accel for each in built}) == 1
        )
        if record and (wanted or not asked) and (runs or is_last_resort):
            if record.imported.status == "skipped":  # Where it was built. Here it may run.
                record.imported, record.tested = Stage(status="not-run"), Stage(status="not-run")
            records.append(record)
    return records


def select_artifacts(folder: Path, settings: Settings, project: Path | None, *, narrowed: bool) -> Selection:
    """`narrowed` says that flags named targets; otherwise everything built is taken."""
    known = manifest.read_manifest(folder).targets
    built = [record for record in known if record.artifact and record.built.detail != _ELSEWHERE]
    built = built or _loose_wheels(folder, known)
    if not built:
        raise UsageError(f"There are no artifacts in {folder}. Run `kbuild build` first, or give --from.")
    has_own_targets = built[0].python != "0.0"
    environment = inspect_environment(settings.env) if settings.env else None
    if not environment and not narrowed and (not has_own_targets or not (settings.python or settings.torch)):
        active = active_environment()
        if active and len(_for_environment(active, built, folder, settings)) >= (
            len(built) if has_own_targets else 1
        ):
            environment = active
    if environment:
        records = _for_environment(environment, built, folder, settings)
    elif settings.only:
        found = (_record_for(Target.parse(target_id), built, folder) for target_id in settings.only)
        records = [record for record in found if record]
    elif narrowed and (settings.python or settings.torch):
        records = _for_axes(built, folder, settings, project)
    else:
        records = [record for record in built if has_own_targets and _on_axes(record, settings, narrowed)]
    records = [
        record
        for record in records
        if (not settings.include or matches(record.target, settings.include))
        and not matches(record.target, settings.exclude)
        and (not settings.only or record.id in settings.only)
    ]
    if not records:
        files = ", ".join(sorted({record.artifact.file for record in built if record.artifact}))
        torch = environment.torch.version if environment and environment.torch else ""
        asked = f"Python {environment.version} with torch {torch}" if environment else "the chosen targets"
        raise UsageError(f"No artifact in {folder} fits {asked}. It holds: {files}.")
    return Selection(records, environment)


def _on_axes(record: Record, settings: Settings, narrowed: bool) -> bool:
    accel = record.target.accelerator
    asked = [Accel.parse(text) for text in settings.accel] or [accel]
    fits = any(each.kind == accel.kind and each.version in ("", accel.version) for each in asked)
    return not narrowed or (fits and record.format in (settings.format or [record.format]))


def _for_axes(built: list[Record], folder: Path, settings: Settings, project: Path | None) -> list[Record]:
    """An axis that the flags leave out takes the values that were built."""
    chosen = [record for record in built if _on_axes(record, settings, True)] or built
    axes = {
        axis: getattr(settings, axis) or sorted({getattr(record, axis) for record in chosen} - {"0.0"})
        for axis in ("python", "torch", "format")
    }
    filled = msgspec.structs.replace(
        settings, **axes, accel=sorted({record.accel for record in chosen}), stable_abi=""
    )
    found = (_record_for(cell.target, chosen, folder) for cell in make_plan(filled, project).cells)
    return [record for record in found if record]
