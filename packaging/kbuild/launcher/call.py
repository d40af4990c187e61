"""One compiler command, taken apart far enough to know what it reads and writes."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, Self

Role = Literal["cc", "cxx", "nvcc", "hipcc"]

_LANGUAGES = {
    **dict.fromkeys((".cc", ".cp", ".cpp", ".cxx", ".c++", ".C", ".CPP"), "c++"),
    ".c": "c",
    ".cu": "cu",
    ".hip": "hip",
    ".s": "assembler",
    ".S": "assembler",
    ".ptx": "ptx",
}
# Options whose value may be the next argument, and of those, the ones that may also be glued to it.
_GLUED = ("-isystem", "-iquote", "-idirafter", "-MF", "-MT", "-MQ", "-I", "-D", "-U", "-L", "-l", "-o", "-x")
_SEPARATE = {
    *_GLUED,
    *("-include", "-imacros", "-include-pch", "-isysroot", "--sysroot", "-iprefix", "-iwithprefix", "-B"),
    *("-Xlinker", "-Xassembler", "-Xpreprocessor", "-Xclang", "-mllvm", "-target", "--param", "-z", "-u"),
    *("-T", "-e", "-Xarch_device", "-Xarch_host", "-Xoffload-linker", "-dumpbase", "-dumpdir"),
}
_NVCC_NAMES = {
    "--output-file": "-o",
    "--include-path": "-I",
    "--system-include": "-isystem",
    "--x": "-x",
    "--define-macro": "-D",
    "--undefine-macro": "-U",
    "--pre-include": "-include",
    "--std": "-std",
    "--library": "-l",
    "--library-path": "-L",
    "--compiler-bindir": "-ccbin",
    "--threads": "-t",
    "--generate-code": "-gencode",
    "--gpu-architecture": "-arch",
    "--gpu-code": "-code",
    "--compiler-options": "-Xcompiler",
    "--linker-options": "-Xlinker",
    "--ptxas-options": "-Xptxas",
    "--dependency-output": "-MF",
    "--dependency-target-name": "-MT",
    "--options-file": "-optf",
    "--compile": "-c",
    "--device-c": "-dc",
    "--device-w": "-dw",
    "--device-link": "-dlink",
    "--generate-dependencies-with-compile": "-MD",
    "--preprocess": "-E",
    "--generate-dependencies": "-M",
    "--generate-nonsystem-dependencies-with-compile": "-MMD",
    "--relocatable-device-code": "-rdc",
    "--ptx": "-ptx",
    "--cubin": "-cubin",
    "--fatbin": "-fatbin",
    "--dryrun": "-dryrun",
    "--debug": "-g",
}
_NVCC_SEPARATE = {
    *_GLUED,
    *("-include", "-std", "-ccbin", "-t", "-gencode", "-arch", "-code", "-Xcompiler", "-Xlinker", "-Xptxas"),
    *("-Xcudafe", "-Xfatbin", "-Xnvlink", "-Xcicc", "-optf", "-rdc", "-cudart", "--cudart", "-Werror"),
    *("--Werror", "-maxrregcount", "--maxrregcount", "-diag-suppress", "--diag-suppress", "-odir"),
    *("--default-stream", "-default-stream", "--keep-dir", "-keep-dir", "--split-compile", "-split-compile"),
}
_NVCC_GLUED = ("-I", "-D", "-U", "-L", "-l")
_NVCC_SWITCHES = ("-lineinfo", "-lib", "-link", "-lto", "-ltoir", "-ldir", "-list-gpu-arch", "-list-gpu-code")
_COMPILE_ONLY = {"-c", "-S", "-dc", "-dw", "-ptx", "-cubin", "-fatbin", "--genco"}
_NO_OUTPUT = {"-E", "-M", "-MM", "-###", "-fsyntax-only", "-dryrun", "--version", "--help"}
_PROBE = re.compile(r"/CMakeFiles/(CMakeTmp|CMakeScratch|[\d.]+[^/]*)/|/meson-private/|/conftest\.\w+$")
_DEEPEST_RESPONSE_FILE = 16


def language_of(file: str) -> str:
    return _LANGUAGES.get(os.path.splitext(file)[1], "")


class Option(NamedTuple):
    """A switch (`value` is None), an option with its value, or an input file (`name` is empty)."""

    name: str
    value: str | None = None

    def words(self) -> list[str]:
        if self.value is None:
            return [self.name]
        if self.name in ("-std", "-gencode", "-arch", "-code", "-rdc"):
            return [f"{self.name}={self.value}"]
        if self.name in ("", "-I", "-D", "-U", "-L", "-l") and self.value:
            return [self.name + self.value]
        return [self.name, self.value]


def parse_options(role: Role, arguments: Iterable[str], cwd: Path, depth: int = 0) -> Iterator[Option]:
    nvcc = role == "nvcc"
    separate, glued = (_NVCC_SEPARATE, _NVCC_GLUED) if nvcc else (_SEPARATE, _GLUED)
    words = iter(arguments)
    for word in words:
        name, equals, value = word.partition("=")
        name = _NVCC_NAMES.get(name, name) if nvcc else name
        if not word.startswith("-") or word == "-":
            option = Option("", word)
        elif equals and (name == "-std" or (nvcc and name in separate)):
            option = Option(name, value)
        elif not equals and name in separate:
            option = Option(name, next(words, None))
        elif word.startswith(glued) and not (nvcc and word in _NVCC_SWITCHES):
            prefix = next(prefix for prefix in glued if word.startswith(prefix))
            option = Option(prefix, word.removeprefix(prefix))
        else:
            option = Option(name + equals + value)
        listed = option.name == "-optf" or word.startswith("@")
        file = cwd / (option.value or "").removeprefix("@")
        if listed and depth < _DEEPEST_RESPONSE_FILE and file.is_file():
            yield from parse_options(role, shlex.split(os.fsdecode(file.read_bytes())), cwd, depth + 1)
        else:
            yield option


class Result(NamedTuple):
    status: int
    output: bytes = b""
    errors: bytes = b""


@dataclass(frozen=True)
class Call:
    role: Role
    options: tuple[Option, ...]
    cwd: Path
    variables: Mapping[str, str]

    @classmethod
    def parse(cls, role: Role, arguments: Iterable[str], cwd: Path, variables: Mapping[str, str]) -> Self:
        return cls(role, tuple(parse_options(role, arguments, cwd)), cwd, variables)

    def words(self) -> list[str]:
        return [word for option in self.options for word in option.words()]

    def has(self, *names: str) -> bool:
        return any(option.name in names for option in self.options)

    def values(self, *names: str) -> list[str]:
        return [value for name, value in self.options if name in names and value is not None]

    def last(self, name: str) -> str:
        return next(reversed(self.values(name)), "")

    def adding(self, *words: str) -> Self:
        return replace(self, options=(*self.options, *parse_options(self.role, words, self.cwd)))

    def starting_with(self, *words: str) -> Self:
        return replace(self, options=(*parse_options(self.role, words, self.cwd), *self.options))

    def keeping(self, wanted: Callable[[Option], object]) -> Self:
        return replace(self, options=tuple(filter(wanted, self.options)))

    def without(self, *names: str) -> Self:
        return self.keeping(lambda option: option.name not in names)

    def for_host(self, *flags: str) -> list[str]:
        """Flags for the host compiler. nvcc splits them at commas, and then gives them to a shell."""
        if self.role != "nvcc":
            return list(flags)
        escaped = (re.sub(r"([^\w=/.+:@%-])", r"\\\\\\\1", flag) for flag in flags)
        return [word for flag in escaped for word in ("-Xcompiler", flag)]

    def path(self, name: str) -> Path:
        return Path(os.path.normpath(self.cwd / name)) if ".." not in name else (self.cwd / name).resolve()

    @cached_property
    def sources(self) -> list[str]:
        named = self.last("-x") not in ("", "none") and self.has(*_COMPILE_ONLY)
        return [name for name in self.values("") if named or language_of(name)]

    @property
    def language(self) -> str:
        if not self.sources:
            return ""
        language = self.last("-x") or language_of(self.sources[0])
        return "c++" if language == "c" and self.role in ("cxx", "hipcc") and not self.has("-x") else language

    @property
    def on_gpu(self) -> bool:
        return self.role in ("nvcc", "hipcc") or self.language == "hip"

    @cached_property
    def kind(self) -> Literal["compile", "link", "question"]:
        """A link may compile too. A question writes no code, or talks through the caller's streams."""
        inputs = self.values("")
        streams = any(name == "-" or name.startswith("/dev/") for name in [*inputs, self.last("-o")])
        if streams or self.has(*_NO_OUTPUT) or not (inputs or self.has("-l")):
            return "question"
        return "compile" if self.has(*_COMPILE_ONLY) else "link"

    @property
    def outputs(self) -> list[Path]:
        if self.has("-o") or self.kind == "link":
            return [self.path(self.last("-o") or "a.out")]
        return [self.cwd / f"{Path(source).stem}.o" for source in self.sources]

    @cached_property
    def is_probe(self) -> bool:
        """Whether a build system is testing the compiler, and so must get its true answer."""
        return any(_PROBE.search(str(self.cwd / name)) for name in self.values("", "-o"))
