"""Reads a static library, and swaps objects in it by their content, since its members may share a name."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from kbuild.files import write_atomically

_MAGIC = b"!<arch>\n"
_HEADER = 60
_SIZE = slice(48, 58)
_INDEX_NAMES = (b"/ ", b"/SYM64/")


def members(archive: Path) -> Iterator[tuple[bytes, bytes]]:
    """Each member's header and content. A thin archive has none of its own, nor has any other file."""
    with archive.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            return
        while (header := file.read(_HEADER))[_SIZE].strip().isdigit():
            size = int(header[_SIZE])
            yield header, file.read(size)
            file.read(size % 2)


def replace_members(archive: Path, replacements: Mapping[bytes, bytes]) -> None:
    """The index of symbols goes, for `ar s` to write anew."""
    parts = [_MAGIC]
    for header, old in members(archive):
        if not header.startswith(_INDEX_NAMES):
            new = replacements.get(old, old)
            parts += [
                header[: _SIZE.start],
                b"%-10d" % len(new),
                header[_SIZE.stop :],
                new,
                b"\n" * (len(new) % 2),
            ]
    write_atomically(archive, b"".join(parts))
