"""What the point-cloud operators share: argument checks, and the pieces of their torch backends."""

import operator
from typing import Any

import torch
from torch import Tensor

from kernels_py.checks import ArgumentError, Dim, check_dtype, check_same_device, check_shape, check_values
from kernels_py.folds import FLOATS

# The last argument of the native search and sampling operators. Every method gives the same result.
AUTOMATIC, BRUTE_FORCE, TREE = range(3)


def check_count(k: Any) -> int:
    """The argument `K` as an int."""
    if not isinstance(k, (int, torch.SymInt)) and not hasattr(k, "__index__"):
        raise ArgumentError(f"K must be an integer, got {type(k).__name__}")
    count: int = k if isinstance(k, (int, torch.SymInt)) else operator.index(k)  # type: ignore[assignment]
    if count < 0:
        raise ArgumentError(f"K must not be negative, got {count}")
    return count


def as_int64(values: Any) -> Any:
    """An int32 tensor as int64, where PyTorch3D takes both. Anything else is left for the checks."""
    return values.long() if isinstance(values, Tensor) and values.dtype == torch.int32 else values


def check_per_cloud(clouds: Tensor, clouds_name: str, **tensors: Tensor | None) -> None:
    """Require each tensor to be None, or int64 with one entry for each of the clouds, on their device."""
    for name, values in tensors.items():
        if values is not None:
            check_shape(values, Dim("N", clouds.shape[0]), name=name)
            check_dtype(values, torch.int64, name=name)
            check_same_device(**{clouds_name: clouds, name: values})


def check_clouds(clouds: Tensor, name: str, **per_cloud: Tensor | None) -> None:
    """Require floating `(N, P, D)` clouds, and check the tensors that have an entry for each."""
    check_shape(clouds, Dim("N"), Dim("P"), Dim("D"), name=name)
    check_dtype(clouds, *FLOATS, name=name)
    check_per_cloud(clouds, name, **per_cloud)


def checked_lengths(caller: str, lengths: Tensor | None, clouds: Tensor) -> Tensor:
    """The number of valid points in each of the clouds `(N, P, D)`."""
    count, capacity = clouds.shape[:2]
    if lengths is None:
        return torch.full((count,), capacity, dtype=torch.int64, device=clouds.device)
    check_values((lengths >= 0) & (lengths <= capacity), f"{caller}: a length is outside [0, P]")
    return lengths


def below(size: int, lengths: Tensor) -> Tensor:
    """`(N, size)`, true at the first `lengths[n]` places of each row."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def distances(a: Tensor, b: Tensor, norm: int) -> Tensor:
    """Between points that broadcast. Terms are added in order, as in the kernels, to give the same bits."""
    total = (a[..., :0] - b[..., :0]).sum(-1)
    for first, second in zip(a.unbind(-1), b.unbind(-1), strict=True):
        difference = first - second
        total = total + (difference * difference if norm == 2 else difference.abs())
    return total
