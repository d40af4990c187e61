"""The figures derived from a case, and how each is worded wherever it is shown."""

import statistics
from collections import Counter
from typing import Literal

from kbuild.bench import stats
from kbuild.bench.results import CaseResult, Device, Measurement, Run, Status
from kbuild.bench.stats import Estimate

Outcome = Literal["win", "loss", "tie", "failed", "no peer", "not run"]

STATUS_WORDS: dict[Status, str] = {
    "ok": "ok",
    "missing": "not installed",
    "declined": "declined",
    "wrong": "WRONG",
    "error": "error",
    "crashed": "crashed",
    "timeout": "timed out",
}

# Differences under this come and go between processes, however narrow the interval.
TIE = 1.02


def speedup(case: CaseResult, ours: Measurement | None = None) -> Estimate | None:
    """The best peer's time over that of `ours`, by default our fastest backend."""
    ours, peer = ours or case.fastest("ours"), case.fastest("peer")
    if not ours or not peer:
        return None
    return stats.median(peer.samples).over(stats.median(ours.samples))


def outcome(case: CaseResult) -> Outcome:
    if case.failures():
        return "failed"
    ratio = speedup(case)
    if ratio is None:
        return "no peer" if case.timed("ours") else "not run"
    # One call of a slow backend has no interval, but a factor of two is not noise.
    low, high = (ratio.low, ratio.high) if ratio.bounded else (ratio.value / 2, ratio.value * 2)
    if low > 1 and ratio.value > TIE:
        return "win"
    return "loss" if high < 1 and ratio.value < 1 / TIE else "tie"


def copy_share(run: Run, case: CaseResult, measurement: Measurement) -> float | None:
    device = run.devices.get(case.device)
    if not (case.bytes and device and device.copy_bytes_per_s and measurement.samples):
        return None
    return case.bytes / (measurement.device_us or measurement.time) * 1e6 / device.copy_bytes_per_s


def _digits(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"


def _scaled(value: float | None, step: float, units: tuple[str, ...]) -> str:
    if value is None:
        return ""
    for unit in units[:-1]:
        if value < step:
            return f"{_digits(value)} {unit}"
        value /= step
    return f"{_digits(value)} {units[-1]}"


def duration(microseconds: float | None) -> str:
    return _scaled(microseconds, 1000, ("µs", "ms", "s"))


def memory(size: float | None) -> str:
    if size == 0:
        return "0"
    return _scaled(None if size is None else size / 1024, 1024, ("KiB", "MiB", "GiB"))


def bandwidth(bytes_per_s: float | None) -> str:
    return _scaled(bytes_per_s and bytes_per_s / 1e9, 1000, ("GB/s", "TB/s"))


def operation_rate(case: CaseResult, measurement: Measurement) -> str:
    if not (case.ops and measurement.samples):
        return ""
    return _scaled(case.ops / (measurement.device_us or measurement.time), 1000, ("Mop/s", "Gop/s", "Top/s"))


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def multiple(ratio: float | None) -> str:
    return "" if ratio is None else f"{_digits(ratio)}x"


def interval(ratio: Estimate) -> str:
    return f"{_digits(ratio.low)} to {_digits(ratio.high)}" if ratio.bounded else "no interval"


def factor(ratio: Estimate | None) -> str:
    return f"{multiple(ratio.value)} ({interval(ratio)})" if ratio else ""


def time_or_status(measurement: Measurement) -> str:
    return duration(measurement.time) if measurement.samples else STATUS_WORDS[measurement.status]


def notes(case: CaseResult, measurement: Measurement) -> list[str]:
    """What a reader must know to trust, or to explain the lack of, this backend's time."""
    if not measurement.samples:
        return [measurement.detail] if measurement.detail else []
    count = len(measurement.samples)
    flags = {
        "host time": case.metric == "host",
        "waits on the host": measurement.host_bound,
        "throttled": case.throttled,
        "busy machine": 2 * measurement.disturbed >= count,
        f"{count} sample{'s' * (count > 1)}": count < 6,
    }
    return [note for note, applies in flags.items() if applies]


def why_not_timed(case: CaseResult) -> str:
    """For a case with no time of ours, or one that failed, what went wrong first."""
    troubled = [
        each for each in case.backends if each.status == "wrong" or (each.role == "ours" and not each.samples)
    ]
    if case.status != "ok":
        return STATUS_WORDS[case.status]
    return ", ".join(f"{each.backend}: {STATUS_WORDS[each.status]}" for each in troubled)


def mean_speedup(run: Run) -> float | None:
    """The geometric mean over the cases that have a peer, losses included."""
    ratios = [ratio.value for case in run.cases if not case.failures() and (ratio := speedup(case))]
    return statistics.geometric_mean(ratios) if ratios else None


def outcome_counts(run: Run) -> Counter[Outcome]:
    return Counter(map(outcome, run.cases))


def headline(run: Run) -> str:
    counts = outcome_counts(run)
    parts = [f"{counts['win']} won", f"{counts['tie']} tied", f"{counts['loss']} lost"]
    others: dict[Outcome, str] = {"failed": "failed", "no peer": "without a peer", "not run": "not run"}
    parts += [f"{counts[kind]} {words}" for kind, words in others.items() if counts[kind]]
    mean = mean_speedup(run)
    return ", ".join(parts) + (f"; {multiple(mean)} the best peer (geometric mean)" if mean else "")


def describe(device: Device, versions: dict[str, str]) -> str:
    facts = {
        "copy": bandwidth(device.copy_bytes_per_s),
        "empty kernel": duration(device.empty_kernel_us),
        "driver": device.driver,
        **{name: versions.get(name, "") for name in ("python", "torch", "cuda", "hip")},
    }
    return ", ".join(f"{name} {value}" for name, value in facts.items() if value)


def backend_cells(run: Run, case: CaseResult, measurement: Measurement) -> dict[str, str]:
    """All that is shown of one backend, by column."""
    samples = measurement.samples
    return {
        "time": time_or_status(measurement),
        "noise": f"±{stats.noise(samples):.1%}" if len(samples) > 2 else "",
        "device": duration(measurement.device_us) if case.metric == "host" else "",
        "host": duration(measurement.host_us),
        "of copy": percent(copy_share(run, case, measurement)),
        "rate": operation_rate(case, measurement),
        "peak memory": memory(measurement.peak_bytes) if samples else "",
        "notes": ", ".join(notes(case, measurement)),
    }
