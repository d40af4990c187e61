"""Who supplies a shared library, judged by its name."""

from __future__ import annotations

import re
from typing import Literal

Supplier = Literal["system", "torch", "cuda", "rocm", "driver", "openmp", "python", "other"]

# What the manylinux policies let a wheel assume of every Linux.
_SYSTEM = (
    r"ld-linux[\w-]*\.so\.\d|lib(c|m|stdc\+\+|X11|Xext|ICE|SM)\.so\.6|lib(dl|resolv)\.so\.2"
    r"|lib(pthread|(glib|gobject|gthread)-2\.0)\.so\.0"
    r"|lib(gcc_s|atomic|mvec|anl|rt|nsl|util|Xrender|GL|expat|z)\.so\.1"
)
_SUFFIX = r"\.so[\d.]*"
_SUPPLIERS: dict[Supplier, re.Pattern[str]] = {
    "system": re.compile(_SYSTEM),
    "torch": re.compile(
        r"lib(c10(_cuda|_hip|_xpu)?|shm|caffe2_nvrtc"
        r"|torch(_cpu|_cuda(_\w+)?|_hip|_xpu|_python|_global_deps|_nvshmem)?)\.so"
    ),
    "cuda": re.compile(
        r"lib(cudart|cublas(Lt)?|cusparse(Lt)?|cusolver(Mg)?|cufftw?|curand|cudnn\w*|cufile|cupti|nccl"
        r"|nvrtc(-builtins)?|nvJitLink|nvToolsExt|nvshmem_host)" + _SUFFIX
    ),
    "rocm": re.compile(
        r"lib(amdhip64|amd_comgr|hsa-runtime64|MIOpen|rccl|roctx64|roctracer64|hiprtc"
        r"|(hip|roc)(blas|sparse|solver|fft|rand)(lt)?)" + _SUFFIX
    ),
    "driver": re.compile(r"lib(cuda|nvidia-[\w-]+|nvcuvid|nvoptix)\.so\.1"),
    # torch ships an OpenMP runtime, and a second copy in one process fights it for threads.
    "openmp": re.compile(r"libgomp\.so\.1"),
    "python": re.compile(r"libpython3[\w.]*" + _SUFFIX),
}


def supplier(library: str) -> Supplier:
    return next((name for name, pattern in _SUPPLIERS.items() if pattern.fullmatch(library)), "other")


def version_numbers(text: str) -> tuple[int, ...]:
    """(3, 4, 30) for GLIBCXX_3.4.30, (12,) for libcudart.so.12, and () where there is no number."""
    found = re.search(r"(?:^|[_.])(\d{1,9}(?:\.\d{1,9}){0,4})$", text)
    return tuple(map(int, found.group(1).split("."))) if found else ()
