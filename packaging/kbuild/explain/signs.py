"""Matches messages against the catalogue's patterns. RE2 keeps the time linear in any input."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import re2

from kbuild.catalogue import Sign, kinds

_MAX_FACT_LENGTH = 200
_QUOTE = "(?:['\"`]|‘|’|“|”|„|« ?| ?»)"
# How gcc in any language, clang, MSVC and nvcc say that a header is missing.
_MISSING_HEADER = (
    r"(?::|：) (?P<header>{})(?::|：) (?:[A-Z][a-z]|[^\x00-\x7f])",
    r"'(?P<header>{})' file not found",
    r"(?:include|source) file:? '(?P<header>{})'",
)


class Pattern(NamedTuple):
    kind: str
    text: str
    near: str
    in_warning: bool


class Match(NamedTuple):
    kind: str
    facts: dict[str, str]
    in_warning: bool
    wrapped: bool
    """It needs the lines that follow, or they tell more."""


def _options(*, capture: bool) -> Any:
    options = re2.Options()
    options.max_mem = 48 << 20
    options.never_capture = not capture
    options.log_errors = False
    return options


def _expand(pattern: str) -> str:
    return pattern.strip().replace("'", _QUOTE).replace(" ?", " ").replace(" ", r"[ \t]*")


@cache
def patterns() -> list[Pattern]:
    def signs(entries: Iterable[str | Sign]) -> Iterator[Sign]:
        return (Sign(entry) if isinstance(entry, str) else entry for entry in entries)

    found = []
    for name, kind in kinds().items():
        found += [Pattern(name, _expand(sign.match), sign.near, False) for sign in signs(kind.signs)]
        found += [
            Pattern(name, _expand(wording.format(sign.match)), sign.near, False)
            for sign in signs(kind.headers)
            for wording in _MISSING_HEADER
        ]
        found += [Pattern(name, _expand(sign.match), sign.near, True) for sign in signs(kind.warns)]
    return found


@cache
def block_searcher(shapes: tuple[str, ...], with_catalogue: bool) -> Any:
    """Finds every line that may have one of these shapes or hold a sign, whatever its prefix."""
    texts = [*shapes, *(pattern.text for pattern in patterns() if with_catalogue)]
    loose = (re.sub(r"(?<![\[\\])\^", "", text) for text in texts)
    loose = (re.sub(r"(?<!\\)\$", r"[ \\t]*$", re.sub(r"\(\?P<\w+>", "(", text)) for text in loose)
    return re2.compile(f"(?m){'|'.join(loose)}".encode(), _options(capture=False))


@cache
def _all_patterns() -> Any:
    together = re2.Set.SearchSet(_options(capture=False))
    for pattern in patterns():
        together.Add(pattern.text)
    together.Compile()
    return together


@cache
def _compiled(text: str) -> Any:
    return re2.compile(text, _options(capture=True))


def _facts(pattern: Pattern, text: str) -> dict[str, str]:
    groups = _compiled(pattern.text).search(text).groupdict()
    return {name: value for name, value in groups.items() if value and len(value) <= _MAX_FACT_LENGTH}


def match_message(line: str, whole: str, surroundings: bytes) -> Match | None:
    """The first pattern that fits a line, or the whole message that the line begins."""
    in_line = set(_all_patterns().Match(line) or ())
    in_whole = set(_all_patterns().Match(whole) or ()) if whole != line else set()
    for index in sorted(in_line | in_whole):
        pattern = patterns()[index]
        if not pattern.near or _compiled(pattern.near).search(surroundings):
            wrapped = index not in in_line
            return Match(
                pattern.kind, _facts(pattern, whole if wrapped else line), pattern.in_warning, wrapped
            )
    return None
