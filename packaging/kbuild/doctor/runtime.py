"""Can this torch run here: its variant, the driver, the GPUs and NumPy?"""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kbuild.audit.gpu import runs_on
from kbuild.binary.elf import open_elf
from kbuild.binary.gpu_code import read_hip_archs
from kbuild.catalogue import note
from kbuild.doctor.loading import check_library_path
from kbuild.doctor.situation import Situation
from kbuild.environment import TorchInfo
from kbuild.findings import Finding
from kbuild.target import minor, numbers
from kbuild.versions import load_versions

_ARCH_LIST = re.compile(rb"(?:sm_\d{2,3}[af]?|gfx[0-9a-f]{3,4})(?:[ ;](?:sm_|compute_|gfx)[0-9a-f]{2,4}){2,}")


def check(situation: Situation) -> Iterator[Finding]:
    environment, gpus = situation.environment, situation.gpus
    torch = environment.torch
    has = f"torch {torch.version} ({torch.accel})" if torch else "no torch"
    yield note("environment", f"{environment.python} is Python {environment.full_version}, with {has}.")
    listed = ", ".join(dict.fromkeys(f"{gpu.name} ({gpu.arch})" for gpu in gpus.devices))
    driver = f", driver {gpus.driver}" if gpus.driver else ""
    yield note(
        "gpu", f"{listed}{driver}." if listed else "No GPU is visible. Building and auditing need none."
    )
    if gpus.trouble:
        yield situation.finding("driver-missing", gpus.trouble, "warning")
    yield from _check_locks(situation)
    if not torch:
        yield _no_torch(situation)
        return
    yield from check_library_path(environment)
    yield from _check_gpus(situation, torch)
    if numbers(torch.version) < (2, 3) and (numpy := situation.version_of("numpy")) >= (2,):
        yield situation.finding(
            "numpy-abi", f"torch {torch.version} was built for NumPy 1, and NumPy {numpy[0]} is installed."
        )


def _no_torch(situation: Situation) -> Finding:
    environment, table = situation.environment, load_versions(situation.settings.versions).torch
    if any(environment.version in release.pythons for release in table.values()):
        return situation.finding("torch-missing", f"{environment.python} has no torch.", "warning")
    evidence = f"No torch that kbuild knows of has wheels for Python {environment.version}."
    return situation.finding(
        "no-matching-wheel", evidence, "warning", project="torch", wanted=max(table, key=numbers)
    )


def torch_archs(torch: TorchInfo) -> list[str]:
    """The list behind `torch.cuda.get_arch_list()`, read from the library that holds it."""
    library = Path(torch.root, "lib", "libtorch_python.so")
    if library.is_file():
        with open_elf(library) as elf:
            if (constants := elf.section(".rodata")) and (found := _ARCH_LIST.search(elf.data, *constants)):
                return found[0].decode().replace(";", " ").split()
    if (library := library.with_name("libtorch_hip.so")).is_file():
        with open_elf(library) as elf:
            return list(read_hip_archs(elf))
    return []


def _check_gpus(situation: Situation, torch: TorchInfo) -> Iterator[Finding]:
    gpus, table = situation.gpus, load_versions(situation.settings.versions)
    if gpus.devices and not situation.gpu_archs:
        release = table.torch.get(minor(torch.version))
        is_amd = gpus.devices[0].arch.startswith("gfx")
        variant = (release.accels[-1] if is_amd else release.default) if release else ""
        evidence = f"torch {torch.version} ({torch.accel}) cannot use this machine's {gpus.devices[0].name}."
        yield situation.finding("cpu-torch-installed", evidence, "warning", accel=variant)
    if torch.cuda and gpus.driver:
        needed = table.cuda_release(minor(torch.cuda)).driver
        if numbers(gpus.driver) < numbers(needed):
            code = sum(part * scale for part, scale in zip(gpus.driver_cuda, (1000, 10), strict=False))
            evidence = f"The driver is {gpus.driver}, and torch's CUDA {torch.cuda} needs {needed} or newer."
            yield situation.finding("driver-too-old", evidence, driver_code=str(code or ""))
    if situation.gpu_archs and (built := torch_archs(torch)):
        for arch in situation.gpu_archs:
            if not runs_on(built, arch):
                kind = "rocm-no-binary" if arch.startswith("gfx") else "no-kernel-image"
                evidence = (
                    f"torch {torch.version} itself holds {', '.join(built)}, none of which runs on {arch}."
                )
                yield situation.finding(kind, evidence, other_variant=_variant_for(arch, situation))


def _variant_for(arch: str, situation: Situation) -> str:
    """The newest variant of torch that serves this GPU."""
    table = load_versions(situation.settings.versions)
    for release in sorted(table.torch, key=numbers, reverse=True):
        for variant in table.torch[release].accels:
            if cuda := re.fullmatch(r"cu(\d\d)(\d)", variant):
                built = table.cuda_release(f"{cuda[1]}.{cuda[2]}").archs.split()
                if runs_on([f"sm_{minor(each).replace('.', '')}" for each in built], arch):
                    return variant
    return ""


def _check_locks(situation: Situation) -> Iterator[Finding]:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "torch_extensions"
    root = Path(situation.variable("TORCH_EXTENSIONS_DIR") or default)
    if not (locks := [*root.glob("*/lock"), *root.glob("*/*/lock")]):
        return
    # A build keeps its lock file open.
    in_use = set()
    for descriptor in glob.iglob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            in_use.add(os.readlink(descriptor))
    for lock in locks:
        if str(lock.resolve()) not in in_use:
            evidence = f"No process of yours on this machine holds {lock}."
            yield situation.finding("stale-jit-lock", evidence, "warning", lock=str(lock))
