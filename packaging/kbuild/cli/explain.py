"""`kbuild explain`."""

from typing import BinaryIO

import click

from kbuild.cli.findings import show
from kbuild.cli.options import json_option
from kbuild.explain import explain_stream


@click.command("explain")
@click.argument("log", type=click.File("rb"))
@click.option("--env", metavar="PYTHON", help="Write the fixes for this interpreter and its torch.")
@json_option
def command(log: BinaryIO, env: str | None, as_json: bool) -> None:
    """Name the first real cause in LOG (- is standard input), and the fix."""
    facts = {}
    if env:
        from kbuild.advice import facts_of
        from kbuild.environment import inspect_environment

        environment = inspect_environment(env)
        facts = facts_of(environment.torch, environment)
    show(explain_stream(log, facts), as_json, "No error found in this log.")
