"""The one table that ends a run."""

import sys

import click

from kbuild.cli.live import duration
from kbuild.cli.output import print_error, print_findings, print_json, print_table, printable
from kbuild.errors import UsageError
from kbuild.manifest import STAGES, Stage
from kbuild.pipeline import Pipeline
from kbuild.plan import Plan

_WORDS = {
    "not-run": "-",
    "no-tests": "no tests",
    "none-collected": "none collected",
    "all-skipped": "all skipped",
}
_COLOURS = {"passed": "green", "failed": "red", "not-run": None}


def _cell(name: str, stage: Stage, reused: bool) -> str:
    text = _WORDS.get(stage.status, "ok" if stage.status == "passed" else stage.status)
    if name == "built" and stage.status == "passed":
        text = "reused" if reused else duration(stage.seconds)
    elif name == "tested" and stage.counts and stage.status != "all-skipped":
        text = ", ".join(f"{number} {outcome}" for outcome, number in stage.counts.items())
        text = f"failed: {text}" if stage.status == "failed" and "failed" not in stage.counts else text
    if name == "tested" and stage.device and stage.status in ("passed", "failed"):
        text += f" on {printable(stage.device)}"
    return click.style(text, fg=_COLOURS.get(stage.status, "yellow"))


def print_skipped(plan: Plan) -> None:
    for skip in plan.skipped:
        click.echo(f"skipped {skip.id}: {skip.reason}", err=True)


def finish(pipeline: Pipeline, as_json: bool) -> None:
    """Print the errors and the table, then exit with the status that they call for."""
    records = pipeline.records
    for target_id, error in pipeline.errors:
        click.echo(f"\n{target_id}", err=True)
        print_error(error)
    notices = {finding for record in records for finding in record.audited.findings if not record.failed}
    print_findings([finding for finding in notices if finding.severity == "warning"], err=True)
    for record in records:
        for reason in {stage.detail for stage in record.stages.values() if stage.status == "skipped"}:
            click.echo(f"{record.id}: skipped, as {printable(reason)}", err=True)
    if as_json:
        print_json({"targets": records})
    else:
        shown = [
            name for name in STAGES if any(record.stages[name].status != "not-run" for record in records)
        ]
        rows = (
            [
                record.id,
                *(_cell(name, record.stages[name], record.id in pipeline.reused) for name in shown),
                printable(record.artifact.file) if record.artifact else "",
            ]
            for record in records
        )
        print_table(["target", *shown, "artifact"], rows)
    if codes := [error.exit_code for _, error in pipeline.errors]:
        sys.exit(min(codes))
    if all(record.built.status == "skipped" for record in records):
        raise UsageError("No target is left. Choose another accelerator with --accel.")
