"""When clang may stand in for GCC: the flags and the code that the two would treat differently."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from kbuild.binary.elf import Elf, is_elf, open_elf
from kbuild.launcher.call import Call
from kbuild.launcher.context import Context
from kbuild.launcher.evaluation import depends_on_order
from kbuild.launcher.unit import Piece, text_of

_SAME_IN_BOTH = re.compile(
    r"-O[0-3s]?|-g0|-std=.*|-w|-W(?![alp],).*|-Wp,-[DU].*|-pedantic|-pthread|-m64|-m(arch|tune)=.*|--sysroot=.*"
    r"|-grecord-gcc-switches|-m(no-)?(sse|ssse|avx|f16c|popcnt|bmi|omit-leaf|tls-dialect).*"
    r"|-f(no-)?(PIC|pic|wrapv|openmp|plt|common|exceptions|rtti|permissive|tree-vectorize|unroll-loops"
    r"|strict-(aliasing|overflow)|visibility.*|(function|data)-sections|stack-(protector.*|clash-protection)"
    r"|cf-protection.*|omit-frame-pointer|semantic-interposition|asynchronous-unwind-tables|merge-constants"
    r"|diagnostics-color.*|message-length=.*|file-prefix-map=.*|math-errno|fp-contract=.*"
    r"|PIE|pie|(un)?signed-char|max-errors=.*|template-depth=.*)"
)
# With fused multiply-add or fast math, each compiler rounds in its own places.
_ROUNDING = ("__FMA__", "__FMA4__", "__AVX512F__", "__FAST_MATH__")
_FOR_GCC = re.compile(
    rb"#\s*pragma\s+(omp|acc|GCC\s+(optimize|target|ivdep))|gnu::_*(target|optimize)"
    rb"|attribute__\s*\(\((?:[^()]|\([^()]*\)){0,200}?\b_*(target|optimize)"
)
_USES_THREADS = re.compile(rb"#pragma omp (?!simd|declare|begin|end)")
_ASKS_WHICH_COMPILER = re.compile(
    rb"^[ \t]*#[ \t]*(if|elif|define)(?:.*\\\r?\n)*.*"
    rb"(__clang|__llvm|__GNUC_(MINOR|PREREQ)|__GNU[CG]__\W*[<>=*]).*\n"
    # Choosing only which warnings to silence changes nothing.
    rb"(?!(\s*#\s*pragma\s+\w+\s+diagnostic.*\n)*\s*#\s*endif)",
    re.MULTILINE,
)
_RUNTIME_HELPER = re.compile(r"_Z|__atomic_|__\w+[bdhstx][cfi]\d?$")
# Virtual tables, type information and exception tables' references, which GCC leaves weak too.
_COMPILERS_OWN = (b"_ZT", b"DW.ref.")
_OS_ABI_AT, _OS_ABI_GNU, _BINDING_AT, _STB_GNU_UNIQUE = 7, 3, 4, 10
_PARALLEL_REGION = b"#pragma omp parallel\n"


def objection_to_flags(flags: list[str], predefined: Mapping[str, str]) -> str:
    """Why a file with these flags must go to GCC, or nothing."""
    if any(name in predefined for name in _ROUNDING):
        return "with fused multiply-add or fast math, clang would round differently"
    unknown = [flag for flag in flags if not _SAME_IN_BOTH.fullmatch(flag)]
    if unknown or "__cplusplus" not in predefined:
        return f"{' '.join(unknown or flags)} may not mean the same to clang"
    return ""


def with_gnu_openmp(pieces: list[Piece]) -> list[Piece]:
    """Writes the region of `at::parallel_for` as the call that GCC makes of it.

    clang's own OpenMP would load a second runtime beside torch's, with a second pool of threads.
    """

    def rewritten(text: bytes) -> bytes:
        before, found, after = text.partition(_PARALLEL_REGION)
        depth = 0
        for brace in re.finditer(rb"[{}]", after if found else b""):
            depth += 1 if brace[0] == b"{" else -1
            if not depth:
                return (
                    b'\nextern "C" void GOMP_parallel(void (*)(void*), void*, unsigned, unsigned);%s'
                    b"auto region = [&]() noexcept\n%s; ::GOMP_parallel("
                    b"[](void* body) { (*static_cast<decltype(region)*>(body))(); }, &region, 0, 0);%s"
                ) % (before, after[: brace.end()], after[brace.end() :])
        return text

    return [
        piece._replace(text=rewritten(piece.text)) if piece.name == "ATen/ParallelOpenMP.h" else piece
        for piece in pieces
    ]


def objection(pieces: list[Piece], own_files: list[Path]) -> str:
    """Why this file must go to GCC, or nothing."""
    project = text_of(pieces, "project")
    in_libraries = b"#pragma omp" in text_of(pieces, "torch") or _USES_THREADS.search(
        text_of(pieces, "system")
    )
    if _FOR_GCC.search(project) or in_libraries:
        return "it uses OpenMP or GCC's own optimisation hints"
    if any(b'"_clang"' in piece.text for piece in pieces if piece.name.startswith("pybind11/")):
        return "this pybind11 shares types only between modules from one compiler"
    if any(_ASKS_WHICH_COMPILER.search(file.read_bytes()) for file in own_files):
        return "it asks which compiler it is given to"
    return "it may depend on the order of a call's arguments" if depends_on_order(project) else ""


def make_statics_unique(path: Path) -> None:
    """Binds the static variables of inline functions and templates as GCC does: one for the whole process.

    clang makes them weak, which gives each extension module a copy of its own.
    """
    content = path.read_bytes()
    changed = bytearray(content)
    for name, place in Elf(content, path.name).merged_variables():
        if not name.startswith(_COMPILERS_OWN):
            changed[place + _BINDING_AT] = _STB_GNU_UNIQUE << 4 | content[place + _BINDING_AT] & 15
            changed[_OS_ABI_AT] = _OS_ABI_GNU
    path.write_bytes(changed)


@cache
def _exports(library: Path, modified: int) -> frozenset[str]:
    with open_elf(library) as elf:
        return elf.symbols.defined


def has_unresolved_symbols(link: Call, context: Context) -> bool:
    """Whether a library needs a C++ name that nothing has, as when two compilers spell it differently.

    The linker lets that pass in a shared library, which then fails to load.
    """
    if not is_elf(link.outputs[0]):
        return False
    with open_elf(link.outputs[0]) as elf:
        missing = set(filter(_RUNTIME_HELPER.match, elf.symbols.undefined))
        needed = elf.needed
    folders = [*map(link.path, link.values("-L")), *(link.path(name).parent for name in link.values(""))]
    libraries = [folder / name for name in needed for folder in dict.fromkeys(folders)]
    libraries += [
        Path(context.ask([context.program("cxx"), f"-print-file-name={name}"]).strip()) for name in needed
    ]
    if context.torch_root:
        # They are loaded before any extension, linked or not.
        libraries += [
            context.torch_root / "lib" / f"lib{name}.so" for name in ("c10", "torch_cpu", "torch_python")
        ]
    for library in filter(is_elf, libraries):
        missing -= missing & _exports(library.resolve(), library.stat().st_mtime_ns) if missing else set()
    return bool(missing)
