"""The versions along each axis of the matrix: which ones a setting names, and how far apart they are."""

import re
from collections.abc import Iterable, Sequence

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from kbuild.errors import UsageError, did_you_mean
from kbuild.target import Target, minor, numbers


def order(version: str) -> tuple[bool, tuple[int, ...]]:
    """Oldest first, with free-threaded Pythons before all, so that the newest is never one."""
    return not version.endswith("t"), numbers(version)


def expand(axis: str, specs: Sequence[str], known: Iterable[str]) -> list[str | None]:
    """The values of an axis. None stands for the newest that fits the other axes."""
    ordinary = sorted((value for value in set(known) if not value.endswith("t")), key=order)
    values: list[str | None] = []
    for spec in (spec.strip().lower() for spec in specs):
        if re.fullmatch(r"\d+\.\d+(\.\d+|t)?([, ]+\d+\.\d+(\.\d+|t)?)*", spec):
            listed = re.split(r"[, ]+", spec)
            values += [value if axis == "torch" or value.endswith("t") else minor(value) for value in listed]
        elif spec == "latest":
            values += ordinary[-1:] if axis == "torch" else [None]
        else:
            try:
                within = list(SpecifierSet("" if spec == "all" else spec or "?").filter(ordinary))
            except InvalidSpecifier:
                example = "3.12" if axis == "python" else "2.11"
                hint = did_you_mean(spec, ["latest", "all"])
                raise UsageError(
                    f"Bad {axis} version {spec!r}: write {example}, >={example}, latest or all.{hint}"
                ) from None
            if not within:
                raise UsageError(f"No {axis} release fits {spec!r}. Those known: {', '.join(ordinary)}.")
            values += within
    return list(dict.fromkeys(values)) or [None]


def as_number(version: str) -> int:
    major, release = (*numbers(version), 0, 0)[:2]
    return 20 * major + release


def distance(asked: Target, other: Target) -> tuple[int, int, str]:
    """Sorts targets by how many axes differ from the one asked for, and then by how much."""
    pairs = [(asked.python, other.python), (asked.torch, other.torch)]
    pairs.append((asked.accelerator.version, other.accelerator.version))
    gaps = [
        abs(as_number(mine) - as_number(theirs)) + mine.endswith("t") + theirs.endswith("t")
        for mine, theirs in pairs
    ]
    other_kind = asked.accelerator.kind != other.accelerator.kind
    return 3 * other_kind + sum(map(bool, gaps)), sum(gaps), other.id
