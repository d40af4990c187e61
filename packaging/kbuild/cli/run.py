"""`kbuild run`."""

from pathlib import Path
from typing import Any

import click

from kbuild.bench.session import Options
from kbuild.bench.stage import bench_stage
from kbuild.cli import options
from kbuild.cli.bench import keywords_option, print_runs, time_option
from kbuild.cli.build import build, rebuild_option
from kbuild.cli.live import showing_progress
from kbuild.cli.summary import finish


@click.command("run")
@options.project_argument
@options.out_option
@options.target_options
@options.build_options
@options.test_options
@rebuild_option
@keywords_option
@time_option
@click.option("--no-bench", is_flag=True, help="Leave out the benchmarks.")
@options.json_option
def command(
    project: str,
    out: Path,
    rebuild: bool,
    keywords: tuple[str, ...],
    seconds: float,
    no_bench: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Build, audit, test and benchmark each target, then print one summary.

    PROJECT is a folder, an sdist, a git URL or a requirement such as torch-scatter==2.1.2.
    """
    with showing_progress():
        pipeline = build(project, out, flags, rebuild)
        pipeline.test([record for record in pipeline.records if not record.failed])
        runs = [] if no_bench else bench_stage(pipeline, Options(keywords=keywords, seconds=seconds))
    if not as_json:
        print_runs(runs)
    finish(pipeline, as_json)
