"""Prefixes for a conda target: a cached one with its torch, and a fresh one with its package."""

import json
from collections.abc import Sequence
from pathlib import Path

from kbuild import progress, tools
from kbuild.conda import channel, contract
from kbuild.environment import Environment, inspect_environment
from kbuild.job import dependency_folder
from kbuild.manifest import Record
from kbuild.packages import overlays, requirements
from kbuild.packages.installing import Supply, install_missing
from kbuild.project.declared import TEST_GROUPS
from kbuild.settings import Settings
from kbuild.target import Target


def _specs(target: Target) -> list[str]:
    return [*contract.torch_specs(target), f"python {target.python}.*"]


def _virtual(target: Target) -> dict[str, str]:
    """CUDA packages must install on a machine with no GPU."""
    return {"__cuda": target.accelerator.version} if target.accelerator.version else {}


def torch_environment(target: Target, settings: Settings, pins: Sequence[str]) -> Environment:
    return inspect_environment(
        tools.conda_prefix([*_specs(target), "setuptools"], settings, pins, _virtual(target))
    )


def _stem(package: Path) -> str:
    return package.name.removesuffix(".conda").removesuffix(".tar.bz2")


def install_package(
    record: Record, folder: Path, prefix: Path, settings: Settings, wanted: Sequence[str], *, for_tests: bool
) -> tuple[Environment, list[str]]:
    """Install from the output folder's channel, as a user would. Returns the package's files too."""
    assert record.artifact is not None
    target, needed = record.target, dependency_folder(folder, record.built_by)
    packages = [folder / record.artifact.file, *needed.glob(f"{channel.LOCAL_CHANNEL}/*/*.conda")]
    channel.index(folder / channel.LOCAL_CHANNEL)  # CI carries packages between machines without it.
    channels = [
        *channel.existing_channels(folder, needed),
        *contract.channels(target, settings.channels, conda_cuda=False),
    ]
    with progress.step("installing from the local channel"):
        specs = [*(tools.exact_spec(*_stem(package).rsplit("-", 2)) for package in packages), *_specs(target)]
        tools.install_into(prefix, specs, channels, _virtual(target), offline=settings.offline)
    environment = inspect_environment(prefix)
    site = overlays.site_packages(environment)
    listing = prefix / "conda-meta" / f"{_stem(packages[0])}.json"
    paths = (prefix / name for name in json.loads(listing.read_bytes())["files"])
    files = [str(path.relative_to(site)) for path in paths if path.is_relative_to(site)]
    for found in requirements.distributions(environment).values() if for_tests else ():
        if not {str(path) for path in found.files or []}.isdisjoint(files):
            extras = (
                requirements.applying(found.requires or [], environment, extra) for extra in TEST_GROUPS
            )
            own = set(requirements.applying(found.requires or [], environment))
            wanted = [*wanted, *(text for extra in extras for text in extra if text not in own)]
    install_missing(wanted, environment, Supply(settings))
    return environment, files
