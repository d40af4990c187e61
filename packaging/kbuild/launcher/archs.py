"""The GPU architectures of a command: those asked for, less what the toolkit cannot build."""

import re
from functools import cache

from kbuild import process
from kbuild.launcher.call import Call, Option
from kbuild.launcher.context import Context

_NVCC_OPTIONS = ("-gencode", "-arch", "-code")
_HIP_OPTIONS = ("--offload-arch=", "--amdgpu-target=", "--cuda-gpu-arch=")


@cache
def _buildable(nvcc: str) -> set[str]:
    return set(re.findall(r"compute_(\d+)", process.capture([nvcc, "--list-gpu-arch"])))


def _gencodes(archs: list[str], own: list[Option]) -> list[Option]:
    """In torch's order. A project that asks for sm_90a needs its instructions, so 9.0 keeps the letter."""
    lettered = dict(re.findall(r"_(\d+)([af])\b", " ".join(option.value or "" for option in own)))
    values = set()
    for arch in archs:
        number = arch.removesuffix("+PTX").replace(".", "")
        number += lettered.get(number, "")
        values.add(f"arch=compute_{number},code=sm_{number}")
        if arch.endswith("+PTX"):
            values.add(f"arch=compute_{number},code=compute_{number}")
    return [Option("-gencode", value) for value in sorted(values)]


def _names(options: list[Option]) -> str:
    text = " ".join(word for option in options for word in option.words())
    return ", ".join(dict.fromkeys(re.findall(r"(?<!arch=)compute_\w+|sm_\w+|gfx\w+|native|\ball\b", text)))


def with_archs(call: Call, context: Context) -> Call:
    archs = context.toolchain.archs
    if call.role == "nvcc":
        own = [option for option in call.options if option.name in _NVCC_OPTIONS]
        wanted = _gencodes(archs, own)
        buildable = _buildable(context.program("nvcc")) if own else set()
        usable = [option for option in own if buildable >= set(re.findall(r"_(\d+)", option.value or ""))]
    else:
        usable = own = [option for option in call.options if option.name.startswith(_HIP_OPTIONS)]
        wanted = [Option(f"--offload-arch={arch}") for arch in archs]
    usable = [option for option in usable if not option.words()[-1].endswith("native")]
    chosen = wanted if context.settings.gpu_arch or not usable else usable
    if not chosen or set(chosen) == set(own) or (call.is_probe and not own):
        return call
    if own and not call.is_probe and set(_names(own).split(", ")) != set(_names(chosen).split(", ")):
        reason = "as gpu-arch asks" if context.settings.gpu_arch else "which this machine can build"
        context.note(f"Compiled for {_names(chosen)}, {reason}, in place of the project's {_names(own)}.")
    return call.keeping(lambda option: option not in own).adding(*(option.words()[0] for option in chosen))
