"""Running conda-build or rattler-build."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kbuild import cache, process, progress, scripts, tools
from kbuild.conda import contract
from kbuild.conda.inside import PROGRESS_MARK
from kbuild.settings import Settings


def _conda_build_prefix(settings: Settings) -> Path:
    return tools.conda_prefix(["conda-build", "python 3.12.*"], settings)


def _variables(prefix: Path, given: Mapping[str, str]) -> dict[str, str]:
    # Neither the user's conda nor their Python packages may reach into ours.
    dropped = re.compile(r"CONDA_(PREFIX|DEFAULT_ENV|EXE|PYTHON_EXE|SHLVL)|PYTHON(PATH|HOME)|VIRTUAL_ENV")
    kept = {name: value for name, value in os.environ.items() if not dropped.match(name)}
    return {
        **kept,
        "PATH": os.pathsep.join([str(prefix / "bin"), kept.get("PATH", os.defpath)]),
        "PYTHONNOUSERSITE": "1",
        "PYTHONUNBUFFERED": "1",
        "CONDA_PKGS_DIRS": str(cache.cache_dir("downloads") / "conda-build"),
        "CONDA_REGISTER_ENVS": "false",
        "RATTLER_CACHE_DIR": str(tools.rattler_cache()),
        **given,
    }


def render(recipe: Path, variants: Path, variables: Mapping[str, str], settings: Settings) -> dict[str, Any]:
    """A `meta.yaml`'s name, version, build string and requirements. Raises if it does not render."""
    prefix = _conda_build_prefix(settings)
    command: process.Command = [
        prefix / "bin" / "python",
        scripts.FOLDER / "render_recipe.py",
        recipe.parent,
        variants,
        variants.parent / "render",
    ]
    output = process.capture(command, env=_variables(prefix, variables))
    rendered: dict[str, Any] = json.loads(output.strip().rpartition("\n")[2])
    return rendered


def _show_progress(line: str) -> None:
    if match := re.search(rf"{PROGRESS_MARK} (\d+) (\d+)", line):
        progress.count(int(match[1]), int(match[2]) or None)


def run_builder(
    recipe: Path,
    variants: Path,
    hook: Path,
    channels: Sequence[str],
    variables: Mapping[str, str],
    settings: Settings,
    log: Path,
    *,
    test: bool,
) -> list[Path]:
    """Build beside `variants`, and return the packages."""
    work, output = variants.parent, variants.parent / "output"
    command: list[str | Path]
    if recipe.name == "recipe.yaml":
        prefix = tools.conda_prefix(["rattler-build"], settings)
        command = [prefix / "bin" / "rattler-build", "build", "--recipe", recipe, "--output-dir", output]
        command += ["--env-isolation", "none", "--log-style", "plain", "--test", "native" if test else "skip"]
        variables = {**variables, "BASH_ENV": str(hook)}
    else:
        prefix = _conda_build_prefix(settings)
        command = [
            prefix / "bin" / "conda-build",
            recipe.parent,
            "--croot",
            work / "b",
            "--output-folder",
            output,
        ]
        command += [
            "--override-channels",
            "--no-anaconda-upload",
            "--no-build-id",
            "--zstd-compression-level",
            "6",
        ]
        command += [*["--no-test"] * (not test), *contract.extra_arguments()]
        # conda-build exports every variant's value to the build script.
        with variants.open("a") as file:
            file.write(f"BASH_ENV:\n  - {json.dumps(str(hook))}\n")
        variables = {**variables, **({"CONDA_OFFLINE": "true"} if settings.offline else {})}
    command += ["-m", variants, *(word for channel in channels for word in ("-c", channel))]
    process.run(command, log=log, env=_variables(prefix, variables), cwd=work, on_line=_show_progress)
    return sorted(path for pattern in ("*/*.conda", "*/*.tar.bz2") for path in output.glob(pattern))
