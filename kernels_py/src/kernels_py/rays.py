"""Camera rays, and where they enter and leave the cube [-1, 1]^3."""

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
)
from kernels_py.library import NativeOp, differentiable_gradients

Rays = tuple[Tensor, Tensor, Tensor]


def compute_raydirs(
    viewpos: Tensor,
    viewrot: Tensor,
    focal: Tensor,
    princpt: Tensor,
    pixelcoords: Tensor | tuple[int, int],
    volradius: float,
) -> Rays:
    """Return `raypos (N, H, W, 3)`, `raydir (N, H, W, 3)` and `tminmax (N, H, W, 2)`, all differentiable.

    The cameras are `viewpos (N, 3)`, `viewrot (N, 3, 3)` whose rows are their axes, `focal (N, 2)` and
    `princpt (N, 2)`. `pixelcoords` is `(N, H, W, 2)` holding `(x, y)`, or a tuple `(W, H)` for the grid of
    whole numbers. Lengths are in units of `volradius`. A ray that misses the cube has `tmin > tmax`.
    """
    if not volradius > 0:
        raise ArgumentError(f"volradius must be positive, got {volradius}")
    coords = None
    if isinstance(pixelcoords, Tensor):
        if pixelcoords.dim() != 4:
            check_shape(pixelcoords, Dim("N"), Dim("H"), Dim("W"), 2, name="pixelcoords")
        coords, (_, height, width, _) = pixelcoords, pixelcoords.shape
    elif isinstance(pixelcoords, (tuple, list)) and len(pixelcoords) == 2 and all(map(_is_size, pixelcoords)):
        width, height = pixelcoords
    else:
        raise ArgumentError(f"pixelcoords must be a tensor or two sizes (W, H), got {pixelcoords!r}")
    rays: Rays = _compute_raydirs(viewpos, viewrot, focal, princpt, coords, width, height, float(volradius))
    return rays


def _is_size(size: Any) -> bool:
    return hasattr(size, "__index__") and bool(size >= 0)


def _check(viewpos: Tensor, viewrot: Tensor, focal: Tensor, princpt: Tensor, coords: Tensor | None) -> None:
    n = Dim("N")
    check_shape(viewpos, n, 3, name="viewpos")
    check_shape(viewrot, n, 3, 3, name="viewrot")
    check_shape(focal, n, 2, name="focal")
    check_shape(princpt, n, 2, name="princpt")
    if coords is not None:
        check_shape(coords, n, Dim("H"), Dim("W"), 2, name="pixelcoords")
    check_dtype(viewpos, torch.float32, torch.float64, name="viewpos")
    for check in (check_same_dtype, check_same_device):
        check(viewpos=viewpos, viewrot=viewrot, focal=focal, princpt=princpt, pixelcoords=coords)


# ---- The torch backend


def _reference(
    viewpos: Tensor,
    viewrot: Tensor,
    focal: Tensor,
    princpt: Tensor,
    coords: Tensor | None,
    width: int,
    height: int,
    volradius: float,
) -> Rays:
    _check(viewpos, viewrot, focal, princpt, coords)
    if coords is None:
        axes = [torch.arange(size, dtype=viewpos.dtype, device=viewpos.device) for size in (width, height)]
        coords = torch.stack(torch.meshgrid(axes, indexing="xy"), dim=-1)
    q = (coords - princpt[:, None, None]) / focal[:, None, None]
    rows = viewrot[:, None, None].unbind(3)
    v = q[..., :1] * rows[0] + q[..., 1:] * rows[1] + rows[2]
    direction = v / v.norm(dim=-1, keepdim=True)
    origin = (viewpos / volradius)[:, None, None].expand_as(direction)

    low, high = ((side - origin.detach()) / direction.detach() for side in (-1, 1))
    enter, leave = torch.fmin(low, high), torch.fmax(low, high)
    tmin = enter[..., :1].fmax(enter[..., 1:2]).fmax(enter[..., 2:]).fmax(enter.new_zeros(()))
    tmax = leave[..., :1].fmin(leave[..., 1:2]).fmin(leave[..., 2:])

    def differentiable(t: Tensor, slabs: Tensor, smooth: Tensor) -> Tensor:
        # Formed again on the one axis that gave it: the others' infinities would put NaN into the gradient.
        axis = (slabs == t).to(torch.uint8).argmax(-1, keepdim=True)
        side = torch.where(low.gather(-1, axis) == t, -1, 1)
        slope = torch.where(smooth, direction.gather(-1, axis), 1)
        return torch.where(smooth, (side - origin.gather(-1, axis)) / slope, t)

    tmin = differentiable(tmin, enter, tmin.isfinite() & (tmin > 0))
    tmax = differentiable(tmax, leave, tmax.isfinite())
    raypos, raydir = (tensor.clone(memory_format=torch.contiguous_format) for tensor in (origin, direction))
    return raypos, raydir, torch.cat([tmin, tmax], dim=-1)


# ---- The native backend


def _fake(*args: Any) -> Rays:
    _check(*args[:5])
    viewpos, width, height = args[0], args[5], args[6]
    raypos, raydir, tminmax = (
        viewpos.new_empty((viewpos.shape[0], height, width, size)) for size in (3, 3, 2)
    )
    return raypos, raydir, tminmax


def _fake_backward(*args: Any) -> tuple[Tensor, ...]:
    viewpos, width, height, for_coords = args[0], args[5], args[6], args[-1]
    coords = viewpos.new_empty((viewpos.shape[0], height, width, 2 if for_coords else 0))
    return (*(tensor.new_empty(tensor.shape) for tensor in args[:4]), coords)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Rays) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.scalars = inputs[5:]
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        return differentiable_gradients(
            _reference, (*ctx.saved_tensors, *ctx.scalars), ctx.needs_input_grad, grads
        )
    for_coords = ctx.needs_input_grad[4]
    *cameras, coords = _native_backward(*ctx.saved_tensors, *ctx.scalars, *grads, for_coords)
    return (*cameras, coords if for_coords else None, None, None, None)


_native = NativeOp("compute_raydirs", fake=_fake, setup_context=_save, backward=_backward)
_native_backward = NativeOp("compute_raydirs_backward", fake=_fake_backward)
_compute_raydirs = Operator(
    "compute_raydirs", reference=_reference, native=Backend(_native), autocast_float32=True
)
