"""The native backend: prepare, sort by depth, render."""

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

_OUT_OF_RANGE = "pulsar: a radius, an opacity, a camera or a depth limit is out of range"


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
    with torch.no_grad():
        views, keys, status = _prepare(pos, rad, opacity, cam, *settings[:10])
    # Queued before the wait below, so that a GPU has work while the host launches the rest.
    order = keys.sort(stable=True).indices
    del keys
    if torch.compiler.is_compiling() or (pos.is_cuda and torch.cuda.is_current_stream_capturing()):
        torch._assert_async(status[0], _OUT_OF_RANGE)
    else:
        valid, shortest_focal = status.tolist()
        if not valid:
            broken = (
                text for holds, text in scene.value_rules(rad, opacity, cam, settings) if not holds.all()
            )
            raise ArgumentError(next((f"pulsar: {text}" for text in broken), _OUT_OF_RANGE))
        scene.warn_if_deep(shortest_focal, settings)
    image, info, *_ = _render(
        pos, col, rad, opacity, cam, background, views, order, *settings[:2], *settings[10:]
    )
    return image, info


def _prepare_fake(
    pos: Tensor, rad: Tensor, opacity: Tensor | None, cam: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    scene.check_tensors(pos, None, rad, opacity, cam, None)
    keys = rad.new_empty(rad.shape, dtype=torch.int32 if pos.dtype == torch.float32 else torch.int64)
    return cam.new_empty((*cam.shape[:-1], _VIEW_SIZE)), keys, cam.new_empty(2)


def _render_fake(
    pos: Tensor,
    col: Tensor,
    rad: Tensor,
    opacity: Tensor | None,
    cam: Tensor,
    background: Tensor | None,
    views: Tensor,
    order: Tensor,
    width: int,
    height: int,
    max_hits: int,
    tracked: int,
    count_hits: bool,
) -> tuple[Tensor, ...]:
    scene.check_tensors(pos, col, rad, opacity, cam, background)
    pixels = (*cam.shape[:-1], height, width)
    return (
        pos.new_empty((*pixels, 1 if count_hits else col.shape[-1])),
        pos.new_empty((*pixels, 3 + 2 * tracked if tracked else 0), dtype=torch.int32),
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
    image, _, sums, stops, ranks = output
    ctx.mark_non_differentiable(sums)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:5], inputs[6], image, sums, stops, ranks)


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


_prepare = NativeOp("pulsar_prepare", fake=_prepare_fake)
_render = NativeOp("pulsar_render", fake=_render_fake, setup_context=_save, backward=_gradients)
_backward = NativeOp("pulsar_backward", fake=_backward_fake)
