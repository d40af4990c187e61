"""`kbuild bench`."""

import sys
from pathlib import Path
from typing import Any

import click

from kbuild.bench import figures, stats, store
from kbuild.bench.channel import Interpreter
from kbuild.bench.results import CaseResult, Run
from kbuild.bench.session import Options, Session, Subject, benchmark_files
from kbuild.cli import options
from kbuild.cli.output import printable
from kbuild.environment import active_environment, inspect_environment
from kbuild.errors import KbuildError, UsageError

_SECONDS = click.FloatRange(min=0, max=86_400, min_open=True)


def _case_lines(run: Run, case: CaseResult) -> list[str]:
    heading = f"{case.title} on {case.device}"
    if case.status != "ok":
        return [f"{heading}: {figures.STATUS_WORDS[case.status]}: {case.detail}"]
    lines = [f"{heading}: {figures.outcome(case)} {figures.factor(figures.speedup(case))}"]
    for each in case.backends:
        share = figures.copy_share(run, case, each)
        details = [
            f"±{stats.noise(each.samples):.1%}" if len(each.samples) > 2 else "",
            f"host {figures.duration(each.host_us)}" if each.host_us else "",
            f"{figures.percent(share)} of copy" if share else "",
            figures.operation_rate(case, each),
            f"peak {figures.memory(each.peak_bytes)}" if each.peak_bytes else "",
            *figures.notes(case, each),
        ]
        name = each.backend + " *" * (each.role == "ours")
        lines.append(f"  {name:<22}{figures.time_or_status(each):>13}  {'  '.join(filter(None, details))}")
    return lines


@click.command("bench")
@options.project_argument
@click.option("-k", "keywords", multiple=True, metavar="WORD", help="Only cases so named. Repeatable.")
@click.option("--device", "devices", multiple=True, type=click.Choice(["cpu", "cuda"]), help="Repeatable.")
@click.option("--time", "seconds", type=_SECONDS, default=Options.seconds, help="Most sampling a case.")
@click.option("--timeout", type=_SECONDS, default=Options.timeout, help="Seconds until a call has hung.")
@click.option("--no-peers", is_flag=True, help="Time only the project's own backends.")
@click.option("--no-build", is_flag=True, help="Time what the environment can already import.")
@click.option("--out", type=options.FOLDER, help="The folder for the results.")
@options.environment_options
def command(
    project: str,
    keywords: tuple[str, ...],
    devices: tuple[str, ...],
    seconds: float,
    timeout: float,
    no_peers: bool,
    no_build: bool,
    out: Path | None,
    **flags: Any,
) -> None:
    """Check and time a project's benchmarks."""
    if not no_build:
        raise UsageError("Give --no-build.")
    path = Path(project)
    settings = options.settings_from(flags, path if path.is_dir() else None)
    files = benchmark_files(path) or benchmark_files(path / settings.benchmarks)
    if not files:
        raise UsageError(f"There is no bench_*.py in {path} or {path / settings.benchmarks}.")
    environment = inspect_environment(settings.env) if settings.env else active_environment()
    interpreter = Interpreter(
        python=environment.python if environment else sys.executable,
        on_output=lambda line: click.echo(printable(line), nl=False, err=True),
    )
    subject = Subject(interpreter=interpreter, files=files, time_peers=not no_peers)

    def show(run: Run, case: CaseResult, done: int, total: int) -> None:
        click.echo(printable(f"[{done}/{total}] " + "\n".join(_case_lines(run, case))))
        if out:
            store.save(out, [run])

    Session([subject], Options(keywords=keywords, devices=devices, seconds=seconds, timeout=timeout)).run(
        show
    )
    run = subject.run
    if out:
        from kbuild.bench import history, report

        store.save(out, [run])
        report.write(out, history.gather([run]))
    for device in run.devices.values():
        copy = f", copy {figures.bandwidth(device.copy_bytes_per_s)}" if device.copy_bytes_per_s else ""
        empty_kernel = f", empty kernel {device.empty_kernel_us} µs" if device.empty_kernel_us else ""
        click.echo(f"{device.hardware}{copy}{empty_kernel}; {run.seconds} s")
    if failures := run.failures():
        raise KbuildError("\n".join(["Benchmarks failed:", *failures]))
