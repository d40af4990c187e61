"""CUDA toolkits from conda channels or from pip's sources."""

import importlib.metadata
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from kbuild import cache, process, progress, tools
from kbuild.errors import MachineError
from kbuild.files import fingerprint
from kbuild.packages.installing import Supply, uv_pip
from kbuild.settings import Settings
from kbuild.target import Accel
from kbuild.toolchain.installed import describe_cuda
from kbuild.toolchain.model import GpuToolkit

# ATen's CUDA headers include these libraries' own.
MATH_LIBRARIES = ("cublas", "cusparse", "cusolver")


def conda_cuda(accel: Accel, settings: Settings, pins: Sequence[str], *, math: bool) -> GpuToolkit:
    if accel.major < 12:
        raise MachineError(f"CUDA {accel.version} cannot be fetched. Install it, and set CUDA_HOME.")
    # Not `cuda-nvcc`, which would bring a host compiler of its own choosing.
    specs = [f"cuda-version {accel.version}.*", "cuda-nvcc-impl", "cuda-cudart-dev", "cuda-cudart-static"]
    specs += ["cuda-cccl", "cuda-driver-dev", *(f"lib{name}-dev" for name in MATH_LIBRARIES if math)]
    prefix = tools.conda_prefix(specs, settings, pins)
    return msgspec.structs.replace(describe_cuda(prefix, "conda"), pins=tools.installed_pins(prefix))


def pip_cuda(accel: Accel, settings: Settings, pins: Sequence[str], *, math: bool) -> GpuToolkit:
    if accel.major < 13:
        raise MachineError(f"pip has nvcc only from CUDA 13. For CUDA {accel.version} use --toolchain conda.")
    # Through the umbrella package: nvcc alone would pull in parts of other releases.
    parts = ",".join(["nvcc", "cccl", "cudart", *(MATH_LIBRARIES if math else ())])
    requirement = f"cuda-toolkit[{parts}]=={accel.version}.*"
    own_pins = [pin for pin in pins if "==" in pin]

    def home_in(folder: Path) -> Path:
        return folder / "nvidia" / f"cu{accel.major}"

    def fill(folder: Path) -> None:
        (folder / "constraints.txt").write_text("\n".join(own_pins))
        arguments: list[str | Path] = ["--target", folder, "-c", folder / "constraints.txt", requirement]
        with progress.step(f"fetching CUDA {accel.version} with pip"):
            try:
                uv_pip("install", arguments, sys.executable, Supply(settings).indexes())
            except process.CommandError as error:
                raise MachineError(f"Cannot install {requirement}:\n{error.output}") from error
        # Wheels cannot hold the unversioned links that `-lcudart` looks for.
        for library in sorted((home_in(folder) / "lib").glob("lib*.so.*")):
            if not (link := library.with_name(library.name.partition(".so")[0] + ".so")).exists():
                link.symlink_to(library.name)

    folder = cache.entry("tools", f"pip-cuda-{accel.version}-{fingerprint(requirement, own_pins)}", fill)
    installed = sorted(
        f"{found.name}=={found.version}" for found in importlib.metadata.distributions(path=[str(folder)])
    )
    return msgspec.structs.replace(describe_cuda(home_in(folder), "pip"), pins=installed)
