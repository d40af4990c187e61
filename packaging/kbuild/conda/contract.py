"""The variables of PyTorch3D-style conda builds: those a workflow sets, and those its recipe reads."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from kbuild.errors import UsageError
from kbuild.target import Accel, Target, minor, numbers

# The `pytorch` channel ends here. Later releases come from conda-forge, which spells its pins otherwise.
_LAST_ON_PYTORCH_CHANNEL = (2, 5)


def requested_target() -> Target | None:
    """Only CU_VERSION switches this on, since container images export PYTHON_VERSION."""
    if not (accel := os.environ.get("CU_VERSION", "").strip()):
        return None
    values = {name: os.environ.get(name, "").strip() for name in ("PYTHON_VERSION", "PYTORCH_VERSION")}
    for name, value in values.items():
        if not re.fullmatch(r"\d+\.\d+(\.\d+)?", value):
            example = "3.12" if name == "PYTHON_VERSION" else "2.4.1"
            raise UsageError(f"CU_VERSION is set, so {name} must be too, as in {name}={example}.")
    if not re.fullmatch(r"cpu|cu\d{3}", accel):
        raise UsageError(f"CU_VERSION must be cpu or like cu121, not {accel!r}.")
    return Target(minor(values["PYTHON_VERSION"]), values["PYTORCH_VERSION"], accel, "conda")


def _is_on_pytorch_channel(target: Target) -> bool:
    return requested_target() is not None and numbers(target.torch)[:2] <= _LAST_ON_PYTORCH_CHANNEL


def channels(target: Target, configured: Sequence[str], *, conda_cuda: bool) -> list[str]:
    if not _is_on_pytorch_channel(target):
        return list(configured)
    label = [f"nvidia/label/cuda-{target.accelerator.version}.0"] if conda_cuda else []
    return [*label, "pytorch", "nvidia", "bottler", "iopath", *configured]


def torch_specs(target: Target) -> list[str]:
    """The conda specs that select the target's torch and its variant."""
    accel = target.accelerator
    version = f"{target.torch}.*"
    if not _is_on_pytorch_channel(target):
        cuda = [f"cuda-version {accel.version}.*"] if accel.version else []
        return [f"pytorch {version} {_build_pattern(accel)}", *cuda]
    return [f"pytorch {version}", f"pytorch-cuda {accel.version}.*" if accel.version else "cpuonly"]


def _build_pattern(accel: Accel) -> str:
    return "cpu*" if accel.kind == "cpu" else f"cuda{accel.version.replace('.', '')}*"


def runs_recipe_tests() -> bool:
    return os.environ.get("TEST_FLAG", "").strip() != "--no-test"


def extra_arguments() -> list[str]:
    return os.environ.get("TEST_FLAG", "").split()[:1] if requested_target() else []


def _gencode_flags(archs: Sequence[str]) -> str:
    flags = []
    for arch in archs:
        digits = arch.removesuffix("+PTX").replace(".", "")
        codes = ["sm", "compute"] if arch.endswith("+PTX") else ["sm"]
        flags += [f"-gencode=arch=compute_{digits},code={code}_{digits}" for code in codes]
    return " ".join(flags)


def recipe_variables(
    target: Target, project: Path, version: str, archs: Sequence[str], *, conda_cuda: bool
) -> dict[str, str]:
    """A variable that stands for a dependency holds a whole YAML list item, dash included."""
    accel, is_old = target.accelerator, numbers(target.torch) < (2, 2)
    on_pytorch_channel = _is_on_pytorch_channel(target)
    torch, *variant = torch_specs(target)
    if on_pytorch_channel:
        torch = f"pytorch=={target.torch}" if len(numbers(target.torch)) > 2 else torch
        if accel.version:
            major, release = numbers(accel.version)
            variant = [f"pytorch-cuda  >={major}.{release},<{major}.{release + 1}"]
    variables = {
        "CU_VERSION": target.accel,
        "PYTHON_VERSION": target.python,
        "PYTORCH_VERSION": target.torch,
        "PYTORCH_VERSION_NODOT": target.torch.replace(".", ""),
        "BUILD_VERSION": version,
        "SOURCE_ROOT_DIR": str(project),
        "CONDA_PYTORCH_CONSTRAINT": f"- {torch}",
        "CONDA_PYTORCH_BUILD_CONSTRAINT": f"- {torch}",
        "CONDA_PYTORCH_MKL_CONSTRAINT": "- mkl!=2024.1.0" if is_old else "",
        "SETUPTOOLS_CONSTRAINT": "- setuptools<70" if is_old else "- setuptools",
        "CONDA_CUDATOOLKIT_CONSTRAINT": f"- {variant[0]}" if accel.version else "",
        "CONDA_CPUONLY_FEATURE": "- cpuonly" if on_pytorch_channel and not accel.version else "",
        "CONDA_CUB_CONSTRAINT": "",
    }
    if accel.version:
        variables["FORCE_CUDA"] = "1"
        if os.environ.get("JUST_TESTRUN") != "1":
            variables["NVCC_FLAGS"] = _gencode_flags(archs)
    if conda_cuda:
        variables["CONDA_CUDA_TOOLKIT_BUILD_CONSTRAINT1"] = "- cuda-toolkit"
        variables["CONDA_CUDA_TOOLKIT_BUILD_CONSTRAINT2"] = f"- cuda-version={accel.version}"
    return variables
