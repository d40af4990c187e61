"""Soft silhouettes from rasterised meshes, with PyTorch3D's signature."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from kernels_py.backends import Backend, Operator
from kernels_py.checks import FLOATS, ArgumentError, Dim, check_dtype, check_same_device, check_shape
from kernels_py.library import NativeOp, differentiable_gradients


class BlendParams(NamedTuple):
    """`sigma` is the width of a silhouette's edge. The other two are here for PyTorch3D's shaders."""

    sigma: float = 1e-4
    gamma: float = 1e-4
    background_color: Tensor | Sequence[float] = (1.0, 1.0, 1.0)


class Fragments(Protocol):
    """A rasteriser's output, `(N, H, W, K)`: face indices, negative if empty, and signed distances."""

    @property
    def pix_to_face(self) -> Tensor: ...

    @property
    def dists(self) -> Tensor: ...


def sigmoid_alpha_blend(colors: Tensor, fragments: Fragments, blend_params: BlendParams) -> Tensor:
    """Return `(N, H, W, 4)`: slot 0 of `colors (N, H, W, K, 3)`, and the chance that a face covers the pixel.

    Each valid slot covers it with probability `sigmoid(-dist / sigma)`.
    """
    sigma = float(blend_params.sigma)
    if not sigma > 0:
        raise ArgumentError(f"sigma must be positive, got {sigma}")
    rgba: Tensor = _blend(colors, fragments.pix_to_face, fragments.dists, sigma)
    return rgba


def _check(colors: Tensor, pix_to_face: Tensor, dists: Tensor) -> None:
    slots = Dim("N"), Dim("H"), Dim("W"), Dim("K")
    check_shape(pix_to_face, *slots, name="pix_to_face")
    check_shape(dists, *slots, name="dists")
    check_shape(colors, *slots, 3, name="colors")
    if dists.shape[3] == 0:
        raise ArgumentError("K must be at least 1, because the colour is that of slot 0")
    check_dtype(pix_to_face, torch.int64, name="pix_to_face")
    check_dtype(dists, *FLOATS, name="dists")
    check_dtype(colors, *FLOATS, name="colors")
    check_same_device(colors=colors, pix_to_face=pix_to_face, dists=dists)


def _on_slot_zero(
    run: Callable[..., Tensor], colors: Tensor, pix_to_face: Tensor, dists: Tensor, sigma: float
) -> Tensor:
    """Gives a backend slot 0 of the colours, and both inputs as float32, or as float64 if either one is."""
    shape = colors.shape
    if (
        colors.dtype == dists.dtype == torch.float32
        and shape == (*dists.shape, 3)
        and len(shape) == 5
        and shape[3]
    ):
        return run(colors.select(3, 0), pix_to_face, dists, sigma)  # The backend checks the rest.
    _check(colors, pix_to_face, dists)
    dtype = torch.float64 if torch.float64 in (colors.dtype, dists.dtype) else torch.float32
    return run(colors.select(3, 0).to(dtype), pix_to_face, dists.to(dtype), sigma).to(colors.dtype)


def _reference(rgb: Tensor, pix_to_face: Tensor, dists: Tensor, sigma: float) -> Tensor:
    _check(rgb.unsqueeze(3).expand(*dists.shape, 3), pix_to_face, dists)
    # In logarithms, so that the gradient keeps its precision at both ends of the sigmoid.
    logits = torch.where(pix_to_face >= 0, dists / sigma, torch.inf)
    through = torch.nn.functional.logsigmoid(logits).sum(3, keepdim=True).exp()
    return torch.cat([rgb, 1 - through], dim=3)


def _fake(rgb: Tensor, pix_to_face: Tensor, dists: Tensor, sigma: float) -> Tensor:
    _check(rgb.unsqueeze(3).expand(*dists.shape, 3), pix_to_face, dists)
    return rgb.new_empty((*rgb.shape[:3], 4))


def _fake_backward(grad: Tensor, pix_to_face: Tensor, dists: Tensor, sigma: float) -> Tensor:
    return dists.new_empty(dists.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.sigma = inputs[3]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None, None]:
    rgb, dists = grad.narrow(3, 0, 3), None
    if ctx.needs_input_grad[2] and torch.is_grad_enabled():
        args = (rgb, *ctx.saved_tensors, ctx.sigma)  # Any colours will do: alpha does not depend on them.
        dists = differentiable_gradients(_reference, args, (False, False, True, False), [grad])[2]
    elif ctx.needs_input_grad[2]:
        dists = _native_backward(grad, *ctx.saved_tensors, ctx.sigma)
    return rgb, None, dists, None


_native = NativeOp("sigmoid_alpha_blend", fake=_fake, setup_context=_save, backward=_backward)
_native_backward = NativeOp("sigmoid_alpha_blend_backward", fake=_fake_backward)
_blend = Operator(
    "sigmoid_alpha_blend",
    reference=partial(_on_slot_zero, _reference),
    native=Backend(partial(_on_slot_zero, _native)),
    autocast_float32=True,
)
