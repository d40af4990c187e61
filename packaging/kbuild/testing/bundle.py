"""`bundle/` in an output folder: all that testing and benchmarking need on a machine with no network."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from kbuild import process, progress
from kbuild.environment import Environment
from kbuild.errors import MachineError, UsageError
from kbuild.files import write_json
from kbuild.job import dependency_folder
from kbuild.manifest import Record
from kbuild.packages import indexes, requirements
from kbuild.packages.installing import Supply, resolve
from kbuild.packages.provision import provision
from kbuild.project import staging
from kbuild.project.source import Source
from kbuild.settings import Settings
from kbuild.testing.installation import BUNDLED_WHEELS, needed_by
from kbuild.testing.suite import find_suite

_CREDENTIAL_FILES = (".env", ".env.local", ".envrc", ".netrc", ".pypirc")


class _Index(msgspec.Struct):
    format: int
    # Both relative to the bundle's folder.
    project: str
    tests: str
    # Of the source tree, when it was copied.
    state: str = ""


def write_bundle(
    source: Source, settings: Settings, records: Sequence[Record], out: Path, environment: Environment | None
) -> None:
    folder = out / "bundle"
    with progress.step("bundling tests and the wheels that they need"):
        tree = staging.list_tree(source, settings, [out])
        staging.synchronise(_without_credentials(tree), folder / "source")
        index = _Index(1, os.path.join("source", tree.project.relative_to(tree.root)), "", tree.state())
        suite = find_suite(source, settings, out)
        if suite and settings.tests:
            place = "source" if suite.tree == tree else "suite"
            staging.synchronise(_without_credentials(suite.tree), folder / place)
            tests = suite.folders[0] if len(suite.folders) == 1 else suite.tree.project
            index.tests = os.path.join(place, tests.relative_to(suite.tree.root))
        for record in records:
            if record.artifact and record.format == "wheel":
                own = settings.for_target(record.target)
                base = environment or provision(record.target, own)
                supply = Supply(own, [dependency_folder(out, record.built_by)])
                wanted = needed_by(out / record.artifact.file, base, for_tests=True) + own.bench_requires
                _download(
                    wanted + (suite.requirements(own) if suite else []), base, supply, out / BUNDLED_WHEELS
                )
        write_json(folder / "bundle.json", index)


def _without_credentials(tree: staging.Tree) -> staging.Tree:
    kept = [name for name in tree.files if os.path.basename(name) not in _CREDENTIAL_FILES]
    return msgspec.structs.replace(tree, files=kept)


def _download(wanted: list[str], environment: Environment, supply: Supply, folder: Path) -> None:
    # As if nothing but torch were installed, since the other machine may have nothing else.
    bare = msgspec.structs.replace(environment, paths=[])
    pins, sources = (
        resolve(wanted, bare, supply) if requirements.unsatisfied(wanted, bare) else ([], supply.indexes())
    )
    finder = sources.finder(environment.version)
    for pin in (pin for pin in pins if pin not in supply.built_pins()):
        found = [] if requirements.parse(pin).url else indexes.find(finder, pin)
        if not found:
            try:
                process.capture(
                    [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, pin]
                )
            except process.CommandError as error:
                raise MachineError(f"Cannot make a wheel of {pin} for the bundle: {error}") from error
        elif not (folder / found[0].link.filename).exists():
            indexes.download(finder, found[0].link, folder / found[0].link.filename)


def set_aside_if_stale(source: Source, settings: Settings, out: Path) -> None:
    """Otherwise the bundle's old tests would be run on a new artifact. Its wheels stay of use."""
    path = out / "bundle" / "bundle.json"
    if (
        path.is_file()
        and staging.list_tree(source, settings, [out]).state().encode() not in path.read_bytes()
    ):
        path.unlink()
        progress.note("the source has changed since it was bundled; `build --bundle` renews the bundle")


def read_bundle(out: Path) -> tuple[Source, str] | None:
    """The bundled project and the folder of its tests, if those lie elsewhere."""
    folder = (out / "bundle").resolve()
    if not (folder / "bundle.json").is_file():
        return None
    try:
        index = msgspec.json.decode((folder / "bundle.json").read_bytes(), type=_Index)
    except msgspec.DecodeError as error:
        raise UsageError(f"{folder} is damaged ({error}). Build with --bundle again.") from error
    project = (folder / index.project).resolve()
    return Source(project.name, folder / "source", project), index.tests and str(folder / index.tests)
