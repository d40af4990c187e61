"""`kbuild report`."""

from pathlib import Path

import click

from kbuild.cli import options
from kbuild.cli.output import printable
from kbuild.errors import UsageError


@click.command("report")
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--out", type=options.FOLDER, help="Where the reports go. Default: beside the first path.")
@click.option("--plots", is_flag=True, help="Also write each plot to plots/ as an SVG file.")
def command(paths: tuple[Path, ...], out: Path | None, plots: bool) -> None:
    """Render stored results as report.md, report.csv and report.html.

    PATHS are results files, or folders that hold any number of them at any depth. The newest run of each
    target and device is shown in full, and the others make its history.
    """
    from kbuild.bench import history, report, store

    all_series = history.gather(store.load_all(paths))
    if not all_series:
        raise UsageError(f"The results in {', '.join(map(str, paths))} hold no cases.")
    out = out or (paths[0] if paths[0].is_dir() else paths[0].parent)
    report.write(out, all_series)
    if plots:
        report.write_plots(out / "plots", all_series)
    click.echo(printable(report.text(all_series)))
    click.echo(f"Wrote {out / 'report.html'}, report.md and report.csv.", err=True)
