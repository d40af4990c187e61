"""The CUDA and ROCm toolkits on this machine, as they describe themselves."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from kbuild import process
from kbuild.errors import KbuildError, MachineError
from kbuild.target import Accel, AccelKind, numbers
from kbuild.toolchain.model import GpuToolkit

_HOME_VARIABLES = {"cuda": ("CUDA_HOME", "CUDA_PATH"), "rocm": ("ROCM_PATH", "ROCM_HOME")}
_USUAL_PLACES = {"cuda": ("usr/local/cuda*", "opt/cuda*", "usr/lib/cuda"), "rocm": ("opt/rocm*",)}
_PROGRAMS = {"cuda": "nvcc", "rocm": "hipcc"}


def _existing(home: Path, *names: str) -> list[str]:
    return list(dict.fromkeys(str((home / name).resolve()) for name in names if (home / name).is_dir()))


def describe_cuda(home: Path, source: str = "system") -> GpuToolkit:
    nvcc = home / "bin" / "nvcc"
    release = re.search(r"release (\d+\.\d+)", process.capture([nvcc, "--version"]))
    if not release:
        raise MachineError(f"{nvcc} does not say which CUDA it is.")
    # conda keeps the headers apart, and its `include` and `lib` hold every other package's too.
    base = "targets/x86_64-linux/" if (home / "targets/x86_64-linux/include").is_dir() else ""
    includes = [] if home == Path("/usr") else _existing(home, f"{base}include", f"{base}include/cccl")
    libraries = _existing(home, f"{base}lib64", f"{base}lib", f"{base}lib64/stubs", f"{base}lib/stubs")
    return GpuToolkit(
        accel=Accel("cuda", release[1]),
        home=str(home),
        compiler=str(nvcc),
        source=source,
        include_dirs=includes,
        library_dirs=[] if home == Path("/usr") else libraries,
    )


def describe_rocm(home: Path) -> GpuToolkit:
    programs = ("bin/hipcc", "llvm/bin/clang++", "lib/llvm/bin/clang++", "bin/clang++")
    compiler = next((home / name for name in programs if (home / name).exists()), None)
    files = (home / name for name in (".info/version", "share/hip/version", "include/hip/hip_version.h"))
    text = next((path.read_text() for path in files if path.is_file()), "")
    version = re.match(r"(\d+)\.(\d+)", text) or re.search(
        r"_MAJOR[= ](\d+).*?_MINOR[= ](\d+)", text, re.DOTALL
    )
    if not compiler or not version:
        raise MachineError(f"{home} is not a ROCm installation: it lacks a compiler or a version file.")
    return GpuToolkit(
        accel=Accel("rocm", f"{version[1]}.{version[2]}"),
        home=str(home),
        compiler=str(compiler),
        source="system",
        include_dirs=[] if home == Path("/usr") else _existing(home, "include"),
        library_dirs=[] if home == Path("/usr") else _existing(home, "lib"),
    )


def _describe(kind: AccelKind, home: Path) -> GpuToolkit:
    return describe_cuda(home) if kind == "cuda" else describe_rocm(home)


def _candidates(kind: AccelKind) -> Iterator[Path]:
    if program := shutil.which(_PROGRAMS[kind]):
        home = Path(program).resolve().parents[1]
        # A wrapper script on PATH lies outside its toolkit.
        if kind == "rocm" or any((home / name).is_dir() for name in ("nvvm", "lib/nvidia-cuda-toolkit")):
            yield home
    for pattern in _USUAL_PLACES[kind]:
        # The unversioned link is the administrator's choice; then the newest.
        versions = {home: numbers(home.name.partition("-")[2]) for home in Path("/").glob(pattern)}
        yield from sorted(versions, key=lambda home: (not versions[home], versions[home]), reverse=True)


def installed_toolkits(kind: AccelKind) -> list[GpuToolkit]:
    """Those that work, with the one that the user's variables name first."""
    found: dict[Path, GpuToolkit] = {}
    for variable in _HOME_VARIABLES[kind]:
        if named := os.environ.get(variable):
            with contextlib.suppress(KbuildError):
                found.setdefault(Path(named).resolve(), _describe(kind, Path(named).resolve()))
    for home in map(Path.resolve, _candidates(kind)):
        if home not in found:
            with contextlib.suppress(KbuildError):
                found[home] = _describe(kind, home)
    return list(found.values())
