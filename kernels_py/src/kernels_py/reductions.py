"""Sums, products, extremes and their indices, over all elements or over axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernels_py.backends import (
    Backend,
    Operator,
    Priority,
    get_reduction_accelerators,
    get_routine_accelerators,
)
from kernels_py.checks import ArgumentError
from kernels_py.folds import (
    ARGMAX,
    ARGMIN,
    MAX,
    MIN,
    NUMBERS,
    PROD,
    SUM,
    check_cap,
    check_tensor,
    cub_dtypes,
    deliver,
    result_dtype,
    widened,
    wrap_axis,
)
from kernels_py.library import ACCELERATOR, NativeOp
from kernels_py.reduction_choice import fastest_on_cpu, fastest_on_gpu
from kernels_py.scans import product_of_others

Axes = int | Sequence[int] | None

_NAMES = ("sum", "prod", "min", "max", "argmin", "argmax")
_CPU_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64)


def sum(
    a: Tensor,
    axis: Axes = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    keepdims: bool = False,
    *,
    max_temp_mem_MB: int = 64,
) -> Tensor:
    """The sum over `axis`, or of everything. Integers and bools give int64; `dtype` casts before adding."""
    return deliver(_reduce(SUM, a, axis, dtype, keepdims, max_temp_mem_MB), dtype, out)


def prod(
    a: Tensor,
    axis: Axes = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    keepdims: bool = False,
    *,
    max_temp_mem_MB: int = 64,
) -> Tensor:
    """The product over `axis`, or of everything. Integers and bools give int64; `dtype` casts first."""
    return deliver(_reduce(PROD, a, axis, dtype, keepdims, max_temp_mem_MB), dtype, out)


def min(
    a: Tensor,
    axis: Axes = None,
    out: Tensor | None = None,
    keepdims: bool = False,
    *,
    max_temp_mem_MB: int = 64,
) -> Tensor:
    """The least element over `axis`, or of all; NaN if there is one. Ties share the gradient equally."""
    return deliver(_reduce(MIN, a, axis, None, keepdims, max_temp_mem_MB), None, out)


def max(
    a: Tensor,
    axis: Axes = None,
    out: Tensor | None = None,
    keepdims: bool = False,
    *,
    max_temp_mem_MB: int = 64,
) -> Tensor:
    """The greatest element over `axis`, or of all; NaN if there is one. Ties share the gradient equally."""
    return deliver(_reduce(MAX, a, axis, None, keepdims, max_temp_mem_MB), None, out)


def argmin(
    a: Tensor,
    axis: int | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    keepdims: bool = False,
    *,
    max_temp_mem_MB: int = 64,
) -> Tensor:
    """The index of the first NaN, or else of the first least element; flat if there is no `axis`."""
    return deliver(_reduce(ARGMIN, a, axis, None, keepdims, max_temp_mem_MB), dtype, out)


def argmax(
    a: Tensor,
    axis: int | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    keepdims: bool = False,
    *,
    max_temp_mem_MB: int = 64,
) -> Tensor:
    """The index of the first NaN, or else of the first greatest element; flat if there is no `axis`."""
    return deliver(_reduce(ARGMAX, a, axis, None, keepdims, max_temp_mem_MB), dtype, out)


def _reduce(fold: int, a: Tensor, axis: Axes, dtype: torch.dtype | None, keepdims: bool, cap: int) -> Tensor:
    check_tensor(a, "a")
    check_cap(cap)
    shape = a.shape
    if axis is None:
        axes = list(range(len(shape)))
    elif isinstance(axis, (tuple, list, range)) and fold not in (ARGMIN, ARGMAX):
        axes = sorted([wrap_axis(one, len(shape)) for one in axis])
        if len(set(axes)) < len(axes):
            raise ArgumentError(f"{_NAMES[fold]}: axis {list(axis)} names an axis twice")
    else:
        axes = [wrap_axis(axis, len(shape))]
    if fold not in (SUM, PROD) and a.numel() == 0 and 0 in [shape[one] for one in axes]:
        raise ArgumentError(f"{_NAMES[fold]}: there is nothing to reduce over axes {axes} of {list(shape)}")
    if dtype is not None:
        a = a.to(dtype)

    operator = (_over_all if axis is None else _over_axes)[fold]
    result: Tensor = operator(a, axes, fold, cap) if axes else operator(a[None], [0], fold, cap)
    if keepdims:
        return result.reshape([1 if i in axes else size for i, size in enumerate(shape)])
    return result


# ---- The torch backend


def _reference(a: Tensor, axes: list[int], fold: int, cap: int) -> Tensor:
    if fold == SUM:
        return a.sum(axes)
    if fold in (MIN, MAX):
        return a.amin(axes) if fold == MIN else a.amax(axes)
    axis = axes[0]
    if len(axes) > 1:
        a, axis = a.movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes)), -1
    if fold == PROD:
        # torch widens half types by itself on a GPU.
        return a.prod(axis) if a.is_cuda else widened(a).prod(axis).to(result_dtype(a.dtype, fold))
    if a.dtype == torch.bool:
        a = a.to(torch.uint8)
    return a.argmin(axis) if fold == ARGMIN else a.argmax(axis)


# ---- The native and cub backends


def _fake(a: Tensor, begin: int, end: int, fold: int, cub: bool, cap: int) -> Tensor:
    return a.new_empty((*a.shape[:begin], *a.shape[end:]), dtype=result_dtype(a.dtype, fold))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, ctx.begin, ctx.end, ctx.fold, _, ctx.cap = inputs
    ctx.shape = a.shape
    if ctx.fold != SUM:
        ctx.save_for_backward(a, *([] if ctx.fold == PROD else [output]))


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    begin, end, shape = ctx.begin, ctx.end, ctx.shape
    kept = (*shape[:begin], *[1] * (end - begin), *shape[end:])
    grad = grad.reshape(kept)
    if ctx.fold == SUM:
        grad_a = grad.expand(shape)
    elif ctx.fold == PROD:
        (a,) = ctx.saved_tensors
        others = product_of_others(widened(a).flatten(begin, end - 1), begin, ctx.cap)
        grad_a = (others.view(shape) * grad).to(a.dtype)
    else:
        a, extreme = ctx.saved_tensors
        tied = a == extreme.reshape(kept)
        ties = _reduce_axes(tied.int() if a.is_cpu else tied, begin, end, SUM, False, ctx.cap)
        grad_a = (widened(grad) / ties.reshape(kept)).to(a.dtype) * tied
    return grad_a, None, None, None, None, None


_reduce_axes = NativeOp("reduce_axes", fake=_fake, setup_context=_save, backward=_backward)


def _native(a: Tensor, axes: list[int], fold: int, cap: int) -> Any:
    return _reduce_axes(a, axes[0], axes[-1] + 1, fold, False, cap)


def _cub(a: Tensor, axes: list[int], fold: int, cap: int) -> Any:
    return _reduce_axes(a, axes[0], axes[-1] + 1, fold, True, cap)


def _unsuited(a: Tensor, axes: list[int], dtypes: tuple[torch.dtype, ...]) -> str | None:
    if a.dtype not in dtypes:
        return "it has no kernel for this dtype"
    if a.numel() == 0:
        return "the tensor is empty"
    if axes[-1] - axes[0] >= len(axes) or not a.is_contiguous():
        return "it would have to copy the tensor first, which torch does not"
    return None


def _fastest(a: Tensor, axes: list[int], fold: int, listed: list[str]) -> str:
    shape = a.shape
    inner = math.prod(shape[axes[-1] + 1 :])
    columns, length = math.prod(shape[: axes[0]]) * inner, math.prod(shape[axes[0] : axes[-1] + 1])
    if a.is_cpu:
        return fastest_on_cpu(columns, length, inner, a.dtype, fold)
    has_cub = ACCELERATOR == "cuda" and "cub" in listed and a.dtype in cub_dtypes(fold)
    return fastest_on_gpu(columns, length, inner, a.dtype, fold, has_cub)


def _operators(priority: Priority, get_list: Callable[[], list[str]]) -> list[Operator]:
    def outrun(a: Tensor, axes: list[int], fold: int, rivals: tuple[str, ...]) -> str | None:
        listed = get_list()
        if len(listed) == 1:  # A backend that is listed alone is being forced.
            return None
        fastest = _fastest(a, axes, fold, listed)
        return f"{fastest} is as fast on this shape" if fastest in rivals else None

    def native_declines(a: Tensor, axes: list[int], fold: int, cap: int) -> str | None:
        dtypes = _CPU_DTYPES if a.is_cpu else NUMBERS
        return _unsuited(a, axes, dtypes) or outrun(a, axes, fold, ("cub", "torch"))

    def cub_declines(a: Tensor, axes: list[int], fold: int, cap: int) -> str | None:
        if math.prod(a.shape[axes[-1] + 1 :]) != 1:
            return "it reduces only the last axes"
        return _unsuited(a, axes, cub_dtypes(fold)) or outrun(a, axes, fold, ("torch",))

    native, cub = Backend(_native, native_declines), Backend(_cub, cub_declines)
    return [
        Operator(name, reference=_reference, native=native, cub=cub, priority=priority) for name in _NAMES
    ]


_over_all = _operators("routine", get_routine_accelerators)
_over_axes = _operators("reduction", get_reduction_accelerators)
