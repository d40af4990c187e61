"""Images as weighted sums of point features, with PyTorch3D's signatures."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernels_py.backends import Backend, Operator
from kernels_py.checks import (
    FLOATS,
    Dim,
    check_dtype,
    check_same_device,
    check_same_dtype,
    check_shape,
    check_values,
)
from kernels_py.library import NativeOp, differentiable_gradients

_WEIGHTINGS = ("weighted_sum", "norm_weighted_sum", "alpha_composite")  # in the order of the native enum
_HALVES = (torch.float16, torch.bfloat16)


def alpha_composite(pointsidx: Tensor, alphas: Tensor, pt_clds: Tensor) -> Tensor:
    """Lay each pixel's points over one another, front to back, into an image `(N, C, H, W)`.

    `pointsidx (N, K, H, W)` names columns of the features `pt_clds (C, P)`, nearest first; a negative index
    is an empty slot. A point's weight is its entry of `alphas`, of the same shape, times what those in front
    let through.
    """
    image: Tensor = _alpha_composite(pointsidx, alphas, pt_clds)
    return image


def norm_weighted_sum(pointsidx: Tensor, alphas: Tensor, pt_clds: Tensor) -> Tensor:
    """As `alpha_composite`, but each weight is `alpha / max(sum of the pixel's alphas, 1e-4)`."""
    image: Tensor = _norm_weighted_sum(pointsidx, alphas, pt_clds)
    return image


def weighted_sum(pointsidx: Tensor, alphas: Tensor, pt_clds: Tensor) -> Tensor:
    """As `alpha_composite`, but each weight is the alpha itself."""
    image: Tensor = _weighted_sum(pointsidx, alphas, pt_clds)
    return image


def _check(pointsidx: Tensor, alphas: Tensor, pt_clds: Tensor) -> None:
    slots = Dim("N"), Dim("K"), Dim("H"), Dim("W")
    check_shape(pointsidx, *slots, name="pointsidx")
    check_shape(alphas, *slots, name="alphas")
    check_shape(pt_clds, Dim("C"), Dim("P"), name="pt_clds")
    check_dtype(pointsidx, torch.int32, torch.int64, name="pointsidx")
    check_dtype(alphas, *FLOATS, name="alphas")
    check_same_dtype(alphas=alphas, pt_clds=pt_clds)
    check_same_device(pointsidx=pointsidx, alphas=alphas, pt_clds=pt_clds)


def _in_float32(run: Callable[..., Tensor], pointsidx: Tensor, alphas: Tensor, pt_clds: Tensor) -> Tensor:
    if alphas.dtype not in _HALVES and pt_clds.dtype not in _HALVES:
        return run(pointsidx, alphas, pt_clds)
    check_same_dtype(alphas=alphas, pt_clds=pt_clds)
    return run(pointsidx, alphas.float(), pt_clds.float()).to(alphas.dtype)


# ---- The torch backend. Empty slots name an extra point, P, whose features are zero.


def _weights(name: str, pointsidx: Tensor, alphas: Tensor) -> Tensor:
    alphas = torch.where(pointsidx >= 0, alphas, 0)
    if name == "norm_weighted_sum":
        return alphas / alphas.sum(1, keepdim=True).clamp(min=1e-4)
    if name == "alpha_composite":
        return alphas * torch.cat([torch.ones_like(alphas[:, :1]), 1 - alphas[:, :-1]], dim=1).cumprod(1)
    return alphas


def _reference(name: str, pointsidx: Tensor, alphas: Tensor, pt_clds: Tensor) -> Tensor:
    _check(pointsidx, alphas, pt_clds)
    channels, points = pt_clds.shape
    check_values(pointsidx < points, f"{name}: pointsidx is out of range")
    rows = torch.cat([pt_clds.T, pt_clds.new_zeros(1, channels)])
    features = rows[torch.where(pointsidx >= 0, pointsidx, points)]
    return (_weights(name, pointsidx, alphas)[..., None] * features).sum(1).movedim(3, 1).contiguous()


# ---- The native backend


def _fake(pointsidx: Tensor, alphas: Tensor, pt_clds: Tensor) -> Tensor:
    _check(pointsidx, alphas, pt_clds)
    return alphas.new_empty((alphas.shape[0], pt_clds.shape[0], *alphas.shape[2:]))


def _fake_backward(*args: Any) -> tuple[Tensor, ...]:
    pairs = zip(args[1:3], args[-2:], strict=True)
    return tuple(tensor.new_empty(tensor.shape if wanted else (0,)) for tensor, wanted in pairs)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _ordered_feature_gradient(
    name: str, pointsidx: Tensor, alphas: Tensor, pt_clds: Tensor, grad: Tensor
) -> Tensor:
    """What the GPU kernel sums with atomics, summed in a fixed order."""
    channels, points = pt_clds.shape
    rows, weights = grad.new_zeros(points + 1, channels), _weights(name, pointsidx, alphas)
    for slot, weight in zip(pointsidx.unbind(1), weights.unbind(1), strict=True):
        shares = weight[..., None] * grad.movedim(1, 3)
        rows.index_put_((torch.where(slot >= 0, slot, points),), shares, accumulate=True)
    return rows[:points].T


def _operator(name: str) -> Operator:
    weighting = _WEIGHTINGS.index(name)

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, (_, for_alphas, for_features) = ctx.saved_tensors, ctx.needs_input_grad
        if torch.is_grad_enabled():
            return differentiable_gradients(partial(_reference, name), inputs, ctx.needs_input_grad, [grad])
        in_order = for_features and grad.is_cuda and torch.are_deterministic_algorithms_enabled()
        alphas, features = _native_backward(
            *inputs, grad, weighting, for_alphas, for_features and not in_order
        )
        if in_order:
            features = _ordered_feature_gradient(name, inputs[0], inputs[1], inputs[2], grad)
        return None, alphas if for_alphas else None, features if for_features else None

    native = NativeOp(name, fake=_fake, setup_context=_save, backward=backward)
    return Operator(
        name,
        reference=partial(_in_float32, partial(_reference, name)),
        native=Backend(partial(_in_float32, native)),
        autocast_float32=True,
    )


_native_backward = NativeOp("composite_backward", fake=_fake_backward)
_weighted_sum, _norm_weighted_sum, _alpha_composite = map(_operator, _WEIGHTINGS)
