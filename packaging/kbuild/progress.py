"""How library code tells a person what it is doing. The CLI decides what that looks like."""

from collections.abc import Iterator
from contextlib import contextmanager


class Reporter:
    """Silent by default; the CLI subclasses it."""

    @contextmanager
    def step(self, title: str) -> Iterator[None]:
        yield

    def count(self, done: int, total: int | None, unit: str) -> None:
        pass

    def note(self, text: str) -> None:
        pass


_reporters = [Reporter()]


@contextmanager
def reporting_to(reporter: Reporter) -> Iterator[None]:
    _reporters.append(reporter)
    try:
        yield
    finally:
        _reporters.pop()


@contextmanager
def step(title: str) -> Iterator[None]:
    """A piece of work that takes noticeable time. Steps may nest."""
    with _reporters[-1].step(title):
        yield


def count(done: int, total: int | None, unit: str = "files") -> None:
    """Progress within the innermost step. Callable from any thread."""
    _reporters[-1].count(done, total, unit)


def note(text: str) -> None:
    """A decision that the user should hear of."""
    _reporters[-1].note(text)
