"""Whether the project's own backends became faster or slower between two runs."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec

from kbuild.bench import stats
from kbuild.bench.figures import STATUS_WORDS
from kbuild.bench.results import BROKEN, CaseResult, Measurement, Run
from kbuild.bench.stats import Estimate

Verdict = Literal["broken", "slower", "vanished", "unclear", "faster", "new", "same"]
REGRESSIONS: tuple[Verdict, ...] = ("broken", "slower")

# The least change that counts. Separate runs also differ in all that the machine did in between, which
# moves the host's times far more than a GPU's.
INTERLEAVED_THRESHOLD = 0.05
SEPARATE_GPU_THRESHOLD = 0.10
SEPARATE_HOST_THRESHOLD = 0.35
SEPARATE_SAME = 0.10
# A slowdown so great that it leaves time for few samples must not escape for that reason.
FEW_SAMPLES_THRESHOLD = 0.75
FEWEST_PAIRS = 6
_PAIRS_FOR_99_PERCENT = 8
_FEW_SAMPLES = "too few samples; raise --time"


def interleaved_margin(threshold: float | None) -> float:
    """The ratio that a change's whole interval must pass: halfway to the threshold."""
    return 1 + (threshold or INTERLEAVED_THRESHOLD) / 2


class Change(msgspec.Struct, kw_only=True):
    target: str
    case: str
    stage: str
    device: str
    backend: str = ""
    verdict: Verdict
    reason: str = ""
    old_us: float | None = None
    new_us: float | None = None
    # New time over old, and its interval if there is one.
    ratio: float | None = None
    low: float | None = None
    high: float | None = None


class Comparison(msgspec.Struct, kw_only=True):
    notes: list[str]
    changes: list[Change]

    @property
    def regressions(self) -> list[Change]:
        return [change for change in self.changes if change.verdict in REGRESSIONS]


def compare(old: Sequence[Run], new: Sequence[Run], threshold: float | None = None) -> Comparison:
    """Runs are matched by target, except that two single runs are always set against each other."""
    if len(old) == len(new) == 1:
        pairs = [(old[0], new[0])]
    else:
        before, after = {run.target: run for run in old}, {run.target: run for run in new}
        pairs = [
            (before.get(target, Run(target=target)), after.get(target, Run(target=target)))
            for target in before | after
        ]
    notes = [note for pair in pairs for note in _differences(*pair)]
    changes = [change for pair in pairs for change in _Pair(*pair, threshold).changes()]
    return Comparison(notes=list(dict.fromkeys(notes)), changes=changes)


def _differences(old: Run, new: Run) -> Iterator[str]:
    """What else changed, besides the project's code."""
    if old.devices and new.devices and not old.devices.keys() & new.devices.keys():
        yield f"Different hardware: {' and '.join(old.devices)}, then {' and '.join(new.devices)}."
    for name in sorted(old.devices.keys() & new.devices.keys()):
        before, after = old.devices[name], new.devices[name]
        if before.hardware != after.hardware:
            yield f"Different hardware: {before.hardware}, then {after.hardware}."
        elif before.driver != after.driver:
            yield f"The driver changed from {before.driver} to {after.driver}."
    for name in ("python", "torch", "cuda", "hip"):
        if old.cases and new.cases and old.versions.get(name) != new.versions.get(name):
            yield f"{name} changed from {old.versions.get(name)} to {new.versions.get(name)}."


@dataclass
class _Pair:
    old: Run
    new: Run
    threshold: float | None

    @property
    def _took_turns(self) -> bool:
        return self.old.session == self.new.session != ""

    def changes(self) -> Iterator[Change]:
        before, after = ({case.key: case for case in run.cases} for run in (self.old, self.new))
        for key, case in (before | after).items():
            old, new = before.get(key), after.get(key)
            old_ours, new_ours = _ours(old), _ours(new)
            for backend in old_ours | new_ours or [""]:
                change = Change(
                    target=self.new.target,
                    case=case.name,
                    stage=case.stage,
                    device=case.device,
                    backend=backend,
                    verdict="unclear",
                )
                was, now = old_ours.get(backend), new_ours.get(backend)
                change.old_us = was.time if was and was.samples else None
                change.new_us = now.time if now and now.samples else None
                state = now or new
                if old and new and was and now and was.samples and now.samples:
                    self._judge(change, old, new, was, now)
                elif state and state.status in BROKEN:
                    change.reason = f"{STATUS_WORDS[state.status]}: {state.detail}"
                    if (earlier := was or old) and earlier.status in BROKEN:
                        change.reason = f"failed in both runs; now {change.reason}"
                    else:
                        change.verdict = "broken"
                elif change.old_us:
                    change.verdict = "vanished"
                    change.reason = STATUS_WORDS[state.status] if state and state.status != "ok" else ""
                elif change.new_us:
                    change.verdict = "new"
                else:
                    continue
                yield change

    def _judge(
        self, change: Change, old: CaseResult, new: CaseResult, was: Measurement, now: Measurement
    ) -> None:
        hardware = [
            run.devices[old.device].hardware for run in (self.old, self.new) if old.device in run.devices
        ]
        if len(hardware) < 2 or hardware[0] != hardware[1]:
            change.reason = "different hardware"
            return
        if (old.bytes, old.ops, old.metric) != (new.bytes, new.ops, new.metric):
            change.reason = "the benchmark itself changed"
            return
        paired = min(len(was.samples), len(now.samples)) >= FEWEST_PAIRS and not (was.waited or now.waited)
        if paired and self._took_turns:
            pairs = _quietest(was, now)
            change.old_us, change.new_us = map(statistics.median, zip(*pairs, strict=True))
            ratio, change.verdict, change.reason = self._interleaved(pairs)
        else:
            change.old_us, change.new_us = min(was.samples), min(now.samples)
            ratio, change.verdict, change.reason = self._separate(old, new, was, now)
        change.ratio = ratio.value
        if ratio.bounded:
            change.low, change.high = ratio.low, ratio.high

    def _interleaved(self, pairs: list[tuple[float, float]]) -> tuple[Estimate, Verdict, str]:
        ratio = stats.median([after / before for before, after in pairs], confidence=0.99)
        limit = 1 + (self.threshold or INTERLEAVED_THRESHOLD)
        margin = interleaved_margin(self.threshold)
        if ratio.value > limit and ratio.low > margin:
            return ratio, "slower", ""
        if ratio.value < 1 / limit and ratio.high < 1 / margin:
            return ratio, "faster", ""
        if 1 / limit <= ratio.low and ratio.high <= limit:
            return ratio, "same", ""
        return ratio, "unclear", "noisy, or close to the threshold"

    def _separate(
        self, old: CaseResult, new: CaseResult, was: Measurement, now: Measurement
    ) -> tuple[Estimate, Verdict, str]:
        """By the best samples: other work on a machine only adds time, and not equally to both runs."""
        on_gpu = new.device != "cpu" and new.metric == "device"
        limit = 1 + (self.threshold or (SEPARATE_GPU_THRESHOLD if on_gpu else SEPARATE_HOST_THRESHOLD))
        value = min(now.samples) / min(was.samples)
        # How much of the change could be the machine's: its speed at the control work, and waits for a core.
        drift = (new.best_control_us or 1) / (old.best_control_us or 1)
        low = value * (1 - now.waited) / max(drift, 1)
        high = value / max(1 - was.waited, 1e-9) / min(drift, 1)
        ratio = Estimate(value, low, high)
        same = min(limit, 1 + (INTERLEAVED_THRESHOLD if self._took_turns else SEPARATE_SAME))
        few = min(len(was.samples), len(now.samples)) < 3
        # Between a busy machine's interruptions, the caches are seldom warm.
        slower_one = now if value > 1 else was
        if few or slower_one.disturbed > len(slower_one.samples):
            limit = max(limit, 1 + FEW_SAMPLES_THRESHOLD)
        # Threads that mostly wait also spin for one another, so taking off the wait is not enough.
        is_lone = slower_one.disturbed and not slower_one.waited and len(slower_one.samples) < 3
        if is_lone or slower_one.waited > 0.5:
            return ratio, "unclear", "the machine was too busy"
        if low > limit:
            return ratio, "slower", ""
        if high < 1 / limit:
            return ratio, "faster", ""
        if 1 / same <= value <= same and 1 / limit <= low and high <= limit:
            return ratio, "same", ""
        if few or self._took_turns:
            return ratio, "unclear", _FEW_SAMPLES
        if low <= 1 / limit or high >= limit:
            return ratio, "unclear", "the machine was busier or slower in one run"
        return ratio, "unclear", "too small to tell from separate runs; use bench --against"


def _quietest(was: Measurement, now: Measurement) -> list[tuple[float, float]]:
    """The fastest quarter of the pairs: the moments, and the processes, that were kindest to both builds."""
    pairs = sorted(zip(was.samples, now.samples, strict=False), key=math.prod)
    return pairs[: max(_PAIRS_FOR_99_PERCENT, len(pairs) // 4)]


def _ours(case: CaseResult | None) -> dict[str, Measurement]:
    return {each.backend: each for each in case.backends if each.role == "ours"} if case else {}
