"""C and C++ compilers: the user's, the system's, or a fetched one that makes portable binaries."""

import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from kbuild import cache, process, tools
from kbuild.errors import KbuildError, MachineError
from kbuild.files import fingerprint
from kbuild.settings import Settings
from kbuild.toolchain.model import HostCompiler

# The newest GCC whose headers ask nothing of libstdc++ at start-up that manylinux_2_28's lacks.
PORTABLE_GCC = 12
# GCC 7's runtime has the newest symbols that manylinux_2_28 allows (GLIBCXX_3.4.24, CXXABI_1.3.11).
_BASELINE_RUNTIME = "libstdcxx-ng 7.*"
_TRIPLE = "x86_64-conda-linux-gnu"
_CACHING_WRAPPERS = ("ccache", "sccache", "distcc")


def _describe(cc: str, cxx: str, source: str, flags: Sequence[str] = ()) -> HostCompiler:
    macros = dict(re.findall(r"#define (\w+) (.*)", process.capture([cxx, "-dM", "-E", "-xc++", os.devnull])))
    is_clang = "__clang__" in macros
    parts = ("__clang_major__", "__clang_minor__") if is_clang else ("__GNUC__", "__GNUC_MINOR__")
    version = ".".join(macros.get(part, "0") for part in parts)
    family = "clang" if is_clang else "gcc"
    return HostCompiler(cc=cc, cxx=cxx, family=family, version=version, source=source, flags=list(flags))


def _sibling(program: str, old: Sequence[str], new: Sequence[str]) -> str:
    """gcc-12 for g++-12, or the reverse."""
    folder, name = os.path.split(program)
    for before, after in zip(old, new, strict=True):
        if before in name and (found := shutil.which(os.path.join(folder, name.replace(before, after)))):
            return found
    return program


_C, _CXX = ("clang", "gcc", "cc"), ("clang++", "g++", "c++")


def _named_by(variable: str, settings: Settings) -> list[str]:
    words = shlex.split(settings.variables.get(variable) or os.environ.get(variable, ""))
    # The launcher caches by itself, and nvcc takes only a single program as its host compiler.
    words = words[1:] if words and os.path.basename(words[0]) in _CACHING_WRAPPERS else words
    if words and not shutil.which(words[0]):
        raise MachineError(
            f"{variable} names {words[0]}, which is not installed. Install it, or unset {variable}."
        )
    return [os.path.abspath(shutil.which(words[0]) or ""), *words[1:]] if words else []


def users_compiler(settings: Settings) -> HostCompiler | None:
    cc, cxx = _named_by("CC", settings), _named_by("CXX", settings)
    if not cc and not cxx:
        return None
    cxx = cxx or [_sibling(cc[0], _C, _CXX), *cc[1:]]
    return _describe(cc[0] if cc else _sibling(cxx[0], _CXX, _C), cxx[0], "user", cxx[1:])


def system_compilers() -> Iterator[HostCompiler]:
    """The default one first, then versioned GCCs from new to old."""
    for name in ("g++", "c++", *(f"g++-{major}" for major in range(20, 8, -1)), "clang++"):
        if cxx := shutil.which(name):
            with contextlib.suppress(KbuildError):
                yield _describe(_sibling(cxx, _CXX, _C), cxx, "system")


def fetched_compiler(major: int, settings: Settings, pins: Sequence[str]) -> HostCompiler:
    """conda-forge's GCC, set up so that what it links runs on manylinux_2_28.

    The sysroot settles glibc. For libstdc++ we do as the manylinux images do: link against an old
    runtime, and take only what that lacks from the new one's static archive.
    """
    prefix = tools.conda_prefix([f"gxx_impl_linux-64 {major}.*", "sysroot_linux-64 2.28.*"], settings, pins)
    baseline = tools.conda_prefix([_BASELINE_RUNTIME], settings) / "lib" / "libstdc++.so.6"
    cc, cxx = (str(prefix / "bin" / f"{_TRIPLE}-{name}") for name in ("gcc", "g++"))

    def write_linker_script(folder: Path) -> None:
        archive = process.capture([cxx, "-print-file-name=libstdc++.a"]).strip()
        (folder / "libstdc++.so").write_text(f'INPUT("{baseline}" "{archive}")\n')

    scripts = cache.entry("tools", f"link-{fingerprint(prefix, baseline)}", write_linker_script)
    return HostCompiler(
        cc=cc,
        cxx=cxx,
        family="gcc",
        version=_describe(cc, cxx, "conda").version,
        source="conda",
        link_flags=[f"-L{scripts}"],
        sysroot=str(prefix / _TRIPLE / "sysroot"),
        pins=tools.installed_pins(prefix),
    )
