"""Programs from conda channels (Pythons, compilers, ccache), installed without conda."""

import asyncio
import os
import platform
import re
import shutil
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from kbuild import cache, progress
from kbuild.errors import MachineError
from kbuild.files import fingerprint
from kbuild.findings import Finding
from kbuild.secrets import redact
from kbuild.settings import Settings

if TYPE_CHECKING:
    import rattler

SUBDIRS: tuple[Literal["linux-64", "noarch"], ...] = ("linux-64", "noarch")


def conda_prefix(
    specs: Sequence[str], settings: Settings, pins: Sequence[str] = (), virtual: Mapping[str, str] = {}
) -> Path:
    """A cached prefix that holds these packages. Only the first call for a set needs the network.

    `pins` (`name=version=build`) fix the versions of those that they name.
    """
    names = {spec.split()[0] for spec in specs}
    exact = [exact_spec(*pin.split("=")) for pin in pins if "==" not in pin]
    specs = [*specs, *(spec for spec in exact if spec.split()[0] in names)]
    label = re.sub(r"[^\w.]+", "-", specs[0]).strip("-.")
    name = f"{label}-{fingerprint(specs, settings.channels, platform.machine())}"

    def fill(prefix: Path) -> None:
        if settings.offline:
            raise MachineError(f"Offline, and missing from the cache: {', '.join(specs)}.")
        with progress.step(f"fetching {', '.join(specs[:3])}"):
            install_into(prefix, specs, settings.channels, virtual)

    return cache.entry("tools", name, fill)


def exact_spec(name: str, version: str, build: str) -> str:
    return f"{name} =={version} {build}"


def rattler_cache() -> Path:
    """Laid out as rattler-build expects, so that the two share their downloads."""
    return cache.cache_dir("downloads") / "rattler"


def gateway(*, offline: bool) -> "rattler.Gateway":
    import rattler

    config = rattler.SourceConfig(cache_action="force-cache-only" if offline else "cache-or-fetch")
    return rattler.Gateway(rattler_cache() / "repodata", default_config=config)


def install_into(
    prefix: Path,
    specs: Sequence[str],
    channels: Sequence[str],
    virtual: Mapping[str, str],
    *,
    offline: bool = False,
) -> None:
    """Solve and install. `virtual` adds virtual packages, such as `__cuda` on a machine with no GPU."""
    import rattler
    from rattler.exceptions import SolverError

    detected = [package.into_generic() for package in rattler.VirtualPackage.detect()]
    present = [package for package in detected if package.name.normalized not in virtual] + [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in virtual.items()
    ]

    async def solve_and_install() -> None:
        records = await rattler.solve(
            channels, specs, gateway=gateway(offline=offline), virtual_packages=present
        )
        packages = rattler_cache() / "pkgs"
        await rattler.install(records, prefix, cache_dir=packages, show_progress=False)

    try:
        asyncio.run(solve_and_install())
    except SolverError as error:
        fix = "Choose versions that the channels have, or add a channel to the `channels` setting."
        raise MachineError(
            redact(f"The channels ({', '.join(channels)}) cannot supply {', '.join(specs)}."),
            findings=[Finding("conda-unsatisfiable", "error", redact(str(error).strip()[:1500]), fix)],
        ) from error
    except Exception as error:  # rattler's network and disk errors share no base class.
        raise MachineError(redact(f"Could not fetch {', '.join(specs)}: {error}. Run it again.")) from error


def installed_pins(prefix: Path) -> list[str]:
    """`name=version=build` for each package of a prefix."""
    return sorted("=".join(path.stem.rsplit("-", 2)) for path in (prefix / "conda-meta").glob("*.json"))


def companion_program(name: str) -> str:
    """A program that kbuild's own dependencies installed beside it."""
    folders = [
        sysconfig.get_path("scripts"),
        sysconfig.get_path("scripts", "posix_user"),
        *os.get_exec_path(),
    ]
    return shutil.which(name, path=os.pathsep.join(folders)) or name
