"""`manifest.json`: what was done for each target of an output folder, stage by stage."""

import copy
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import msgspec

from kbuild import __version__
from kbuild.errors import UsageError
from kbuild.files import write_json
from kbuild.findings import Finding
from kbuild.target import Format, Target

FORMAT = 1
FILE_NAME = "manifest.json"
STAGES = ("built", "audited", "imported", "tested", "benchmarked")

# Only "passed" means that the stage was done and succeeded.
Status = Literal["not-run", "passed", "failed", "skipped", "no-tests", "none-collected", "all-skipped"]


class Stage(msgspec.Struct, kw_only=True, omit_defaults=True):
    status: Status
    seconds: float = 0
    detail: str = ""
    # "cpu", or the name of the GPU that the code ran on.
    device: str = ""
    counts: dict[str, int] = {}
    # Relative to the output folder.
    log: str = ""
    findings: list[Finding] = []


def _not_run() -> Stage:
    return Stage(status="not-run")


class Artifact(msgspec.Struct, kw_only=True, frozen=True):
    # Relative to the output folder.
    file: str
    name: str
    version: str
    sha256: str
    size: int
    license: str = ""
    # The oldest torch that it works with, if it keeps to the stable ABI.
    stable_abi: str = ""
    # As found in the binaries: sm_90, compute_90 (PTX), gfx942.
    gpu_archs: list[str] = []


class Provenance(msgspec.Struct, kw_only=True, frozen=True):
    source: str
    commit: str = ""
    dirty: bool = False
    source_hash: str = ""
    # A hash of everything that decides the result. A later run with the same one reuses the artifact.
    inputs: str = ""
    kbuild: str = __version__
    python: str = ""
    torch: str = ""
    toolchain: dict[str, str] = {}
    variables: dict[str, str] = {}
    # The distinct compiler flags, by compiler.
    flags: dict[str, list[str]] = {}
    # Exact versions, under "pip" and "conda".
    pins: dict[str, list[str]] = {}
    notes: list[str] = []


class Record(msgspec.Struct, kw_only=True):
    id: str
    python: str
    torch: str
    accel: str
    format: Format
    machine: str = msgspec.field(default_factory=platform.machine)
    # The target whose build made the artifact: this one, except on the stable ABI.
    built_by: str = ""
    artifact: Artifact | None = None
    provenance: Provenance | None = None
    built: Stage = msgspec.field(default_factory=_not_run)
    audited: Stage = msgspec.field(default_factory=_not_run)
    imported: Stage = msgspec.field(default_factory=_not_run)
    tested: Stage = msgspec.field(default_factory=_not_run)
    benchmarked: Stage = msgspec.field(default_factory=_not_run)
    # The destinations that hold the artifact.
    published: list[str] = []

    def shared_with(self, target: Target) -> "Record":
        """A record for `target` that takes this one's artifact, with nothing tried yet."""
        record = Record.of(target)
        record.built_by, record.artifact, record.provenance = self.built_by, self.artifact, self.provenance
        record.built, record.audited = copy.copy(self.built), copy.copy(self.audited)
        return record

    @classmethod
    def of(cls, target: Target) -> "Record":
        return cls(id=target.id, built_by=target.id, **msgspec.structs.asdict(target))

    @property
    def target(self) -> Target:
        return Target(self.python, self.torch, self.accel, self.format)

    @property
    def stages(self) -> dict[str, Stage]:
        return {name: getattr(self, name) for name in STAGES}

    @property
    def failed(self) -> bool:
        return any(stage.status == "failed" for stage in self.stages.values())


class Manifest(msgspec.Struct, kw_only=True):
    """Every planned target has a record from the start, so one that never ran shows as not run."""

    format: int = FORMAT
    targets: list[Record] = []

    def find(self, target_id: str) -> Record | None:
        return next((record for record in self.targets if record.id == target_id), None)

    def put(self, record: Record) -> None:
        self.targets = list(({old.id: old for old in self.targets} | {record.id: record}).values())


class _Header(msgspec.Struct):
    format: int


def read_manifest(folder: Path) -> Manifest:
    """The manifest of an output folder; an empty one if it has none."""
    path = folder / FILE_NAME
    if not path.exists():
        return Manifest()
    try:
        text = path.read_text(encoding="utf-8-sig")
        if (format := msgspec.json.decode(text, type=_Header).format) > FORMAT:
            raise UsageError(f"{path} has format {format}, and this kbuild reads {FORMAT}. Upgrade kbuild.")
        manifest = msgspec.json.decode(text, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(
            f"{path} is not a kbuild manifest ({error}). Move it, or use another folder."
        ) from error
    for record in manifest.targets:
        if "/" in record.id + record.built_by:  # They name logs and folders.
            raise UsageError(f"{path} has a target id that is a path: {record.id}")
        file = Path(record.artifact.file if record.artifact else "")
        if file.is_absolute() or ".." in file.parts:
            raise UsageError(f"{path} names an artifact outside its folder: {file}")
    return manifest


@contextmanager
def editing(folder: Path) -> Iterator[Manifest]:
    """Read, change and write the manifest while other kbuild processes wait."""
    from kbuild.cache import locked_folder

    with locked_folder(folder):
        manifest = read_manifest(folder)
        yield manifest
        write_json(folder / FILE_NAME, manifest)


def save(folder: Path, record: Record) -> None:
    with editing(folder) as manifest:
        manifest.put(record)
