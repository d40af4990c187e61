"""`kbuild run`."""

from pathlib import Path
from typing import Any

import click

from kbuild.cli import options
from kbuild.cli.build import build, rebuild_option
from kbuild.cli.live import showing_progress
from kbuild.cli.summary import finish


@click.command("run")
@options.project_argument
@options.out_option
@options.target_options
@options.build_options
@options.test_options
@rebuild_option
@options.json_option
def command(project: str, out: Path, rebuild: bool, as_json: bool, **flags: Any) -> None:
    """Build, audit, test and benchmark each target, then print one summary.

    PROJECT is a folder, an sdist, a git URL or a requirement such as torch-scatter==2.1.2.
    """
    with showing_progress():
        pipeline = build(project, out, flags, rebuild)
        pipeline.test([record for record in pipeline.records if not record.failed])
    finish(pipeline, as_json)
