"""One line of a log apart from what CI services, image builders and launchers put before it."""

import re
from typing import NamedTuple

MAX_LINE_BYTES = 4096

_TIME = r"(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_PREFIX = re.compile(
    rf"""(?:
      [\s\ufeff\ufffd│┃║╰╭├─▶×>]+                     # indentation, frames and quoting
    | (?P<step>[^\t]{{1,100}}\t[^\t]{{1,200}}\t)(?=\ufeff?\d{{4}}-) # `gh run view --log`
    | \[?{_TIME}\]?:?
    | (?P<docker>\#\d+)\ (?:\d+\.\d+(?:\ |$))?
    | \d+\.\d+(?:\ |$)                                # seconds, in BuildKit's summary
    | \#\#\[(?:error|debug)\]
    | (?P<tag>\[(?!\ *\d+(?:/\d+|%)\]|Errno|WinError|end\ of)[^\]]{{1,80}}\]):?(?:\ +\||(?=\ |$))
    | (?P<worker>\([^()]{{0,60}}pid=\d+[^()]{{0,40}}\))
    | (?P<service>[A-Za-z][\w.-]{{0,60}})\ +\|(?=\ |$)
    | (?P<rank>\d{{1,4}}):[ ]
    | (?:remote:|DEBUG|E)(?=\ )
    )""",
    re.VERBOSE,
)
_JOB_PARTS = ("step", "docker", "tag", "worker", "service", "rank")
# Colour codes whose escape byte was spelled out or lost on the way into an issue tracker.
_PASTED_COLOUR = re.compile(r"(?:\^\[|\\e|\\x1b|\\033|[\ufffd␛])\[[0-9;]{0,16}[mK]|\[[0-9;]{1,16}m")
_NOT_A_JOB = re.compile(rf"{_TIME}|\d+\.\d+s?|std(out|err)|INFO|DEBUG|ERROR|WARNING|[\[\]\s]")
_MAX_PREFIXES = 12


class Line(NamedTuple):
    text: str
    job: str
    """The same for lines that one of several interleaved jobs printed."""


def parse_line(raw: bytes) -> Line:
    text = raw.decode(errors="replace")
    if "[" in text:
        text = _PASTED_COLOUR.sub("", text)
    position, job = 0, ""
    for _ in range(_MAX_PREFIXES):
        found = _PREFIX.match(text, position)
        if not found:
            break
        position = found.end()
        if found.lastgroup in _JOB_PARTS:
            job += _NOT_A_JOB.sub("", found[found.lastgroup])
    return Line(text[position:].rstrip(" \t│"), job)


def line_around(text: bytes, position: int) -> tuple[int, int]:
    """The bounds of the line that holds `position`, or of the nearby part of a very long one."""
    first, last = max(0, position - MAX_LINE_BYTES // 2), min(len(text), position + MAX_LINE_BYTES)
    end = text.find(b"\n", position, last)
    return text.rfind(b"\n", first, position) + 1 or first, last if end < 0 else end
