"""Reductions over segments of rows, and the CSR product, which is a segment sum of products."""

import math
from typing import Any

import torch
from torch import Tensor

from kernels_py.backends import Backend, Operator
from kernels_py.checks import (
    ArgumentError,
    Dim,
    check_dtype,
    check_same_device,
    check_same_dtype,
    check_shape,
    check_values,
)
from kernels_py.folds import (
    FLOATS,
    MAX,
    MEAN,
    MIN,
    NUMBERS,
    SUM,
    check_cap,
    check_tensor,
    cub_dtypes,
    result_dtype,
    widened,
    widest_float,
)
from kernels_py.library import NativeOp

_FOLDS = {"sum": SUM, "mean": MEAN, "min": MIN, "max": MAX}


def segment_reduce(
    data: Tensor, offsets: Tensor, reduce: str = "sum", *, max_temp_mem_MB: int = 64
) -> Tensor:
    """Reduce rows `offsets[s]` up to `offsets[s + 1]` of `data` `(F, *rest)` into row `s` of `(S, *rest)`.

    `offsets` is int32 or int64 `(S + 1,)`, non-decreasing and within `[0, F]`. `reduce` is "sum", "mean",
    "min" or "max". An empty segment gives 0, and a sum of integers gives int64.
    """
    if reduce not in _FOLDS:
        raise ArgumentError(f"reduce must be 'sum', 'mean', 'min' or 'max', got {reduce!r}")
    check_tensor(offsets, "offsets")
    check_cap(max_temp_mem_MB)
    reduced: Tensor = _segment_reduce(data, offsets, _FOLDS[reduce], max_temp_mem_MB)
    return reduced


def csr_matvec(
    indptr: Tensor, indices: Tensor, data: Tensor, x: Tensor, *, max_temp_mem_MB: int = 64
) -> Tensor:
    """Multiply a matrix in compressed sparse rows by the vector `x`. Columns may be unsorted or repeated.

    `indptr` `(R + 1,)` and `indices` `(nnz,)` share int32 or int64; `data` and `x` share a float dtype.
    """
    for name, tensor in (("indices", indices), ("data", data), ("x", x)):
        check_tensor(tensor, name)
    check_cap(max_temp_mem_MB)
    y: Tensor = _csr_matvec(indptr, indices, data, x, max_temp_mem_MB)
    return y


def _check_offsets(offsets: Tensor, name: str) -> None:
    check_shape(offsets, Dim("S") + 1, name=name)
    check_dtype(offsets, torch.int32, torch.int64, name=name)


def _check_segments(data: Tensor, offsets: Tensor, fold: int) -> None:
    _check_offsets(offsets, "offsets")
    check_shape(data, Dim("F"), mode="ignore_last", name="data")
    check_same_device(data=data, offsets=offsets)
    check_dtype(data, *(FLOATS if fold == MEAN else NUMBERS), name="data")


def _check_matrix(indptr: Tensor, indices: Tensor, data: Tensor, x: Tensor) -> None:
    _check_offsets(indptr, "indptr")
    entries = Dim("nnz")
    check_shape(indices, entries, name="indices")
    check_shape(data, entries, name="data")
    check_shape(x, Dim("C"), name="x")
    check_dtype(data, *FLOATS, name="data")
    check_same_dtype(indptr=indptr, indices=indices)
    check_same_dtype(data=data, x=x)
    check_same_device(indptr=indptr, indices=indices, data=data, x=x)


def _per_row(values: Tensor, like: Tensor) -> Tensor:
    return values.view(values.shape[0], *[1] * (like.dim() - 1))


def _covered(offsets: Tensor, rows: int) -> Tensor:
    numbers = torch.arange(rows, device=offsets.device)
    return (numbers >= offsets[:1]) & (numbers < offsets[-1:])


# ---- The torch backend


def _fold_segments(data: Tensor, offsets: Tensor, fold: int, complaint: str) -> Tensor:
    rows, lengths = data.shape[0], offsets.diff()
    check_values(torch.cat([(offsets >= 0) & (offsets <= rows), lengths >= 0]), complaint)
    # The rows before and after all segments go to two more, which are dropped.
    owners = torch.searchsorted(offsets.contiguous(), torch.arange(rows, device=data.device), right=True)
    shape = (offsets.shape[0] + 1, *data.shape[1:])
    floats = data.is_floating_point()
    if fold in (SUM, MEAN):
        # index_add is one long chain of additions, which in float32 would stall.
        wide = data.to(widest_float(data.device) if floats else torch.int64)
        result = wide.new_zeros(shape).index_add(0, owners, wide)[1:-1]
        if fold == MEAN:
            result = result / _per_row(lengths.clamp(min=1), data)
    else:
        wide = widened(data) if floats else data.long()
        wide = torch.where(_per_row(_covered(offsets, rows), data), wide, 0)
        # A start that equalled the result would be counted among the ties.
        start = wide.new_full(shape, math.nan if floats else 0)
        index = _per_row(owners, data).expand(data.shape)
        result = start.scatter_reduce(0, index, wide, "amin" if fold == MIN else "amax", include_self=False)
        result = torch.where(_per_row(lengths > 0, data), result[1:-1], 0)
    return result.to(result_dtype(data.dtype, fold))


def _segment_reference(data: Tensor, offsets: Tensor, fold: int, cap: int) -> Tensor:
    _check_segments(data, offsets, fold)
    complaint = "segment_reduce: offsets must be non-decreasing and within the rows of data"
    return _fold_segments(data, offsets, fold, complaint)


def _columns_or_spare(indptr: Tensor, indices: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Which entries lie in a row; their columns, with a spare one for the others; and x with a 0 for that."""
    covered = _covered(indptr, indices.shape[0])
    return (
        covered,
        torch.where(covered, indices, x.shape[0]),
        torch.cat([widened(x), widened(x.new_zeros(1))]),
    )


def _csr_reference(indptr: Tensor, indices: Tensor, data: Tensor, x: Tensor, cap: int) -> Tensor:
    _check_matrix(indptr, indices, data, x)
    covered, columns, extended = _columns_or_spare(indptr, indices, x)
    valid = ~covered | ((indices >= 0) & (indices < x.shape[0]))
    check_values(valid, "csr_matvec: indices must lie in [0, len(x))")
    products = widened(data) * extended.index_select(0, columns)
    complaint = "csr_matvec: indptr must be non-decreasing and within the entries of data"
    return _fold_segments(products, indptr, SUM, complaint).to(x.dtype)


# ---- The native and cub backends. Summing and spreading are each other's gradient.


def _reduce_fake(data: Tensor, offsets: Tensor, fold: int, cub: bool, cap: int) -> Tensor:
    _check_segments(data, offsets, fold)
    return data.new_empty((offsets.shape[0] - 1, *data.shape[1:]), dtype=result_dtype(data.dtype, fold))


def _save_reduce(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    data, offsets, ctx.fold, _, ctx.cap = inputs
    ctx.rows = data.shape[0]
    ctx.save_for_backward(offsets, *([data, output] if ctx.fold in (MIN, MAX) else []))


def _reduce_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    offsets, *extremes = ctx.saved_tensors
    if ctx.fold == SUM:
        grad_data = _spread(grad, offsets, ctx.rows)
    elif ctx.fold == MEAN:
        share = widened(grad) / _per_row(offsets.diff().clamp(min=1), grad)
        grad_data = _spread(share.to(grad.dtype), offsets, ctx.rows)
    else:
        data, extreme = extremes
        tied = data == _spread(extreme.detach(), offsets, ctx.rows)
        share = widened(grad) / _reduce(tied, offsets, SUM, False, ctx.cap).clamp(min=1)
        # As in torch.amax, a NaN result makes the gradient NaN.
        share = share.masked_fill(extreme.isnan(), math.nan)
        grad_data = _spread(share.to(grad.dtype), offsets, ctx.rows).mul_(tied)
    return grad_data, None, None, None, None


def _spread_fake(values: Tensor, offsets: Tensor, rows: int) -> Tensor:
    return values.new_empty((rows, *values.shape[1:]))


def _save_spread(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _spread_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return _reduce(grad, *ctx.saved_tensors, SUM, False, 64), None, None


def _csr_fake(indptr: Tensor, indices: Tensor, data: Tensor, x: Tensor, cap: int) -> Tensor:
    _check_matrix(indptr, indices, data, x)
    return x.new_empty(indptr.shape[0] - 1)


def _save_csr(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])


def _csr_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    indptr, indices, data, x = ctx.saved_tensors
    for_data, for_x = ctx.needs_input_grad[2:4]
    # The fused kernel has no derivative, and on a GPU it adds in any order.
    ordered = for_x and x.is_cuda and torch.are_deterministic_algorithms_enabled()
    gradients = _csr_gradients_in_steps if ordered or torch.is_grad_enabled() else _csr_gradients
    grad_data, grad_x = gradients(widened(grad), indptr, indices, widened(data), widened(x), for_data, for_x)
    return (
        None,
        None,
        grad_data.to(x.dtype) if for_data else None,
        grad_x.to(x.dtype) if for_x else None,
        None,
    )


def _csr_gradients_in_steps(
    grad: Tensor, indptr: Tensor, indices: Tensor, data: Tensor, x: Tensor, *wanted: bool
) -> Any:
    _, columns, extended = _columns_or_spare(indptr, indices, x)
    per_entry = _spread(grad, indptr, data.shape[0])
    grad_x = torch.zeros_like(extended).index_add(0, columns, per_entry * data)
    return per_entry * extended.index_select(0, columns), grad_x[:-1]


def _csr_gradients_fake(
    grad: Tensor, indptr: Tensor, indices: Tensor, data: Tensor, x: Tensor, for_data: bool, for_x: bool
) -> tuple[Tensor, Tensor]:
    return x.new_empty(data.shape if for_data else 0), x.new_empty(x.shape if for_x else 0)


_csr_gradients = NativeOp("csr_matvec_backward", fake=_csr_gradients_fake)
_reduce = NativeOp("segment_reduce", fake=_reduce_fake, setup_context=_save_reduce, backward=_reduce_backward)
_spread = NativeOp("segment_spread", fake=_spread_fake, setup_context=_save_spread, backward=_spread_backward)
_multiply = NativeOp("csr_matvec", fake=_csr_fake, setup_context=_save_csr, backward=_csr_backward)


def _native(data: Tensor, offsets: Tensor, fold: int, cap: int) -> Any:
    return _reduce(data, offsets, fold, False, cap)


def _native_declines(data: Tensor, offsets: Tensor, fold: int, cap: int) -> str | None:
    return "the rows are empty" if 0 in data.shape[1:] else None


def _cub(data: Tensor, offsets: Tensor, fold: int, cap: int) -> Any:
    return _reduce(data, offsets, fold, True, cap)


def _cub_declines(data: Tensor, offsets: Tensor, fold: int, cap: int) -> str | None:
    if data.dtype not in cub_dtypes(fold):
        return "it has no kernel for this dtype"
    if math.prod(data.shape[1:]) != 1:
        return "it takes only rows of one element"
    return "it takes fewer than 2^31 segments" if offsets.numel() > 2**31 else None


_segment_reduce = Operator(
    "segment_reduce",
    reference=_segment_reference,
    native=Backend(_native, _native_declines),
    cub=Backend(_cub, _cub_declines),
)
_csr_matvec = Operator("csr_matvec", reference=_csr_reference, native=Backend(_multiply))
