"""`kbuild ci`: one command that writes workflows, and three that their jobs call."""

import os
import shlex
import sys
from pathlib import Path
from typing import get_args

import click
import msgspec

from kbuild import manifest
from kbuild.bench.session import benchmark_files
from kbuild.ci import actions, jobs, workflows
from kbuild.ci.matrix import disk_warnings, make_matrices
from kbuild.ci.merging import merge, output_folders
from kbuild.ci.selection import covering, newest_targets, with_ci_matrix
from kbuild.cli.live import showing_progress
from kbuild.cli.options import FOLDER, config_option, project_argument
from kbuild.cli.output import print_findings, print_table, printable
from kbuild.errors import KbuildError, UsageError
from kbuild.findings import Finding
from kbuild.plan import make_plan
from kbuild.project import git
from kbuild.project.source import is_fetchable, open_project
from kbuild.settings import load_settings
from kbuild.target import AccelKind, Target

work_option = click.option(
    "--work", type=FOLDER, required=True, help="The job's folder, outside the project."
)


@click.group("ci")
def command() -> None:
    """Write and serve continuous-integration workflows."""


def _within(path: Path, root: Path) -> str:
    if not path.resolve().is_relative_to(root):
        raise UsageError(f"{path} is outside {root}, so a runner would not have it.")
    relative = path.resolve().relative_to(root).as_posix()
    return relative if relative == "." else f"./{relative}"


@command.command()
@project_argument
@click.option("--out", type=FOLDER, help="Default: .github/workflows in the project's repository.")
@click.option("--check", is_flag=True, help="Write nothing, and fail if the files are stale.")
@config_option
def github(project: str, out: Path | None, check: bool, config: Path | None) -> None:
    """Write GitHub Actions workflows for pull requests, tags and the newest torch."""
    if is_fetchable(project) and not os.path.isdir(project):
        if not config:
            raise UsageError("Give --config with the settings for a project that is not in this repository.")
        folder, root = None, git.repository_of(config.resolve().parent) or Path.cwd()
    elif os.path.isdir(project):
        folder = open_project(project).project
        root = git.repository_of(folder) or (Path.cwd() if folder.is_relative_to(Path.cwd()) else folder)
        project = _within(folder, root)
    else:
        raise UsageError(f"There is no folder {project}. Give a folder, a git URL, or NAME==VERSION.")
    settings = with_ci_matrix(load_settings(folder, config=config))
    files = workflows.render(project, _within(config, root) if config else "", settings)
    out = out or Path(os.path.relpath(root / ".github" / "workflows"))
    if check:
        if stale := workflows.stale(files, out):
            raise KbuildError(f"Stale: {', '.join(map(str, stale))}. Run it again without --check.")
        click.echo(f"The workflows in {out} are up to date.")
        return
    changed = workflows.write(files, out)
    for path in dict.fromkeys([*(out / name for name in files), *changed]):
        click.echo(
            f"{'unchanged' if path not in changed else 'wrote' if path.exists() else 'removed'} {path}"
        )
    print_findings(workflows.advice(settings), err=True)


@command.command()
@project_argument
@click.option("--scope", type=click.Choice(list(workflows.FILE_NAMES)), default="release", show_default=True)
@click.option("--gpus", type=bool, default=True, help="Whether this run may use the GPU runners.")
@click.option("--benchmark", type=bool, default=False, help="Whether to compare with the base commit.")
@click.option("--work", type=FOLDER, help="Write the planned manifest under this folder.")
@config_option
def plan(
    project: str, scope: str, gpus: bool, benchmark: bool, work: Path | None, config: Path | None
) -> None:
    """List a workflow's jobs, and give them to the runner as outputs."""
    with showing_progress():
        folder = open_project(project).project
        settings = with_ci_matrix(load_settings(folder, config=config))
        cells = make_plan(settings, folder).cells
        if scope == "check":
            cells = covering(cells)
        elif scope == "newest":
            if not work:
                raise UsageError("--scope newest needs --work, for the table of versions that its jobs read.")
            table = work / "plan" / "versions.toml"
            only = [target.id for target in newest_targets(cells, settings, table)]
            cells = make_plan(msgspec.structs.replace(settings, only=only, versions=str(table)), folder).cells
    runners: dict[AccelKind, list[str]] = {"cuda": settings.ci.cuda_runner, "rocm": settings.ci.rocm_runner}
    matrices = make_matrices(
        cells,
        settings.ci,
        gpus=[kind for kind, labels in runners.items() if gpus and labels],
        benchmark=benchmark and bool(benchmark_files(folder / settings.benchmarks)),
    )
    if work:
        with manifest.editing(work / "plan") as planned:
            planned.targets = [manifest.Record.of(cell.target) for cell in cells]
    for name, matrix in matrices.items():
        # An empty matrix is an error to GitHub, so the workflow skips a job whose output is empty.
        actions.set_output(name, msgspec.json.encode(matrix).decode() if matrix else "")
    print_table(
        ["job", "targets"], ([job.key, job.targets] for matrix in matrices.values() for job in matrix)
    )
    for warning in disk_warnings(cells, settings.ci):
        click.echo(actions.annotation(warning))


def _report(task: jobs.Task, ids: list[str], dist: Path) -> list[manifest.Record]:
    records = [record for record in manifest.read_manifest(dist).targets if record.id in ids]
    stages = jobs.STAGES_OF[task]
    for log in dict.fromkeys(record.stages[name].log for record in records for name in stages):
        if log and (dist / log).is_file():
            click.echo(actions.folded_log(dist / log))
    # Targets that share a build share its findings.
    for record in {record.built_by if task == "build" else record.id: record for record in records}.values():
        for line in actions.annotations(record, stages):
            click.echo(line)
    return records


@command.command()
@click.argument("task", type=click.Choice(get_args(jobs.Task)))
@project_argument
@click.option("--targets", required=True, help="As `kbuild ci plan` lists them.")
@click.option("--gpu", is_flag=True, help="This runner is meant to have a GPU, so finding none is a failure.")
@work_option
@config_option
def job(task: jobs.Task, project: str, targets: str, gpu: bool, work: Path, config: Path | None) -> None:
    """Run one job of a matrix: print each kbuild command, run it, then show its logs and findings."""
    workspace = jobs.Workspace(work)
    batches = [[Target.parse(text).id for text in batch.split(",")] for batch in targets.split()]
    if task != "build" and not workspace.gather("parts", workspace.dist):
        raise KbuildError("No build job left anything for this one. See why they failed.")
    failures = []
    for batch in batches:
        with jobs.batch_variables(alone=len(batches) == 1) as variables:
            for options in jobs.commands(task, batch, workspace, on_gpu=gpu):
                arguments = [task, project, *(["--config", str(config)] if config else []), *options]
                line = printable(f"kbuild {shlex.join(arguments)}")
                click.echo(f"$ {line}")
                status = jobs.run_kbuild(arguments, variables)
                records = _report(task, [each for each in batch if each in options], workspace.dist)
                # A project that is only for GPUs has nothing to build, or to time, on the CPU.
                outcomes = {record.stages[jobs.STAGES_OF[task][0]].status for record in records}
                if status and outcomes != {"skipped"}:
                    failures.append(status)
                    click.echo(actions.annotation(Finding("failed", "error", f"To repeat it: {line}", "")))
    reports = (workspace.benchmarks / name for name in ("comparison.md", "report.md"))
    if task == "bench" and (report := next(filter(Path.exists, reports), None)):
        actions.add_summary(report.read_text(encoding="utf-8"))
    sys.exit(failures[0] if failures else 0)


@command.command("merge")
@click.argument("parts", type=FOLDER)
@click.option("--out", type=FOLDER, default="dist", show_default=True, help="The folder to merge into.")
@click.option(
    "--results", metavar="WORDS", help="The results of the run's jobs: summarise, and fail if any did."
)
def merge_command(parts: Path, out: Path, results: str | None) -> None:
    """Join the output folders that lie in PARTS, and show what was planned, built, tested and published."""
    if not (folders := output_folders(parts)):
        raise UsageError(f"No folder in {parts} has a {manifest.FILE_NAME}.")
    records = merge(folders, out)
    rows = [actions.status_row(record) for record in records]
    totals = actions.status_totals(records)
    print_table(actions.STATUS_HEADER, ([printable(cell) for cell in row] for row in rows))
    click.echo(totals)
    if results is not None:
        actions.add_summary(f"### {totals}\n\n{actions.markdown_table(actions.STATUS_HEADER, rows)}")
        unfinished = any(record.failed or record.built.status == "not-run" for record in records)
        if unfinished or set(results.split()) - {"success", "skipped"}:
            raise KbuildError("Not every job of this run succeeded.")
