"""Installing packages beside a torch that must not move."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from kbuild import cache, process
from kbuild.environment import Environment, TorchInfo
from kbuild.errors import MachineError
from kbuild.packages import requirements
from kbuild.packages.indexes import Indexes, pip_indexes
from kbuild.packages.known import known_modules
from kbuild.settings import Settings
from kbuild.target import numbers
from kbuild.tools import companion_program


class Supply(msgspec.Struct, frozen=True):
    """Where missing packages may come from."""

    settings: Settings
    # Folders of wheels that are searched besides the indexes, and offline instead of them.
    folders: Sequence[Path] = ()
    # `name==version`, for whatever gets installed.
    pins: Sequence[str] = ()

    def built_wheels(self) -> list[Path]:
        """The extensions that were built for this target: the wheels with a local version."""
        return sorted(wheel for folder in self.folders for wheel in folder.glob("*+*.whl"))

    def built_pins(self) -> list[str]:
        return ["==".join(wheel.name.split("-")[:2]) for wheel in self.built_wheels()]

    def indexes(self) -> Indexes:
        configured = pip_indexes()
        offline = self.settings.offline
        links = [link for link in configured.find_links if not (offline and link.startswith("http"))]
        links += [str(folder.resolve()) for folder in self.folders if folder.is_dir()]
        return msgspec.structs.replace(
            configured, find_links=tuple(links), no_index=configured.no_index or offline
        )


def uv_pip(verb: str, arguments: process.Command, python: str | Path, indexes: Indexes) -> str:
    command: list[str | Path] = [companion_program("uv"), "pip", verb, "--quiet", "--python", python]
    # uv's own cache is shared with the user's other environments, which hard links then make free.
    command += ["--no-index"] * indexes.no_index
    return process.capture([*command, *arguments], env=indexes.uv_variables())


def with_torch_index(indexes: Indexes, settings: Settings, accel: str) -> Indexes:
    url = f"{settings.torch_index.rstrip('/')}/{accel}"
    return msgspec.structs.replace(indexes, extra=(*indexes.extra, url))


def _companion_pins(torch: TorchInfo) -> list[str]:
    """torchvision 0.26.1 goes with torch 2.11.1, and torchaudio takes torch's own number."""
    _, release, patch = (*numbers(torch.version), 0)[:3]
    local = "".join(torch.version.partition("+")[1:])
    # torchaudio 2.11 and later are on the stable ABI, and no longer follow each torch release.
    audio = f"torchaudio==2.{release}.{patch}{local}" if release < 11 else f"torchaudio<2.{release + 1}"
    return [f"torchvision==0.{release + 15}.{patch}{local}", audio]


def resolve(wanted: Sequence[str], environment: Environment, supply: Supply) -> tuple[list[str], Indexes]:
    """What to install for `wanted`, keeping all that `environment` has wherever it will do."""
    torch = environment.require_torch()
    missing = requirements.unsatisfied(wanted, environment)
    installed = requirements.distributions(environment)
    missing_names = set(map(requirements.name_of, missing))
    # A local or editable build is on no index, so resolving it again would replace it.
    fixed = {
        name
        for name, found in installed.items()
        if "+" in found.version or found.read_text("direct_url.json")
    }
    # All that is asked of a missing package counts, not only the part that is unmet.
    asked = [
        text
        for text in requirements.applying(wanted, environment)
        if requirements.name_of(text) in missing_names
    ]
    indexes = supply.indexes()
    companions = missing_names & set(known_modules("companions").values())
    if companions and "+" in torch.version and supply.settings.torch_index:
        indexes = with_torch_index(indexes, supply.settings, str(torch.accel))
    have = requirements.pins(environment)
    limits = requirements.applying([text for text in wanted if not requirements.parse(text).url], environment)
    files = {
        "wanted": [*missing, *asked],
        "excluded": ["torch", *(fixed - missing_names)],
        "constraints": [text for text in limits if "[" not in text] + [*supply.pins, *_companion_pins(torch)],
        "resolved": have,  # uv prefers the versions that its output file already holds.
    }
    with cache.scratch("resolve") as folder:
        for name, lines in files.items():
            (folder / f"{name}.txt").write_text("\n".join(lines))
        arguments: list[str | Path] = [folder / "wanted.txt", "--no-header", "--no-annotate"]
        arguments += ["--excludes", folder / "excluded.txt", "-c", folder / "constraints.txt"]
        try:
            uv_pip("compile", [*arguments, "-o", folder / "resolved.txt"], environment.python, indexes)
        except process.CommandError as error:
            raise _unavailable(missing, supply, error) from error
        resolved = (folder / "resolved.txt").read_text().splitlines()
    return [pin for pin in resolved if pin not in have], indexes


def _unavailable(missing: Sequence[str], supply: Supply, error: process.CommandError) -> MachineError:
    names = ", ".join(missing)
    if supply.settings.offline:
        fix = (
            "Install them, or build with --bundle where there is a network and carry the whole output folder."
        )
        return MachineError(f"Offline, and missing: {names}. {fix}")
    hint = "\nIf one of them is a torch extension with no wheel, add it to the `extensions` setting."
    return MachineError(f"Cannot install {names}:\n{error.output}{hint if 'torch' in error.output else ''}")


def install_missing(wanted: Sequence[str], environment: Environment, supply: Supply) -> list[str]:
    """Install what `environment` lacks of `wanted`, and say what that was."""
    if not (missing := requirements.unsatisfied(wanted, environment)):
        return []
    pins, indexes = resolve(wanted, environment, supply)
    try:
        uv_pip("install", ["--no-deps", *pins], environment.python, indexes)
    except process.CommandError as error:
        raise _unavailable(missing, supply, error) from error
    return pins
