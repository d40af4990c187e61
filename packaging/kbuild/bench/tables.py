"""Results as data frames, and frames as terminal text, Markdown and CSV."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import get_args

import pandas as pd

from kbuild.bench import figures, stats
from kbuild.bench.comparison import REGRESSIONS, Comparison, Verdict
from kbuild.bench.history import Series
from kbuild.bench.results import CaseResult, Measurement, Run
from kbuild.bench.stats import Estimate

_NUMERIC = {"time", "peer time", "speed-up", "of copy", "host", "peak memory", "rate", "old", "new", "change"}


def _frame(rows: Sequence[dict[str, str]]) -> pd.DataFrame:
    """Columns with nothing in them, such as host time on a CPU, are left out."""
    frame = pd.DataFrame(rows).fillna("")
    return frame.loc[:, (frame != "").any()]


def _outcome(case: CaseResult) -> str:
    outcome = figures.outcome(case)
    return outcome.upper() if outcome in ("loss", "failed") else outcome


def summary(run: Run) -> pd.DataFrame:
    """One row a case: our fastest backend against the best peer."""
    rows = []
    for case in run.cases:
        ours, peer = case.fastest("ours"), case.fastest("peer")
        notes = [figures.why_not_timed(case), *(figures.notes(case, ours) if ours else [])]
        rows.append(
            {
                "case": case.title,
                "ours": ours.backend if ours else "",
                "time": figures.duration(ours.time if ours else None),
                "best peer": peer.backend if peer else "",
                "peer time": figures.duration(peer.time if peer else None),
                "speed-up": figures.factor(figures.speedup(case)),
                "result": _outcome(case),
                "of copy": figures.percent(figures.copy_share(run, case, ours) if ours else None),
                "notes": ", ".join(filter(None, notes)),
            }
        )
    return _frame(rows)


def backends(run: Run) -> pd.DataFrame:
    rows = []
    for case in run.cases:
        if not case.backends:
            rows.append({"case": case.title, "time": figures.why_not_timed(case), "notes": case.detail})
        for index, each in enumerate(case.backends):
            cells = figures.backend_cells(run, case, each)
            rows.append(
                {"case": "" if index else case.title, "backend": each.backend, "role": each.role, **cells}
            )
    frame = _frame(rows)
    return frame[sorted(frame.columns, key=lambda column: column == "notes")]


def targets(all_series: Sequence[Series]) -> list[tuple[str, pd.DataFrame]]:
    """For each piece of hardware that ran several targets, our time on each, against the first's."""
    groups: defaultdict[tuple[str, str], list[Series]] = defaultdict(list)
    for series in all_series:
        groups[series.run.project, series.device.hardware].append(series)
    tables = []
    for (_, hardware), group in groups.items():
        if len(group) < 2:
            continue
        rows: dict[str, dict[str, str]] = {}
        first_times: dict[str, float] = {}
        for series in group:
            for case in series.run.cases:
                cell = figures.why_not_timed(case)
                if ours := case.fastest("ours"):
                    cell = figures.duration(ours.time)
                    if series is group[0]:
                        first_times[case.title] = ours.time
                    elif first := first_times.get(case.title):
                        cell += f" ({ours.time / first - 1:+.0%})"
                rows.setdefault(case.title, {"case": case.title})[series.target] = cell
        tables.append((hardware, _frame(list(rows.values()))))
    return tables


def changes(comparison: Comparison) -> pd.DataFrame:
    """Worst first."""
    several_targets = len({change.target for change in comparison.changes}) > 1
    several_devices = len({change.device for change in comparison.changes}) > 1
    rows = []
    for change in sorted(comparison.changes, key=lambda each: get_args(Verdict).index(each.verdict)):
        interval = f"{change.low - 1:+.1%} to {change.high - 1:+.1%}" if change.low and change.high else ""
        rows.append(
            {
                "verdict": change.verdict.upper() if change.verdict in REGRESSIONS else change.verdict,
                "case": change.case if change.stage == "forward" else f"{change.case} {change.stage}",
                "target": change.target if several_targets else "",
                "device": change.device if several_devices else "",
                "backend": change.backend,
                "old": figures.duration(change.old_us),
                "new": figures.duration(change.new_us),
                "change": f"{change.ratio - 1:+.1%}" if change.ratio else "",
                "interval": interval,
                "notes": change.reason,
            }
        )
    return _frame(rows)


def verdict_counts(comparison: Comparison) -> str:
    counts = Counter(change.verdict for change in comparison.changes)
    return ", ".join(f"{counts[kind]} {kind}" for kind in get_args(Verdict) if counts[kind]) or "no cases"


def _figures(series: Series, case: CaseResult, each: Measurement) -> dict[str, object]:
    row: dict[str, object] = {"backend": each.backend, "role": each.role}
    row |= {"status": each.status, "detail": each.detail}
    if not each.samples:
        return row

    def spread(name: str, estimate: Estimate | None) -> dict[str, object]:
        bounds = estimate[1:] if estimate and estimate.bounded else (None, None)
        return {name: estimate and estimate.value, f"{name}_low": bounds[0], f"{name}_high": bounds[1]}

    return row | {
        **spread("time_us", stats.median(each.samples)),
        **spread("speedup", figures.speedup(case, each) if each.role == "ours" else None),
        "samples": len(each.samples),
        "device_us": each.device_us,
        "host_us": each.host_us,
        "peak_bytes": each.peak_bytes,
        "copy_share": figures.copy_share(series.run, case, each),
        "throttled": case.throttled,
    }


def numbers(all_series: Sequence[Series]) -> pd.DataFrame:
    """One row for each backend of each case, unformatted."""
    rows = []
    for series in all_series:
        run = series.run
        for case in run.cases:
            row: dict[str, object] = {"project": run.project, "commit": run.commit, "target": series.target}
            row |= {"hardware": series.device.hardware, "operator": case.operator, "case": case.name}
            row |= {"pass": case.stage, "size": case.size, "bytes": case.bytes, "ops": case.ops}
            rows += [row | _figures(series, case, each) for each in case.backends]
            if not case.backends:
                rows.append(row | {"status": case.status, "detail": case.detail})
    return pd.DataFrame(rows)


def _one_line(text: object) -> str:
    return "".join(character if character.isprintable() else " " for character in str(text))


def _tabulated(frame: pd.DataFrame, style: str) -> str:
    if frame.empty:
        return ""
    alignment = ["right" if column in _NUMERIC else "left" for column in frame.columns]
    return frame.to_markdown(index=False, tablefmt=style, disable_numparse=True, colalign=alignment)


def as_text(frame: pd.DataFrame) -> str:
    return _tabulated(frame.map(_one_line).rename(columns=_one_line), "simple")


def literal(text: object) -> str:
    """Markdown that shows `text` as it is. Only a code span also stops mentions, links and formulas."""
    line = _one_line(text)
    if not re.search(r"[\\`*_\[\]<>|&$~@#!]|:\S|www\.|^\W|^\d+[.)] ", line.lstrip("+-±") or line):
        return line
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    padding = " " * ("`" in line)
    return f"{fence}{padding}{line}{padding}{fence}"


def as_markdown(frame: pd.DataFrame) -> str:
    def cell(text: object) -> str:
        return literal(text).replace("|", "\\|")

    table = _tabulated(frame.map(cell).rename(columns=cell), "pipe")
    # Padding to the longest cell would triple the size of a file that is read rendered.
    return re.sub(r" {2,}(?=\|)|(?<=\|) {2,}", " ", table)


def as_csv(frame: pd.DataFrame) -> str:
    def inert(value: object) -> object:
        """A spreadsheet would run text that starts like a formula."""
        if not isinstance(value, str):
            return value
        line = _one_line(value)
        return f"'{line}" if line.lstrip().startswith(("=", "+", "-", "@")) else line

    return frame.map(inert).to_csv(index=False, float_format="%.10g", lineterminator="\n")
