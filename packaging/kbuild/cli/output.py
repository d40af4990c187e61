"""Printing that the commands share. Results go to stdout; progress and errors to stderr."""

import re
from collections.abc import Iterable, Sequence

import click
import msgspec

from kbuild.errors import KbuildError
from kbuild.findings import Finding
from kbuild.secrets import redact

_COLOURS = {"error": "red", "warning": "yellow", "info": "blue"}


def printable(text: str) -> str:
    """Text from logs and projects, less secrets and whatever a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", redact(text))


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def print_findings(findings: Iterable[Finding], *, err: bool = False) -> None:
    for finding in findings:
        label = click.style(f"{finding.severity} [{finding.kind}]", fg=_COLOURS[finding.severity], bold=True)
        click.echo(f"{label} {printable(finding.evidence)}".replace("\n", "\n  "), err=err)
        if finding.fix:
            click.echo(f"  fix: {printable(finding.fix)}".replace("\n", "\n       "), err=err)


def print_error(error: KbuildError) -> None:
    click.echo(f"{click.style('error:', fg='red', bold=True)} {printable(str(error))}", err=True)
    print_findings(error.findings, err=True)
    if error.log:
        click.echo(f"  log: {error.log}", err=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Aligned columns that are never cut or wrapped, so that ids and file names can be copied."""
    lines = [[click.style(title, bold=True) for title in header], *rows]
    widths = [max(len(click.unstyle(cell)) for cell in column) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (
            cell + " " * (width - len(click.unstyle(cell))) for cell, width in zip(line, widths, strict=True)
        )
        click.echo("  ".join(cells).rstrip())
