"""An artifact installed into an environment that lasts as long as it is needed."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from kbuild import cache, dependencies
from kbuild.environment import Environment
from kbuild.errors import KbuildError
from kbuild.files import sha256
from kbuild.job import dependency_folder
from kbuild.manifest import Record
from kbuild.packages import overlays, requirements
from kbuild.packages.installing import Supply
from kbuild.packages.provision import provision
from kbuild.project.declared import TEST_GROUPS
from kbuild.project.switches import HIDDEN_GPUS
from kbuild.settings import Settings

BUNDLED_WHEELS = "bundle/wheels"


class Installation(msgspec.Struct, frozen=True):
    environment: Environment
    site: Path
    # The artifact's own files, relative to `site`.
    files: list[str]
    # To run it with: the environment's and the settings'. A cpu target sees no GPU.
    variables: dict[str, str]

    @property
    def top_level_names(self) -> list[str]:
        importable = (name for name in self.files if name.endswith((".py", ".so")))
        return sorted(
            filter(str.isidentifier, {name.partition("/")[0].partition(".")[0] for name in importable})
        )


def artifact_path(record: Record, folder: Path) -> Path:
    """The artifact's file, once it is known to be the one that the manifest describes."""
    assert record.artifact is not None
    path = folder / record.artifact.file
    if not path.is_file() or sha256(path) != record.artifact.sha256:
        raise KbuildError(f"{path} is missing or differs from its manifest. Build it again.")
    return path


def needed_by(wheel: Path, environment: Environment, *, for_tests: bool) -> list[str]:
    needed = dependencies.run_requirements(wheel)
    extras = ("", *TEST_GROUPS) if for_tests else ("",)
    found = (text for extra in extras for text in requirements.applying(needed, environment, extra))
    # A test extra may name the project itself, for its other extras.
    own = requirements.wheel_name(wheel)
    listed = list(dict.fromkeys(found))
    for text in [text for text in listed if requirements.name_of(text) == own]:
        listed += [
            each
            for extra in requirements.parse(text).extras
            for each in requirements.applying(needed, environment, extra)
        ]
    return [text for text in listed if requirements.name_of(text) != own]


def _install_wheel(wheel: Path, environment: Environment) -> list[str]:
    from installer import install
    from installer.destinations import SchemeDictionaryDestination
    from installer.sources import WheelFile

    site, prefix = overlays.site_packages(environment), environment.prefix
    scheme = {"purelib": str(site), "platlib": str(site), "data": prefix}
    scheme |= {"scripts": f"{prefix}/bin", "headers": f"{prefix}/include"}
    before = set(site.iterdir())
    with WheelFile.open(wheel) as source:
        install(source, SchemeDictionaryDestination(scheme, environment.python, "posix"), {})
    added = (path for top in set(site.iterdir()) - before for path in (top, *top.rglob("*")))
    return sorted(str(path.relative_to(site)) for path in added if path.is_file())


@contextmanager
def installed(
    record: Record,
    folder: Path,
    settings: Settings,
    environment: Environment | None = None,
    tools: Sequence[str] = (),
    *,
    for_tests: bool = False,
) -> Iterator[Installation]:
    """The record's artifact with what it needs and `tools`, over `environment` or else its target's own.

    `folder` is the output folder that holds it, and `settings` already has the target's overrides.
    """
    path = artifact_path(record, folder)
    with cache.scratch("installed") as scratch:
        if record.format == "conda":
            from kbuild.conda.installing import install_package

            fresh, files = install_package(
                record, folder, scratch / "env", settings, tools, for_tests=for_tests
            )
        else:
            base = environment or provision(record.target, settings)
            supply = Supply(settings, [dependency_folder(folder, record.built_by), folder / BUNDLED_WHEELS])
            wanted = [*needed_by(path, base, for_tests=for_tests), *tools, *supply.built_pins()]
            fresh = overlays.create(overlays.with_packages(base, wanted, supply), scratch / "env")
            files = _install_wheel(path, fresh)
        variables = fresh.variables() | (HIDDEN_GPUS if record.accel == "cpu" else {}) | settings.variables
        # Empty, so that a project which falls back to compiling at run time finds nothing ready.
        variables["TORCH_EXTENSIONS_DIR"] = os.fspath(scratch / "jit")
        yield Installation(fresh, overlays.site_packages(fresh), files, variables)
