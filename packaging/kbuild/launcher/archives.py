"""Swaps objects inside a static library by their content, since its members may share a name."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from kbuild.files import write_atomically

_MAGIC = b"!<arch>\n"
_HEADER = 60
_SIZE = slice(48, 58)
_INDEX_NAMES = (b"/ ", b"/SYM64/")


def members(archive: Path) -> Iterator[tuple[bytes, bytes]]:
    """Each member's header and content. A thin archive has none of its own."""
    content = archive.read_bytes()
    start = len(_MAGIC) if content.startswith(_MAGIC) else len(content)
    while header := content[start : start + _HEADER]:
        size = int(header[_SIZE])
        yield header, content[start + _HEADER : start + _HEADER + size]
        start += _HEADER + size + size % 2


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
