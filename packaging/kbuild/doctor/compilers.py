"""The tools that torch's own build would pick up here. kbuild works round their faults; pip does not."""

import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from kbuild import process
from kbuild.catalogue import note
from kbuild.doctor.situation import Situation
from kbuild.environment import TorchInfo
from kbuild.errors import KbuildError
from kbuild.findings import Finding, Severity
from kbuild.target import minor, numbers
from kbuild.toolchain import host
from kbuild.toolchain.installed import describe_cuda, installed_toolkits
from kbuild.toolchain.model import GpuToolkit, HostCompiler
from kbuild.versions import load_versions

_ATEN_HEADERS = (
    "cuda_runtime.h",
    "nv/target",
    "thrust/complex.h",
    "cublas_v2.h",
    "cusparse.h",
    "cusolverDn.h",
)
_OLDEST_GCC = {17: 9, 20: 11}


def _text(*parts: str) -> str:
    path = Path(*parts)
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


def required_standard(torch: TorchInfo) -> int:
    """The C++ standard below which torch's headers refuse to compile."""
    guard = re.search(r"#error C\+\+(\d\d)", _text(torch.root, "include/ATen/ATen.h"))
    return int(guard[1]) if guard else 17


def check(situation: Situation) -> Iterator[Finding]:
    environment, torch = situation.environment, situation.environment.torch
    # Someone with no project at hand may never compile anything.
    absent: Severity = "error" if situation.project else "warning"
    compiler = None
    try:
        compiler = host.users_compiler(situation.settings) or next(host.system_compilers(), None)
        if not compiler:
            yield situation.finding(
                "build-tool-missing", "There is no C++ compiler on PATH.", absent, tool="g++"
            )
    except KbuildError as error:
        yield situation.finding("build-tool-missing", str(error), tool="g++")
    if compiler:
        yield note("compiler", f"{compiler.cxx} is {compiler.family} {compiler.version}.")
        standard = required_standard(torch) if torch else 17
        if compiler.family == "gcc" and numbers(compiler.version)[0] < _OLDEST_GCC.get(standard, 0):
            evidence = f"torch's headers need C++{standard}, and so GCC {_OLDEST_GCC[standard]} or newer."
            yield situation.finding("cxx-standard-too-old", evidence, absent)
    if not situation.which("ninja"):
        evidence = "ninja is not on PATH, so pip compiles one file at a time and just-in-time builds fail."
        yield situation.finding("build-tool-missing", evidence, "warning", tool="ninja")
    if not Path(environment.include, "Python.h").is_file():
        yield situation.finding("python-headers-missing", f"{environment.include} has no Python.h.", absent)
    if torch and (situation.has_gpu_sources or not situation.project):
        if torch.hip and not installed_toolkits("rocm"):
            yield situation.finding(
                "cuda-home-unset", "torch is for ROCm, and no ROCm was found.", absent, cuda=""
            )
        elif torch.cuda:
            yield from _check_cuda(situation, torch, compiler, absent)


def _cuda_home(situation: Situation) -> tuple[str, str]:
    """Where torch will look, and why."""
    for name in ("CUDA_HOME", "CUDA_PATH"):
        if value := situation.variable(name):
            return value, name
    if nvcc := situation.which("nvcc"):
        return os.path.dirname(os.path.dirname(nvcc)), "PATH"
    return "/usr/local/cuda", "default"


def _check_cuda(
    situation: Situation, torch: TorchInfo, compiler: HostCompiler | None, absent: Severity
) -> Iterator[Finding]:
    yield from _check_arch_names(situation, torch)
    home, origin = _cuda_home(situation)
    try:
        toolkit = describe_cuda(Path(home))
    except (KbuildError, OSError):
        if origin.startswith("CUDA_"):
            yield situation.finding(
                "cuda-home-unset", f"{origin} is {home!r}, which has no working bin/nvcc."
            )
        else:
            yield situation.finding(
                "cuda-home-unset", "CUDA_HOME is not set, and there is no nvcc on PATH.", absent
            )
        return
    version = toolkit.accel.version
    if origin == "PATH" and not any(
        Path(folder, "cuda_runtime.h").exists() for folder in (*toolkit.include_dirs, "/usr/include")
    ):
        for real in [each for each in installed_toolkits("cuda") if each.accel == toolkit.accel][:1]:
            evidence = f"CUDA_HOME is not set, so torch takes {home}, which holds only a link to nvcc."
            if real.home != toolkit.home:
                yield situation.finding("cuda-home-unset", evidence, "warning", home=real.home)
                toolkit = real
    yield note("toolkit", f"CUDA {version} is at {toolkit.home}.")
    if toolkit.accel.major != torch.accel.major:
        evidence = (
            f"{toolkit.compiler} is CUDA {version}, and torch {torch.version} was built with {torch.cuda}."
        )
        yield situation.finding("cuda-version-mismatch", evidence, nvcc=version)
    if compiler:
        yield from _check_host_compiler(situation, toolkit, compiler)
    yield from _check_toolkit_files(situation, toolkit, absent)
    yield from _check_arch_support(situation, toolkit, absent)
    glibc = platform.libc_ver()[1]
    if numbers(glibc) >= (2, 41) and toolkit.accel.major < 13 and not (compiler and "conda" in compiler.cxx):
        yield situation.finding(
            "glibc-cuda-header-clash", f"glibc is {glibc}, and CUDA {version} predates it.", absent
        )


def _check_host_compiler(
    situation: Situation, toolkit: GpuToolkit, compiler: HostCompiler
) -> Iterator[Finding]:
    release = load_versions(situation.settings.versions).cuda_release(toolkit.accel.version)
    header = "".join(_text(folder, "crt/host_config.h") for folder in toolkit.include_dirs)
    stated = re.search(r"#if __GNUC__ > (\d+)", header)
    newest_gcc = int(stated[1]) if stated else release.gcc
    newest = newest_gcc if compiler.family == "gcc" else release.clang
    if numbers(compiler.version)[0] > newest:
        evidence = (
            f"{compiler.cxx} is {compiler.family} {compiler.version}, and this nvcc takes up to {newest}."
        )
        yield situation.finding("host-compiler-unsupported", evidence, gcc_max=str(newest_gcc))


def _check_toolkit_files(situation: Situation, toolkit: GpuToolkit, absent: Severity) -> Iterator[Finding]:
    extra = [
        folder for name in ("CPATH", "CPLUS_INCLUDE_PATH") for folder in situation.variable(name).split(":")
    ]
    includes = [*toolkit.include_dirs, *filter(None, extra), "/usr/include"]
    missing = [name for name in _ATEN_HEADERS if not any(Path(folder, name).exists() for folder in includes)]
    if missing:
        # Only sources that include ATen's CUDA headers need the maths libraries'.
        severity = absent if missing[0] == _ATEN_HEADERS[0] else "warning"
        evidence = f"{toolkit.home} lacks {', '.join(missing)}."
        yield situation.finding(
            "cuda-headers-missing",
            evidence,
            severity,
            header=missing[0],
            headers=",".join(missing),
            cuda=toolkit.accel.version,
        )
    # torch passes the linker lib64, or lib where there is no lib64.
    linked = [
        *(f"{toolkit.home}/{name}" for name in ("lib64", "lib")),
        "/usr/lib/x86_64-linux-gnu",
        "/usr/lib64",
    ]
    linked += filter(None, situation.variable("LIBRARY_PATH").split(":"))
    wants_driver = re.search(r"""["']-lcuda["']|libraries\W+[^\]]{0,200}["']cuda["']""", situation.script)
    for name in ["cudart", *(["cuda"] if wants_driver and "stubs" not in situation.script else [])]:
        if not any(Path(folder, f"lib{name}.so").exists() for folder in linked):
            yield situation.finding("link-library-missing", f"The linker will not find lib{name}.so.", absent)
    own = _cub_version(toolkit.include_dirs)
    prefix = situation.variable("CONDA_PREFIX")
    for folder in filter(None, (situation.variable("CUB_HOME"), prefix and f"{prefix}/include")):
        if own and (other := _cub_version([folder])) and other != own:
            evidence = f"{folder} has CUB {other}, and the toolkit has {own}."
            yield situation.finding("cub-thrust-clash", evidence, "warning")


def _cub_version(folders: list[str]) -> str:
    text = "".join(_text(folder, "cub/version.cuh") for folder in folders)
    found = re.search(r"#define CUB_VERSION (\d+)", text)
    return "{}.{}.{}".format(int(found[1]) // 100000, *divmod(int(found[1]) % 100000, 100)) if found else ""


def _requested_archs(situation: Situation) -> list[str]:
    """Split as torch splits it."""
    text = situation.variable("TORCH_CUDA_ARCH_LIST")
    return [] if text in ("", "native") else text.replace(" ", ";").split(";")


def _check_arch_names(situation: Situation, torch: TorchInfo) -> Iterator[Finding]:
    source = _text(torch.root, "utils/cpp_extension.py")
    listed = re.search(r"supported_arches = \[(.*?)\]", source, re.DOTALL)
    known = re.findall(r"[\d.]+[af]?", listed[1]) if listed else []
    for arch in _requested_archs(situation) if known else ():
        name = arch.removesuffix("+PTX")
        if name not in known and not (name[:1].isupper() and f"('{name}', " in source):
            evidence = f"TORCH_CUDA_ARCH_LIST has {arch!r}, which torch {minor(torch.version)} does not know."
            yield situation.finding("unknown-cuda-arch", evidence)


def _check_arch_support(situation: Situation, toolkit: GpuToolkit, absent: Severity) -> Iterator[Finding]:
    requested = _requested_archs(situation)
    if not requested and not situation.gpu_archs and situation.project and "-gencode" not in situation.script:
        evidence = "No GPU is visible and TORCH_CUDA_ARCH_LIST is not set, so a pip build has no targets."
        yield situation.finding("empty-arch-list", evidence, "warning")
    wanted = [*requested, *re.split(r"[;,\s]+", situation.settings.gpu_arch)]
    numbered = [minor(arch) for arch in wanted if re.fullmatch(r"\d+\.\d[af]?(\+PTX)?", arch)]
    if archs := numbered or situation.gpu_archs:
        supported = process.capture([toolkit.compiler, "--list-gpu-arch"]).split()
        for arch in archs:
            if (sm := arch.replace(".", "")) and f"compute_{sm}" not in supported:
                evidence = f"nvcc {toolkit.accel.version} cannot compile for {arch}."
                yield situation.finding(
                    "unsupported-gpu-arch", evidence, "error" if numbered else absent, refused_sm=sm
                )
