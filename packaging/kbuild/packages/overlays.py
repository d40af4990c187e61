"""Thin environments that see another's packages and add their own, leaving the other untouched."""

import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from kbuild import cache, progress
from kbuild.environment import Environment
from kbuild.files import fingerprint, sha256
from kbuild.packages import requirements
from kbuild.packages.installing import Supply, install_missing


def site_packages(environment: Environment) -> Path:
    return Path(environment.prefix, "lib", f"python{environment.version}", "site-packages")


def _describe(base: Environment, folder: Path) -> Environment:
    moved = msgspec.structs.replace(base, prefix=str(folder), python=str(folder / "bin" / "python"))
    paths = [str(site_packages(moved)), *base.paths]
    return msgspec.structs.replace(moved, paths=paths, bin_dirs=[str(folder / "bin"), *base.bin_dirs])


def create(base: Environment, folder: Path) -> Environment:
    """Lay out a virtual environment (PEP 405) by hand, which takes no time and no tool."""
    overlay = _describe(base, folder)
    interpreter = Path(base.python).resolve()
    site_packages(overlay).mkdir(parents=True)
    (folder / "bin").mkdir()
    for name in ("python", "python3"):
        (folder / "bin" / name).symlink_to(interpreter)
    (folder / "lib64").symlink_to("lib")
    (folder / "pyvenv.cfg").write_text(
        f"home = {interpreter.parent}\ninclude-system-site-packages = false\nversion = {base.full_version}\n"
    )
    # Plain paths rather than site directories, so that the base's editable installs stay inactive.
    lines = [*base.paths, _DISTUTILS_SHIM]
    (site_packages(overlay) / "base.pth").write_text("\n".join(lines) + "\n")
    return overlay


# Stands in for setuptools' own start-up file, without which `import distutils` fails from Python 3.12.
_DISTUTILS_SHIM = (
    "import importlib.util as u; u.find_spec('_distutils_hack') and __import__('_distutils_hack').add_shim()"
)


def with_packages(base: Environment, wanted: Sequence[str], supply: Supply) -> Environment:
    """A cached overlay in which `wanted` is satisfied."""
    missing = requirements.unsatisfied(wanted, base)
    local_wheels = list(map(sha256, supply.built_wheels()))
    interpreter = os.path.realpath(base.python)
    identity = (interpreter, base, requirements.pins(base), sorted(wanted) if missing else [], local_wheels)

    def fill(folder: Path) -> None:
        overlay = create(base, folder)
        if missing:
            with progress.step(f"installing {', '.join(missing)}"):
                install_missing(wanted, overlay, supply)

    name = f"overlay-{fingerprint(identity, supply.pins)}"
    return _describe(base, cache.entry("environments", name, fill))
