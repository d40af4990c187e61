"""Starting settings for an existing project, from what its files show."""

import json
import re
from pathlib import Path

from kbuild.errors import UsageError
from kbuild.files import write_atomically
from kbuild.project import declared, staging
from kbuild.project.source import Source
from kbuild.settings import Settings, settings_file
from kbuild.target import numbers
from kbuild.versions import load_versions

_RELEASES_TO_START_WITH = 3


def _stable_floor(scripts: str) -> str:
    """From TORCH_TARGET_VERSION, whose top two bytes are the major and minor release."""
    match = re.search(r"TORCH_TARGET_VERSION\W{1,4}0x0?(\w{15})", scripts)
    return f"{int(match[1][0], 16)}.{int(match[1][1:3], 16)}" if match else ""


def starting_settings(source: Source) -> str:
    scripts, files = declared.script_text(source.project), staging.list_tree(source, Settings()).files
    releases = load_versions().torch
    floor = _stable_floor(scripts)
    torches = [name for name in sorted(releases, key=numbers) if numbers(name) >= numbers(floor)][
        -_RELEASES_TO_START_WITH:
    ]
    pythons = sorted(
        {python for name in torches for python in releases[name].pythons if python[-1] != "t"}, key=numbers
    )
    accels = ["cpu"]
    if declared.has_gpu_sources(files):
        accels += sorted({releases[name].default for name in torches})
    lines = [
        "# `kbuild plan` lists the targets. Those that torch never shipped are skipped.",
        f'python = [">={pythons[0]}"]',
        f'torch = [">={torches[0]}"]',
        f"accel = {json.dumps(accels)}",
        "# Build with a fetched compiler, so that wheels are manylinux_2_28 as torch's are.",
        "portable = true",
    ]
    if floor:
        lines += [
            "# One build per accelerator serves every torch from this one on.",
            f'stable-abi = "{floor}"',
        ]
        if not re.search(r"py_limited_api|py-api|Py_LIMITED_API|SABI", scripts):
            lines += ["# No limited Python API was found, so each Python gets its own build.", "abi3 = false"]
    if not any((source.project / name).is_dir() for name in ("test", "tests")):
        lines += [
            "# No test or tests folder was found. Name a folder or a git URL:",
            '# tests = "path/to/tests"',
        ]
    return "\n".join(lines) + "\n"


def write_starting_settings(source: Source) -> Path:
    if existing := settings_file(source.project):
        raise UsageError(f"{existing} already has kbuild's settings. Edit them there.")
    pyproject = source.project / "pyproject.toml"
    if not pyproject.exists():
        # A new pyproject.toml would change how pip builds the project.
        write_atomically(source.project / "kbuild.toml", starting_settings(source))
        return source.project / "kbuild.toml"
    old = pyproject.read_bytes()
    if re.search(rb"^\s*\[tool\.kbuild\]", old, re.MULTILINE):
        raise UsageError(f"{pyproject} already has an empty [tool.kbuild]. Fill it in, or remove it.")
    addition = ("\n" if old.endswith(b"\n") else "\n\n") + f"[tool.kbuild]\n{starting_settings(source)}"
    write_atomically(
        pyproject.resolve(), old + addition.replace("\n", "\r\n" if b"\r\n" in old else "\n").encode()
    )
    return pyproject
