"""Programs from conda channels (Pythons, compilers, ccache), installed without conda."""

import asyncio
import platform
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kbuild import cache, progress
from kbuild.errors import MachineError
from kbuild.files import fingerprint
from kbuild.findings import Finding
from kbuild.secrets import redact
from kbuild.settings import Settings

if TYPE_CHECKING:
    import rattler

SUBDIRS = ("linux-64", "noarch")


def conda_prefix(specs: Sequence[str], settings: Settings) -> Path:
    """A cached prefix that holds these packages. Only the first call for a set needs the network."""
    label = re.sub(r"[^\w.]+", "-", specs[0]).strip("-.")
    name = f"{label}-{fingerprint(specs, settings.channels, platform.machine())}"

    def fill(prefix: Path) -> None:
        if settings.offline:
            raise MachineError(f"Offline, and missing from the cache: {', '.join(specs)}.")
        with progress.step(f"fetching {', '.join(specs[:3])}"):
            install_into(prefix, specs, settings.channels)

    return cache.entry("tools", name, fill)


def gateway() -> "rattler.Gateway":
    import rattler

    return rattler.Gateway(cache_dir=cache.cache_dir("downloads") / "repodata")


def install_into(
    prefix: Path, specs: Sequence[str], channels: Sequence[str], virtual: Mapping[str, str] = {}
) -> None:
    """Solve and install. `virtual` adds virtual packages, such as `__cuda` on a machine with no GPU."""
    import rattler
    from rattler.exceptions import SolverError

    detected = [package.into_generic() for package in rattler.VirtualPackage.detect()]
    present = [package for package in detected if package.name.normalized not in virtual] + [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), "0")
        for name, version in virtual.items()
    ]

    async def solve_and_install() -> None:
        records = await rattler.solve(channels, specs, gateway=gateway(), virtual_packages=present)
        packages = cache.cache_dir("downloads") / "conda"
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
