"""Checks the machine, an environment and a project. torch is never imported, which takes seconds."""

from collections.abc import Iterable
from pathlib import Path

from kbuild.environment import Environment
from kbuild.errors import MachineError
from kbuild.findings import Finding, errors_in, most_important_first
from kbuild.settings import Settings

__all__ = ["check_before_build", "examine"]


def examine(environment: Environment, project: Path | None, settings: Settings) -> list[Finding]:
    """All that would break a build or an import here, with pip as well as with kbuild."""
    from concurrent.futures import ThreadPoolExecutor

    from kbuild.doctor import capacity, compilers, installed, runtime, sources
    from kbuild.doctor.situation import Situation, find_gpus

    with ThreadPoolExecutor() as pool:
        # A driver that has gone idle takes a second or two to answer, and the other checks need not wait.
        situation = Situation(environment, project, settings, pool.submit(find_gpus))
        tools = pool.submit(lambda: list(compilers.check(situation)))
        extensions = list(installed.check(situation))
        checks: list[Iterable[Finding]] = [
            runtime.check(situation),
            extensions,
            tools.result(),
            sources.check(situation),
            capacity.check(settings, project or Path.cwd()),
            capacity.describe(),
        ]
        return most_important_first(found for check in checks for found in check)


def check_before_build(environment: Environment | None, settings: Settings, out: Path) -> list[Finding]:
    """Raises for what would stop a build and cannot be repaired by kbuild, and returns the warnings."""
    from kbuild.doctor import capacity

    findings = list(capacity.check(settings, out))
    if environment and environment.torch:
        from kbuild.doctor.loading import check_library_path

        findings += check_library_path(environment)
    if errors := errors_in(findings):
        raise MachineError("This machine is not ready to build.", findings=errors)
    return findings
