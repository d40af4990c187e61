"""Joins the output folders of many jobs into one."""

import os
import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from kbuild import manifest
from kbuild.errors import UsageError
from kbuild.files import replacing
from kbuild.manifest import FILE_NAME, STAGES, Record


def output_folders(parent: Path) -> list[Path]:
    """`parent` itself, which is where a lone artifact is unpacked, or else its subfolders."""
    if (parent / FILE_NAME).exists():
        return [parent]
    return sorted(path.parent for path in parent.glob(f"*/{FILE_NAME}"))


def _combine(versions: list[tuple[Path, Record]]) -> Record:
    """One target's records as one. Results count only if they are about the same bytes."""

    def authority(version: tuple[Path, Record]) -> tuple[bool, bool, bool, int]:
        folder, record = version
        has_file = bool(record.artifact and (folder / record.artifact.file).is_file())
        # The build job's own record is the one to which nothing was added.
        added = sum(stage.status != "not-run" for stage in record.stages.values()) + len(record.published)
        return has_file, bool(record.artifact), record.built.status != "not-run", -added

    merged = max(versions, key=authority)[1]
    for _, other in versions:
        if other.artifact != merged.artifact:
            continue
        for name in STAGES:
            mine, theirs = merged.stages[name].status, other.stages[name].status
            if mine == "not-run" or (theirs in ("failed", "passed") and mine not in ("failed", theirs)):
                setattr(merged, name, other.stages[name])
        merged.published = list(dict.fromkeys([*merged.published, *other.published]))
    return merged


def _link(file: Path, copy: Path) -> None:
    with replacing(copy) as scratch:
        # Logs are rewritten in place by later stages, so they are never shared.
        if file.suffix != ".log" and file.stat().st_dev == copy.parent.stat().st_dev:
            os.link(file, scratch)
        else:
            shutil.copyfile(file, scratch)


def merge(folders: Sequence[Path], out: Path) -> list[Record]:
    if any(out.resolve().is_relative_to(folder.resolve()) for folder in folders):
        raise UsageError(f"{out} is inside a folder to be merged. Choose another with --out.")
    versions: dict[str, list[tuple[Path, Record]]] = defaultdict(list)
    # The plan's folder lists every target, so it gives the order.
    stored = sorted(
        ((folder, manifest.read_manifest(folder)) for folder in folders),
        key=lambda pair: -len(pair[1].targets),
    )
    for folder, document in stored:
        for record in document.targets:
            versions[record.id].append((folder, record))
    records = [_combine(each) for each in versions.values()]
    for folder in folders:
        for file in folder.rglob("*"):
            if file.is_file() and file != folder / FILE_NAME:
                _link(file, out / file.relative_to(folder))
    with manifest.editing(out) as document:
        document.targets = list(
            ({old.id: old for old in document.targets} | {new.id: new for new in records}).values()
        )
    return records
