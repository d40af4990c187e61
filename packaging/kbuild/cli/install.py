"""`kbuild install`."""

from typing import Any

import click

from kbuild.cli import options
from kbuild.cli.live import showing_progress
from kbuild.environment import active_environment, inspect_environment
from kbuild.errors import MachineError
from kbuild.install import build_and_install, install_prebuilt
from kbuild.preconditions import require_supported_machine
from kbuild.project.source import open_project


@click.command("install")
@click.argument("project")
@click.option("--accel", metavar="NAME", help="Default: that of the environment's torch.")
@click.option("--index", metavar="URL", help="Take a wheel published there if one fits, and build otherwise.")
@options.environment_options
@options.build_options
def command(project: str, index: str | None, **flags: Any) -> None:
    """Build for the active environment and install there, leaving its torch alone.

    PROJECT is a folder, an sdist, a git URL or a requirement such as torch-scatter==2.1.2.
    """
    require_supported_machine()
    given = options.settings_from(flags, None)
    environment = inspect_environment(given.env) if given.env else active_environment()
    if not environment:
        raise MachineError(
            "The active environment has no torch. Install torch there, or name one with --env."
        )
    torch = environment.require_torch()
    with showing_progress():
        installed = install_prebuilt(index, project, given, environment) if index else []
        if not installed:
            source = open_project(project, offline=given.offline)
            installed = build_and_install(
                source, options.settings_from(flags, source.project), environment, given
            )
    click.echo(f"Installed {', '.join(installed)} beside torch {torch.version} in {environment.prefix}.")
