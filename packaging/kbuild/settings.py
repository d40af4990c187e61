"""The settings model. Flags beat `KBUILD_*` variables, which beat `kbuild.toml` or `[tool.kbuild]`."""

import os
import re
import shlex
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import msgspec.inspect as types

from kbuild.errors import UsageError, did_you_mean
from kbuild.target import Format, Target
from kbuild.tomlfile import read_toml

Positive = Annotated[int, msgspec.Meta(gt=0)]


class Table(msgspec.Struct, frozen=True, kw_only=True, rename="kebab", forbid_unknown_fields=True):
    """A table of settings."""


class TargetSettings(Table, frozen=True, kw_only=True):
    """What an override may change."""

    toolchain: Literal["auto", "system", "conda", "pip"] = "auto"
    gpu_arch: str = ""
    variables: dict[str, str] = {}
    build_requires: list[str] = []
    run_requires: list[str] = []
    test_requires: list[str] = []
    bench_requires: list[str] = []
    extensions: list[str] = []
    test_command: str = ""
    test_args: list[str] = []
    deselect: list[str] = []
    known_failures: list[str] = []
    test_timeout: Positive = 3600


class Override(TargetSettings, frozen=True, kw_only=True):
    select: list[str]


Allowance = Literal["untested", "non-manylinux", "incomplete", "http"]


class PublishSettings(Table, frozen=True, kw_only=True):
    to: list[str] = []
    allow: list[Allowance] = []
    index_url: str = ""
    # The one local version that goes to package indexes, where it is dropped.
    drop_local: str = ""
    repository: str = ""
    tag: str = ""


class CiSettings(Table, frozen=True, kw_only=True):
    # What pip is given to install kbuild itself.
    install: str = ""
    # Axes of the matrix, where the workflows' differs from the one for everyday builds.
    python: list[str] = []
    torch: list[str] = []
    accel: list[str] = []
    format: list[Format] = []
    branches: list[str] = msgspec.field(default_factory=lambda: ["main", "master"])
    tags: list[str] = msgspec.field(default_factory=lambda: ["v*"])
    schedule: str = "17 4 * * 1"
    # Labels, all of which a runner must have.
    cpu_runner: list[str] = msgspec.field(default_factory=lambda: ["ubuntu-24.04"])
    cuda_runner: list[str] = []
    rocm_runner: list[str] = []
    # A container that holds ROCm, for builds on CPU runners. {version} stands for the target's.
    rocm_image: str = ""
    disk_gb: Positive = 14
    targets_per_job: Positive = 8
    timeout_minutes: Positive = 360
    # Names of the repository's secrets that builds and tests get as variables.
    secrets: list[str] = []
    environment: str = "release"
    # A command that checks the repository, run as a job of its own on pull requests.
    check_command: str = ""


class Settings(TargetSettings, frozen=True, kw_only=True):
    # The matrix.
    python: list[str] = []
    torch: list[str] = []
    accel: list[str] = []
    format: list[Format] = []
    include: list[str] = []
    exclude: list[str] = []
    only: list[str] = []
    env: str = ""
    stable_abi: str = ""
    abi3: bool = True
    # The build.
    source_include: list[str] = []
    source_exclude: list[str] = []
    prebuilt: list[str] = []
    portable: bool = False
    debug: bool = False
    fast: bool = True
    cache_size: Annotated[str, msgspec.Meta(pattern=r"(?i)^\d+(\.\d+)? ?[KMGT]B?$")] = "50G"
    remote_cache: str = ""
    jobs: Positive | None = None
    recipe: str = ""
    pins: str = ""
    # Tests and benchmarks.
    tests: str = ""
    require_gpu: bool = False
    benchmarks: str = "benchmarks"
    # Where things come from.
    offline: bool = False
    torch_index: str = "https://download.pytorch.org/whl"
    channels: list[str] = msgspec.field(default_factory=lambda: ["conda-forge"])
    versions: str = ""
    publish: PublishSettings = msgspec.field(default_factory=PublishSettings)
    ci: CiSettings = msgspec.field(default_factory=CiSettings)
    # Kept as written, since only the keys that an override names may replace anything.
    overrides: list[dict[str, Any]] = []

    def for_target(self, target: Target) -> "Settings":
        """These settings with the matching overrides applied in order. Lists and variables accumulate."""
        values = msgspec.to_builtins(self)
        for override in self.overrides:
            if matches(target, override["select"]):
                for key, value in override.items():
                    if isinstance(value, dict):
                        values[key] = values[key] | value
                    elif key != "select":
                        values[key] = values[key] + value if isinstance(value, list) else value
        return msgspec.convert(values, Settings, strict=False)


# In a file, these are relative to the file; elsewhere, to the working folder.
_PATHS = ("tests", "recipe", "versions", "pins")
_VERSIONS = ("python", "torch", "stable-abi")


def matches(target: Target, patterns: list[str]) -> bool:
    """Whether a pattern fits the whole id, or a run of its dash-separated parts, such as `cu*`."""
    return any(fnmatchcase(f"-{target.id}-", f"*-{pattern.lower()}-*") for pattern in patterns)


def _tidy(value: Any, expected: types.Type, key: str, origin: str) -> Any:
    """Accept one item where a list is meant, and name mistakes better than a schema error would."""
    if isinstance(expected, types.StructType) and isinstance(value, dict):
        fields = {field.encode_name: field.type for field in expected.fields}
        for name in value.keys() - fields.keys():
            hint = did_you_mean(name.replace("_", "-"), fields)
            raise UsageError(f"Unknown setting {name!r} in {origin}.{hint}")
        return {name: _tidy(item, fields[name], name, origin) for name, item in value.items()}
    if isinstance(expected, types.ListType):
        item_type = types.type_info(Override) if key == "overrides" else expected.item_type
        items = value if isinstance(value, list | tuple) else [value]
        return [_tidy(item, item_type, key, origin) for item in items]
    if isinstance(expected, types.LiteralType) and isinstance(value, str):
        choices = [str(choice) for choice in expected.values]
        if value.lower() not in choices:
            hint = did_you_mean(value, choices)
            raise UsageError(f"{key} in {origin} must be one of {', '.join(choices)}, not {value!r}.{hint}")
        return value.lower()
    if key in _VERSIONS and isinstance(value, float):
        raise UsageError(f"Put {key} versions in quotes in {origin}: as numbers, 3.10 and 3.1 are the same.")
    if key == "variables" and isinstance(value, dict):
        return {name: str(int(item)) if isinstance(item, int) else item for name, item in value.items()}
    return value


def _checked(values: Mapping[str, Any], origin: str, base: Path) -> dict[str, Any]:
    tidy: dict[str, Any] = _tidy(values, types.type_info(Settings), "", origin)
    try:
        msgspec.convert(tidy, Settings, strict=False)
        msgspec.convert(tidy.get("overrides", []), list[Override], strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"Bad setting in {origin}: {str(error).replace('$.', '')}.") from error
    for key in _PATHS:
        if tidy.get(key) and not is_git_url(tidy[key]):
            tidy[key] = os.path.abspath(base / os.path.expanduser(tidy[key]))
    # It may also be a program on PATH.
    if tidy.get("env") and any(map(os.path.isfile, (base / tidy["env"], base / tidy["env"] / "bin/python"))):
        tidy["env"] = os.path.abspath(base / tidy["env"])
    if "accel" in tidy:
        tidy["accel"] = [word for text in tidy["accel"] for word in text.replace(",", " ").split()]
    return tidy


def is_git_url(text: str) -> bool:
    return bool(re.match(r"git\+|[a-z]+://|[\w.-]+@[\w.-]+:", text))


def _from_variables() -> dict[str, Any]:
    values: dict[str, Any] = {}
    model = types.type_info(Settings)
    assert isinstance(model, types.StructType)
    for field in model.fields:
        name = f"KBUILD_{field.name.upper()}"
        text = os.environ.get(name)
        if text is None or (not text and not isinstance(field.type, types.StrType)):
            continue
        if isinstance(field.type, types.StructType):
            continue
        try:
            if isinstance(field.type, types.ListType):
                values[field.encode_name] = shlex.split(text)
            elif isinstance(field.type, types.DictType):
                values[field.encode_name] = parse_assignments(shlex.split(text))
            else:
                values[field.encode_name] = text
        except ValueError as error:
            raise UsageError(f"Cannot read {name}: {error}.") from error
    return values


def parse_assignments(assignments: list[str]) -> dict[str, str]:
    for assignment in assignments:
        if not re.match(r"[A-Za-z_]\w*=", assignment):
            raise UsageError("Write each variable as NAME=VALUE.")
    return dict(assignment.split("=", 1) for assignment in assignments)


def settings_file(project: Path | None) -> Path | None:
    """The file that holds a project's settings, if any does."""
    if project and (project / "kbuild.toml").is_file():
        return project / "kbuild.toml"
    if project and (project / "pyproject.toml").is_file() and _table_in(project / "pyproject.toml"):
        return project / "pyproject.toml"
    return None


def _table_in(path: Path) -> Any:
    document = read_toml(path)
    tool = document.get("tool")
    if isinstance(tool, dict) and "kbuild" in tool:
        return tool["kbuild"]
    return {} if path.name == "pyproject.toml" else document


def load_settings(
    project: Path | None, flags: Mapping[str, Any] = {}, config: Path | None = None
) -> Settings:
    """Merge the three sources. `flags` is keyed by setting name; `config` replaces the project's file."""
    if flags.get("env") and (flags.get("python") or flags.get("torch")):
        raise UsageError("--env decides both Python and torch. Leave out either it, or --python and --torch.")
    path = config or settings_file(project)
    values = _checked(_table_in(path), str(path), path.parent) if path else {}
    for layer in (
        _checked(_from_variables(), "the KBUILD_* variables", Path.cwd()),
        _checked(dict(flags), "the flags", Path.cwd()),
    ):
        # What is given later also beats an override in the file.
        values["overrides"] = [
            {key: value for key, value in override.items() if key not in layer or key == "variables"}
            for override in values.get("overrides", [])
        ]
        if "variables" in layer:
            values["overrides"].append({"select": ["*"], "variables": layer.pop("variables")})
        if layer.get("python") or layer.get("torch"):
            values.pop("env", None)
        values |= layer
    return msgspec.convert(values, Settings, strict=False)
