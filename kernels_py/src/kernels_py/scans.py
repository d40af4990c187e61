"""Inclusive cumulative sums and products."""

from typing import Any

import torch
from torch import Tensor

from kernels_py.backends import Backend, Operator
from kernels_py.folds import (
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
from kernels_py.library import NativeOp


def cumsum(
    a: Tensor,
    axis: int | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    *,
    max_temp_mem_MB: int = 64,
) -> Tensor:
    """The running sum along `axis`, or over the flattened tensor. Integers and bools give int64."""
    return _scan(_cumsum, SUM, a, axis, dtype, out, max_temp_mem_MB)


def cumprod(
    a: Tensor,
    axis: int | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    *,
    max_temp_mem_MB: int = 64,
) -> Tensor:
    """The running product along `axis`, or over the flattened tensor. Integers and bools give int64."""
    return _scan(_cumprod, PROD, a, axis, dtype, out, max_temp_mem_MB)


def _scan(
    operator: Operator,
    fold: int,
    a: Tensor,
    axis: int | None,
    dtype: torch.dtype | None,
    out: Tensor | None,
    cap: int,
) -> Tensor:
    check_tensor(a, "a")
    check_cap(cap)
    if dtype is not None:
        a = a.to(dtype)
    if axis is None:
        a, axis = a.flatten(), 0
    return deliver(operator(a, wrap_axis(axis, a.dim()), fold, cap), dtype, out)


def _reference(a: Tensor, axis: int, fold: int, cap: int) -> Tensor:
    scan = torch.cumsum if fold == SUM else torch.cumprod
    return scan(widened(a), axis).to(result_dtype(a.dtype, fold))


# ---- The native and cub backends. Gradients are scans again, which gives derivatives of every order.


def _preceding(a: Tensor, axis: int, reverse: bool, first: float) -> Tensor:
    """Each element's predecessor in a scan, and `first` where it has none."""
    length = a.shape[axis]
    if length == 0:
        return a
    edge, rest = torch.full_like(a.narrow(axis, 0, 1), first), a.narrow(axis, int(reverse), length - 1)
    return torch.cat([rest, edge] if reverse else [edge, rest], axis)


def product_of_others(a: Tensor, axis: int, cap: int) -> Tensor:
    """For each element, the product of the rest along `axis`. It never divides, so zeros are safe."""
    before = _scan_axis(_preceding(a, axis, False, 1), axis, PROD, False, False, cap)
    after = _scan_axis(_preceding(a, axis, True, 1), axis, PROD, True, False, cap)
    others: Tensor = before * after
    return others


def _scan_fake(a: Tensor, axis: int, fold: int, reverse: bool, cub: bool, cap: int) -> Tensor:
    return a.new_empty(a.shape, dtype=result_dtype(a.dtype, fold))


def _save_scan(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, ctx.axis, ctx.fold, ctx.reverse, _, ctx.cap = inputs
    if ctx.fold == PROD:
        ctx.save_for_backward(a, output)


def _scan_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.fold == SUM:
        grad_a = _scan_axis(grad, ctx.axis, SUM, not ctx.reverse, False, ctx.cap)
    else:
        a, output = ctx.saved_tensors
        adjoint = _adjoint(ctx, widened(a), widened(grad))
        grad_a = (adjoint * _preceding(output, ctx.axis, ctx.reverse, 1)).to(a.dtype)
    return grad_a, None, None, None, None, None


def _adjoint(ctx: Any, scales: Tensor, grad: Tensor) -> Tensor:
    """The total gradient of each u[i] = scales[i] * u[i - 1] + ...: that recurrence, run backwards."""
    following = _preceding(scales, ctx.axis, not ctx.reverse, 0)
    adjoint: Tensor = _recurrence(following, grad, ctx.axis, not ctx.reverse, ctx.cap)
    return adjoint


def _recurrence_fake(scales: Tensor, shifts: Tensor, axis: int, reverse: bool, cap: int) -> Tensor:
    return shifts.new_empty(shifts.shape)


def _save_recurrence(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    scales, _, ctx.axis, ctx.reverse, ctx.cap = inputs
    ctx.save_for_backward(scales, output)


def _recurrence_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    scales, output = ctx.saved_tensors
    adjoint = _adjoint(ctx, scales, grad)
    return adjoint * _preceding(output, ctx.axis, ctx.reverse, 0), adjoint, None, None, None


_scan_axis = NativeOp("scan_axis", fake=_scan_fake, setup_context=_save_scan, backward=_scan_backward)
_recurrence = NativeOp(
    "linear_recurrence", fake=_recurrence_fake, setup_context=_save_recurrence, backward=_recurrence_backward
)


def _native(a: Tensor, axis: int, fold: int, cap: int) -> Any:
    return _scan_axis(a, axis, fold, False, False, cap)


def _native_declines(a: Tensor, axis: int, fold: int, cap: int) -> str | None:
    return None if a.dtype in NUMBERS else "it has no kernel for this dtype"


def _cub(a: Tensor, axis: int, fold: int, cap: int) -> Any:
    return _scan_axis(a, axis, fold, False, True, cap)


def _cub_declines(a: Tensor, axis: int, fold: int, cap: int) -> str | None:
    if a.dtype not in cub_dtypes(fold):
        return "it has no kernel for this dtype"
    if a.numel() != a.shape[axis] or a.numel() == 0:
        return "it takes only flat scans of one element or more"
    if a.is_floating_point() and torch.are_deterministic_algorithms_enabled():
        return "its float scans are not deterministic"
    return None


_cumsum, _cumprod = (
    Operator(
        name,
        reference=_reference,
        native=Backend(_native, _native_declines),
        cub=Backend(_cub, _cub_declines),
    )
    for name in ("cumsum", "cumprod")
)
