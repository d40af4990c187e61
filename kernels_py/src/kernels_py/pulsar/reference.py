"""The torch backend: every sphere against every pixel, differentiated by autograd."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from kernels_py.checks import check_values
from kernels_py.pulsar import scene
from kernels_py.pulsar.scene import Settings, root

# Pairs of a pixel and a sphere that are held at a time. Beyond this, backward computes each chunk again.
_CHUNK_PAIRS = 1 << 22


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
    scene.check_tensors(pos, col, rad, opacity, cam, background)
    for valid, message in scene.value_rules(rad, opacity, cam, settings):
        check_values(valid, f"pulsar: {message}")
    transformed = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    if cam.is_cpu and cam.numel() and not transformed:
        scene.warn_if_deep(scene.optics(cam)[..., 0].amin().item(), settings)
    opacity = torch.ones_like(rad) if opacity is None else opacity
    background = col.new_ones(col.shape[-1]) if background is None else background

    rotation = scene.rotation(cam)
    eye = (rotation * cam[..., None, :3]).sum(-1) if settings.rotate_first else cam[..., :3]
    axes = rotation * cam.new_tensor([1, -1, -1 if settings.right_handed else 1])

    def to_camera(points: Tensor) -> Tensor:
        return ((points - eye[..., None, :])[..., None] * axes[..., None, :, :]).sum(-2)

    centre = to_camera(pos.detach()).detach()
    near = (centre[..., 2] if settings.orthographic else _norm(centre)) - rad.detach()
    visible = (scene.min_depth(cam, settings) <= near) & (near <= settings.max_depth)
    visible &= centre[..., 2] >= 1e-6 * _norm(centre)
    # A sphere that is not visible gets harmless values, so that not even a NaN in it reaches a gradient.
    centre = torch.where(visible[..., None], to_camera(torch.where(visible[..., None], pos, 0)), 1)
    near, rad = torch.where(visible, near, -1), torch.where(visible, rad, 1)
    col = torch.where(visible[..., None], col, 0)

    pixels = torch.arange(settings.height * settings.width, device=pos.device)
    chunks = torch.split(pixels, max(1, _CHUNK_PAIRS // max(1, rad.numel())))
    arguments = (centre, col, rad, opacity, near, visible, cam, background, settings)
    if len(chunks) > 1 and torch.is_grad_enabled() and not transformed:
        parts = [checkpoint(_shade, chunk, *arguments, use_reentrant=False) for chunk in chunks]
    else:
        parts = [_shade(chunk, *arguments) for chunk in chunks]
    image, info = (
        torch.unflatten(torch.cat(part, -2), -2, (settings.height, settings.width))
        for part in zip(*parts, strict=True)
    )
    return image, info


def _norm(vectors: Tensor) -> Tensor:
    return root(vectors.square().sum(-1))


def _intersect(
    pixels: Tensor, centre: Tensor, rad: Tensor, cam: Tensor, settings: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    """Whether each sphere hits each pixel, how closely, and at what depth: `(..., pixels, spheres)`."""
    optics = scene.optics(cam)[..., None, None, :]
    focal, side = optics[..., 0], optics[..., 1] / settings.width
    grid = torch.stack([pixels % settings.width, pixels // settings.width], -1)[:, None]
    grid = grid + 0.5 - cam.new_tensor([settings.width, settings.height]) / 2
    if optics.shape[-1] == 4:
        grid = grid + optics[..., 2:].detach().trunc()
    sensor = grid * side[..., None]
    centre, rad = centre[..., None, :, :], rad[..., None, :]

    if settings.orthographic:
        offset = miss = _norm(centre[..., :2] - (sensor - side[..., None] / 2))
        along = centre[..., 2]
        central = ((centre[..., :2] - sensor).abs() / side[..., None] < 0.5 + 1e-6).all(-1)
        tiny = rad < side
    else:
        ray = torch.cat([sensor, focal[..., None].expand_as(sensor[..., :1])], -1)
        ray, distance = ray / _norm(ray)[..., None], _norm(centre)
        offset = _norm(centre - distance[..., None] * ray)
        along = (centre * ray).sum(-1)
        miss = _norm(centre - along[..., None] * ray)
        central = offset < 0.75 * side * distance / focal
        tiny = rad * focal < distance * side
    closeness = torch.where(central & tiny, 1, (1 - offset / rad).relu())
    return (offset <= rad) | central, closeness, along - root(rad.square() - miss.square())


def _shade(
    pixels: Tensor,
    centre: Tensor,
    col: Tensor,
    rad: Tensor,
    opacity: Tensor,
    near: Tensor,
    visible: Tensor,
    cam: Tensor,
    background: Tensor,
    settings: Settings,
) -> tuple[Tensor, Tensor]:
    hit, closeness, depth = _intersect(pixels, centre, rad, cam, settings)
    hit, opacity, near = hit & visible[..., None, :], opacity[..., None, :], near[..., None, :]
    slope = 1 / (settings.gamma * (settings.max_depth - scene.min_depth(cam, settings)))
    exponent, cover = opacity * (settings.max_depth - depth) * slope, opacity * closeness
    floor = settings.background_depth / settings.gamma

    # Both limits are tested before every hit, nearest first. Once one fails, it fails for all later hits.
    order = near.argsort(dim=-1, stable=True).expand_as(hit)
    logs = torch.where(hit, exponent + cover.log(), -torch.inf).detach().gather(-1, order)
    log_total = torch.nn.functional.pad(logs, (1, 0), value=floor).logcumsumexp(-1)[..., :-1]
    best = ((settings.max_depth - near) * slope).expand_as(hit).gather(-1, order)
    ratio = settings.allowed_difference / (1 - settings.allowed_difference)
    allowed = (hit.gather(-1, order).cumsum(-1) <= settings.max_hits) & ((best - log_total).exp() >= ratio)
    hit = hit & allowed.gather(-1, order.argsort(-1))

    # A hit of no opacity has no weight, but its opacity still has a gradient.
    shift = _largest(exponent.detach(), hit & (cover > 0), floor)
    weight = cover * torch.where(hit & (closeness > 0), exponent - shift, -torch.inf).exp()
    background_weight = (floor - shift).exp()
    total = background_weight + weight.sum(-1, keepdim=True)
    # Not a matrix product, which a GPU may do in reduced precision.
    mixture = [(weight * channel[..., None, :]).sum(-1) for channel in col.unbind(-1)]
    image = (background_weight * background + torch.stack(mixture, -1)) / total
    if settings.count_hits:
        image = hit.sum(-1, keepdim=True).to(image.dtype)
    if not settings.tracked:
        return image, hit[..., :0].int()

    peak = _largest(exponent, hit, floor)
    summary = torch.cat([peak, total * (shift - peak).exp(), _largest(near, hit, -1)], -1).detach().float()
    depths = torch.nn.functional.pad(
        torch.where(hit, depth, torch.inf), (0, settings.tracked), value=torch.inf
    )
    depths, ids = (
        part[..., : settings.tracked] for part in depths.detach().float().sort(dim=-1, stable=True)
    )
    ids, depths = torch.where(depths.isinf(), -1, ids.int()), torch.where(depths.isinf(), -1, depths)
    nearest = torch.stack([ids, depths.view(torch.int32)], -1).flatten(-2)
    return image, torch.cat([summary.view(torch.int32), nearest], -1)


def _largest(values: Tensor, mask: Tensor, least: float) -> Tensor:
    return torch.nn.functional.pad(torch.where(mask, values, least), (0, 1), value=least).amax(
        -1, keepdim=True
    )
