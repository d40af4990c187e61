"""The geometry of the report's plots. `templates/plot.svg` draws it.

They are plain SVG styled by CSS, so that they follow dark mode and a thousand of them take no time.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from kbuild.bench import figures
from kbuild.bench.history import Point, Series
from kbuild.bench.results import CaseResult

WIDTH, LEFT, RIGHT, TOP = 420, 54, 404, 30
PEER_COLOURS = 6
MOST_MARKED_COMMITS = 20


@dataclass
class Line:
    label: str
    style: str
    path: str
    #: Position and tooltip.
    marks: list[tuple[float, float, str]] = field(default_factory=list)


@dataclass
class Plot:
    title: str
    bottom: int
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line]
    operator: str = ""
    stage: str = ""


class _LogAxis:
    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        low, high = math.log10(min(values)), math.log10(max(values))
        margin = max(0.06 * (high - low), 0.2 - (high - low) / 2)  # Noise must not look like a cliff.
        self._low, self._high, self._start = low - margin, high + margin, start
        self._scale = (end - start) / (self._high - self._low)

    def __call__(self, value: float) -> float:
        return round(self._start + (math.log10(value) - self._low) * self._scale, 1)

    def ticks(self, label: Callable[[float], str]) -> list[tuple[float, str]]:
        span = self._high - self._low
        mantissas = (1, 1.5, 2, 3, 5, 7) if span < 0.9 else (1, 2, 5) if span < 2 else (1,)
        exponents = range(math.floor(self._low), math.ceil(self._high) + 1, math.ceil(span / 7))
        values = [mantissa * 10.0**exponent for exponent in exponents for mantissa in mantissas]
        return [
            (self(value), label(value)) for value in values if self._low <= math.log10(value) <= self._high
        ]


def _round_number(value: float, units: Sequence[str]) -> str:
    power = min(max(0, math.floor(math.log10(value) / 3 + 1e-9)), len(units) - 1)
    return f"{value / 1000**power:g}{units[power]}"


def _time_label(microseconds: float) -> str:
    return _round_number(microseconds, (" µs", " ms", " s"))


def _path(points: Sequence[tuple[float, float]]) -> str:
    return " ".join([f"{x:g},{y:g}" for x, y in points])


def backend_styles(series: Series) -> dict[str, str]:
    """A CSS class for each backend, the same in every plot."""
    roles = {each.backend: each.role for case in series.run.cases for each in case.timed()}
    ours = [name for name, role in roles.items() if role == "ours"]
    others = [name for name in roles if name not in ours]
    return {name: f"ours{index % 3}" for index, name in enumerate(ours)} | {
        name: f"peer{index % PEER_COLOURS}" for index, name in enumerate(others)
    }


def time_against_size(series: Series) -> Iterator[Plot]:
    """One plot for each pass of each operator that was timed at more than one size."""
    groups: defaultdict[tuple[str, str], list[tuple[float, CaseResult]]] = defaultdict(list)
    for case in series.run.cases:
        if case.size and case.timed() and (case.metric == "device" or case.device == "cpu"):
            groups[case.operator, case.stage].append((case.size, case))
    styles = backend_styles(series)
    for (operator, stage), sized in groups.items():
        if len({size for size, _ in sized}) > 1:
            sized.sort(key=lambda entry: entry[0])
            yield _size_plot(f"{operator}, {stage}", sized, styles, series.device.copy_bytes_per_s)


def _size_plot(
    title: str, sized: Sequence[tuple[float, CaseResult]], styles: dict[str, str], copy_rate: float | None
) -> Plot:
    bottom = 220
    x = _LogAxis([size for size, _ in sized], LEFT, RIGHT)
    y = _LogAxis([each.time for _, case in sized for each in case.timed()], bottom, TOP)
    marks: defaultdict[str, list[tuple[float, float, str]]] = defaultdict(list)
    for size, case in sized:
        for each in sorted(case.timed(), key=lambda each: each.role == "ours"):
            tooltip = f"{case.name}: {each.backend} {figures.duration(each.time)}"
            marks[each.backend].append((x(size), y(each.time), tooltip))
    lines = [Line(name, styles[name], _path([mark[:2] for mark in own]), own) for name, own in marks.items()]
    in_bytes = all(size == case.bytes for size, case in sized)
    if in_bytes and copy_rate:
        floor = copy_rate * min(each.time for _, case in sized for each in case.timed()) / 1e6 / 1.1
        ends = [max(floor, sized[0][0]), sized[-1][0]]
        if ends[0] < ends[1] and y(ends[1] / copy_rate * 1e6) >= TOP:
            limit = [(x(size), y(size / copy_rate * 1e6)) for size in ends]
            lines.insert(0, Line("memory copy", "limit", _path(limit)))
    units = (" B", " kB", " MB", " GB", " TB") if in_bytes else ("", "k", "M", "G", "T")
    in_ops = all(size == case.ops for size, case in sized)
    return Plot(
        title=title,
        bottom=bottom,
        x_label="bytes moved" if in_bytes else "operations" if in_ops else "size",
        x_ticks=x.ticks(lambda value: _round_number(value, units)),
        y_ticks=y.ticks(_time_label),
        lines=lines,
        operator=sized[0][1].operator,
        stage=sized[0][1].stage,
    )


def time_over_commits(points: Sequence[Point], case: CaseResult) -> Plot | None:
    key, bottom = case.key, 130
    step = (RIGHT - LEFT - 40) / max(1, len(points) - 1)
    known = [
        (round(LEFT + 20 + index * step, 1), point.times[key], point.label)
        for index, point in enumerate(points)
        if key in point.times
    ]
    if len(known) < 2:
        return None
    y = _LogAxis([time for _, time, _ in known], bottom, TOP)
    line = Line("", "ours0", _path([(x, y(time)) for x, time, _ in known]))
    # In a long history, only the commits at which the time jumped most are marked.
    jumps = {index: abs(math.log(known[index][1] / known[index - 1][1])) for index in range(1, len(known))}
    largest = [index for index in sorted(jumps, key=jumps.__getitem__)[-5:] if jumps[index] > 0.1]
    marked = largest if len(known) > MOST_MARKED_COMMITS else [0, *jumps]
    for x, time, label in (known[index] for index in marked):
        line.marks.append((x, y(time), f"{label}: {figures.duration(time)}"))
    ticks = range(0, len(points), math.ceil(len(points) / 4))
    return Plot(
        title="Our time over commits",
        bottom=bottom,
        x_label="",
        x_ticks=[(round(LEFT + 20 + index * step, 1), points[index].label) for index in ticks],
        y_ticks=y.ticks(_time_label),
        lines=[line],
    )
