"""Getting a Python and a torch for a target."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec
from packaging.version import Version

from kbuild import cache, process, progress, tools
from kbuild.environment import Environment, inspect_environment
from kbuild.errors import MachineError, UsageError
from kbuild.files import fingerprint
from kbuild.packages.indexes import Indexes, find, pip_indexes
from kbuild.packages.installing import uv_pip, with_torch_index
from kbuild.settings import Settings
from kbuild.target import Target, minor, numbers
from kbuild.versions import load_versions


def has_headers(environment: Environment) -> bool:
    return Path(environment.include, "Python.h").is_file()


def find_python(version: str, settings: Settings) -> str:
    """An installed interpreter of this version that has its headers, or else a fetched one."""
    name = f"python{version}"
    folders = [Path(sys.base_prefix, "bin"), *map(Path, os.get_exec_path())]
    folders += sorted(Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser().glob("versions/*/bin"))
    for path in (folder / name for folder in folders if os.access(folder / name, os.X_OK)):
        try:
            found = inspect_environment(path)
        except UsageError:
            continue  # A version manager's shim for a Python that is not switched on.
        if found.version == version and has_headers(found):
            return os.path.realpath(found.python)
    abi = "cp" + version.replace(".", "")
    specs = [f"python {minor(version)}.*", f"python_abi {minor(version)}.* *_{abi}"]
    return str(tools.conda_prefix(specs, settings) / "bin" / name)


def _newest(indexes: Indexes, target: Target, local: str | None) -> str | None:
    wanted = f"torch=={target.torch}" + (".*" if target.torch == minor(target.torch) else "")
    versions = [Version(package.version or "0") for package in find(indexes.finder(target.python), wanted)]
    return next((str(version) for version in versions if version.local == local), None)


def _locate_torch(target: Target, settings: Settings) -> tuple[str, Indexes]:
    """pip's own sources come first, then PyTorch's index. A CUDA build is the last resort for cpu."""
    configured = pip_indexes()
    release = load_versions(settings.versions).torch.get(minor(target.torch))
    if version := _newest(configured, target, target.accel):
        return version, configured
    plain = _newest(configured, target, None)
    if plain and release and release.default == target.accel:
        return plain, configured
    problem = "the `torch-index` setting is empty"
    if settings.torch_index and not configured.no_index:
        own = with_torch_index(configured, settings, target.accel)
        try:
            if version := _newest(own, target, target.accel):
                return version, own
            problem = "nor has PyTorch's index"
        except MachineError as error:
            problem = f"PyTorch's index did not answer ({error})"
    if plain and target.accel == "cpu":
        return plain, configured
    raise MachineError(
        f"pip's sources have no torch {target.torch} for {target.accel} and Python {target.python}, "
        f"and {problem}. Add an index that has it to pip's configuration, or use --env."
    )


def provision(target: Target, settings: Settings, pins: Sequence[str] = ()) -> Environment:
    """A cached environment with the target's Python and torch, and little else."""
    exact = next((pin.partition("==")[2] for pin in pins if pin.startswith("torch==")), "")
    if exact:
        target = msgspec.structs.replace(target, torch=exact.partition("+")[0])
    label = f"py{target.python}-torch{target.torch}-{target.accel}"

    def choose(folder: Path) -> None:
        if settings.offline:
            raise MachineError(f"Offline, and the cache has no environment for {target.id}. Use --env.")
        with progress.step(f"looking for Python {target.python} and torch {target.torch} ({target.accel})"):
            python = find_python(target.python, settings)
            version, indexes = _locate_torch(target, settings)
        (folder / "environment").symlink_to(_install_torch(python, target, version, indexes, pins))

    # Two levels, so that targets which resolve to one torch wheel share one environment.
    choice = cache.entry("environments", f"choice-{label}-{fingerprint(pins)}", choose)
    chosen = (choice / "environment").resolve()
    if not (cache.is_complete(chosen) and (chosen / "bin" / "python").exists()):
        if cache.is_complete(chosen):
            cache.remove(chosen)  # Its interpreter has been uninstalled.
        cache.remove(choice)
        return provision(target, settings, pins)
    cache.mark_used(chosen)
    return inspect_environment(chosen)


def _install_torch(python: str, target: Target, version: str, indexes: Indexes, pins: Sequence[str]) -> Path:
    # torch before 2.3 was built against NumPy 1.
    numpy = "numpy<2" if numbers(version) < (2, 3) else "numpy"

    def fill(folder: Path) -> None:
        with progress.step(f"installing torch {version} for Python {target.python}"):
            process.capture([python, "-m", "venv", "--without-pip", folder])
            (folder / "constraints.txt").write_text("\n".join(pins))
            # `===` because `==2.13.0` would also admit 2.13.0+cpu.
            arguments: list[str | Path] = [f"torch==={version}", numpy, "-c", folder / "constraints.txt"]
            try:
                uv_pip("install", arguments, folder / "bin" / "python", indexes)
            except process.CommandError as error:
                raise MachineError(f"Cannot install torch {version}:\n{error.output}") from error

    name = f"py{target.python}-torch{version.replace('+', '-')}-{fingerprint(python, pins)}"
    return cache.entry("environments", name, fill)
