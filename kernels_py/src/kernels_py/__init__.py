"""Fast PyTorch operators for CPU, CUDA and ROCm."""

from kernels_py import pulsar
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
from kernels_py.gather import knn_gather
from kernels_py.histograms import histogram
from kernels_py.library import ACCELERATOR
from kernels_py.neighbours import Neighbours, ball_query, knn_points
from kernels_py.packing import packed_to_padded, padded_to_packed
from kernels_py.rays import compute_raydirs
from kernels_py.reductions import argmax, argmin, max, min, prod, sum
from kernels_py.sampling import sample_farthest_points
from kernels_py.scans import cumprod, cumsum
from kernels_py.segments import csr_matvec, segment_reduce

__all__ = [
    "ACCELERATOR",
    "ArgumentError",
    "BlendParams",
    "Dim",
    "DimExpressionError",
    "Dispatch",
    "Neighbours",
    "accelerators",
    "alpha_composite",
    "argmax",
    "argmin",
    "ball_query",
    "built_backends",
    "check_contiguous",
    "check_cuda",
    "check_dtype",
    "check_same_device",
    "check_same_dtype",
    "check_shape",
    "compute_raydirs",
    "csr_matvec",
    "cumprod",
    "cumsum",
    "get_reduction_accelerators",
    "get_routine_accelerators",
    "histogram",
    "knn_gather",
    "knn_points",
    "last_dispatch",
    "max",
    "min",
    "norm_weighted_sum",
    "packed_to_padded",
    "padded_to_packed",
    "prod",
    "pulsar",
    "sample_farthest_points",
    "segment_reduce",
    "set_reduction_accelerators",
    "set_routine_accelerators",
    "sigmoid_alpha_blend",
    "sum",
    "weighted_sum",
]
