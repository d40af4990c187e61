"""`kbuild build`."""

from pathlib import Path
from typing import Any

import click

from kbuild.cli import options
from kbuild.cli.live import showing_progress
from kbuild.cli.summary import finish, print_skipped
from kbuild.pipeline import Pipeline
from kbuild.plan import make_plan
from kbuild.preconditions import require_supported_machine
from kbuild.project.source import open_project
from kbuild.testing.bundle import set_aside_if_stale, write_bundle

rebuild_option = click.option("--rebuild", is_flag=True, help="Build even the targets that are unchanged.")


def build(project: str, out: Path, flags: dict[str, Any], rebuild: bool) -> Pipeline:
    require_supported_machine()
    source = open_project(project, offline=options.settings_from(flags, None).offline)
    settings = options.settings_from(flags, source.project)
    plan = make_plan(settings, source.project)
    print_skipped(plan)
    pipeline = Pipeline(source, settings, out, plan.environment)
    set_aside_if_stale(source, settings, pipeline.out)
    pipeline.build(plan, rebuild=rebuild)
    return pipeline


@click.command("build")
@options.project_argument
@options.out_option
@options.target_options
@options.build_options
@rebuild_option
@click.option("--bundle", is_flag=True, help="Add what `test` and `bench` need on an offline machine.")
@options.tests_option
@options.json_option
def command(project: str, out: Path, rebuild: bool, bundle: bool, as_json: bool, **flags: Any) -> None:
    """Make and audit wheels or conda packages.

    PROJECT is a folder, an sdist, a git URL or a requirement such as torch-scatter==2.1.2.
    """
    with showing_progress():
        pipeline = build(project, out, flags, rebuild)
        if bundle and pipeline.source:
            write_bundle(
                pipeline.source, pipeline.settings, pipeline.records, pipeline.out, pipeline.environment
            )
    finish(pipeline, as_json)
