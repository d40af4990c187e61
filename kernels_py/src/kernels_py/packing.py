"""Conversions between packed batches, `(F, *rest)`, and padded ones, `(N, M, *rest)`."""

from typing import Any

import torch
from torch import Tensor

from kernels_py.backends import Backend, Operator
from kernels_py.checks import ArgumentError, Dim, check_dtype, check_same_device, check_shape, check_values
from kernels_py.library import NativeOp


def packed_to_padded(inputs: Tensor, first_idxs: Tensor, max_size: int, *, truncate: bool = False) -> Tensor:
    """Pad the segments of `inputs (F, *rest)` with zeros, into `(N, max_size, *rest)`.

    `first_idxs` is int64 `(N,)`, the row at which each segment starts. A segment longer than `max_size` is an
    error, unless `truncate` drops its last rows.
    """
    _check_arguments(first_idxs, max_size, "max_size")
    padded: Tensor = _pad(inputs, first_idxs, max_size, truncate)
    return padded


def padded_to_packed(
    inputs: Tensor, first_idxs: Tensor, num_inputs: int, max_size_dim: int = 1, *, truncate: bool = False
) -> Tensor:
    """Pack `inputs (N, M, *rest)` into `(num_inputs, *rest)`; segment `i` starts at row `first_idxs[i]`.

    `max_size_dim` is the axis that holds `M`. A segment longer than `M` is an error, unless `truncate` fills
    its last rows with zeros.
    """
    _check_arguments(first_idxs, num_inputs, "num_inputs")
    if max_size_dim != 1:
        if not -inputs.dim() <= max_size_dim < inputs.dim() or inputs.dim() < 2:
            raise ArgumentError(f"max_size_dim is {max_size_dim}, but inputs has shape {list(inputs.shape)}")
        inputs = inputs.movedim(max_size_dim, 1)
    packed: Tensor = _unpad(inputs, first_idxs, num_inputs, truncate)
    return packed


def _check_arguments(first_idxs: object, size: Any, name: str) -> None:
    if not isinstance(first_idxs, Tensor):
        raise ArgumentError(f"first_idxs must be an int64 tensor, got {type(first_idxs).__name__}")
    if not isinstance(size, (int, torch.SymInt)):
        raise ArgumentError(f"{name} must be a Python int, got {type(size).__name__}")
    if size < 0:
        raise ArgumentError(f"{name} must not be negative, got {size}")


def _check_tensors(inputs: Tensor, first_idxs: Tensor, *, padded: bool) -> None:
    segments = Dim("N")
    check_shape(first_idxs, segments, name="first_idxs")
    check_dtype(first_idxs, torch.int64, name="first_idxs")
    check_same_device(inputs=inputs, first_idxs=first_idxs)
    leading = (segments, Dim("M")) if padded else (Dim("F"),)
    check_shape(inputs, *leading, mode="ignore_last", name="inputs")


# ---- The torch backend


def _lengths(operator: str, first_idxs: Tensor, rows: int, max_size: int, truncate: bool) -> Tensor:
    lengths = torch.cat([first_idxs, first_idxs.new_full((1,), rows)]).diff()
    check_values(
        (first_idxs >= 0) & (lengths >= 0),
        f"{operator}: first_idxs must be non-decreasing and within the packed rows",
    )
    if not truncate:
        check_values(
            lengths <= max_size,
            f"{operator}: a segment has more rows than room; pass truncate=True to drop the rest",
        )
    return lengths


def _rows_or_zeros(rows: Tensor, index: Tensor, valid: Tensor) -> Tensor:
    extended = torch.cat([rows, rows.new_zeros((1, *rows.shape[1:]))])
    return extended[torch.where(valid, index, rows.shape[0])]


def _pad_reference(inputs: Tensor, first_idxs: Tensor, max_size: int, truncate: bool) -> Tensor:
    _check_tensors(inputs, first_idxs, padded=False)
    lengths = _lengths("packed_to_padded", first_idxs, inputs.shape[0], max_size, truncate)
    slots = torch.arange(max_size, device=inputs.device)
    return _rows_or_zeros(inputs, first_idxs[:, None] + slots, slots < lengths[:, None])


def _unpad_reference(inputs: Tensor, first_idxs: Tensor, num_inputs: int, truncate: bool) -> Tensor:
    _check_tensors(inputs, first_idxs, padded=True)
    max_size = inputs.shape[1]
    _lengths("padded_to_packed", first_idxs, num_inputs, max_size, truncate)
    rows = torch.arange(num_inputs, device=inputs.device)
    begun = torch.searchsorted(first_idxs.contiguous(), rows, right=True)
    slots = rows - torch.cat([first_idxs.new_zeros(1), first_idxs])[begun]
    valid = (begun > 0) & (slots < max_size)
    return _rows_or_zeros(inputs.flatten(0, 1), (begun - 1) * max_size + slots, valid)


# ---- The native backend. Each operator is the other's gradient, which gives derivatives of every order.


def _pad_fake(inputs: Tensor, first_idxs: Tensor, max_size: int, truncate: bool) -> Tensor:
    _check_tensors(inputs, first_idxs, padded=False)
    return inputs.new_empty((first_idxs.shape[0], max_size, *inputs.shape[1:]))


def _unpad_fake(inputs: Tensor, first_idxs: Tensor, num_inputs: int, truncate: bool) -> Tensor:
    _check_tensors(inputs, first_idxs, padded=True)
    return inputs.new_empty((num_inputs, *inputs.shape[2:]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    source, first_idxs, _, ctx.truncate = inputs
    ctx.shape = source.shape
    ctx.save_for_backward(first_idxs)


def _pad_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
    return _unpad_native(grad, *ctx.saved_tensors, ctx.shape[0], ctx.truncate), None, None, None


def _unpad_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
    return _pad_native(grad, *ctx.saved_tensors, ctx.shape[1], ctx.truncate), None, None, None


_pad_native = NativeOp("packed_to_padded", fake=_pad_fake, setup_context=_save, backward=_pad_backward)
_unpad_native = NativeOp("padded_to_packed", fake=_unpad_fake, setup_context=_save, backward=_unpad_backward)
_pad = Operator("packed_to_padded", reference=_pad_reference, native=Backend(_pad_native))
_unpad = Operator("padded_to_packed", reference=_unpad_reference, native=Backend(_unpad_native))
