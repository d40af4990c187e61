"""The variables that make a build script compile for the target's accelerator, and nothing else."""

import ast
import contextlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from kbuild.project.declared import script_text
from kbuild.target import Accel

_FORCE_BUILD = re.compile(r"FORCE_(BUILD|COMPILE|SOURCE)$|BUILD_FROM_SOURCE$")
_FORCE_GPU = re.compile(r"(^|_)FORCE_(CUDA|GPU)$")
_FORCE_CPU = re.compile(r"(^|_)FORCE_(ONLY_CPU|CPU|CPU_ONLY|NO_CUDA)$")
_CUDA_ARCHS = re.compile(r"_CUDA_ARCHS$")
_HIP_ARCHS = re.compile(r"^(HIP_ARCHITECTURES|GPU_ARCHS)$")
# Inherited, these would overrule the target or mix another toolkit into it.
_OVERRULING = re.compile(
    r"(^|_)FORCE_(ONLY_|NO_)?(CUDA|GPU|CPU|ROCM)|(^|_)NO_CUDA$|SKIP_CUDA_BUILD$"
    r"|^(CUB_HOME|CONDA_PREFIX|NVCC_PREPEND_FLAGS|TORCH_CUDA_ARCH_LIST|PYTORCH_ROCM_ARCH)$"
)
_COMPILER_VARIABLES = (
    *("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "CPATH", "LIBRARY_PATH", "CMAKE_ARGS"),
    *("CPLUS_INCLUDE_PATH", "NVCC_FLAGS", "NVCC_APPEND_FLAGS", "SOURCE_DATE_EPOCH"),
)
_NOT_INPUTS = ("PATH", "HOME", "PWD", "USER", "CI", "MAX_JOBS", "PYTHONPATH")
HIDDEN_GPUS = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"}
_FALSE = ("", "0", "false", "off", "no")


def _mentioned(project: Path) -> set[str]:
    return set(re.findall(r"""(?:["']|ENV\{)([A-Z][A-Z0-9_]+)["'}]""", script_text(project)))


def _values_meaning_yes(project: Path) -> dict[str, str]:
    """What the script compares each variable with: `1` in one project is `TRUE` in the next."""
    values: dict[str, str] = {}
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse((project / "setup.py").read_bytes())):
            if isinstance(node, ast.Compare):
                yes = [text for text in _strings(node.comparators[0]) if text.lower() not in _FALSE]
                for name in _strings(node.left) if yes else ():
                    values.setdefault(name, yes[0])
    return values


def _strings(node: ast.AST) -> list[str]:
    constants = (child.value for child in ast.walk(node) if isinstance(child, ast.Constant))
    return [value for value in constants if isinstance(value, str)]


def inherited(project: Path, variables: Mapping[str, str]) -> dict[str, str]:
    """The caller's variables that can change what this project builds."""
    names = (_mentioned(project) | set(_COMPILER_VARIABLES)) - set(_NOT_INPUTS)
    return {name: value for name, value in sorted(without_overruling(variables).items()) if name in names}


def without_overruling(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not _OVERRULING.search(name)}


def switches(project: Path, accel: Accel, archs: Sequence[str]) -> dict[str, str]:
    mentioned, yes = sorted(_mentioned(project)), _values_meaning_yes(project)
    force = _FORCE_CPU if accel.kind == "cpu" else _FORCE_GPU
    chosen = {
        name: yes.get(name, "1") for name in mentioned if _FORCE_BUILD.search(name) or force.search(name)
    }
    chosen["KBUILD_TARGET_ACCEL"] = str(accel)
    if accel.kind == "cpu":
        return chosen | HIDDEN_GPUS
    if accel.kind == "cuda":
        compact = ";".join(arch.removesuffix("+PTX").replace(".", "") for arch in archs)
        own = {name: compact for name in mentioned if _CUDA_ARCHS.search(name)}
        return {"FORCE_CUDA": "1", "TORCH_CUDA_ARCH_LIST": ";".join(archs)} | own | chosen
    # torch's hipify path is reached through the same switch as CUDA.
    own = {name: ";".join(archs) for name in mentioned if _HIP_ARCHS.search(name)}
    return {"FORCE_CUDA": "1", "PYTORCH_ROCM_ARCH": ";".join(archs)} | own | chosen
