"""`kbuild bench`."""

import dataclasses
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from kbuild import manifest, progress
from kbuild.bench import figures, history, store
from kbuild.bench.channel import Interpreter
from kbuild.bench.comparison import compare
from kbuild.bench.results import FORMAT, CaseResult, Results, Run
from kbuild.bench.session import Options, Session, Subject, benchmark_files
from kbuild.cli import options
from kbuild.cli.compare import print_comparison, threshold_option
from kbuild.cli.live import showing_progress
from kbuild.cli.output import print_error, print_json, printable
from kbuild.environment import active_environment, inspect_environment
from kbuild.errors import UsageError
from kbuild.files import write_atomically

if TYPE_CHECKING:
    from kbuild.pipeline import Pipeline

_SECONDS = click.FloatRange(min=0, max=86_400, min_open=True)
keywords_option = click.option(
    "-k", "keywords", multiple=True, metavar="WORD", help="Only benchmarks so named. Repeatable."
)
time_option = click.option(
    "--time",
    "seconds",
    type=_SECONDS,
    default=Options.seconds,
    metavar="SECONDS",
    help="Most sampling for one benchmark case. Default: 0.5.",
)


def print_runs(runs: Sequence[Run]) -> None:
    if runs:
        from kbuild.bench import report

        click.echo(printable(report.text(history.gather(runs))) + "\n")


def _case_lines(run: Run, case: CaseResult) -> str:
    heading = f"{case.title} on {case.device}"
    if case.status != "ok":
        return f"{heading}: {figures.STATUS_WORDS[case.status]}: {case.detail}"
    lines = [f"{heading}: {figures.outcome(case)} {figures.factor(figures.speedup(case))}"]
    for each in case.backends:
        cells = figures.backend_cells(run, case, each)
        name, time = each.backend + " *" * (each.role == "ours"), cells.pop("time")
        unlabelled = ("noise", "rate", "notes")
        rest = [
            text if column in unlabelled else f"{column} {text}" for column, text in cells.items() if text
        ]
        lines.append(f"  {name:<22}{time:>13}  {'  '.join(rest)}")
    return "\n".join(lines)


def _time_in_place(
    path: Path, chosen: Options, out: Path | None, as_json: bool, flags: dict[str, Any]
) -> None:
    settings = options.settings_from(flags, path if path.is_dir() else None)
    files = benchmark_files(path) or benchmark_files(path / settings.benchmarks)
    if not files:
        raise UsageError(f"There is no bench_*.py that imports kbuild.bench in {path}.")
    environment = inspect_environment(settings.env) if settings.env else active_environment()
    interpreter = Interpreter(
        python=environment.python if environment else sys.executable,
        on_output=lambda line: click.echo(printable(line), nl=False, err=True),
    )
    subject = Subject(interpreter=interpreter, files=files)
    run = subject.run

    def show(run: Run, case: CaseResult, done: int, total: int) -> None:
        click.echo(printable(f"[{done}/{total}] {_case_lines(run, case)}"), err=as_json)
        if out:
            store.save(out, [run])

    Session([subject], chosen).run(show)
    for device in run.devices.values():
        click.echo(printable(f"{device.hardware}: {figures.describe(device, run.versions)}"), err=as_json)
    click.echo(f"{figures.headline(run)}; {run.seconds} s", err=as_json)
    if out:
        from kbuild.bench import report

        report.publish(out, [run])
    if as_json:
        print_json(Results(format=FORMAT, runs=[run]))
    run.raise_failures()


def _artifacts(project: str | None, folder: Path, against: str | None, flags: dict[str, Any]) -> "Pipeline":
    """The artifacts in `folder`, built first if there are none."""
    from kbuild.bench.stage import project_benchmarks, source_at
    from kbuild.cli.build import build
    from kbuild.cli.test import open_artifacts
    from kbuild.project.source import Source, open_project

    def require_benchmarks(source: Source | None) -> None:
        settings = options.settings_from(flags, source.project if source else None)
        if not project_benchmarks(source, settings):
            where = source.project / settings.benchmarks if source else "sight; give PROJECT"
            raise UsageError(f"There is no bench_*.py that imports kbuild.bench in {where}.")

    # "This code against that commit" must not time whatever an earlier build left behind.
    is_default = click.get_current_context().get_parameter_source("artifacts") is ParameterSource.DEFAULT
    if (against and is_default) or not any([*folder.glob("*.whl"), *folder.rglob("*.conda")]):
        current = open_project(project or ".", offline=options.settings_from(flags, None).offline)
        require_benchmarks(current)
        if against and not _holds_artifacts(against):
            source_at(current, against)  # A mistyped name should not cost a build.
        pipeline = build(project or ".", folder, flags, False)
        if not any(record.artifact for record in pipeline.records):
            pipeline.raise_first_error()
        pipeline.records = [record for record in pipeline.records if record.artifact]
        return pipeline
    pipeline = open_artifacts(project, folder, flags)
    require_benchmarks(source := pipeline.source)
    built_from = {record.provenance.commit for record in pipeline.records if record.provenance}
    if source and source.in_git and (source.is_dirty() or built_from != {source.commit()}):
        progress.note(f"The artifacts in {folder} may be older than the source; `kbuild build` renews them.")
    return pipeline


def _holds_artifacts(against: str) -> bool:
    return os.path.isfile(os.path.join(against, manifest.FILE_NAME))


def _baseline(against: str, pipeline: "Pipeline", flags: dict[str, Any]) -> "Pipeline":
    from kbuild.artifacts import select_artifacts
    from kbuild.bench.stage import BASELINE_FOLDER, source_at
    from kbuild.pipeline import Pipeline
    from kbuild.plan import Cell, Plan
    from kbuild.target import Target

    assert pipeline.source is not None
    if _holds_artifacts(against):
        same_targets = {"only": tuple(record.id for record in pipeline.records)}
        settings = options.settings_from(flags | same_targets, pipeline.source.project)
        baseline = Pipeline(None, settings, Path(against), pipeline.environment)
        baseline.records = select_artifacts(Path(against), settings, None, narrowed=True).records
        return baseline
    source = source_at(pipeline.source, against)
    settings = options.settings_from(flags, source.project)
    baseline = Pipeline(source, settings, pipeline.out / BASELINE_FOLDER, pipeline.environment)
    with progress.step(f"building {against}"):
        baseline.build(
            Plan([Cell(each.target, Target.parse(each.built_by)) for each in pipeline.records], [])
        )
    baseline.raise_first_error()
    return baseline


@click.command("bench")
@click.argument("project", required=False)
@options.from_option
@click.option("--out", type=options.FOLDER, help="Where results and reports go. Default: the --from folder.")
@keywords_option
@click.option("--against", metavar="REF", help="Compare with this commit, or with a folder of artifacts.")
@threshold_option
@click.option(
    "--device",
    "devices",
    multiple=True,
    type=click.Choice(["cpu", "cuda"]),
    help="Repeatable. Default: the GPU if there is one.",
)
@time_option
@click.option(
    "--timeout", default=Options.timeout, type=_SECONDS, metavar="SECONDS", help="When a call has hung."
)
@click.option("--no-peers", is_flag=True, help="Time only the project's own backends.")
@click.option(
    "--peers",
    "peer_folders",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    help="A further folder to import peers from. Repeatable.",
)
@click.option("--no-build", is_flag=True, help="Time what the environment imports. PROJECT may be one file.")
@options.target_options
@options.build_options
@options.json_option
def command(
    project: str | None,
    artifacts: Path,
    out: Path | None,
    against: str | None,
    no_build: bool,
    as_json: bool,
    **flags: Any,
) -> int:
    """Check and time the project's benchmarks on the artifacts in --from, building them if there are none."""
    chosen = Options(
        **{each.name: flags.pop(each.name) for each in dataclasses.fields(Options) if each.name in flags}
    )
    if no_build:
        if against:
            raise UsageError("--against compares two builds, so it cannot go with --no-build.")
        _time_in_place(Path(project or "."), chosen, out, as_json, flags)
        return 0

    from kbuild.bench import report
    from kbuild.bench.stage import Bench
    from kbuild.preconditions import require_writable

    out = out or artifacts
    require_writable(out)
    with showing_progress():
        pipeline = _artifacts(project, artifacts, against, flags)
        bench = Bench(pipeline, out, chosen, _baseline(against, pipeline, flags) if against else None)
        bench.time(pipeline.records)

    if not bench.runs and not pipeline.errors:
        raise UsageError(f"Nothing was timed: {pipeline.records[0].benchmarked.detail}.")
    codes = [error.exit_code for _, error in pipeline.errors]
    if bench.baseline_runs:
        comparison = compare(bench.baseline_runs, bench.runs, chosen.threshold)
        write_atomically(out / "comparison.md", report.comparison_markdown(comparison))
        print_comparison(comparison, as_json=as_json)
        codes += [1] if comparison.regressions else []
    elif as_json:
        print_json(Results(format=FORMAT, runs=bench.runs))
    else:
        print_runs(bench.runs)
    if bench.runs:
        click.echo(f"Results and reports are in {out}.", err=True)
    for target_id, error in pipeline.errors:
        click.echo(f"\n{target_id}", err=True)
        print_error(error)
    return min(codes, default=0)
