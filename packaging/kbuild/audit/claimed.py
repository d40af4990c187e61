"""Finds the torch that a package claims, when the user names no environment."""

from kbuild.audit.package import Package
from kbuild.environment import TorchInfo, active_environment
from kbuild.errors import KbuildError
from kbuild.settings import Settings
from kbuild.target import Target, numbers
from kbuild.versions import load_versions


def _suits(package: Package, torch: TorchInfo) -> bool:
    needed = {name for binary in package.host_binaries.values() for name in binary.needed}
    runtimes = {name for name in needed if name.startswith(("libcudart.so", "libc10_cuda", "libc10_hip"))}
    offered = {
        "cuda": {f"libcudart.so.{torch.accel.major}", "libcudart.so.11.0", "libc10_cuda.so"},
        "rocm": {"libc10_hip.so"},
    }
    has_accelerator = runtimes - package.shipped.keys() <= offered.get(torch.accel.kind, set())
    return package.admits(torch.version) and bool(has_accelerator or package.stable_floor)


def _target(package: Package, settings: Settings) -> Target | None:
    name = package.built_for or package.stable_floor
    release = load_versions(settings.versions).torch.get(name)
    if not release:
        return None
    pythons = [
        python
        for python in release.pythons
        if any(tag.abi == "cp" + python.replace(".", "") for tag in package.tags)
    ]
    python = pythons[0] if pythons else "3.12" if "3.12" in release.pythons else release.pythons[-1]
    exact = (clause.version for clause in package.torch_range or () if clause.operator == "==")
    version = next((text for text in exact if len(numbers(text)) == 3), name)
    labelled = str(package.accel) if package.accel and not package.stable_floor else ""
    return Target(
        python,
        ".".join(map(str, numbers(version))),
        labelled if labelled in release.accels else release.default,
    )


def claimed_torch(package: Package, settings: Settings) -> TorchInfo | None:
    """The active environment's if it suits, else the claimed release from kbuild's cache or pip's sources."""
    if not package.uses_torch:
        return None
    active = active_environment()
    if active and active.torch and _suits(package, active.torch):
        return active.torch
    if package.format == "conda" or not (target := _target(package, settings)):
        return None
    from kbuild import progress
    from kbuild.packages.provision import provision

    try:
        return provision(target, settings).torch
    except KbuildError as error:
        progress.note(f"no torch {target.torch} ({target.accel}) to resolve symbols against: {error}")
        return None
