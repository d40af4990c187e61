"""`kbuild test`."""

from pathlib import Path
from typing import Any

import click

from kbuild.artifacts import select_artifacts, source_for
from kbuild.cli import options
from kbuild.cli.live import showing_progress
from kbuild.cli.summary import finish
from kbuild.pipeline import Pipeline


def open_artifacts(
    project: str | None, folder: Path, flags: dict[str, Any], *, needs_source: bool = True
) -> Pipeline:
    """A pipeline whose records are the artifacts in `folder` that the flags choose."""
    given = options.settings_from(flags, None)
    source, bundled_tests = source_for(
        project, folder, offline=given.offline, needed=needs_source and not given.tests
    )
    location = source.project if source else None
    settings = options.settings_from(flags | {"tests": given.tests or bundled_tests or None}, location)
    narrowed = bool(given.python or given.torch or given.accel or given.format or given.only)
    selection = select_artifacts(folder, settings, location, narrowed=narrowed)
    pipeline = Pipeline(source, settings, folder, selection.environment)
    pipeline.records = selection.records
    return pipeline


@click.command("test")
@click.argument("project", required=False)
@options.from_option
@options.target_options
@options.test_options
@click.option("--import-only", is_flag=True, help="Check that everything loads, and run no tests.")
@options.json_option
def command(project: str | None, artifacts: Path, import_only: bool, as_json: bool, **flags: Any) -> None:
    """Install built artifacts apart from the source, load them, and run the project's tests."""
    with showing_progress():
        pipeline = open_artifacts(project, artifacts, flags, needs_source=not import_only)
        pipeline.test(pipeline.records, import_only=import_only)
    finish(pipeline, as_json)
