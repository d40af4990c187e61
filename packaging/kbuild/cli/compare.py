"""`kbuild compare`."""

from pathlib import Path

import click

from kbuild.bench import store
from kbuild.bench.comparison import Comparison, compare
from kbuild.cli import options
from kbuild.cli.output import print_json, printable

threshold_option = click.option(
    "--threshold",
    type=click.FloatRange(min=0, min_open=True),
    callback=lambda _context, _option, percent: percent and percent / 100,
    metavar="PERCENT",
    help="The least change that counts. Default: 5 if interleaved; else 10 on a GPU and 35 on a CPU.",
)


def print_comparison(comparison: Comparison, *, as_json: bool, markdown: bool = False) -> None:
    if as_json:
        print_json(comparison)
        return
    from kbuild.bench import report

    click.echo(printable((report.comparison_markdown if markdown else report.comparison_text)(comparison)))


@click.command("compare")
@click.argument("old", type=click.Path(path_type=Path))
@click.argument("new", type=click.Path(path_type=Path))
@threshold_option
@click.option("--markdown", is_flag=True, help="Print Markdown, as for a pull request.")
@options.json_option
def command(old: Path, new: Path, threshold: float | None, markdown: bool, as_json: bool) -> int:
    """Say for each case whether NEW is faster than OLD, slower, the same, or unclear.

    Each is a results.json or its folder. Exits 1 if a case became slower or broke.
    """
    comparison = compare(store.load(old), store.load(new), threshold)
    print_comparison(comparison, as_json=as_json, markdown=markdown)
    return 1 if comparison.regressions else 0
