"""Choosing a toolchain: the system's where it fits, a fetched one where it does not."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from kbuild import progress
from kbuild.catalogue import finding
from kbuild.environment import Environment
from kbuild.errors import MachineError
from kbuild.settings import Settings
from kbuild.target import Accel, minor, numbers
from kbuild.toolchain import archs, fetched, host
from kbuild.toolchain.installed import installed_toolkits
from kbuild.toolchain.model import GpuToolkit, HostCompiler, Toolchain
from kbuild.versions import load_versions

# The oldest compilers that get through torch's headers, by the C++ standard that they need.
_OLDEST = {17: {"gcc": 9, "clang": 9}, 20: {"gcc": 11, "clang": 16}}
_ATEN_NEEDS = ("cublas_v2.h", "cusparse.h", "cusolverDn.h")


def _refusal(message: str, kind: str, evidence: str, **facts: str) -> MachineError:
    return MachineError(message, findings=[finding(kind, evidence, **facts)])


def system_toolkit(accel: Accel, settings: Settings) -> GpuToolkit | None:
    """The installed toolkit for `accel`, or None when one is to be fetched. It needs no torch."""
    may_fetch = accel.kind == "cuda" and settings.toolchain != "system"
    if accel.kind == "cpu" or (may_fetch and settings.toolchain != "auto"):
        return None
    installed = installed_toolkits(accel.kind)
    exact = [toolkit for toolkit in installed if toolkit.accel.version == minor(accel.version)]
    # Within a major, older code runs on a newer runtime but not the reverse. A stable-ABI wheel
    # is named after its toolkit alone, so nothing but that version will do.
    older = [
        toolkit
        for toolkit in installed
        if toolkit.accel.major == accel.major
        and (numbers(toolkit.accel.version) < numbers(accel.version) or not may_fetch)
        and not settings.stable_abi
    ]
    if fitting := exact or older:
        archs.check_requested(settings, fitting[0])
        return fitting[0]
    if may_fetch:
        return None
    listed = ", ".join(f"{toolkit.accel} at {toolkit.home}" for toolkit in installed)
    if accel.kind == "rocm":
        raise MachineError(
            f"{accel} is not installed (found: {listed or 'none'}). Install it, and set ROCM_PATH."
        )
    message = f"No installed toolkit fits {accel}. Leave --toolchain out, and kbuild fetches one."
    kind = "cuda-version-mismatch" if installed else "cuda-home-unset"
    raise _refusal(message, kind, f"Found: {listed or 'none'}.", cuda=accel.version)


def _with_aten_headers(toolkit: GpuToolkit, environment: Environment) -> GpuToolkit | None:
    """Fill a partial toolkit's gaps from the libraries that came with torch. None if gaps remain."""
    beside_torch = sorted(Path(environment.require_torch().root).parent.glob("nvidia/*/include"))
    folders = list(toolkit.include_dirs)
    for header in _ATEN_NEEDS:
        if not any(Path(folder, header).exists() for folder in (*folders, "/usr/include")):
            supplier = next((folder for folder in beside_torch if (folder / header).exists()), None)
            if not supplier:
                return None
            folders.append(str(supplier))
    return msgspec.structs.replace(toolkit, include_dirs=folders)


def _cuda_toolkit(
    accel: Accel, settings: Settings, environment: Environment, pins: Sequence[str]
) -> GpuToolkit:
    def complete(toolkit: GpuToolkit | None) -> GpuToolkit | None:
        return toolkit if not toolkit or settings.stable_abi else _with_aten_headers(toolkit, environment)

    installed = system_toolkit(accel, settings)
    if toolkit := complete(installed):
        return toolkit
    if installed and settings.toolchain == "system":
        evidence = f"{installed.home} lacks one of {', '.join(_ATEN_NEEDS)}."
        raise _refusal(
            "The CUDA toolkit is incomplete.", "cuda-headers-missing", evidence, cuda=accel.version
        )
    fetch = fetched.pip_cuda if settings.toolchain == "pip" else fetched.conda_cuda
    # The maths libraries are a gigabyte, and torch's wheels have usually brought their headers.
    toolkit = complete(fetch(accel, settings, pins, math=False)) or fetch(accel, settings, pins, math=True)
    archs.check_requested(settings, toolkit)
    return toolkit


def _first_within(
    compilers: Iterable[HostCompiler], oldest: dict[str, int], newest: dict[str, int]
) -> HostCompiler | None:
    for compiler in compilers:
        if oldest[compiler.family] <= numbers(compiler.version)[0] <= newest.get(compiler.family, 999):
            return compiler
    return None


def require_some_compiler(settings: Settings) -> None:
    """Fail before torch is downloaded, rather than after."""
    can_fetch = settings.toolchain != "system"
    if not host.users_compiler(settings) and not can_fetch and not next(host.system_compilers(), None):
        raise _refusal(
            "There is no C++ compiler.", "build-tool-missing", "Neither g++ nor clang++ is on PATH."
        )


def _compiler(
    settings: Settings, oldest: dict[str, int], newest: dict[str, int], pins: Sequence[str]
) -> HostCompiler:
    installed = [] if settings.portable or settings.toolchain == "conda" else list(host.system_compilers())
    if found := _first_within(installed, oldest, newest):
        return found
    if settings.toolchain == "system" and not settings.portable:
        needed = f"GCC {oldest['gcc']} " + (f"to {newest['gcc']}" if newest else "or newer")
        listed = ", ".join(dict.fromkeys(f"{compiler.family} {compiler.version}" for compiler in installed))
        kind = "host-compiler-unsupported" if newest else "cxx-standard-too-old"
        message = f"This target needs {needed}. Leave --toolchain out, and kbuild fetches one."
        raise _refusal(message, kind, f"Found: {listed or 'none'}.")
    return host.fetched_compiler(min(host.PORTABLE_GCC, newest.get("gcc", 999)), settings, pins)


def select_toolchain(
    accel: Accel, settings: Settings, environment: Environment, pins: Sequence[str] = ()
) -> Toolchain:
    oldest = _OLDEST[20 if environment.torch_build().cxx_standard >= 20 else 17]
    chosen = host.users_compiler(settings)
    if chosen and settings.portable:
        progress.note(
            f"CC or CXX names {chosen.cxx}, so the wheel is only as portable as that compiler makes it"
        )
    gpu, limits = None, {}
    if accel.kind == "cuda":
        gpu = _cuda_toolkit(accel, settings, environment, pins)
        release = load_versions(settings.versions).cuda_release(gpu.accel.version)
        limits = {"gcc": release.gcc, "clang": release.clang}
    elif accel.kind == "rocm":
        gpu = system_toolkit(accel, settings)
    # One compiler for both jobs where possible: torch checks the C++ compiler against nvcc's limits too.
    compiler = chosen or _compiler(settings, oldest, limits, pins)
    gpu_host = None
    if limits:
        gpu_host = _first_within([compiler], {"gcc": 0, "clang": 0}, limits) or _compiler(
            settings, oldest, limits, pins
        )
    return Toolchain(
        host=compiler,
        gpu=gpu,
        gpu_host=gpu_host,
        archs=archs.choose(settings, gpu, environment) if gpu else [],
    )
