"""How doctor, audit and explain print their answer."""

from collections.abc import Sequence

import click

from kbuild.cli.output import print_findings, print_json
from kbuild.findings import Finding


def show(findings: Sequence[Finding], as_json: bool, all_clear: str) -> None:
    if as_json:
        print_json({"findings": findings})
        return
    print_findings(findings)
    if all(finding.severity == "info" for finding in findings):
        click.echo(all_clear)
