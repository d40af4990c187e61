"""Follows a log's errors, failures and successes, and keeps the few lines that may be its cause."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import islice
from typing import Any

from kbuild.catalogue import kinds
from kbuild.explain import grammar
from kbuild.explain.blocks import Block
from kbuild.explain.lines import MAX_LINE_BYTES, Line, line_around, parse_line
from kbuild.explain.signs import block_searcher, match_message
from kbuild.findings import Severity

MAX_CAUSES = 64
# After this many error lines with no success between them, more of the same cannot change the answer.
_ENOUGH_ERRORS = 400
_SHORT_LINE = 24
_MAX_NOISE = 4096
_NOISY_BLOCK = 300
_DIGITS = b"0123456789"
_MAX_CONTINUATIONS = 6
_NEAR_BEFORE, _NEAR_AFTER = 6000, 1500
_CONTEXT_BEFORE, _CONTEXT_AFTER = 48_000, 12_000

_DIAGNOSTIC = re.compile(grammar.DIAGNOSTIC)
_FAILURE = re.compile(grammar.FAILURE)
_COMPLAINT = re.compile(grammar.COMPLAINT)
_SUMMARY = re.compile(grammar.SUMMARY.replace(".*", ".{0,300}"))
_VERDICT = re.compile(grammar.VERDICT.replace(".*", ".{0,300}"))
_START = re.compile(grammar.START)
_SUCCESS = re.compile(grammar.SUCCESS)
_TRIUMPH = re.compile(grammar.TRIUMPH)
_HARMLESS = re.compile(grammar.HARMLESS)
_QUOTED = re.compile(grammar.QUOTED)
_WARNING = re.compile(grammar.WARNING)
_ERROR_WORD = re.compile(grammar.ERROR_WORD)
_NEW_MESSAGE = re.compile(grammar.NEW_MESSAGE)
_HANDLED = re.compile(grammar.HANDLED)
_UNDERLINE = re.compile(r"[~^ ]*\^[~^ ]*")
_EXCEPTION = re.compile(r"[\w.]+(?:Error|Exception)\b")
FAILED_PACKAGE = re.compile(
    r"(?:(?:wheels?|editable) for|Failed to (?:download and )?build) `?(?!installable|one or)(\w[\w.-]*)"
)


class Weight(IntEnum):
    """How good a cause a line is. Among equals, the first in the log wins."""

    CERTAIN = 0
    GRAVE_WARNING = 1
    FAILURE = 2
    COMPLAINT = 3
    SUMMARY = 4
    WARNING = 5


@dataclass
class Cause:
    kind: str
    weight: Weight
    line: Line
    number: int
    continuation: list[str]
    wrapped: bool
    before: bytes
    after: bytes
    facts: dict[str, str] = field(default_factory=dict)
    fatal: bool = False
    """The command that printed it went on to fail."""
    settled: bool = False
    """That command is over, so only a successful retry can clear it."""


def _package_key(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


class Causes:
    def __init__(self) -> None:
        self._causes: list[Cause] = []
        self._errors_seen = 0
        self._counted = (0, 1)
        # Lines, less their digits, that looked like errors and were only quoted source or warnings.
        self._noise: set[bytes] = set()
        self._noise_hits = 0

    def scan(self, block: Block) -> None:
        position = block.start
        self._counted = (block.start, block.first_line)
        searcher = self._searcher()
        self._noise_hits, was_noisy = 0, self._noise_hits > _NOISY_BLOCK
        searched = self._without_noise(block.text) if was_noisy else block.text
        while position < block.end and (found := searcher.search(searched, position, block.end)):
            start, end = line_around(block.text, found.start())
            position = end + 1
            shape = block.text[start:end].translate(None, _DIGITS)
            if shape not in self._noise and self._read(block, start, end):
                searcher = self._searcher()
            else:
                self._noise_hits += 1
                if len(self._noise) < _MAX_NOISE:
                    self._noise.add(shape)

    def _without_noise(self, text: bytes) -> bytes:
        """Templates repeat their warnings by the million; blanking them in bulk beats visiting each."""
        pairs = zip(text.split(b"\n"), text.translate(None, _DIGITS).split(b"\n"), strict=True)
        noise = self._noise
        masked = b"\n".join([bytes(len(line)) if shape in noise else line for line, shape in pairs])
        self._noise_hits = masked.count(b"\0\n")
        return masked

    def _searcher(self) -> Any:
        """Looks only for lines that can still change the answer, so that a flood of errors stays fast."""
        certain = any(cause.weight == Weight.CERTAIN for cause in self._causes)
        flooded = self._errors_seen > _ENOUGH_ERRORS
        open_causes = [cause for cause in self._causes if not cause.settled]
        shapes = [grammar.TRIUMPH]
        if open_causes or any("project" in cause.facts for cause in self._causes):
            shapes.append(grammar.SUCCESS)
        if any(cause.fatal for cause in open_causes):
            shapes.append(grammar.START)
        if not flooded or open_causes:
            shapes.append(grammar.VERDICT)
        if not flooded or not all(cause.fatal for cause in open_causes):
            shapes.append(grammar.SUMMARY)
        if not flooded:
            shapes += [grammar.FAILURE, grammar.COMPLAINT]
        if not (flooded and certain):
            shapes.append(grammar.DIAGNOSTIC)
        return block_searcher(tuple(shapes), not (flooded and certain))

    def _read(self, block: Block, start: int, end: int) -> bool:
        """Take one line into account. False if it, and any line like it, is noise."""
        line = parse_line(block.text[start:end])
        text = line.text
        if _TRIUMPH.search(text):
            self._forgive(list(self._causes))
        elif _SUCCESS.search(text):
            self._succeed(line)
        elif _START.match(text):
            for cause in self._open(line):
                cause.settled = cause.fatal
        elif _QUOTED.match(text) or _HARMLESS.search(text):
            return False
        else:
            verdict = _VERDICT.search(text)
            summary = verdict or _SUMMARY.search(text)
            if not self._consider(block, start, end, line, bool(summary)):
                # Other lines were judged by their neighbours, and may be errors elsewhere.
                return bool(_ERROR_WORD.search(text) or _EXCEPTION.match(text) or len(text) < _SHORT_LINE)
            self._errors_seen += 1
            if summary or _EXCEPTION.match(text):
                self._fail(line, bool(verdict))
        return True

    def _open(self, line: Line) -> list[Cause]:
        """The unsettled causes of the job that printed this line. A line with no job speaks for all."""
        return [cause for cause in self._causes if not cause.settled and line.job in ("", cause.line.job)]

    def _fail(self, line: Line, finally_: bool) -> None:
        for cause in self._open(line):
            cause.fatal, cause.settled = True, finally_
        if finally_ and (package := FAILED_PACKAGE.search(line.text)):
            for cause in self._causes:
                if line.job in ("", cause.line.job):
                    cause.facts.setdefault("project", package[1])

    def _succeed(self, line: Line) -> None:
        named = {_package_key(re.sub(r"(-|==)\d.*", "", word)) for word in line.text.split()}
        retried = [
            cause
            for cause in self._causes
            if cause.line.job == line.job and _package_key(cause.facts.get("project", "")) in named
        ]
        self._forgive([*self._open(line), *retried])

    def _forgive(self, causes: list[Cause]) -> None:
        for cause in causes:
            if cause.weight in (Weight.GRAVE_WARNING, Weight.WARNING):
                cause.weight, cause.settled = Weight.WARNING, True
        gone = {id(cause) for cause in causes if cause.weight != Weight.WARNING}
        self._causes = [cause for cause in self._causes if id(cause) not in gone]
        if gone and not any(cause.weight == Weight.CERTAIN for cause in self._causes):
            self._errors_seen = 0

    def _consider(self, block: Block, start: int, end: int, line: Line, summary: bool) -> bool:
        """Keep the line if it is a new cause. False if it is no error at all."""
        text = block.text
        continuation = [] if line.text.startswith("FAILED: ") else list(_continuation(text, end, line.job))
        if continuation[:1] and _UNDERLINE.fullmatch(continuation[0]) and not _ERROR_WORD.search(line.text):
            return False
        if _HANDLED.search(line.text) and b"During handling" in text[end : end + 500]:
            return False
        near = text[max(0, start - _NEAR_BEFORE) : end + _NEAR_AFTER]
        match = match_message(line.text, "".join([line.text, *continuation]), near)
        warning, error = _WARNING.search(line.text), _ERROR_WORD.search(line.text)
        only_warns = warning and not (error and error.start() < warning.start())
        if match and match.in_warning:
            weight = Weight.CERTAIN if _EXCEPTION.match(line.text) else Weight.GRAVE_WARNING
        elif only_warns:
            if not match or not kinds()[match.kind].after_install:
                return bool(summary)
            weight = Weight.WARNING
        elif match:
            weight = Weight.CERTAIN
        elif summary:
            weight = Weight.SUMMARY
        elif _DIAGNOSTIC.search(line.text):
            weight = Weight.CERTAIN
        elif _FAILURE.search(line.text):
            weight = Weight.FAILURE
        elif _COMPLAINT.search(line.text):
            weight = Weight.COMPLAINT
        else:
            return False
        kind = match.kind if match else "unknown"
        if self._is_new(kind, weight, line.job):
            counted, number = self._counted
            number += text.count(b"\n", counted, max(counted, start))
            self._counted = (max(counted, start), number)
            before, after = text[max(0, start - _CONTEXT_BEFORE) : end], text[end : end + _CONTEXT_AFTER]
            wrapped, facts = (match.wrapped, match.facts) if match else (False, {})
            self._causes.append(
                Cause(kind, weight, line, number, continuation, wrapped, before, after, facts)
            )
        return True

    def _is_new(self, kind: str, weight: Weight, job: str) -> bool:
        alike = [cause for cause in self._causes if (cause.kind, cause.weight) == (kind, weight)]
        if not alike:
            return True
        return len(self._causes) < MAX_CAUSES and not any(c.settled or c.line.job == job for c in alike)

    def ranked(self) -> Iterator[tuple[Cause, Severity]]:
        """One cause of each kind, the most likely first. `unknown` is given only where it leads."""
        seen = set()
        for place, cause in enumerate(sorted(self._causes, key=lambda cause: cause.weight)):
            if cause.kind not in seen and (place == 0 or cause.kind != "unknown"):
                leads = place == 0 and cause.weight != Weight.WARNING
                yield cause, "error" if leads or cause.weight == Weight.CERTAIN else "warning"
            seen.add(cause.kind)


def _continuation(text: bytes, end: int, job: str) -> Iterator[str]:
    """The lines after `end` that may be the rest of a wrapped message."""
    lines = map(parse_line, islice(text[end + 1 : end + MAX_LINE_BYTES].split(b"\n", 16), 16))
    blanks = 0
    for line in islice((line for line in lines if line.job == job), _MAX_CONTINUATIONS):
        blanks += not line.text
        if blanks > 1 or _NEW_MESSAGE.search(line.text):
            return
        if line.text:
            yield line.text
