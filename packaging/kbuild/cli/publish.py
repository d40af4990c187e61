"""`kbuild publish`."""

from pathlib import Path
from typing import Any, get_args

import click
import msgspec

from kbuild.cli.live import showing_progress
from kbuild.cli.options import FOLDER, config_option, json_option
from kbuild.cli.output import print_findings, print_json, print_table, printable
from kbuild.settings import Allowance, load_settings


@click.command("publish")
@click.argument("folder", metavar="[DIR]", type=FOLDER, default="dist")
@click.option("--to", multiple=True, metavar="DEST", help="Where to publish. Repeatable.")
@click.option("--dry-run", is_flag=True, help="Check everything and show the plan, but change nothing.")
@click.option(
    "--allow", multiple=True, type=click.Choice(get_args(Allowance)), help="Lift this refusal. Repeatable."
)
@click.option("--index-url", metavar="URL", help="Where pip reads the package index. Default: DEST/simple.")
@click.option("--drop-local", metavar="LABEL", help="Give package indexes only this build, less its +LABEL.")
@click.option("--repository", metavar="OWNER/NAME", help="The GitHub repository. Default: the workflow's.")
@click.option("--tag", help="The GitHub release's tag. Default: the workflow's.")
@click.option("--project", type=FOLDER, default=".", help="Take settings from this project.")
@config_option
@json_option
def command(
    folder: Path, project: Path, config: Path | None, dry_run: bool, as_json: bool, **options: Any
) -> None:
    """Publish the artifacts in DIR (default: dist).

    \b
    DEST is one of:
      a folder                  static pip indexes, a conda channel and a front page
      github-pages[:FOLDER]     the same, on the repository's gh-pages branch
      git+URL@BRANCH            the same, on any branch
      github-release            through gh; reads GH_TOKEN
      pypi, https://HOST/PATH   a package index, through twine; reads TWINE_USERNAME and TWINE_PASSWORD
      anaconda:OWNER[/LABEL]    through anaconda-client; reads ANACONDA_API_TOKEN
    """
    from kbuild.publish.publishing import deliver, planned

    settings = load_settings(project, config=config)
    given = {
        name: list(value) if isinstance(value, tuple) else value for name, value in options.items() if value
    }
    given["allow"] = [*settings.publish.allow, *options["allow"]]
    settings = msgspec.structs.replace(settings, publish=msgspec.structs.replace(settings.publish, **given))
    with showing_progress(), planned(folder, settings) as (deliveries, warnings):
        print_findings(warnings, err=True)
        licences = {
            (package.artifact.name, package.artifact.license)
            for each in deliveries
            for package in each.packages
        }
        for name, licence in sorted(licences):
            stated = (
                licence.strip().partition("\n")[0][:100] or "none stated; make sure that you may publish it"
            )
            click.echo(printable(f"licence of {name}: {stated}"), err=True)
        for delivery in [] if dry_run else deliveries:
            deliver(folder, delivery)
    rows: list[dict[str, Any]] = [
        {
            "file": package.file_name,
            "to": delivery.destination.name,
            "status": "already there" if state == "present" else "would publish" if dry_run else "published",
            "labels": package.labels,
        }
        for delivery in deliveries
        for package, state in zip(delivery.packages, delivery.states, strict=True)
    ]
    if as_json:
        print_json({"artifacts": rows, "findings": warnings})
    else:
        cells = ([row["file"], row["to"], row["status"], ", ".join(row["labels"])] for row in rows)
        print_table(["file", "to", "status", "labels"], ([printable(cell) for cell in row] for row in cells))
