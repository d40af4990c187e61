"""Which packages an artifact needs at run time, and which of those kbuild must build."""

import os
from pathlib import Path

from kbuild.job import Job, dependency_folder
from kbuild.packages import requirements
from kbuild.packages.known import known_modules
from kbuild.wheel import contents


def run_requirements(wheel: Path) -> list[str]:
    """Those that it declares, and the well-known torch packages that it imports without declaring."""
    declared = requirements.declared_in(contents.read_metadata(wheel))
    return declared + undeclared(contents.imported_on_load(wheel), declared)


def _outside_extras(needed: list[str]) -> list[str]:
    return [text for text in needed if "extra" not in str(requirements.parse(text).marker)]


def undeclared(imported: set[str], declared: list[str]) -> list[str]:
    known = known_modules("companions") | known_modules("extensions")
    names = set(map(requirements.name_of, _outside_extras(declared)))
    return [known[module] for module in sorted(imported & known.keys()) if known[module] not in names]


def extensions_among(needed: list[str]) -> list[str]:
    return [text for text in needed if requirements.name_of(text) in known_modules("extensions").values()]


def lacking_from(job: Job, needed: list[str]) -> list[str]:
    """Those that are neither built already nor in the user's environment."""
    built = {_package_name(path) for path in packages_in(dependency_folder(job.out, job.target.id))}
    lacking = [text for text in _outside_extras(needed) if requirements.name_of(text) not in built]
    return [
        text for text in lacking if not job.environment or requirements.unsatisfied([text], job.environment)
    ]


def packages_in(folder: Path) -> list[Path]:
    return [*folder.glob("*.whl"), *folder.glob("conda/*/*.conda")]


def _package_name(path: Path) -> str:
    if path.suffix == ".whl":
        return requirements.wheel_name(path)
    return requirements.name_of(path.name.rsplit("-", 2)[0])


def collect(package: Path, folder: Path) -> None:
    """Link a package into a folder of dependencies, in place of any other version of it."""
    for old in packages_in(folder):
        if _package_name(old) == _package_name(package):
            old.unlink()
    if package.suffix == ".whl":
        os.link(package, folder / package.name)
    else:
        from kbuild.conda import channel

        subdir = folder / channel.LOCAL_CHANNEL / package.parent.name
        subdir.mkdir(parents=True, exist_ok=True)
        os.link(package, subdir / package.name)
        channel.index(subdir.parent)
