"""Preprocessed source, cut where one file's text gives way to another's.

Every shortcut works on this text rather than on the project's files. Macros, the order of includes and
per-file flags have had their whole effect by then, so two pieces that are equal mean the same.
"""

import hashlib
import os
import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

Owner = Literal["torch", "python", "system", "project"]

_BOUNDARY = re.compile(rb'\n# (\d+) "([^\n]*)" ([12])([ \d]*)(?=\n)')
_CONTENT = re.compile(rb"\n(?!# \d)[ \t]*\S")
_ESCAPE = re.compile(rb"\\([0-7]{3}|.)")
# The folders are those of a view. conda's torch keeps its headers in the prefix, which is an `extra`.
_TORCH = re.compile(r"(?:site-packages/torch/include|extra\d+)/((?:ATen|c10|caffe2|torch|pybind11)/.*)")
_PYTHON_BINDINGS = "torch/csrc/api/include/torch/python.h"
_LAYOUT = re.compile(rb'\n(?:# \d+ ".*| *)(?=\n|\Z)')


class Piece(NamedTuple):
    owner: Owner
    # For torch, as it is included: `ATen/ops/add.h`.
    name: str
    # Whether torch/python.h brought it in.
    for_python: bool
    # Starts with the line marker that says where it came from.
    text: bytes


class Unit(NamedTuple):
    pieces: list[Piece]
    # Every file that was read, even those that left no text.
    files: dict[str, Owner]


def _classify(file: str) -> tuple[Owner, str]:
    if match := _TORCH.match(file):
        return "torch", match[1]
    if file.startswith("python/"):
        return "python", file
    return "system" if file.startswith(("/", "toolkit", "site-packages/torch/")) else "project", file


def _unescape(match: re.Match[bytes]) -> bytes:
    return bytes([int(match[1], 8)]) if len(match[1]) == 3 else match[1]


def parse_unit(text: bytes, source: str) -> Unit:
    first, *rest = _BOUNDARY.split(b"\n" + text)
    pieces = [Piece("project", source, False, first)] if _CONTENT.search(first) else []
    files: dict[str, Owner] = {source: "project"}
    including = [source]
    for line, quoted, direction, flags, body in zip(*[iter(rest)] * 5, strict=True):
        file = os.fsdecode(_ESCAPE.sub(_unescape, quoted) if b"\\" in quoted else quoted).removeprefix("./")
        owner, name = _classify(file)
        if direction == b"2":
            del including[-1:]
        else:
            including.append(name)
            if not file.startswith("<"):
                files[file] = owner
        if _CONTENT.search(body):
            marked = b'\n# %s "%s"%s%s' % (line, quoted, flags, body)
            pieces.append(Piece(owner, name, _PYTHON_BINDINGS in including, marked))
    return Unit(pieces, files)


def joined(pieces: Iterable[Piece]) -> bytes:
    return b"".join(piece.text for piece in pieces)[1:] + b"\n"


def text_of(pieces: Iterable[Piece], owner: Owner) -> bytes:
    return joined(piece for piece in pieces if piece.owner == owner)


def digest(pieces: Iterable[Piece]) -> str:
    """Line markers count only in the project's files. Elsewhere they differ between equal installations."""
    texts = (piece.text if piece.owner == "project" else _LAYOUT.sub(b"", piece.text) for piece in pieces)
    return hashlib.sha256(b"".join(texts)).hexdigest()
