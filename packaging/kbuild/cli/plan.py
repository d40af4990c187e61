"""`kbuild plan`."""

import os
from pathlib import Path
from typing import Any

import click
import msgspec

from kbuild.cli import options
from kbuild.cli.output import print_json, print_table
from kbuild.errors import UsageError
from kbuild.plan import make_plan


def _local_project(project: str) -> Path | None:
    """A remote project is not fetched for its settings: planning wheels never needs the network."""
    if os.path.isdir(project):
        return Path(project)
    if os.path.isfile(project):
        from kbuild.project.source import open_project

        return open_project(project).project
    if project.startswith((".", "/", "~")) or ("/" in project and ":" not in project):
        raise UsageError(f"There is no project at {project}.")
    return None


@click.command("plan")
@options.project_argument
@options.target_options
@options.build_options
@options.json_option
def command(project: str, as_json: bool, **flags: Any) -> None:
    """List the targets that the settings select, and why others are skipped."""
    folder = _local_project(project)
    plan = make_plan(options.settings_from(flags, folder), folder)
    if as_json:
        targets = [
            {
                "id": cell.target.id,
                **msgspec.structs.asdict(cell.target),
                "built_by": cell.build.id,
                "testable": cell.testable,
            }
            for cell in plan.cells
        ]
        print_json(
            {"targets": targets, "builds": [target.id for target in plan.builds()], "skipped": plan.skipped}
        )
        return
    rows = []
    for cell in plan.cells:
        action = "build and test" if cell.testable else "build only: no torch to test it with"
        rows.append(
            [cell.target.id, action if cell.build == cell.target else f"test the wheel of {cell.build.id}"]
        )
    print_table(["target", "plan"], [*rows, *([skip.id, f"skip: {skip.reason}"] for skip in plan.skipped)])
