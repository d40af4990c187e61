"""The native backend."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernels_py.checks import ArgumentError
from kernels_py.library import NativeOp
from kernels_py.pulsar import scene
from kernels_py.pulsar.scene import Settings

# The length of a View in csrc/pulsar/pulsar.h, and the place of its background_exponent.
_VIEW_SIZE = 24
_BACKGROUND_EXPONENT = 20


def render(
    pos: Tensor,
    col: Tensor,
    rad: Tensor,
    opacity: Tensor | None,
    cam: Tensor,
    background: Tensor | None,
    settings: Settings,
) -> tuple[Tensor, Tensor]:
    """The image, and the forward info as int32 bits."""
    if torch.compiler.is_compiling():
        image, info, *_ = _render(pos, col, rad, opacity, cam, background, *settings)
        return image, info
    try:
        image, info, shortest_focal, *_ = _render(pos, col, rad, opacity, cam, background, *settings)
    except ArgumentError:
        # The kernels only report that some value is out of range; the slow checks say which.
        scene.check_tensors(pos, col, rad, opacity, cam, background)
        for holds, message in scene.value_rules(rad, opacity, cam, settings):
            if not holds.all():
                raise ArgumentError(f"pulsar: {message}") from None
        raise
    scene.warn_if_deep(shortest_focal.item(), settings)
    return image, info


def _render_fake(
    pos: Tensor,
    col: Tensor,
    rad: Tensor,
    opacity: Tensor | None,
    cam: Tensor,
    background: Tensor | None,
    *rest: Any,
) -> tuple[Tensor, ...]:
    scene.check_tensors(pos, col, rad, opacity, cam, background)
    settings = Settings(*rest)
    pixels = (*cam.shape[:-1], settings.height, settings.width)
    return (
        pos.new_empty((*pixels, 1 if settings.count_hits else col.shape[-1])),
        pos.new_empty((*pixels, 3 + 2 * settings.tracked if settings.tracked else 0), dtype=torch.int32),
        torch.empty((), dtype=torch.float64, device="cpu"),
        pos.new_empty((*cam.shape[:-1], _VIEW_SIZE)),
        pos.new_empty((*pixels, 2)),
        pos.new_empty(pixels, dtype=torch.int32),
        pos.new_empty(rad.shape, dtype=torch.int32),
    )


def _backward_fake(
    grad: Tensor, pos: Tensor, col: Tensor, rad: Tensor, opacity: Tensor | None, cam: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    nothing, with_camera = (*cam.shape[:-1], 0), rest[-1]
    shapes = (
        pos.shape,
        col.shape,
        rad.shape,
        nothing if opacity is None else rad.shape,
        cam.shape if with_camera else nothing,
    )
    return tuple(pos.new_empty(shape) for shape in shapes)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    image, _, shortest_focal, views, sums, stops, ranks = output
    ctx.mark_non_differentiable(shortest_focal, views, sums)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:5], views, image, sums, stops, ranks)


@once_differentiable
def _gradients(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad
    grads: list[Tensor | None] = [None] * len(wanted)
    if grad is None:
        return tuple(grads)
    saved = ctx.saved_tensors
    if any(wanted[:5]):
        grads[:5] = _backward(grad, *saved, grad.shape[-2], grad.shape[-3], wanted[4])
    if wanted[5]:
        views, sums = saved[5], saved[7]
        share = (views[..., None, None, _BACKGROUND_EXPONENT] - sums[..., 0]).exp2() * sums[..., 1]
        grads[5] = (grad * share[..., None]).flatten(0, -2).sum(0)
    return tuple(gradient if needed else None for gradient, needed in zip(grads, wanted, strict=True))


_render = NativeOp("pulsar_render", fake=_render_fake, setup_context=_save, backward=_gradients)
_backward = NativeOp("pulsar_backward", fake=_backward_fake)
