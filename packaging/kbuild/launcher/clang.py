"""Compiles a file that includes torch with clang and a precompiled header.

Only clang keeps a header's template instantiations, which are most of its cost. It stands in for GCC
with GCC's own standard library and OpenMP runtime, and GCC still links.
"""

import math
import os
import re
from pathlib import Path

import msgspec

from kbuild import cache, progress, tools
from kbuild.errors import KbuildError
from kbuild.files import fingerprint, sha256
from kbuild.launcher import equivalence, libm, trim
from kbuild.launcher.context import Context
from kbuild.launcher.store import Compiled
from kbuild.launcher.unit import digest, joined, text_of
from kbuild.launcher.view import ShortcutError
from kbuild.launcher.workshop import OBJECT, Workshop, identity, macros
from kbuild.resources import GIB

VERSION = "23"
_MEMORY = 3 * GIB // 2
# The text is preprocessed already. Its age does not matter, since the key is its content.
_PREPROCESSED = ["-undef", "-Xclang", "-fno-pch-timestamp"]
# Code that draws these warnings may do something else under another compiler.
_WARNINGS = ["-Wno-everything", "-Werror=unsequenced", "-Werror=return-type", "-Werror=uninitialized"]
# Left to itself, clang makes some loops over accessors a quarter slower than GCC does. None changes a result.
_TUNED_AS_GCC = [
    "-fno-slp-vectorize",  # It packs small structs such as a vec3, at more cost than gain.
    "-falign-loops=32",
    *("-mllvm", "-unswitch-threshold=300"),  # Tests of an option leave the loop.
    *("-mllvm", "-force-ordered-reductions"),  # Sums are vectorised, and still added in order.
]


def fetched(context: Context, *, download: bool) -> str | None:
    def fetch() -> str | None:
        settings = context.settings if download else msgspec.structs.replace(context.settings, offline=True)
        try:
            return str(tools.conda_prefix([f"clang-{VERSION}"], settings) / "bin" / f"clang++-{VERSION}")
        except KbuildError:
            if download:
                progress.note("clang cannot be fetched, so torch's headers will not be precompiled")
            return None

    return context.once(("clang", download), fetch)


def _as_gcc(context: Context, flags: list[str]) -> tuple[list[str], list[str]]:
    """Options for all of clang's steps, and for its preprocessor, that give it GCC's target and defaults."""
    gcc, defined = context.program("cxx"), macros(context, flags)
    code = ["--no-default-config", f"--target={context.ask([gcc, '-dumpmachine']).strip()}"]
    # Later releases of clang mangle some templates' names as GCC before 14 does not.
    code += ["-fclang-abi-compat=17", "-fno-addrsig", f"-std=gnu++{defined['__cplusplus'][2:4]}"]
    code += ["-fstack-protector-strong"] * ("__SSP_STRONG__" in defined)
    code += ["-fcf-protection"] * ("__CET__" in defined)
    code += _TUNED_AS_GCC + libm.FLAGS
    code += ["-mllvm", "-unroll-runtime=false"] * ("-funroll-loops" not in flags)
    code += [flag for flag in flags if flag != "-fopenmp"]
    copied = [name for name in ("_OPENMP", "_FORTIFY_SOURCE", "__GXX_ABI_VERSION") if name in defined]
    search = [word for name in copied for word in (f"-U{name}", f"-D{name}={defined[name]}")]
    report = context.ask([gcc, *flags, "-E", "-v", "-xc++", os.devnull])
    listed = report.partition("<...> search starts here:")[2].partition("End of search list.")[0]
    folders = [os.path.realpath(line.strip()) for line in listed.strip().splitlines()]
    # GCC's intrinsics come last, where clang's own hide them all but omp.h.
    for folder in sorted(folders, key=lambda folder: os.path.exists(f"{folder}/xmmintrin.h")):
        search += ["-stdlib++-isystem" if "/c++/" in f"{folder}/" else "-idirafter", folder]
    return code, ["-nostdlibinc", *search]


def _header(shop: Workshop, command: list[str], key: str, text: bytes) -> Path:
    def fill(folder: Path) -> None:
        source, header = folder / "torch.hpp", folder / "torch.pch"
        source.write_bytes(text)
        making = [
            *_PREPROCESSED,
            "-fpch-instantiate-templates",
            "-xc++-header",
            str(source),
            "-o",
            str(header),
        ]
        # Other files are waiting for it.
        shop.run([*command, *making], memory=_MEMORY, urgency=math.inf)
        (folder / "sha256").write_text(sha256(header) + sha256(source))

    def is_intact(folder: Path) -> bool:
        try:
            return (folder / "sha256").read_text() == sha256(folder / "torch.pch") + sha256(
                folder / "torch.hpp"
            )
        except (OSError, UnicodeError):
            return False

    def make() -> Path | None:
        folder = cache.cache_dir("headers") / key
        if cache.is_complete(folder) and not is_intact(folder):
            cache.remove(folder)
        try:
            return cache.entry("headers", key, fill) / "torch.pch"
        except ShortcutError:
            return None

    if header := shop.context.once(("header", key), make):
        return header
    raise ShortcutError("the header does not compile")


def compile_with_header(shop: Workshop, clang: str) -> Compiled:
    context, portable = shop.context, shop.portable
    stands_in = context.toolchain.host.family != "clang"
    code, search = _as_gcc(context, portable.code_flags) if stands_in else (portable.code_flags, [])
    command = [clang, *code, *(_WARNINGS if stands_in else ["-w"])]
    unit = shop.preprocess([*command, *search, *portable.search_flags, "-xc++"])
    if not trim.is_heavy(unit.pieces):
        raise ShortcutError("too little of torch to precompile")
    pieces = trim.without_unused_libraries(unit.pieces)
    if stands_in:
        rounds = "__SSE4_1__" in macros(context, portable.code_flags)
        pieces = libm.as_gcc_calls_it(equivalence.with_gnu_openmp(pieces), has_rounding_instruction=rounds)
        if reason := equivalence.objection(pieces, portable.own_files(unit.files)):
            raise ShortcutError(reason)
    head, rest = trim.split(pieces)
    header_key = fingerprint(identity(context, clang), code, digest(head))

    def build() -> bytes:
        header = _header(shop, command, header_key, joined(head))
        name = re.sub(r"\W", "_", Path(portable.source).stem) + ".cpp"
        (shop.folder / name).write_bytes(joined(rest))
        using = [*_PREPROCESSED, "-include-pch", str(header), "-c", name, "-o", OBJECT]
        warnings = shop.run([*command, *using], memory=_MEMORY, urgency=len(text_of(pieces, "project")))
        if stands_in:
            equivalence.make_statics_unique(shop.folder / OBJECT)
        return warnings

    return shop.by_content((header_key, digest(rest)), list(unit.files), build)
