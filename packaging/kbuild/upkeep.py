"""Measures the cache, and keeps it within its size by dropping what was used longest ago."""

import fcntl
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from kbuild import cache
from kbuild.settings import Settings

SECTIONS = {
    "objects": "compiled objects",
    "headers": "precompiled headers",
    "environments": "Pythons with torch, and build tools",
    "tools": "compilers, toolkits and other programs",
    "downloads": "packages as they were fetched",
    "sources": "unpacked sdists and git checkouts",
    "stages": "copies of projects that builds run in",
    "scratch": "files of running or killed commands",
}
_SHARES = {"objects": 0.2, "headers": 0.1}
_DAY = 24 * 3600
# A running build holds no lock on what it only reads, so nothing newer than this goes unasked.
_MAYBE_IN_USE = {"headers": 3600, "scratch": 60}


class Entry(NamedTuple):
    path: Path
    size: int
    last_use: float


def limit(settings: Settings) -> int:
    number, unit = re.findall(r"([\d.]+) ?([KMGT])", settings.cache_size.upper())[0]
    return int(float(number) * 1000 ** ("KMGT".index(unit) + 1))


def share(settings: Settings, section: str) -> int:
    return int(limit(settings) * _SHARES[section])


def _entry(path: Path) -> Entry:
    """A file with several links, as environments have, counts for its share."""
    size, status = 0, path.lstat()
    if path.is_symlink() or not path.is_dir():
        return Entry(path, status.st_blocks * 512, status.st_mtime)
    for folder, _, names in os.walk(path):
        for name in names:
            with suppress(OSError):
                file = os.lstat(os.path.join(folder, name))
                size += file.st_blocks * 512 // max(file.st_nlink, 1)
    return Entry(
        path, size, max(status.st_mtime, *(child.lstat().st_mtime for child in [path, *path.iterdir()]))
    )


def entries(section: str) -> list[Entry]:
    found = []
    for path in (cache.cache_root() / section).glob("*"):
        with suppress(FileNotFoundError):  # Another process removed it.
            found.append(_entry(path))
    return found


@contextmanager
def _unless_locked(path: Path) -> Iterator[None]:
    descriptor = os.open(path if path.exists() else path.parent, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _drop(entry: Entry) -> int:
    """Returns the bytes freed: none, if another kbuild is at work there."""
    with suppress(BlockingIOError, FileNotFoundError), _unless_locked(entry.path):
        # Moved away first, so that a kill cannot leave half an entry that is still marked complete.
        cache.remove(entry.path.rename(cache.cache_dir("scratch") / f"dropped-{os.urandom(6).hex()}"))
        return entry.size
    return 0


def clear(sections: Iterable[str]) -> int:
    return sum(_drop(entry) for section in sections for entry in entries(section))


def _shrink(held: list[Entry], size: int, *, spare_recent: bool) -> int:
    excess, freed = sum(entry.size for entry in held) - size, 0
    for entry in sorted(held, key=lambda entry: entry.last_use):
        recent = time.time() - entry.last_use < _MAYBE_IN_USE.get(entry.path.parent.name, _DAY)
        if freed < excess and not (spare_recent and recent):
            freed += _drop(entry)
    return freed


def prune(settings: Settings, *, spare_recent: bool) -> int:
    """Returns the bytes freed."""
    freed = _shrink(entries("scratch"), 0, spare_recent=True)
    freed += _shrink(entries("headers"), share(settings, "headers"), spare_recent=spare_recent)
    held = [entry for section in SECTIONS if section != "scratch" for entry in entries(section)]
    return freed + _shrink(held, limit(settings), spare_recent=spare_recent)


def after_build(settings: Settings) -> None:
    """Measuring every environment takes seconds, so that is done once a day. ccache bounds the objects."""
    stamp = cache.cache_root() / "pruned"
    with suppress(OSError):
        if not stamp.exists():
            stamp.touch()
        if time.time() - stamp.stat().st_mtime > _DAY:
            stamp.touch()
            prune(settings, spare_recent=True)
        else:
            _shrink(entries("headers"), share(settings, "headers"), spare_recent=True)
