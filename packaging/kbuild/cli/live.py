"""Progress on stderr: a live display on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import click

from kbuild import progress
from kbuild.cli.output import printable


def duration(seconds: float) -> str:
    return f"{seconds:.1f}s" if seconds < 60 else f"{int(seconds // 60)}m{int(seconds % 60):02d}s"


class _PlainReporter(progress.Reporter):
    _SECONDS_BETWEEN_COUNTS = 5

    def __init__(self) -> None:
        self._starts: list[float] = []
        self._last_count = ("", 0.0)

    @contextmanager
    def step(self, title: str) -> Iterator[None]:
        self.note(title)
        self._starts.append(time.monotonic())
        try:
            yield
        finally:
            self._starts.pop()

    def count(self, done: int, total: int | None, unit: str) -> None:
        now, text = time.monotonic(), _count_text(done, total, unit)
        last_text, last_time = self._last_count
        if text != last_text and (done == total or now - last_time >= self._SECONDS_BETWEEN_COUNTS):
            self._last_count = (text, now)
            self.note(f"{text}, {duration(now - self._starts[-1])}" if self._starts else text)

    def note(self, text: str) -> None:
        click.echo("  " * len(self._starts) + printable(text), err=True)


class _TerminalReporter(progress.Reporter):
    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        text = TextColumn("{task.description} {task.fields[count]}", markup=False)
        self._display = Progress(
            SpinnerColumn(),
            text,
            TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )

    @contextmanager
    def step(self, title: str) -> Iterator[None]:
        task = self._display.add_task(printable(title), total=None, count="")
        self._display.start()
        try:
            yield
        finally:
            self._display.remove_task(task)
            if not self._display.task_ids:
                self._display.stop()

    def count(self, done: int, total: int | None, unit: str) -> None:
        for task in self._display.task_ids[-1:]:
            self._display.update(task, count=_count_text(done, total, unit))

    def note(self, text: str) -> None:
        self._display.console.print(printable(text), style="dim", markup=False, highlight=False)


def _count_text(done: int, total: int | None, unit: str) -> str:
    return f"{done}/{total} {unit}" if total else f"{done} {unit}"


@contextmanager
def showing_progress() -> Iterator[None]:
    with progress.reporting_to(_TerminalReporter() if sys.stderr.isatty() else _PlainReporter()):
        yield
