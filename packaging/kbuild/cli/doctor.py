"""`kbuild doctor`."""

import os
import sys
from pathlib import Path
from typing import Any

import click

from kbuild.cli.findings import show
from kbuild.cli.options import environment_options, json_option, settings_from
from kbuild.doctor import examine
from kbuild.environment import active_environment, inspect_environment
from kbuild.errors import MachineError
from kbuild.findings import errors_in
from kbuild.preconditions import require_supported_machine
from kbuild.project.source import is_project, open_project


@click.command("doctor")
@click.argument("project", required=False)
@environment_options
@json_option
def command(project: str | None, as_json: bool, **options: Any) -> int:
    """Check the machine, the environment, its installed extensions, and PROJECT.

    PROJECT defaults to this folder, if that is a project.
    """
    require_supported_machine()
    spec = project or ("." if is_project(Path()) else None)
    folder = open_project(spec, offline=bool(options["offline"])).project if spec else None
    settings = settings_from(options, folder)
    activated = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX") or sys.executable
    environment = (None if settings.env else active_environment()) or inspect_environment(
        settings.env or activated
    )
    findings = examine(environment, folder, settings)
    show(findings, as_json, "No problem found.")
    return MachineError.exit_code if errors_in(findings) else 0
