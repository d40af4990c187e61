"""What the checks examine."""

import os
import re
import shutil
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import Distribution
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from kbuild import process
from kbuild.advice import facts_of
from kbuild.catalogue import finding
from kbuild.environment import Environment, Gpu
from kbuild.errors import KbuildError
from kbuild.findings import Finding, Severity
from kbuild.project.declared import has_gpu_sources, script_text
from kbuild.settings import Settings
from kbuild.target import numbers

_DRIVER_SECONDS = 10
_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
# The driver branch that each CUDA release came with.
_DRIVER_CUDA = {
    450: (11, 0),
    470: (11, 4),
    510: (11, 6),
    515: (11, 7),
    520: (11, 8),
    525: (12, 0),
    530: (12, 1),
    535: (12, 2),
    545: (12, 3),
    550: (12, 4),
    555: (12, 5),
    560: (12, 6),
    565: (12, 7),
    570: (12, 8),
    575: (12, 9),
    580: (13, 0),
    590: (13, 1),
}
_SKIPPED_FOLDERS = re.compile(
    r"\..*|build|dist|node_modules|site-packages|__pycache__|docs?|data(sets?)?|tests?"
)
_MAX_FOLDERS = 3000


class Gpus(NamedTuple):
    devices: list[Gpu]
    driver: str = ""
    trouble: str = ""
    """What nvidia-smi said, if it failed."""

    @property
    def driver_cuda(self) -> tuple[int, ...]:
        """The newest CUDA that the driver fully supports. One newer than the table is trusted with all."""
        branch = (numbers(self.driver) or (0,))[0]
        if branch > max(_DRIVER_CUDA):
            return (99,)
        return max((cuda for first, cuda in _DRIVER_CUDA.items() if first <= branch), default=())


def find_gpus() -> Gpus:
    amd = []
    for node in sorted(_AMD_NODES.glob("*/properties")):
        with suppress(OSError):
            if found := re.search(r"gfx_target_version ([1-9]\d*)(\d\d)(\d\d)", node.read_text()):
                amd.append(Gpu("AMD GPU", f"gfx{found[1]}{int(found[2]):x}{int(found[3]):x}"))
    if not shutil.which("nvidia-smi"):
        return Gpus(amd)
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        rows = re.findall(
            r"^(.+), (\d+\.\d), ([\d.]+)\s*$", process.capture(query, timeout=_DRIVER_SECONDS), re.M
        )
    except KbuildError as error:
        return Gpus(amd, trouble=str(error))
    return Gpus([*(Gpu(name, arch) for name, arch, _ in rows), *amd], rows[0][2] if rows else "")


@dataclass
class Situation:
    environment: Environment
    project: Path | None
    settings: Settings
    gpu_query: "Future[Gpus]"

    @property
    def gpus(self) -> Gpus:
        return self.gpu_query.result()

    @property
    def gpu_archs(self) -> list[str]:
        """Those of the GPUs that this torch is meant for."""
        kind = self.environment.torch.accel.kind if self.environment.torch else "cpu"
        archs = dict.fromkeys(gpu.arch for gpu in self.gpus.devices)
        return [arch for arch in archs if kind == ("rocm" if arch.startswith("gfx") else "cuda")]

    def variable(self, name: str) -> str:
        return self.settings.variables.get(name) or os.environ.get(name, "")

    def which(self, program: str) -> str | None:
        return shutil.which(program, path=self.environment.variables()["PATH"])

    @cached_property
    def packages(self) -> dict[str, Distribution]:
        """By the name in each one's folder, which spares parsing hundreds of METADATA files."""
        found: dict[str, Distribution] = {}
        for folder in self.environment.paths:
            for info in sorted(Path(folder).glob("*.*-info")):
                found.setdefault(canonicalize_name(info.stem.partition("-")[0]), Distribution.at(info))
        return found

    def version_of(self, package: str) -> tuple[int, ...]:
        return numbers(self.packages[package].version or "") if package in self.packages else ()

    @cached_property
    def script(self) -> str:
        """The project's build scripts, less their comment lines."""
        return re.sub(r"(?m)^[ \t]*#.*", "", script_text(self.project)) if self.project else ""

    @cached_property
    def has_gpu_sources(self) -> bool:
        if not self.project:
            return False
        for count, (_, folders, files) in enumerate(os.walk(self.project)):
            if has_gpu_sources(files):
                return True
            folders[:] = [
                name for name in folders if count < _MAX_FOLDERS and not _SKIPPED_FOLDERS.fullmatch(name)
            ]
        return "CUDAExtension(" in self.script

    def finding(self, kind: str, evidence: str, severity: Severity = "error", /, **facts: str) -> Finding:
        project = os.path.relpath(self.project) if self.project else "PACKAGE"
        known = {"project": str(self.project) if project.startswith("..") else project}
        return finding(
            kind, evidence, severity, **known | facts_of(self.environment.torch, self.environment) | facts
        )
