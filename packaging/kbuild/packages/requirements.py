"""What an environment has, and what it lacks, worked out without running an installer."""

import importlib.metadata
import os
from collections import ChainMap
from collections.abc import Iterable, Mapping
from email.message import Message
from functools import cache
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from kbuild.environment import Environment
from kbuild.errors import UsageError
from kbuild.target import minor


def parse(text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement as error:
        raise UsageError(f"{text!r} is not a requirement such as name==1.0: {error}") from error


def name_of(text: str) -> str:
    return canonicalize_name(parse(text).name)


def wheel_name(wheel: Path) -> str:
    return name_of(wheel.name.split("-")[0])


def declared_in(metadata: Message) -> list[str]:
    return [str(text) for text in metadata.get_all("Requires-Dist", [])]


def applying(requirements: Iterable[str], environment: Environment, extra: str = "") -> list[str]:
    """Those whose markers hold in `environment`, with the markers removed."""
    markers = {
        "python_version": minor(environment.version),
        "python_full_version": environment.full_version,
        "extra": extra,
    }
    kept = []
    for requirement in map(parse, requirements):
        if not requirement.marker or requirement.marker.evaluate(markers):
            requirement.marker = None
            kept.append(str(requirement))
    return kept


@cache
def _installed_in(folder: str, modified: int) -> dict[str, tuple[str, Distribution]]:
    """With their versions. Kept until the folder changes, since metadata is slow to parse."""
    found: dict[str, tuple[str, Distribution]] = {}
    for distribution in importlib.metadata.distributions(path=[folder]):
        if "Name" in (metadata := distribution.metadata):
            found.setdefault(canonicalize_name(metadata["Name"]), (metadata["Version"], distribution))
    return found


def _installed(environment: Environment) -> Mapping[str, tuple[str, Distribution]]:
    folders = filter(os.path.isdir, environment.paths)
    return ChainMap(*(_installed_in(folder, os.stat(folder).st_mtime_ns) for folder in folders))


def distributions(environment: Environment) -> dict[str, Distribution]:
    return {name: distribution for name, (_, distribution) in _installed(environment).items()}


def pins(environment: Environment) -> list[str]:
    return sorted(f"{name}=={version}" for name, (version, _) in _installed(environment).items())


def unsatisfied(requirements: Iterable[str], environment: Environment) -> list[str]:
    """The requirements, direct or not, that `environment` does not meet. torch always counts as met."""
    installed = distributions(environment)
    pending, seen, missing = applying(requirements, environment), set(), []
    while pending:
        text = pending.pop(0)
        requirement, name = parse(text), name_of(text)
        if text in seen or name == "torch":
            continue
        seen.add(text)
        present = installed.get(name)
        if not present or not requirement.specifier.contains(present.version, prereleases=True):
            missing.append(text)
            continue
        for extra in ("", *requirement.extras):
            pending += applying(present.requires or [], environment, extra)
    return missing
