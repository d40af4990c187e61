"""The text that a GitHub runner understands: outputs, folds, annotations and job summaries."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from kbuild.findings import Finding
from kbuild.manifest import Record, Stage
from kbuild.secrets import redact

# GitHub drops a step's summary that is over 1 MiB.
_LARGEST_SUMMARY = 1_000_000
_LONGEST_LOG = 1 << 20
_LEVELS = {"error": "error", "warning": "warning", "info": "notice"}


def _data(text: str) -> str:
    return redact(text).replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def annotation(finding: Finding, target_id: str = "") -> str:
    title = _data(f"{target_id} {finding.kind}".strip()).replace(":", "%3A").replace(",", "%2C")
    message = finding.evidence + (f"\nFix: {finding.fix}" if finding.fix else "")
    return f"::{_LEVELS[finding.severity]} title={title}::{_data(message)}"


def annotations(record: Record, stages: Iterable[str]) -> Iterator[str]:
    for name in stages:
        stage = record.stages[name]
        findings = [finding for finding in stage.findings if finding.severity != "info"]
        if stage.status == "failed" and not any(finding.severity == "error" for finding in findings):
            findings.append(Finding(f"not {name}", "error", stage.detail or "See its log.", ""))
        yield from (annotation(finding, record.id) for finding in findings)


def folded_log(path: Path) -> str:
    """The end of a log as a closed group, in which no line is taken for a command to the runner."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _LONGEST_LOG))
        text = redact(file.read().decode(errors="replace"))
    token = os.urandom(16).hex()
    return (
        f"::group::{_data(path.name)}\n::stop-commands::{token}\n{text.rstrip()}\n::{token}::\n::endgroup::"
    )


def _append(variable: str, text: str) -> None:
    if path := os.environ.get(variable):
        with open(path, "a", encoding="utf-8") as file:
            file.write(text + "\n")


def set_output(name: str, line: str) -> None:
    _append("GITHUB_OUTPUT", f"{name}={line}")


def add_summary(markdown: str) -> None:
    content = redact(markdown).encode()
    cut = content[:_LARGEST_SUMMARY].rpartition(b"\n")[0] + b"\n\nThe rest is in the job's log."
    _append("GITHUB_STEP_SUMMARY", (content if len(content) <= _LARGEST_SUMMARY else cut).decode())


def _status(stage: Stage) -> str:
    words = {"passed": "yes", "failed": "FAILED", "not-run": "-"}
    return words.get(stage.status, stage.status.replace("-", " "))


STATUS_HEADER = ("planned", "built", "audited", "imported", "tested", "published")


def status_row(record: Record) -> list[str]:
    tested = record.tested
    where = f" on {tested.device}" if tested.device and tested.status in ("passed", "failed") else ""
    checks = map(_status, (record.built, record.audited, record.imported))
    return [record.id, *checks, _status(tested) + where, ", ".join(record.published) or "-"]


def status_totals(records: Sequence[Record]) -> str:
    built = sum(record.built.status == "passed" for record in records)
    tested = sum(record.tested.status == "passed" for record in records)
    published = sum(bool(record.published) for record in records)
    failed = sum(record.failed for record in records)
    return f"{len(records)} planned, {built} built, {tested} tested, {published} published, {failed} failed"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Iterable[str]) -> str:
        # As character references, which no Markdown renderer reads as markup.
        plain = (
            re.sub(r"[^A-Za-z0-9 ,.+-]", lambda match: f"&#{ord(match[0])};", redact(cell)) for cell in cells
        )
        return f"| {' | '.join(plain)} |"

    return "\n".join([line(header), "|" + " --- |" * len(header), *map(line, rows)])
