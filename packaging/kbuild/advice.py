"""Turns a fix's template into advice for one user, working out what follows from the facts at hand."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from string import Formatter
from typing import TYPE_CHECKING

from kbuild.target import Accel, minor, numbers
from kbuild.versions import load_versions

if TYPE_CHECKING:
    from kbuild.environment import Environment, TorchInfo

TORCH_INDEX = "https://download.pytorch.org/whl"

_DEV_PACKAGES = {
    ("cublas",): "libcublas-dev",
    ("cusparse",): "libcusparse-dev",
    ("cusolver",): "libcusolver-dev",
    ("curand",): "libcurand-dev",
    ("cufft",): "libcufft-dev",
    ("cudnn",): "libcudnn-dev",
    ("nccl",): "nccl",
    ("nvrtc",): "cuda-nvrtc-dev",
    ("nvtx", "nvTools"): "cuda-nvtx-dev",
    ("crt/",): "cuda-nvcc",
    ("nv/", "thrust/", "cub/", "cuda/"): "cuda-cccl",
    ("",): "cuda-cudart-dev",
}
_REPLACEMENTS = {
    ("AT_CHECK", "THArgCheck"): "Replace it by TORCH_CHECK.",
    ("Deprecated",): "Pass tensor.scalar_type() to AT_DISPATCH, in place of tensor.type().",
    ("THCudaCheck",): "Replace it by C10_CUDA_CHECK, from <c10/cuda/CUDAException.h>.",
    ("THCCeilDiv",): "Replace it by at::ceil_div, from <ATen/ceil_div.h>.",
}
_STD_HEADERS = {
    ("FLT", "DBL"): "cfloat",
    ("INT_", "UINT_"): "climits",
    ("numeric",): "limits",
    ("",): "cstdint",
}
# The first CUDA release to compile for each target that some supported release refuses.
_FIRST_CUDA = {
    86: "11.1",
    89: "11.8",
    90: "11.8",
    100: "12.8",
    103: "12.9",
    110: "13.0",
    120: "12.8",
    121: "12.9",
}
_OLDEST_SM_IN_CUDA_13 = 75


def write_fix(templates: Sequence[str], facts: Mapping[str, str]) -> str:
    """Fill the first template that the facts suffice for.

    Facts come from logs and packages, and fixes get pasted into shells, so every given one is quoted.
    """
    quoted = {name: shlex.quote(value) for name, value in facts.items()}
    values = dict(_derived(quoted)) | quoted
    usable = (text for text in templates if all(name in values for name in placeholders(text)))
    return next(usable).format_map(values)


def facts_of(torch: "TorchInfo | None", environment: "Environment | None" = None) -> dict[str, str]:
    facts = {"python": environment.version, "python_path": environment.python} if environment else {}
    if torch:
        facts["torch"] = torch.version.partition("+")[0]
        if torch.accel.kind != "cpu":
            facts |= {"accel": str(torch.accel), "cuda": torch.cuda}
    return facts


def placeholders(template: str) -> list[str]:
    return [name for _, name, _, _ in Formatter().parse(template) if name]


def sm_to_arch(sm: str) -> str:
    """torch's `12.0` for nvcc's `120`."""
    return f"{sm[:-1]}.{sm[-1]}"


def _by_prefix(table: Mapping[tuple[str, ...], str], name: str) -> str:
    return next((value for prefixes, value in table.items() if name.startswith(prefixes)), "")


def _derived(facts: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    python = facts.get("python_path", "python")
    yield from {"python_path": python, "pip": f"{python} -m pip", "torch_index": TORCH_INDEX}.items()
    where = f" --env {python}" if "python_path" in facts else ""
    yield "install", f"kbuild install {facts['project']}{where}"
    yield "gpu_accel", "rocm" if facts.get("accel", "").startswith("rocm") else "cuda"
    if "header" in facts:
        headers = facts.get("headers", facts["header"]).split(",")
        yield "dev_package", " ".join(dict.fromkeys(_by_prefix(_DEV_PACKAGES, name) for name in headers))
    if "std_name" in facts:
        yield "std_header", _by_prefix(_STD_HEADERS, facts["std_name"])
    if replacement := _by_prefix(_REPLACEMENTS, facts.get("old_api", "")):
        yield "replacement", replacement
    if jobs := numbers(facts.get("jobs", "")):
        yield "fewer_jobs", str(max(1, jobs[0] // 2))
    if tool := facts.get("tool", "").lower():
        if tool in ("ninja", "cmake"):
            yield "install_tool", f"{python} -m pip install {tool}"
        elif "microsoft" in tool or tool == "cl.exe":
            yield "install_tool", "winget install Microsoft.VisualStudio.2022.BuildTools"
        else:
            yield "install_tool", "sudo apt install build-essential"
    yield from _gpu_facts(facts)
    yield from _torch_facts(facts)


def _gpu_facts(facts: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    table = load_versions()
    if cuda := minor(facts.get("cuda", "")):
        release = table.cuda_release(cuda)
        yield "accel", str(Accel("cuda", cuda))
        yield "gcc_max", str(release.gcc)
        yield "driver_needed", release.driver
        yield "known_archs", ";".join(release.archs.split()[-5:])
    if "sm" in facts:
        yield "gpu_arch", sm_to_arch(facts["sm"])
    if refused := numbers(facts.get("refused_sm", "")):
        sm = refused[0]
        if sm in _FIRST_CUDA:
            yield "arch_advice", f"sm_{sm} needs nvcc {_FIRST_CUDA[sm]} or newer."
        elif sm < _OLDEST_SM_IN_CUDA_13:
            yield (
                "arch_advice",
                f"CUDA {13 if sm >= 50 else 12} dropped sm_{sm}: leave it out, or use an older toolkit.",
            )
    if code := numbers(facts.get("driver_code", "")):
        newest = (code[0] // 1000, code[0] % 1000 // 10)
        yield "driver_cuda", f"{newest[0]}.{newest[1]}"
        shipped = {Accel.parse(name) for release in table.torch.values() for name in release.accels}
        # Within a major version any driver will do, so the fallback is that major's oldest variant.
        fitting = sorted(
            (accel for accel in shipped if accel.kind == "cuda" and accel.major <= newest[0]),
            key=lambda accel: numbers(accel.version),
        )
        if fitting:
            exact = [a for a in fitting if a.major == newest[0] and numbers(a.version) <= newest]
            yield "driver_accel", str((exact or fitting)[-1])


def _torch_facts(facts: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    releases = load_versions().torch
    if release := minor(facts.get("torch", "")):
        yield "torch_minor", release
        if release in releases and "cuda" not in facts:
            yield "accel", releases[release].default
    wanted, _, variant = facts.get("wanted", "").partition("+")
    if facts.get("project") == "torch" and (listed := releases.get(minor(wanted))):
        yield "wanted_torch", wanted
        yield "torch_pythons", ", ".join(listed.pythons)
        yield "torch_accels", ", ".join(listed.accels)
        yield "wanted_accel", variant if variant in listed.accels else listed.default
