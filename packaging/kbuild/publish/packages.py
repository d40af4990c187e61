"""Which artifacts of an output folder may be published, and with what labels."""

from collections import defaultdict
from pathlib import Path
from typing import Literal

import msgspec

from kbuild.errors import KbuildError, UsageError
from kbuild.files import sha256
from kbuild.findings import Finding
from kbuild.job import dependency_folder
from kbuild.manifest import FILE_NAME, Artifact, Record, read_manifest
from kbuild.secrets import redact
from kbuild.settings import Allowance
from kbuild.target import Format

PROVENANCE_FORMAT = 1
PROVENANCE_SUFFIX = ".provenance.json"

Label = Literal["unaudited", "untested", "untested on a GPU", "partly tested", "non-manylinux"]


def allowance_for(label: Label) -> Allowance:
    return "non-manylinux" if label == "non-manylinux" else "untested"


class Package(msgspec.Struct, frozen=True, kw_only=True):
    """One file, and the targets that it serves."""

    path: Path
    artifact: Artifact
    records: list[Record]

    @property
    def file_name(self) -> str:
        return self.path.name

    @property
    def format(self) -> Format:
        return self.records[0].format

    @property
    def builder(self) -> Record:
        return next((record for record in self.records if record.id == record.built_by), self.records[0])

    @property
    def labels(self) -> list[Label]:
        """What a user who installs it should be told."""
        labels: list[Label] = []
        if not any(record.audited.status == "passed" for record in self.records):
            labels.append("unaudited")
        passed = [record for record in self.records if record.tested.status == "passed"]
        if not passed:
            labels.append("untested")
        elif not any(map(tested_on, passed)):
            labels.append("untested on a GPU")
        elif any(record.tested.status == "not-run" for record in self.records):
            labels.append("partly tested")
        if self.format == "wheel" and "manylinux" not in self.file_name.rpartition("-")[2]:
            labels.append("non-manylinux")
        return labels

    def provenance(self) -> str:
        """A document that says how the file was made, without secrets or the builder's home folder."""
        document = {
            "format": PROVENANCE_FORMAT,
            "artifact": msgspec.structs.replace(self.artifact, file=self.file_name),
            "target": self.builder.built_by,
            "provenance": self.builder.provenance,
        }
        text = msgspec.json.format(msgspec.json.encode(document)).decode()
        return redact(text).replace(f"{Path.home()}/", "~/") + "\n"


def tested_on(record: Record) -> str:
    """The device on which the tests passed. For a GPU build, a pass on the CPU does not count."""
    device = record.tested.device or "cpu"
    return device if record.tested.status == "passed" and (record.accel == "cpu" or device != "cpu") else ""


def _failures(record: Record) -> list[Finding]:
    checks = {"audit": record.audited, "import check": record.imported, "tests": record.tested}
    return [
        Finding(
            "failed-artifact",
            "error",
            f"{record.id} failed its {name}" + (f": {stage.detail}" if stage.detail else "."),
            "Fix it and build again. `--allow incomplete` publishes the others without it.",
        )
        for name, stage in checks.items()
        if stage.status == "failed"
    ]


def _gap(record: Record) -> Finding:
    what = "failed to build" if record.built.status == "failed" else "was planned but not built"
    fix = f"Run `kbuild build --only {record.id}`, or publish the rest with `--allow incomplete`."
    return Finding("incomplete-matrix", "error", f"{record.id} {what}.", fix)


def _damage(package: Package) -> list[Finding]:
    if not package.path.is_file():
        problem = "is in the manifest but not in the folder"
    elif {record.artifact.sha256 for record in package.records if record.artifact} != {sha256(package.path)}:
        problem = "is not the file that was built and tested: its hash differs from the manifest's"
    else:
        return []
    return [Finding("changed-artifact", "error", f"{package.file_name} {problem}.", "Build it again.")]


def unpublished_dependencies(folder: Path, packages: list[Package]) -> list[Finding]:
    folders = {dependency_folder(folder, package.builder.built_by) for package in packages}
    names = sorted({wheel.name.partition("-")[0] for each in folders for wheel in each.glob("*.whl")})
    fix = "Unless users get it elsewhere, build and test it as a project, and publish it to the same place."
    return [
        Finding(
            "unpublished-dependency",
            "warning",
            f"These packages need {name}, which is not published with them.",
            fix,
        )
        for name in names
    ]


def collect(folder: Path, allow: list[Allowance]) -> tuple[list[Package], list[Finding]]:
    """The packages to publish, and a warning for each target that `--allow incomplete` leaves out."""
    records = read_manifest(folder).targets
    if not records:
        raise UsageError(
            f"{folder} has no {FILE_NAME} with targets. Run `kbuild build --out {folder}` first."
        )
    missing: list[Finding] = []
    by_file: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        if record.artifact and record.built.status == "passed":
            by_file[record.artifact.file].append(record)
        elif record.built.status != "skipped":
            missing.append(_gap(record))
    packages = []
    for file, served in by_file.items():
        # One failure condemns the file for every target, since they would all get the same bytes.
        failures = [finding for record in served for finding in _failures(record)]
        missing += failures
        if not failures and served[0].artifact:
            packages.append(Package(path=folder / file, artifact=served[0].artifact, records=served))
    refusals = [finding for package in packages for finding in _damage(package)]
    if "incomplete" not in allow or not packages:
        refusals += missing
    if refusals or not packages:
        raise KbuildError(f"Nothing was published: {folder} is not ready.", findings=refusals)
    return packages, [Finding(gap.kind, "warning", f"Left out: {gap.evidence}", "") for gap in missing]
