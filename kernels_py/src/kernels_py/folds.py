"""What reductions, scans and segment reductions share: the names of their folds, dtypes, axes and `out`."""

from typing import Any

import torch
from torch import Tensor

from kernels_py.checks import ArgumentError, check_same_device, check_shape

# As in csrc/reductions/monoids.h.
SUM, PROD, MIN, MAX, ARGMIN, ARGMAX, MEAN = range(7)

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
NUMBERS = (*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def cub_dtypes(fold: int) -> tuple[torch.dtype, ...]:
    rare = fold in (PROD, ARGMIN, ARGMAX)
    return (torch.float32,) if rare else (torch.float32, torch.float64, torch.int64)


def result_dtype(dtype: torch.dtype, fold: int) -> torch.dtype:
    if fold in (MIN, MAX):
        return dtype
    keeps = (dtype.is_floating_point or dtype.is_complex) and fold not in (ARGMIN, ARGMAX)
    return dtype if keeps else torch.int64


def widened(a: Tensor) -> Tensor:
    """Half types accumulate in float32."""
    return a.float() if a.dtype in HALVES else a


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def check_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise ArgumentError(f"{name} must be a tensor, got {type(value).__name__}")


def check_cap(max_temp_mem_MB: int) -> None:
    if max_temp_mem_MB < 0:
        raise ArgumentError(f"max_temp_mem_MB must not be negative, got {max_temp_mem_MB}")


def wrap_axis(axis: Any, rank: int) -> int:
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise ArgumentError(f"an axis must be an int, got {type(axis).__name__}")
    if not -rank <= axis < rank:
        raise ArgumentError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return int(axis) % rank


def deliver(result: Tensor, dtype: torch.dtype | None, out: Tensor | None) -> Tensor:
    """Give the result the dtype that was asked for, and copy it to `out` if there is one."""
    if dtype is not None:
        result = result.to(dtype)
    if out is None:
        return result
    check_shape(out, *result.shape, name="out")
    check_same_device(a=result, out=out)
    if result.is_floating_point() and not (out.is_floating_point() or out.is_complex()):
        raise ArgumentError(f"a result of {result.dtype} cannot be written to an out of {out.dtype}")
    return out.copy_(result)
