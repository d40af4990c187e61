"""Leaves out the parts of torch's headers that a file never names.

Only declarations that must be named to be used are left out. If a file needs one after all, it fails to
compile rather than changing its meaning, and is then compiled whole.
"""

import re
from collections.abc import Iterable
from functools import lru_cache

from kbuild.launcher.unit import Piece, joined, text_of

# Below this much of torch's text (the stable ABI has far less), no shortcut pays back.
_HEAVY_BYTES = 1_000_000

_FRONTEND = re.compile(r"torch/csrc/api/include/torch/((nn|optim|data)[/.]|python\.h)")
_USES_FRONTEND = re.compile(rb"\b(nn|optim|data|python)\s*::|\bnamespace\b[^;{]*\b(nn|optim|data|python)\b")
_USES_PYTHON = re.compile(
    rb"\b(pybind11|py\s*::|python\s*::|jit\s*::|_?Py(?!Torch)[A-Z_]|THP)|namespace[^;{]*\bjit\b"
)
# System headers that Python.h includes in only some releases, or at varying places, and what they declare.
_VARY_WITH_PYTHON = {
    "/inttypes.h": re.compile(rb"imax(abs|div)|to[iu]max"),
    "/sys/time.h": re.compile(rb"etimeofday|adjtime|itimer|ITIMER|timezone|utimes"),
}
_CXX_MATH = re.compile(r"/c\+\+/[^/]+/math\.h$")
# Autograd's graph, TorchScript, the profiler and archives: half of what is left of torch/extension.h.
_GRAPHS = re.compile(
    r"torch/csrc/((jit(?!/frontend/function_schema_parser)|dynamo|profiler)/"
    r"|autograd/(autograd|custom_function|function\.|graph_task|input_buffer|profiler|saved_variable|variable_info)"
    r"|api/include/torch/(serialize|jit\.|imethod))"
)
_USES_GRAPHS = re.compile(
    rb"\b(autograd|jit|dynamo|profiler|serialize|IMethod|pickle_\w+)\b|(?<![.>])\b(save|load)\s*\("
)
# torch generates one header of each kind for each operator; the few others there are written by hand.
_OPERATOR = re.compile(r"ATen/ops/(?!tensor\.h|from_blob\.h)\w+?(_ops|_native|_meta|_dispatch)?\.h")
_STRUCTS = re.compile(rb"\nstruct (?:__attribute__\S*(?: ?\(\S*)? )?(\w+)")
_FUNCTIONS = re.compile(rb"[ &*>](\w+)\(")
_BODY = re.compile(rb"\n +return [^\n]*")
_NAMESPACES = {"_ops": b"_ops", "_native": b"native", "_meta": b"meta"}
# These name operators as methods or as symbols of their own, and call one only by its full name.
_LISTS_EVERY_OPERATOR = ("ATen/core/TensorBody.h", "ATen/core/interned_strings.h")
_PUNCTUATION = bytes(byte if chr(byte).isalnum() or byte == ord("_") else ord(" ") for byte in range(256))


def is_heavy(pieces: list[Piece]) -> bool:
    return sum(len(piece.text) for piece in pieces if piece.owner == "torch") > _HEAVY_BYTES


def _is_python(piece: Piece) -> bool:
    binding = piece.for_python and piece.name.startswith("torch/csrc/")
    return (
        binding or piece.owner == "python" or (piece.owner == "torch" and piece.name.startswith("pybind11/"))
    )


def _alike_for_every_python(pieces: list[Piece]) -> list[Piece]:
    """Removes what still tells Pythons apart once their own headers are gone, so that they share objects."""
    # torch has this file twice. Whether GCC reads both depends on the dates that the installer gave them.
    stubs = [piece for piece in pieces if piece.owner == "torch" and piece.name.endswith("/python_stub.h")]
    pieces = [piece for piece in pieces if piece not in stubs[1:]]
    first = next((index for index, piece in enumerate(pieces) if piece.for_python), len(pieces))
    later = pieces[first:]
    for name, declared in _VARY_WITH_PYTHON.items():
        others = [piece for piece in later if not (piece.for_python and piece.name.endswith(name))]
        later = later if declared.search(joined(others)) else others
    # The C++ library's math.h holds only using-declarations of what came before Python.h.
    return pieces[:first] + sorted(
        later, key=lambda piece: not (piece.for_python and _CXX_MATH.search(piece.name))
    )


def _less(pieces: list[Piece], names: re.Pattern[str]) -> list[Piece]:
    return [piece for piece in pieces if not (piece.owner == "torch" and names.match(piece.name))]


def without_unused_libraries(pieces: list[Piece]) -> list[Piece]:
    """Less those layers of torch that the project does not use. Each rests on those that follow here."""
    project = text_of(pieces, "project")
    uses_frontend = _USES_FRONTEND.search(project)
    if not uses_frontend:
        pieces = _less(pieces, _FRONTEND)
    first = next((index for index, piece in enumerate(pieces) if piece.for_python), len(pieces))
    built_upon = any(
        piece.name.startswith("torch/csrc/") and (index > first or b"pybind11::" in piece.text)
        for index, piece in enumerate(pieces)
        if not piece.for_python
    )
    if built_upon or _USES_PYTHON.search(project):
        return pieces
    pieces = _alike_for_every_python([piece for piece in pieces if not _is_python(piece)])
    return pieces if uses_frontend or _USES_GRAPHS.search(project) else _less(pieces, _GRAPHS)


def _operator(piece: Piece) -> re.Match[str] | None:
    return _OPERATOR.fullmatch(piece.name) if piece.owner == "torch" else None


@lru_cache(maxsize=1 << 14)
def _declared(text: bytes, kind: str) -> frozenset[bytes]:
    functions = [] if kind in ("_ops", "_meta") else _FUNCTIONS.findall(_BODY.sub(b"", text))
    return frozenset(_STRUCTS.findall(text) + functions) - {b"__attribute__", b"__visibility__", b"impl"}


def _words(pieces: Iterable[Piece]) -> set[bytes]:
    return set(joined(pieces).translate(_PUNCTUATION).split())


def _names_used(users: list[Piece]) -> dict[str, set[bytes]]:
    """For each kind of header, the names by which these pieces could reach into its namespace."""
    text = joined(piece for piece in users if piece.owner != "system")
    plain = _words(piece for piece in users if piece.name not in _LISTS_EVERY_OPERATOR)
    names = {"": plain | set(re.findall(rb"at::(\w+)", text)), "_dispatch": plain}
    project = [piece for piece in users if piece.owner == "project"]
    for kind, space in _NAMESPACES.items():
        opens = re.compile(rb"namespace[\s\w:=]*\b%s\b" % space)
        inside = [piece for piece in users if piece.owner == "torch" and opens.search(piece.text)]
        # A using-directive in one of the project's files holds for those that follow.
        inside += project if opens.search(joined(project)) else []
        names[kind] = _words(inside) | set(re.findall(rb"%s\s*::\s*(\w+)" % space, text))
    return names


def _operators_used(pieces: list[Piece], users: list[Piece]) -> set[int]:
    """The indices of the operators' headers that `users` name, directly or through one another."""
    unused = {index: match[1] or "" for index, piece in enumerate(pieces) if (match := _operator(piece))}
    users = [piece for piece in users if not _operator(piece)]
    used: set[int] = set()
    while users:
        names = _names_used(users)
        found = [
            index
            for index, kind in unused.items()
            if not names[kind].isdisjoint(_declared(pieces[index].text, kind))
        ]
        used.update(found)
        # An operator's functions name its `_ops` structs, and its `_native` structs name the `_meta` ones.
        users = [pieces[index] for index in found if unused.pop(index) in ("", "_native")]
    return used


def trimmed(pieces: list[Piece]) -> list[Piece]:
    if not is_heavy(pieces):
        return pieces
    pieces = without_unused_libraries(pieces)
    used = _operators_used(pieces, pieces)
    return [piece for index, piece in enumerate(pieces) if index in used or not _operator(piece)]


def split(pieces: list[Piece]) -> tuple[list[Piece], list[Piece]]:
    """The start of a file up to the end of torch's headers, which other files may share, and the rest.

    Operators that only the rest names move there, so that the start does not depend on it.
    """
    cut = size = 0
    for index, piece in enumerate(pieces):
        if piece.owner == "project" and size > _HEAVY_BYTES:
            break
        if piece.owner == "torch":
            cut, size = index + 1, size + len(piece.text)
    early = _operators_used(pieces[:cut], pieces[:cut])
    used = _operators_used(pieces, pieces if any(map(_operator, pieces[cut:])) else pieces[cut:])
    head, rest = [], []
    for index, piece in enumerate(pieces):
        if index in early or (index < cut and not _operator(piece)):
            head.append(piece)
        elif index in used or not _operator(piece):
            rest.append(piece)
    return head, rest
