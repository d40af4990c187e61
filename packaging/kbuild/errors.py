"""Failures that a user can act on. Each class carries its exit code; only `cli` prints them."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path

from kbuild.findings import Finding


class KbuildError(Exception):
    """A build, test, audit or comparison failed."""

    exit_code = 1

    def __init__(self, message: str, *, findings: Sequence[Finding] = (), log: Path | None = None) -> None:
        super().__init__(message)
        self.findings = list(findings)
        self.log = log


class UsageError(KbuildError):
    """Bad arguments, settings or input files."""

    exit_code = 2


class MachineError(KbuildError):
    """The machine lacks something: a tool, a package, disk space or the network."""

    exit_code = 3


class NotApplicableError(KbuildError):
    """The project cannot exist for this target, so the target is skipped rather than failed."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no choice is close."""
    close = get_close_matches(word.lower(), list(choices), n=3)
    return f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
