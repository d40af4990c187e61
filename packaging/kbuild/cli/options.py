"""Options that several commands share. Each is named after the setting that it sets."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from kbuild.settings import Settings, load_settings, parse_assignments

Function = TypeVar("Function", bound=Callable[..., Any])


def _group(*options: Callable[[Any], Any]) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def _many(name: str, metavar: str, help: str) -> Callable[[Function], Function]:
    return click.option(name, multiple=True, metavar=metavar, help=f"{help} Repeatable.")


FOLDER = click.Path(file_okay=False, path_type=Path)

project_argument = click.argument("project", default=".")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
out_option = click.option("--out", type=FOLDER, default="dist", show_default=True, help="The output folder.")
from_option = click.option(
    "--from", "artifacts", type=FOLDER, default="dist", show_default=True, help="Where the artifacts are."
)

config_option = click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Read settings from this file instead of the project's.",
)

environment_options = _group(
    click.option("--env", metavar="PYTHON", help="Use this interpreter's Python and torch, unchanged."),
    click.option("--offline", is_flag=True, default=None, help="Use only what is already on this machine."),
    config_option,
)

target_options = _group(
    _many("--python", "VERSION", "3.12, 3.13t, >=3.11, latest or all."),
    _many("--torch", "VERSION", "2.11, 2.4.1, >=2.10, latest or all."),
    _many("--accel", "NAME", "cpu, cu130, rocm7.2; plain cuda or rocm is the version found."),
    _many("--format", "FORMAT", "wheel or conda."),
    _many("--only", "ID", "Just this target."),
    _many("--include", "PATTERN", "Keep the targets whose id matches."),
    _many("--exclude", "PATTERN", "Drop the targets whose id matches."),
    environment_options,
)

build_options = _group(
    click.option("--toolchain", metavar="SOURCE", help="system, conda or pip. Default: system if it fits."),
    click.option("--use-conda-cuda", is_flag=True, help="The same as --toolchain conda."),
    click.option("--gpu-arch", metavar="LIST", help='As torch spells them: "8.0;9.0+PTX", gfx942.'),
    click.option("--portable/--no-portable", default=None, help="Aim for manylinux_2_28."),
    click.option("--debug", is_flag=True, default=None, help="Keep debug information."),
    click.option(
        "--fast/--no-fast", default=None, help="--no-fast compiles each file as pip would, uncached."
    ),
    click.option("--remote-cache", metavar="URL", help="Share compiled objects: redis://HOST, or ccache's."),
    click.option("--jobs", "-j", type=int, help="Compilers at once. Default: what cores and memory allow."),
    click.option("--var", multiple=True, metavar="NAME=VALUE", help="Set a variable. Repeatable."),
    click.option("--pins", metavar="FOLDER", help="Use the exact versions in this folder's manifest."),
)

tests_option = click.option("--tests", metavar="SOURCE", help="A folder or a git URL (URL@REF) of tests.")
test_options = _group(
    tests_option,
    click.option("--require-gpu", is_flag=True, default=None, help="Fail a GPU target that used no GPU."),
)


def settings_from(options: dict[str, Any], project: Path | None) -> Settings:
    """The settings for `project`, given the values of the option groups above."""
    flags = {name.replace("_", "-"): value for name, value in options.items() if value not in (None, ())}
    config = flags.pop("config", None)
    if flags.pop("use-conda-cuda", False):
        flags["toolchain"] = "conda"
    if assignments := flags.pop("var", None):
        flags["variables"] = parse_assignments(assignments)
    return load_settings(project, flags, config)
