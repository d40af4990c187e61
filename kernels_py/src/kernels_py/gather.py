"""Gathering rows by neighbour index, and the adjoint that adds them back."""

from typing import Any

import torch
from torch import Tensor

from kernels_py.backends import Backend, Operator
from kernels_py.checks import Dim, check_dtype, check_same_device, check_shape, check_values
from kernels_py.clouds import as_int64, below, check_per_cloud, checked_lengths
from kernels_py.folds import widened
from kernels_py.library import NativeOp


def knn_gather(x: Tensor, idx: Tensor, lengths: Tensor | None = None) -> Tensor:
    """The rows of `x` `(N, M, U)` that `idx` `(N, L, K)` names: `out[n, l, k] = x[n, idx[n, l, k]]`.

    A slot is zero if its index is -1, or if its number `k` is not below `lengths[n]`, which defaults to `M`.
    """
    gathered: Tensor = _gather(x, as_int64(idx), as_int64(lengths))
    return gathered


def _check_tensors(x: Tensor, idx: Tensor, lengths: Tensor | None) -> None:
    count = Dim("N")
    check_shape(x, count, Dim("M"), Dim("U"), name="x")
    check_shape(idx, count, Dim("L"), Dim("K"), name="idx")
    check_dtype(idx, torch.int64, name="idx")
    check_same_device(x=x, idx=idx)
    check_per_cloud(x, "x", lengths=lengths)


# ---- The torch backend


def _places(table: Tensor, idx: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    """Indices into `table` with one more row, at which the padding slots point."""
    count, capacity, _ = table.shape
    idx = torch.where(below(idx.shape[2], checked_lengths("knn_gather", lengths, table))[:, None], idx, -1)
    check_values((idx >= -1) & (idx < capacity), "knn_gather: an index is outside [-1, M)")
    return torch.arange(count, device=idx.device)[:, None, None], torch.where(idx < 0, capacity, idx)


def gather_reference(x: Tensor, idx: Tensor, lengths: Tensor | None) -> Tensor:
    _check_tensors(x, idx, lengths)
    extended = torch.cat([widened(x), widened(x.new_zeros((x.shape[0], 1, x.shape[2])))], 1)
    return extended[_places(x, idx, lengths)].to(x.dtype)


# ---- The native backend. Each operator is the other's gradient, which gives derivatives of every order.


def scatter_add(values: Tensor, idx: Tensor, lengths: Tensor | None, capacity: int) -> Tensor:
    """The adjoint of the gather. In deterministic mode, torch's sorting scatter replaces GPU atomics."""
    if values.is_cuda and torch.are_deterministic_algorithms_enabled():
        wide = widened(values)
        table = wide.new_zeros((values.shape[0], capacity + 1, values.shape[3]))
        table = table.index_put(_places(table[:, :capacity], idx, lengths), wide, accumulate=True)
        return table[:, :capacity].to(values.dtype)
    summed: Tensor = _scatter_native(values, idx, lengths, capacity)
    return summed


def _gather_fake(x: Tensor, idx: Tensor, lengths: Tensor | None) -> Tensor:
    _check_tensors(x, idx, lengths)
    return x.new_empty((*idx.shape, x.shape[2]))


def _scatter_fake(grad: Tensor, idx: Tensor, lengths: Tensor | None, capacity: int) -> Tensor:
    return grad.new_empty((grad.shape[0], capacity, grad.shape[3]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.capacity = inputs[0].shape[1]
    ctx.save_for_backward(*inputs[1:3])


def _gather_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    idx, lengths = ctx.saved_tensors
    return scatter_add(grad, idx, lengths, ctx.capacity), None, None


def _scatter_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
    return gather_native(grad, *ctx.saved_tensors), None, None, None


def _declines(x: Tensor, idx: Tensor, lengths: Tensor | None) -> str | None:
    return "it has no complex gradients" if x.is_complex() else None


gather_native = NativeOp("knn_gather", fake=_gather_fake, setup_context=_save, backward=_gather_backward)
_scatter_native = NativeOp(
    "knn_gather_backward", fake=_scatter_fake, setup_context=_save, backward=_scatter_backward
)
_gather = Operator("knn_gather", reference=gather_reference, native=Backend(gather_native, _declines))
