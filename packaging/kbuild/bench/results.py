"""The stored form of benchmark results. Times are in microseconds."""

import statistics
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from kbuild.bench.authoring import Role
from kbuild.errors import KbuildError

FORMAT = 1

Positive = Annotated[float, msgspec.Meta(ge=1e-9, le=1e30)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e30)]

Status = Literal["ok", "missing", "declined", "wrong", "error", "crashed", "timeout"]
BROKEN: tuple[Status, ...] = ("wrong", "error", "crashed", "timeout")


class Measurement(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """One backend on one case. Samples are in the order of the rounds."""

    backend: str
    role: Role
    status: Status = "ok"
    detail: str = ""
    samples: list[Positive] = []
    device_us: Amount | None = None
    host_us: Amount | None = None
    peak_bytes: int | None = None
    host_bound: bool = False
    # How many samples had to wait for a core. They are dropped, unless that leaves none.
    disturbed: int = 0
    # In that event, the share of the fastest one that was waiting.
    waited: Share = 0.0

    @property
    def time(self) -> float:
        return statistics.median(self.samples)


class CaseResult(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    name: str
    operator: str
    device: str
    stage: str = "forward"
    status: Status = "ok"
    detail: str = ""
    size: Amount | None = None
    bytes: Amount | None = None
    ops: Amount | None = None
    metric: Literal["device", "host"] = "device"
    # The median and the best time of a fixed piece of work, which was timed in every round.
    control_us: Amount | None = None
    best_control_us: Amount | None = None
    throttled: bool = False
    backends: list[Measurement] = []

    @property
    def key(self) -> tuple[str, str, str]:
        return self.name, self.stage, self.device

    @property
    def title(self) -> str:
        return self.name if self.stage == "forward" else f"{self.name} {self.stage}"

    def timed(self, role: Role | None = None) -> list[Measurement]:
        return [each for each in self.backends if each.samples and role in (None, each.role)]

    def fastest(self, role: Role) -> Measurement | None:
        return min(self.timed(role), key=lambda each: each.time, default=None)

    def failures(self) -> list[str]:
        """Why this case fails the run. A peer that breaks is only shown, unless its answer is wrong."""
        if self.status in BROKEN:
            return [f"{self.title}: {self.status}: {self.detail}"]
        ours = [each for each in self.backends if each.role == "ours"]
        none_installed = all(each.status == "missing" for each in ours)
        return [
            f"{self.title}: {each.backend}: {each.status}: {each.detail}"
            for each in self.backends
            if each.status == "wrong" or (each.role == "ours" and (each.status in BROKEN or none_installed))
        ]


class Device(msgspec.Struct, kw_only=True, omit_defaults=True):
    name: str
    threads: int | None = None
    driver: str = ""
    memory_bytes: int | None = None
    copy_bytes_per_s: Amount | None = None
    empty_kernel_us: Amount | None = None
    rated_control_us: Amount | None = None

    @property
    def hardware(self) -> str:
        """What must match for two times to say anything about the code."""
        return f"{self.name}, {self.threads} threads" if self.threads else self.name


class Run(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One build of a project, benchmarked once. Runs that share a `session` were interleaved."""

    project: str = ""
    version: str = ""
    target: str = ""
    commit: str = ""
    dirty: bool = False
    commit_date: str = ""
    date: str = ""
    session: str = ""
    seconds: float = 0.0
    # It ran to the end, with no case or peer left out.
    whole: bool = False
    versions: dict[str, str] = {}
    devices: dict[str, Device] = {}
    cases: list[CaseResult] = []

    def failures(self) -> list[str]:
        return [failure for case in self.cases for failure in case.failures()]

    def raise_failures(self, log: Path | None = None) -> None:
        if failures := self.failures():
            raise KbuildError("\n  ".join(["Benchmarks failed:", *failures]), log=log)


class Results(msgspec.Struct, kw_only=True, omit_defaults=True):
    format: int
    runs: list[Run]


def rounded(value: float) -> float:
    """Four digits are more than any timing holds, and keep the files small."""
    return float(f"{value:.4g}")
