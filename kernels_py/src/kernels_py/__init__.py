"""Fast PyTorch operators for CPU, CUDA and ROCm."""

from kernels_py.backends import (
    Dispatch,
    accelerators,
    built_backends,
    get_reduction_accelerators,
    get_routine_accelerators,
    last_dispatch,
    set_reduction_accelerators,
    set_routine_accelerators,
)
from kernels_py.blending import BlendParams, sigmoid_alpha_blend
from kernels_py.checks import (
    ArgumentError,
    Dim,
    DimExpressionError,
    check_contiguous,
    check_cuda,
    check_dtype,
    check_same_device,
    check_same_dtype,
    check_shape,
)
from kernels_py.compositing import alpha_composite, norm_weighted_sum, weighted_sum
from kernels_py.library import ACCELERATOR
from kernels_py.packing import packed_to_padded, padded_to_packed
from kernels_py.rays import compute_raydirs

__all__ = [
    "ACCELERATOR",
    "ArgumentError",
    "BlendParams",
    "Dim",
    "DimExpressionError",
    "Dispatch",
    "accelerators",
    "alpha_composite",
    "built_backends",
    "check_contiguous",
    "check_cuda",
    "check_dtype",
    "check_same_device",
    "check_same_dtype",
    "check_shape",
    "compute_raydirs",
    "get_reduction_accelerators",
    "get_routine_accelerators",
    "last_dispatch",
    "norm_weighted_sum",
    "packed_to_padded",
    "padded_to_packed",
    "set_reduction_accelerators",
    "set_routine_accelerators",
    "sigmoid_alpha_blend",
    "weighted_sum",
]
