"""Writes the reports: Markdown, CSV, one self-contained HTML page, and its plots as SVG files."""

import base64
import hashlib
import math
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import jinja2

from kbuild.bench import figures, history, plots, store, tables
from kbuild.bench.comparison import Comparison
from kbuild.bench.history import Series
from kbuild.bench.results import Run
from kbuild.files import write_atomically

_TEMPLATES = Path(__file__).parent / "templates"


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals.update(figures=figures, plots=plots, log2=math.log2)
    return environment


def _title(all_series: Sequence[Series]) -> str:
    projects = dict.fromkeys(series.run.project for series in all_series if series.run.project)
    return f"{', '.join(projects)} benchmarks" if projects else "Benchmarks"


def provenance(series: Series) -> str:
    run = series.run
    parts = [f"{run.project} {run.version}".strip(), history.revision(run), run.date[:10]]
    return ", ".join(filter(None, [*parts, figures.describe(series.device, run.versions)]))


def text(all_series: Sequence[Series]) -> str:
    blocks = []
    for series in all_series:
        blocks += [f"{series.title}\n{provenance(series)}", tables.as_text(tables.summary(series.run))]
        blocks.append(figures.headline(series.run))
    for hardware, frame in tables.targets(all_series):
        blocks += [f"Targets on {hardware}", tables.as_text(frame)]
    return "\n\n".join(blocks)


def markdown(all_series: Sequence[Series]) -> str:
    blocks = [f"# {tables.literal(_title(all_series))}"]
    for series in all_series:
        blocks += [
            f"## {tables.literal(series.title)}",
            tables.literal(provenance(series)),
            f"**{figures.headline(series.run)}.** Times are medians; brackets hold the speed-up's interval.",
            tables.as_markdown(tables.summary(series.run)),
            "<details><summary>Every backend</summary>",
            tables.as_markdown(tables.backends(series.run)),
            "</details>",
        ]
    for hardware, frame in tables.targets(all_series):
        blocks += [f"## Targets on {tables.literal(hardware)}", tables.as_markdown(frame)]
    return "\n\n".join(blocks) + "\n"


def comparison_text(comparison: Comparison) -> str:
    table = tables.as_text(tables.changes(comparison))
    return "\n\n".join(
        filter(None, [table, "\n".join([*comparison.notes, tables.verdict_counts(comparison)])])
    )


def comparison_markdown(comparison: Comparison) -> str:
    blocks = [f"**Benchmarks: {tables.verdict_counts(comparison)}.**", *map(tables.literal, comparison.notes)]
    return "\n\n".join([*blocks, tables.as_markdown(tables.changes(comparison))]) + "\n"


def html(all_series: Sequence[Series]) -> str:
    script = (_TEMPLATES / "filters.js").read_text(encoding="utf-8")
    page = _templates().get_template("report.html")
    return page.render(
        title=_title(all_series),
        all_series=all_series,
        target_tables=tables.targets(all_series),
        provenance=provenance,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def write(folder: Path, all_series: Sequence[Series]) -> None:
    write_atomically(folder / "report.md", markdown(all_series))
    write_atomically(folder / "report.csv", tables.as_csv(tables.numbers(all_series)))
    write_atomically(folder / "report.html", html(all_series))


def publish(folder: Path, runs: Sequence[Run]) -> None:
    store.save(folder, runs)
    write(folder, history.gather(runs))


def write_plots(folder: Path, all_series: Sequence[Series]) -> None:
    """The plots of time against size, each as a file that a README can show."""
    template = _templates().get_template("standalone.svg")
    for series in all_series:
        for plot in plots.time_against_size(series):
            words = [plot.title, series.title if len(all_series) > 1 else ""]
            name = re.sub(r"\W+", "-", " ".join(words).lower(), flags=re.ASCII).strip("-")[:200]
            write_atomically(folder / f"{name}.svg", template.render(plot=plot, where=series.device.hardware))
