"""Which GPU architectures to compile for."""

import os
import re

from kbuild import process, progress
from kbuild.catalogue import finding
from kbuild.environment import Environment
from kbuild.errors import MachineError, UsageError
from kbuild.settings import Settings
from kbuild.target import AccelKind
from kbuild.toolchain.model import GpuToolkit
from kbuild.versions import load_versions

_SPELLING = {"cuda": r"\d+\.\d[af]?(\+PTX)?", "rocm": r"gfx[0-9a-f]+(:\w+[+-])*"}
_VARIABLES = {"cuda": "TORCH_CUDA_ARCH_LIST", "rocm": "PYTORCH_ROCM_ARCH"}


def _split(text: str) -> list[str]:
    words = (word.replace("+ptx", "+PTX") for word in re.split(r"[;,\s]+", text.lower()) if word)
    return list(dict.fromkeys(words))


def requested(settings: Settings, kind: AccelKind) -> list[str]:
    """The user's list. One setting may hold both vendors' names, since one run may build for both."""
    words = _split(settings.gpu_arch)
    variable = _VARIABLES[kind]
    if not any(re.fullmatch(_SPELLING[kind], word) for word in words):
        words += _split(settings.variables.get(variable) or os.environ.get(variable, ""))
    for word in words:
        if not any(re.fullmatch(pattern, word) for pattern in _SPELLING.values()):
            digits = re.fullmatch(r"(?:sm_?|compute_)?(\d+)(\d[af]?)", word)
            hint = f" Did you mean '{digits[1]}.{digits[2]}'?" if digits else ""
            raise UsageError(f"Bad GPU architecture {word!r}: write 8.0, 9.0+PTX or gfx942.{hint}")
    return [word for word in words if re.fullmatch(_SPELLING[kind], word)]


def _unbuildable(archs: list[str], toolkit: GpuToolkit) -> list[str]:
    if toolkit.accel.kind == "cuda":
        known = process.capture([toolkit.compiler, "--list-gpu-arch"]).split()
        return [arch for arch in archs if "compute_" + "".join(re.findall(r"\d+", arch)) not in known]
    # Each gfx target needs its own device library.
    libraries = [
        os.path.join(toolkit.home, folder, "amdgcn/bitcode") for folder in ("", "lib", "lib/x86_64-linux-gnu")
    ]
    known = [name for folder in libraries if os.path.isdir(folder) for name in os.listdir(folder)]
    lacking = [
        arch for arch in archs if known and f"oclc_isa_version_{arch[3:].partition(':')[0]}.bc" not in known
    ]
    return lacking + [arch for arch in archs if arch not in lacking and not _clang_knows(toolkit, arch)]


def _clang_knows(toolkit: GpuToolkit, arch: str) -> bool:
    try:
        flags = ["-xhip", f"--offload-arch={arch}", "-nogpulib", "-nogpuinc", "-fsyntax-only", "-###"]
        process.capture([toolkit.compiler, *flags, os.devnull])
    except process.CommandError as error:
        return "invalid target ID" not in error.output and "unsupported HIP gpu" not in error.output
    return True


def check_requested(settings: Settings, toolkit: GpuToolkit) -> None:
    if refused := _unbuildable(requested(settings, toolkit.accel.kind), toolkit):
        evidence = f"{toolkit.accel} at {toolkit.home} cannot compile for {', '.join(refused)}."
        raise MachineError(
            "An architecture was refused.", findings=[finding("unsupported-gpu-arch", evidence)]
        )


def _in_torch_spelling(names: list[str]) -> list[str]:
    """`sm_90 compute_90` is `9.0+PTX`."""
    archs: dict[str, str] = {}
    for name in names:
        kind, _, digits = name.partition("_")
        arch = re.sub(r"(\d[af]?)$", r".\1", digits) if digits else name
        archs[arch] = arch + "+PTX" if kind == "compute" else archs.get(arch, arch)
    return list(archs.values())


def choose(settings: Settings, toolkit: GpuToolkit, environment: Environment) -> list[str]:
    """The user's list, or else torch's own for its release, less what the toolkit cannot build."""
    accel = toolkit.accel
    if archs := requested(settings, accel.kind):
        return archs
    theirs = environment.require_torch().accel
    if (theirs.kind, theirs.major) == (accel.kind, accel.major) and not settings.stable_abi:
        archs = _in_torch_spelling(environment.torch_build().gpu_archs)
    versions = load_versions(settings.versions)
    table = versions.cuda_release(accel.version).archs if accel.kind == "cuda" else versions.rocm.archs
    archs = archs or table.split()
    if refused := _unbuildable(archs, toolkit):
        progress.note(f"leaving out {', '.join(refused)}, which {accel} cannot compile for")
    return [arch for arch in archs if arch not in refused]
