"""Checks a wheel or conda package from any builder, with no GPU and without running its code."""

from collections.abc import Callable, Sequence
from pathlib import Path

from kbuild.advice import facts_of
from kbuild.audit import abi, gpu, layout, linking, portability
from kbuild.audit.archive import Refusal
from kbuild.audit.libraries import Libraries
from kbuild.audit.package import Package
from kbuild.catalogue import finding
from kbuild.environment import Environment, TorchInfo
from kbuild.errors import UsageError
from kbuild.findings import Finding, most_important_first

__all__ = ["audit_artifact"]


def audit_artifact(
    path: Path,
    torch: TorchInfo | Callable[[Package], TorchInfo | None] | None,
    *,
    environment: Environment | None = None,
    stable_abi: str = "",
    gpu_archs: Sequence[str] = (),
) -> list[Finding]:
    """What is wrong with an artifact, most important first, then notes on what it holds.

    torch: what its symbols must resolve against, or a function that chooses one from what it claims.
        It may be for another accelerator, as the torch that a stable-ABI project compiles against is.
    environment: where it is to run. Then the Python, torch's accelerator and this machine must suit it too.
    stable_abi: the oldest torch that it is meant to run on, where its metadata does not say.
    gpu_archs: GPUs, such as 9.0 or gfx942, that must be able to run it.
    """
    try:
        package, findings = _read(path)
    except Refusal as refusal:
        return [finding(refusal.kind, f"{path.name}: {refusal}")]
    package.declared_floor = stable_abi
    chosen = torch(package) if callable(torch) else torch
    package.facts |= facts_of(chosen, environment)
    with Libraries(chosen, environment) as libraries:
        findings += linking.check(package, libraries)
        findings += portability.check(package, libraries)
    findings += abi.check(package, chosen)
    findings += gpu.check(package, gpu_archs)
    findings += layout.check(package)
    return most_important_first(findings)


def _read(path: Path) -> tuple[Package, list[Finding]]:
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    name = path.name.lower()
    if name.endswith(".whl"):
        from kbuild.audit.wheel import read_wheel

        return read_wheel(path)
    if name.endswith((".conda", ".tar.bz2")):
        from kbuild.audit.conda import read_conda

        return read_conda(path)
    raise UsageError(f"{path.name} is not a wheel (.whl) or a conda package (.conda, .tar.bz2).")
