"""The one shape in which doctor, audit, explain and failed builds report a problem."""

from collections.abc import Iterable
from typing import Literal, get_args

import msgspec

Severity = Literal["error", "warning", "info"]


class Finding(msgspec.Struct, frozen=True):
    kind: str
    severity: Severity
    evidence: str
    fix: str


def most_important_first(findings: Iterable[Finding]) -> list[Finding]:
    """Drop repeats and order by severity, keeping the order within each."""
    return sorted(dict.fromkeys(findings), key=lambda finding: get_args(Severity).index(finding.severity))


def errors_in(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]
