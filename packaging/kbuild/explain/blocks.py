"""Reads a log of any size in blocks, with colour codes gone and every line ended by a line feed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from kbuild.errors import UsageError

BLOCK_BYTES = 1 << 21
# How much of the neighbouring blocks stays in sight.
MARGIN_BYTES = 1 << 16
_ESCAPES = re.compile(rb"\x1b(?:\[[0-9;?]{0,32}[A-Za-z]|\]8;[^\x07\x1b\n]{0,512}(?:\x07|\x1b\\)|\(B)")
_PACKED = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz"}


@dataclass(frozen=True)
class Block:
    """`text[start:end]` is to be scanned; the rest of `text` is its surroundings."""

    text: bytes
    start: int
    end: int
    first_line: int
    """The number of the line at `start`."""


def _clean(raw: bytes) -> bytes:
    # Crashes leave runs of NUL in logs, and PowerShell puts one after every letter.
    raw = raw.replace(b"\0", b"").replace("\N{NO-BREAK SPACE}".encode(), b" ")
    if b"\r" in raw:
        raw = raw.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return _ESCAPES.sub(b"", raw) if b"\x1b" in raw else raw


def read_blocks(stream: BinaryIO) -> Iterator[Block]:
    raw = stream.read(BLOCK_BYTES)
    for magic, name in _PACKED.items():
        if raw.startswith(magic):
            raise UsageError(
                f"This is a {name} archive, not a log. Unpack it, or pipe it to `kbuild explain -`."
            )
    text, start, line = b"", 0, 1
    while raw:
        # Finishing the line keeps a colour code or a CRLF in one piece.
        text += _clean(raw + stream.readline(MARGIN_BYTES))
        raw = stream.read(BLOCK_BYTES)
        end = len(text)
        if raw:
            limit = max(start, end - MARGIN_BYTES)
            end = text.rfind(b"\n", max(start, limit - MARGIN_BYTES), limit) + 1 or limit
        yield Block(text, start, end, line)
        line += text.count(b"\n", start, end)
        kept = max(0, end - MARGIN_BYTES)
        text, start = text[kept:], end - kept
