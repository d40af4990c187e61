"""Runs a recipe's build script through the launcher, once the builder has activated its compilers.

bash reads the file that BASH_ENV names before any script, which lets kbuild step in
without a change to the recipe.
"""

import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import msgspec

from kbuild import progress
from kbuild.environment import inspect_environment
from kbuild.files import write_json
from kbuild.launcher import launching
from kbuild.launcher.record import Record
from kbuild.settings import Settings
from kbuild.toolchain import host
from kbuild.toolchain.installed import describe_cuda
from kbuild.toolchain.model import GpuToolkit, Toolchain

PROGRESS_MARK = "kbuild-progress"


class Orders(msgspec.Struct, frozen=True, kw_only=True):
    settings: Settings
    variables: dict[str, str]
    # Empty for the CPU.
    archs: list[str]
    # The system's toolkit; without one, a CUDA build takes that of the recipe.
    toolkit: GpuToolkit | None


class Report(msgspec.Struct, frozen=True):
    record: Record
    toolchain: Toolchain


def write_hook(folder: Path, orders: Orders, own_variables: dict[str, str]) -> Path:
    """The file for BASH_ENV. `own_variables` are those that kbuild needs and the builder would drop."""
    write_json(folder / "orders.json", orders)
    search_path = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path[1:]])
    start = f"import sys; sys.path[:0] = {search_path!r}.split(':'); from {__name__} import main; main()"
    assignments = [f"{name}={value}" for name, value in own_variables.items()]
    command = shlex.join(["env", *assignments, sys.executable, "-I", "-c", start, str(folder)])
    (folder / "hook.sh").write_text(
        f"""case "$0" in *conda_build.sh)
  for activation in "$(dirname "$0")"/build_env*.sh; do source "$activation"; done
  unset BASH_ENV  # Only now, since activation exports it again.
  exec {command} "$BASH" -e "$0"
esac
"""
    )
    return folder / "hook.sh"


def read_reports(folder: Path) -> list[Report]:
    return [
        msgspec.json.decode(path.read_bytes(), type=Report) for path in sorted(folder.glob("report-*.json"))
    ]


def _toolchain(orders: Orders) -> Toolchain:
    named = host.users_compiler(Settings())
    compiler = (
        msgspec.structs.replace(named, source="conda") if named else next(host.system_compilers(), None)
    )
    if not compiler:
        sys.exit("error: the recipe asks for no C++ compiler, and this machine has none")
    if not orders.archs:
        return Toolchain(host=compiler)
    prefixes = [Path(os.environ[name]) for name in ("BUILD_PREFIX", "PREFIX") if name in os.environ]
    own = next((prefix for prefix in prefixes if (prefix / "bin" / "nvcc").exists()), None)
    toolkit = orders.toolkit or (describe_cuda(own, "conda") if own else None)
    if not toolkit:
        sys.exit("error: nvcc was not found: the recipe asks for no CUDA compiler, and none is installed")
    libraries = [prefix / "targets" / "x86_64-linux" for prefix in prefixes]
    toolkit = msgspec.structs.replace(
        toolkit,
        include_dirs=[*toolkit.include_dirs, *(str(base / "include") for base in libraries if base.is_dir())],
        library_dirs=[*toolkit.library_dirs, *(str(base / "lib") for base in libraries if base.is_dir())],
    )
    return Toolchain(host=compiler, gpu=toolkit, gpu_host=compiler, archs=orders.archs)


class _ToOuterProcess(progress.Reporter):
    def count(self, done: int, total: int | None, unit: str) -> None:
        print(f"{PROGRESS_MARK} {done} {total or 0}", flush=True)


def main() -> None:
    folder, *command = sys.argv[1:]
    started = time.monotonic()
    orders = msgspec.json.decode(Path(folder, "orders.json").read_bytes(), type=Orders)
    toolchain = _toolchain(orders)
    environment = inspect_environment(os.environ.get("PYTHON") or shutil.which("python") or "python")
    work = Path(folder, f"launcher-{os.getpid()}")
    source = Path(os.environ.get("SRC_DIR", "."))
    with (
        progress.reporting_to(_ToOuterProcess()),
        launching(toolchain, environment, orders.settings, source=source, work=work) as launcher,
    ):
        variables = {**os.environ, **orders.variables}
        variables.pop("NVCC_PREPEND_FLAGS", None)  # It names a host compiler, which the launcher does too.
        status = subprocess.run(
            command, env=variables | launcher.variables(variables), check=False
        ).returncode
    write_json(Path(folder, f"report-{os.getpid()}.json"), Report(launcher.record, toolchain))
    wall, cpu = time.monotonic() - started, sum(os.times()[:4])
    print(f"kbuild: the build script took {wall:.1f} s, and {cpu:.1f} s of CPU time", flush=True)
    sys.exit(status)
