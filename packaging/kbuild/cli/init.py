"""`kbuild init`."""

from pathlib import Path

import click

from kbuild.initial import write_starting_settings
from kbuild.project.source import open_project


@click.command("init")
@click.argument("project", default=".", type=click.Path(exists=True, file_okay=False, path_type=Path))
def command(project: Path) -> None:
    """Write starting settings: [tool.kbuild] in pyproject.toml, or kbuild.toml if there is none."""
    path = write_starting_settings(open_project(str(project)))
    click.echo(f"Wrote the settings to {path}. See the targets with `kbuild plan`.")
