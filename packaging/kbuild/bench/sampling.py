"""Checks and times one case, in turns over all its backends and over all the builds being compared."""

import random
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from kbuild.bench import stats
from kbuild.bench.channel import Refusal, Worker
from kbuild.bench.results import CaseResult, Measurement, rounded

MOST_ROUNDS = 60
ENOUGH_ROUNDS = 12
FEWEST_ROUNDS = 3
LOW_NOISE = 0.005
# How close a quarter of the samples come to the best one, once the machine has had quiet moments.
SETTLED = 1.06
# On a busy machine, sampling may take this many times as long to make up for what was disturbed.
OVERTIME = 6


@dataclass(frozen=True, kw_only=True)
class Listed:
    """A case that a benchmark file declares."""

    file: str
    name: str
    operator: str
    device: str


@dataclass(kw_only=True)
class Side:
    """One build's part in one case."""

    worker: Worker
    listed: Listed
    time_peers: bool = True
    description: dict[str, Any] = field(default_factory=dict)
    is_open: bool = False
    #: Backends that took the worker down. They are not tried again in a later pass or attempt.
    lost: dict[str, Refusal] = field(default_factory=dict)

    def open(self) -> None:
        if not self.is_open:
            listed = self.listed
            self.description = self.worker.ask(
                "open", file=listed.file, name=listed.name, device=listed.device
            )
            self.is_open = True

    def result(self, stage: str = "forward", **fields: Any) -> CaseResult:
        listed = self.listed
        return CaseResult(
            name=listed.name, operator=listed.operator, device=listed.device, stage=stage, **fields
        )


class _WorkerLost(Exception):
    """The inputs went with the worker, so the pass starts again without the backend to blame."""


@dataclass(eq=False)
class _Contender:
    side: Side
    measurement: Measurement
    readings: list[dict[str, Any]] = field(default_factory=list)
    spent: float = 0.0
    productive: float = 0.0
    #: The same backend in each build that is being timed, this one included.
    twins: list["_Contender"] = field(default_factory=list, repr=False)

    def ask(self, request: str, **arguments: Any) -> Any:
        """The reply, or None once the measurement says why there is none."""
        try:
            return self.side.worker.ask(request, backend=self.measurement.backend, **arguments)
        except Refusal as refusal:
            if refusal.fatal:
                self.side.lost[self.measurement.backend] = refusal
                self.side.is_open = False
                raise _WorkerLost from refusal
            self.measurement.status, self.measurement.detail = refusal.status, refusal.detail
            return None

    @property
    def ok(self) -> bool:
        return self.measurement.status == "ok"

    def has_time(self, share: float, extended: bool) -> bool:
        productive = statistics.fmean(twin.productive for twin in self.twins)
        spent = statistics.fmean(twin.spent for twin in self.twins)
        return (extended or productive < share) and spent < OVERTIME * share

    def kept(self) -> list[dict[str, Any]]:
        """The readings that nothing disturbed, if there are any. Twins keep the same rounds, as pairs."""
        rounds = zip(self.readings, *(twin.readings for twin in self.twins if twin.ok), strict=False)
        paired = [each[0] for each in rounds if not any(reading["disturbed"] for reading in each)]
        return paired or [reading for reading in self.readings if not reading["disturbed"]] or self.readings


def measure(sides: Sequence[Side], seconds: float) -> Iterator[list[CaseResult | None]]:
    """For each pass of the case, one result for each side; None where a side has no such pass."""
    stages = ["forward"]
    for stage in stages:
        while True:
            try:
                results = _measure_pass(sides, stage, seconds)
                break
            except _WorkerLost:
                continue
        yield results
        known = dict.fromkeys(name for side in sides for name in side.description.get("passes", ()))
        stages.extend(name for name in known if name not in stages)


def _measure_pass(sides: Sequence[Side], stage: str, seconds: float) -> list[CaseResult | None]:
    results: list[CaseResult | None] = []
    contenders: list[_Contender] = []
    for side in sides:
        try:
            result, checked = _check(side, stage)
        except Refusal as refusal:  # In the inputs or the reference, so no backend is to blame.
            side.is_open &= not refusal.fatal
            result, checked = side.result(stage, status=refusal.status, detail=refusal.detail), []
        results.append(result)
        contenders += checked
    if contenders:
        controls = _take_turns(contenders, seconds, paired=len(sides) > 1)
        for result in filter(None, results):
            result.control_us = rounded(statistics.median(controls) * 1e6)
            result.best_control_us = rounded(min(controls) * 1e6)
    return results


def _check(side: Side, stage: str) -> tuple[CaseResult | None, list[_Contender]]:
    """The result so far, and the backends whose answer is right."""
    if stage != "forward" and stage not in side.description.get("passes", ()):
        return None, []
    side.open()
    case = side.description
    result = side.result(stage, size=case["size"], metric=case["metric"], **case["passes"][stage])
    side.worker.ask("begin", pass_name=stage)
    has_reference = case["has_reference"] and _run_reference(side)
    contenders = [
        _Contender(side, Measurement(backend=name, role=role))
        for name, role in case["backends"].items()
        if role != "yardstick" or stage == "forward"
    ]
    for contender in sorted(contenders, key=lambda each: each.measurement.role != "peer"):
        measurement = contender.measurement
        if refusal := side.lost.get(measurement.backend):
            measurement.status, measurement.detail = refusal.status, refusal.detail
        elif side.time_peers or measurement.role == "ours" or not has_reference:
            contender.ask("check")
            has_reference |= contender.ok and measurement.role == "peer"
    contenders = [each for each in contenders if side.time_peers or each.measurement.role == "ours"]
    result.backends = [each.measurement for each in contenders]
    return result, [each for each in contenders if each.ok]


def _run_reference(side: Side) -> bool:
    try:
        side.worker.ask("reference")
    except Refusal as refusal:
        if refusal.status in ("missing", "declined"):
            return False
        raise Refusal(refusal.status, f"in the reference: {refusal.detail}", refusal.fatal) from refusal
    return True


def _take_turns(contenders: list[_Contender], seconds: float, paired: bool) -> list[float]:
    """Sample until the noise is low or the time is up. Returns the times of the control work.

    Builds being compared use all their time, so that each pair of processes weighs the same when pooled.
    """
    span = seconds / (MOST_ROUNDS * len(contenders))
    active = []
    for contender in contenders:
        if warm := contender.ask("warm"):
            contender.measurement.peak_bytes = warm["peak_bytes"]
            allowed = seconds * (OVERTIME if warm["disturbed"] else 1)
            if warm["device"] > allowed:  # Too slow to call a third time.
                contender.readings.append(warm)
                continue
            active.append(contender)
            if warm["device"] < seconds / ENOUGH_ROUNDS:
                contender.ask("sample", span=span)  # Warms caches, and sizes the batches.

    for contender in active:
        contender.twins = [
            each for each in active if each.measurement.backend == contender.measurement.backend
        ]
    controls = [_control(contenders[0])]
    order = random.Random(0)
    share = seconds / max(1, len(active))
    for rounds in range(1, OVERTIME * MOST_ROUNDS + 1):
        # Shuffled, since a backend inherits caches and spinning threads from the one before it.
        for contender in order.sample(active, len(active)):
            start = time.perf_counter()
            if contender.ok and (reading := contender.ask("sample", span=span)):
                contender.readings.append(reading)
                contender.productive += reading["productive"]
            contender.spent += time.perf_counter() - start
        controls.append(_control(contenders[0]))
        # A run by itself will be compared by its best sample, so it waits for a quiet moment.
        extended = not paired and any(map(_is_unsettled, active))
        active = [
            each for each in active if each.ok and (rounds < FEWEST_ROUNDS or each.has_time(share, extended))
        ]
        steady = not paired and all(map(_is_steady, active))
        if not active or steady or (rounds >= MOST_ROUNDS and not extended):
            break
    for contender in contenders:
        if contender.ok:
            _summarise(contender)
    return controls


def _control(contender: _Contender) -> float:
    try:
        return max(1e-9, float(contender.side.worker.ask("control")))
    except Refusal as refusal:  # Damage that shows late: there is no telling which backend did it.
        contender.side.lost.update(dict.fromkeys(contender.side.description["backends"], refusal))
        contender.side.is_open = False
        raise _WorkerLost from refusal


def _microseconds(contender: _Contender, metric: str) -> list[float]:
    return [rounded(max(reading[metric], 1e-9) * 1e6) for reading in contender.kept()]


def _is_steady(contender: _Contender) -> bool:
    samples = _microseconds(contender, contender.side.description["metric"])
    return len(samples) >= ENOUGH_ROUNDS and stats.noise(samples) < LOW_NOISE


def _is_unsettled(contender: _Contender) -> bool:
    if contender.side.listed.device != "cpu" or contender.measurement.role != "ours" or not contender.ok:
        return False
    samples = sorted(_microseconds(contender, contender.side.description["metric"]))
    return samples[len(samples) // 4] > SETTLED * samples[0]


def _summarise(contender: _Contender) -> None:
    measurement = contender.measurement
    measurement.samples = _microseconds(contender, contender.side.description["metric"])
    if contender.side.listed.device == "cpu":
        measurement.disturbed = sum(reading["disturbed"] for reading in contender.readings)
        best = min(contender.kept(), key=lambda reading: reading["device"])
        measurement.waited = round(best["waited"], 2) if best["disturbed"] else 0.0
    else:
        measurement.device_us = rounded(statistics.median(_microseconds(contender, "device")))
        measurement.host_us = rounded(statistics.median(_microseconds(contender, "host")))
        waits = sum(reading["host_bound"] for reading in contender.readings)
        measurement.host_bound = 2 * waits > len(contender.readings)
