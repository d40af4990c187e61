"""Sorts stored runs into series that may be compared over time: one project, target and device each."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime

import msgspec

from kbuild.bench.results import Device, Run

CaseKey = tuple[str, str, str]


@dataclass
class Point:
    """One commit's times, for our fastest backend. Samples are dropped, so long histories stay small."""

    label: str
    times: dict[CaseKey, float] = field(default_factory=dict)


@dataclass
class Series:
    #: The newest run, cut down to one device.
    run: Run
    points: list[Point]

    @property
    def device(self) -> Device:
        return next(iter(self.run.devices.values()))

    @property
    def target(self) -> str:
        return self.run.target or f"torch {self.run.versions.get('torch', '')}"

    @property
    def title(self) -> str:
        return f"{self.target} on {self.device.hardware}"


def _moment(text: str) -> datetime:
    """Dates carry their committer's time zone, so they do not sort as text."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = datetime.min
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _order(run: Run) -> tuple[datetime, datetime]:
    return _moment(run.commit_date or run.date), _moment(run.date)


def revision(run: Run) -> str:
    return run.commit[:8] + "+" * run.dirty if run.commit else ""


class _Collector:
    def __init__(self) -> None:
        self._times: list[tuple[tuple[datetime, datetime], str, str, dict[CaseKey, float]]] = []
        self._newest: list[Run] = []

    def add(self, run: Run) -> None:
        # Runs of one clean commit are shards or repeats of one point; any other run stands alone.
        identity = run.commit if run.commit and not run.dirty else f"{run.date} {run.session}"
        times = {
            case.key: min([each.time for each in ours]) for case in run.cases if (ours := case.timed("ours"))
        }
        self._times.append((_order(run), identity, revision(run) or run.date[:10], times))
        self._newest.append(run)
        newest = max(self._newest, key=_order)
        self._newest = [
            each
            for each in self._newest
            if each is newest or (each.commit == newest.commit != "" and not (each.dirty or newest.dirty))
        ]

    def series(self) -> Series:
        points: dict[str, Point] = {}
        for _, identity, label, times in sorted(self._times, key=lambda entry: entry[0]):
            points.setdefault(identity, Point(label)).times.update(times)
        runs = sorted(self._newest, key=lambda run: _moment(run.date))
        cases = {case.key: case for run in runs for case in run.cases}
        # The copy is timed only in runs that have a use for it.
        devices = max(
            reversed([run.devices for run in runs]),
            key=lambda devices: any(device.copy_bytes_per_s for device in devices.values()),
        )
        merged = msgspec.structs.replace(runs[-1], cases=list(cases.values()), devices=devices)
        return Series(merged, list(points.values()))


def gather(runs: Iterable[Run]) -> list[Series]:
    collectors: dict[tuple[str, ...], _Collector] = {}
    for run in runs:
        for name, device in run.devices.items():
            cases = [case for case in run.cases if case.device == name]
            if cases:
                key = (run.project, device.hardware, run.target or run.versions.get("torch", ""))
                part = msgspec.structs.replace(run, cases=cases, devices={name: device})
                collectors.setdefault(key, _Collector()).add(part)
    gathered = [collector.series() for _, collector in sorted(collectors.items())]
    return sorted(gathered, key=lambda series: "cpu" in series.run.devices)
