"""Times `kbuild build` against `pip wheel --no-build-isolation` on any projects.

    python benchmarks/build_speed.py torch-scatter==2.1.2 ../pytorch3d --env .venv --out build/speed

Each environment needs torch, pip, setuptools and ninja. Results and wheels stay in --out, where a later
run replaces only the cases that it repeats. With `--format conda` the times are those of the recipe's build
script, and the stock one is `--no-fast`, which leaves its pip command as it is.
"""

import json
import math
import os
import re
import resource
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from subprocess import STDOUT, TimeoutExpired
from typing import Any

import click

from kbuild import dependencies, process, resources, tools, upkeep
from kbuild.cli.output import print_table
from kbuild.environment import Environment, inspect_environment
from kbuild.files import write_json
from kbuild.launcher import clang
from kbuild.launcher.store import find_ccache
from kbuild.launcher.wrappers import path_without_gpu_compilers
from kbuild.project.source import Source, open_project
from kbuild.project.switches import switches
from kbuild.secrets import redact
from kbuild.settings import Settings
from kbuild.target import Accel, Format
from kbuild.toolchain.model import Toolchain
from kbuild.toolchain.select import select_toolchain

CASES = ("stock", "cold", "warm", "edit", "remote")
FORMAT = 1
Figures = dict[str, float]


def _tree_memory(pid: int) -> int:
    """Resident bytes of a process and all below it."""
    with suppress(OSError):
        own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize()
        lists = (path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
        return own + sum(_tree_memory(int(child)) for children in lists for child in children.split())
    return 0


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _timed(command: process.Command, variables: Mapping[str, str], out: Path) -> Figures:
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    peak, loads = 0, [os.getloadavg()[0]]
    cpu, wall = _cpu_seconds(), time.monotonic()
    with (
        (out / "log").open("w") as log,
        process.spawn(command, env=variables, stdout=log, stderr=STDOUT) as child,
    ):
        while child.returncode is None:
            peak = max(peak, _tree_memory(child.pid))
            loads.append(os.getloadavg()[0])
            with suppress(TimeoutExpired):
                child.wait(0.5)
    if child.returncode:
        raise click.ClickException(f"The build failed; see {out / 'log'}")
    wall, cpu = time.monotonic() - wall, _cpu_seconds() - cpu
    for log_file in out.glob("logs/*.build.log"):
        for script in re.finditer(rb"build script took (\S+) s, and (\S+) s", log_file.read_bytes()):
            wall, cpu = map(float, script.groups())
    return {
        "wall": wall,
        "cpu": cpu,
        "memory": peak,
        "wheel": sum(file.stat().st_size for file in dependencies.packages_in(out)),
        "load": sum(loads) / len(loads),
    }


def _checkout(source: Source, folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(source.root, folder, symlinks=True)
    return folder / source.project.relative_to(source.root)


def _stock(project: Path, environment: Environment, toolchain: Toolchain, out: Path) -> Figures:
    """With kbuild's compilers, toolkit and architectures, and nothing else of it."""
    gpu = toolchain.gpu
    variables = environment.variables() | switches(
        project, gpu.accel if gpu else Accel("cpu"), toolchain.archs
    )
    variables |= {"CC": toolchain.host.cc, "CXX": toolchain.host.cxx, "TORCH_NO_COMPILER_WRAPPER": "1"}
    if gpu:
        variables |= {
            "CUDA_HOME": gpu.home,
            "CPATH": os.pathsep.join([f"{gpu.home}/include", *gpu.include_dirs]),
            "LIBRARY_PATH": os.pathsep.join(gpu.library_dirs),
        }
    else:  # Some projects build for any GPU compiler that they find.
        variables["PATH"] = os.pathsep.join(path_without_gpu_compilers(variables, project / ".path"))
    pip = [
        environment.python,
        "-m",
        "pip",
        "wheel",
        "-v",
        "--no-build-isolation",
        "--no-deps",
        "--no-cache-dir",
    ]
    return _timed([*pip, "--wheel-dir", out, project], variables, out)


def _edit_one_file(project: Path) -> None:
    """The C++ file of median size gains a function."""
    files = [path for path in project.rglob("*.cpp") if not {"third_party", "test"} & set(path.parts)]
    path = sorted(files, key=lambda path: path.stat().st_size)[len(files) // 2]
    path.write_bytes(path.read_bytes() + f"\nlong kbuild_edited() {{ return {time.time_ns()}; }}\n".encode())
    click.echo(f"edited {path.relative_to(project)}", err=True)


def _measure(
    source: Source, environments: list[Environment], settings: Settings, cases: list[str], out: Path
) -> Iterator[tuple[str, Figures]]:
    """With several environments, a case's figures are those of building for each in turn."""
    accel = Accel.parse(settings.accel[0])
    toolchains = [select_toolchain(accel, settings, environment) for environment in environments]
    for case in cases:
        if case in ("cold", "remote"):
            upkeep.clear(["objects", "headers"])
        runs = []
        for environment, toolchain in zip(environments, toolchains, strict=True):
            project = _checkout(source, out / f"checkout-{case}")
            wheels = out / f"{case}-py{environment.version}"
            if case == "stock" and settings.format == ["wheel"]:
                runs.append(_stock(project, environment, toolchain, wheels))
                continue
            if case == "edit":
                _edit_one_file(project)
            command = [sys.executable, "-m", "kbuild", "build", str(project), "--env", environment.python]
            command += ["--accel", str(accel), "--format", *settings.format, "--out", str(wheels)]
            command += ["--gpu-arch", settings.gpu_arch] * bool(toolchain.gpu) + ["--no-fast"] * (
                case == "stock"
            )
            runs.append(_timed(command, os.environ | {"KBUILD_REMOTE_CACHE": settings.remote_cache}, wheels))
            if extra := next(wheels.glob("dependencies/*/*.whl"), None):
                raise click.ClickException(
                    f"kbuild also built {extra.name}, which pip does not. Install it first."
                )
        shutil.rmtree(out / f"checkout-{case}")
        yield case, runs[0]
        if len(runs) > 1:
            totals = {name: sum(run[name] for run in runs) for name in ("wall", "cpu")}
            yield f"{case} x{len(runs)}", {name: max(run[name] for run in runs) for name in runs[0]} | totals


def _print(results: dict[str, dict[str, Figures]]) -> None:
    rows, cold = [], []
    for project, cases in results.items():
        for case, figures in cases.items():
            stock = cases.get(" ".join(["stock", *case.split()[1:]]))
            gains = [stock[name] / figures[name] for name in ("wall", "cpu")] if stock else []
            cold += [gains] if gains and case == "cold" else []
            times = [f"{figures[name]:.1f}" for name in ("wall", "cpu")]
            sizes = [
                f"{figures['memory'] / 1e9:.1f}",
                f"{figures['wheel'] / 1e6:.2f}",
                f"{figures['load']:.1f}",
            ]
            rows.append([project, case, *times, *([f"{gain:.1f}x" for gain in gains] or ["", ""]), *sizes])
    print_table(
        ["project", "case", "wall s", "CPU s", "wall gain", "CPU gain", "peak GB", "wheel MB", "load"], rows
    )
    if cold:
        wall, cpu = (math.prod(gains) ** (1 / len(gains)) for gains in zip(*cold, strict=True))
        click.echo(f"Cold, geometric mean of {len(cold)}: {wall:.1f}x in wall time, {cpu:.1f}x in CPU time.")


@click.command(help=__doc__)
@click.argument("projects", nargs=-1)
@click.option("--env", "pythons", multiple=True, default=[sys.executable], help="Repeat for several Pythons.")
@click.option("--accel", default="cpu", show_default=True)
@click.option("--gpu-arch", default="9.0", show_default=True)
@click.option("--format", type=click.Choice(["wheel", "conda"]), default="wheel", show_default=True)
@click.option("--case", "chosen", multiple=True, type=click.Choice(CASES), help="Repeatable. Default: all.")
@click.option("--remote-cache", default="", help="An empty server of your own, for the `remote` case.")
@click.option("--out", type=click.Path(path_type=Path, resolve_path=True), default="build/speed")
def main(
    projects: list[str],
    pythons: list[str],
    accel: str,
    gpu_arch: str,
    format: Format,
    chosen: list[str],
    remote_cache: str,
    out: Path,
) -> None:
    os.environ["KBUILD_CACHE_DIR"] = str(out / "cache")  # It gets emptied, so it must not be the user's.
    settings = Settings(
        accel=[accel], format=[format], gpu_arch=gpu_arch * (accel != "cpu"), remote_cache=remote_cache
    )
    cases = [case for case in CASES if case in (chosen or CASES) and (remote_cache or case != "remote")]
    stored = out / "results.json"
    results: dict[str, Any] = json.loads(stored.read_text())["projects"] if stored.exists() else {}
    started = time.monotonic()
    sources = [open_project(project) for project in projects]
    find_ccache(settings)
    tools.conda_prefix([f"clang-{clang.VERSION}"], settings)
    click.echo(f"Downloads, which no case includes: {time.monotonic() - started:.1f} s.", err=True)
    environments = [inspect_environment(python) for python in pythons]
    for source in sources:
        name = f"{redact(source.label)} {accel}" + " conda" * (format == "conda")
        folder = out / "".join(letter if letter.isalnum() else "-" for letter in name)
        for case, figures in _measure(source, environments, settings, cases, folder):
            results.setdefault(name, {})[case] = figures
            write_json(stored, {"format": FORMAT, "cores": resources.cores(), "projects": results})
    _print(results)


if __name__ == "__main__":
    main()
