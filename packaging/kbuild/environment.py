"""A Python interpreter and its torch, as they describe themselves."""

import os
import shutil
import sys
from pathlib import Path
from typing import TypeVar

import msgspec

from kbuild import cache, process, scripts
from kbuild.errors import MachineError, UsageError
from kbuild.files import fingerprint, write_json
from kbuild.target import Accel, minor

Answer = TypeVar("Answer")


class TorchInfo(msgspec.Struct, frozen=True):
    version: str
    # The folder of the `torch` package, which holds `lib` and `include`.
    root: str
    cuda: str
    hip: str

    @property
    def accel(self) -> Accel:
        """Asked of torch itself, since conda's and the default wheel's versions carry no variant."""
        if self.hip:
            label = self.version.partition("+rocm")[2]
            return Accel("rocm", label if label.replace(".", "").isdigit() else minor(self.hip))
        return Accel("cuda", minor(self.cuda)) if self.cuda else Accel("cpu")


class TorchBuild(msgspec.Struct, frozen=True):
    cxx11_abi: bool
    # What this torch's own `cpp_extension` compiles with: 17 or 20.
    cxx_standard: int
    # As torch lists them: sm_90, compute_120, gfx942.
    gpu_archs: list[str]


class Gpu(msgspec.Struct, frozen=True):
    name: str
    # "9.0" or "gfx942".
    arch: str


class Environment(msgspec.Struct, frozen=True):
    python: str
    # "3.12" or "3.13t".
    version: str
    full_version: str
    prefix: str
    base_prefix: str
    # Where Python.h would be.
    include: str
    # Where it imports from, less PYTHONPATH and the user's site.
    paths: list[str]
    torch: TorchInfo | None
    # Where its programs are, first to last.
    bin_dirs: list[str] = []

    def require_torch(self) -> TorchInfo:
        if self.torch is None:
            raise MachineError(f"{self.python} has no torch. Install one there, or choose one with --torch.")
        return self.torch

    def variables(self) -> dict[str, str]:
        """The process environment in which to run this interpreter, cut off from the caller's packages."""
        dropped = ("PYTHONPATH", "PYTHONHOME", "PYTHONSTARTUP", "VIRTUAL_ENV", "PYTEST_ADDOPTS")
        kept = {name: value for name, value in os.environ.items() if name not in dropped}
        # Container images forbid bytecode, which triples each `import torch`. Our own cache may hold it.
        if self.torch and Path(self.torch.root).is_relative_to(cache.cache_root()):
            kept.pop("PYTHONDONTWRITEBYTECODE", None)
        path = os.pathsep.join([*self.bin_dirs, os.environ.get("PATH", os.defpath)])
        return kept | {"PATH": path, "PYTHONNOUSERSITE": "1", "PYTHONUNBUFFERED": "1"}

    def torch_build(self) -> TorchBuild:
        """Facts that take an `import torch` to learn, remembered until that torch changes."""
        torch = self.require_torch()
        key = fingerprint(torch, os.stat(Path(torch.root, "version.py")).st_mtime_ns)

        def fill(folder: Path) -> None:
            write_json(folder / "build.json", self._ask_torch("build", TorchBuild))

        answer = cache.entry("environments", f"torch-facts-{key}", fill) / "build.json"
        return msgspec.json.decode(answer.read_bytes(), type=TorchBuild)

    def gpus(self) -> list[Gpu]:
        """The GPUs that this torch can use."""
        if self.require_torch().accel.kind == "cpu" or not has_gpu_driver():
            return []
        return self._ask_torch("gpus", list[Gpu])

    def _ask_torch(self, question: str, answer_type: type[Answer]) -> Answer:
        # With `paths`, since this torch may itself lie on PYTHONPATH or in the user's site.
        variables = self.variables() | {"PYTHONPATH": os.pathsep.join(self.paths)}
        return _ask(self.python, question, answer_type, variables)


def has_gpu_driver() -> bool:
    return any(os.path.exists(device) for device in ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"))


def _ask(
    python: str | Path, question: str, answer_type: type[Answer], env: process.Variables | None = None
) -> Answer:
    output = process.capture([python, scripts.FOLDER / "describe_python.py", question], env=env, timeout=600)
    return msgspec.json.decode(output.strip().rpartition("\n")[2], type=answer_type)


def inspect_environment(python: str | Path) -> Environment:
    """`python` is an interpreter, by name or path, or the folder of an environment."""
    given = Path(os.path.expanduser(python))
    found = shutil.which(given / "bin" / "python" if (given / "bin").is_dir() else str(python))
    if not found:
        raise UsageError(f"There is no Python at {python}. Give an interpreter or an environment's folder.")
    try:
        described = _ask(found, "interpreter", Environment)
    except (process.CommandError, msgspec.DecodeError) as error:
        raise UsageError(f"{python} is not a working Python 3.8 or newer: {error}") from error
    return msgspec.structs.replace(described, bin_dirs=[os.path.dirname(described.python)])


def active_environment() -> Environment | None:
    """The activated environment, else the Python on PATH, else kbuild's own: the first that has torch."""
    activated = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    for python in [activated] if activated else ["python3", sys.executable]:
        try:
            environment = inspect_environment(python)
        except UsageError:
            continue
        if environment.torch:
            return environment
    return None
