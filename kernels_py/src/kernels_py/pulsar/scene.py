"""What both backends are given, and the checks that they share."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kernels_py.checks import ArgumentError, Dim, check_dtype, check_same_device, check_shape


class Settings(NamedTuple):
    """The arguments of a rendering that are not tensors, in the order of the native operator's."""

    width: int
    height: int
    orthographic: bool
    right_handed: bool
    rotate_first: bool
    gamma: float
    min_depth: float
    max_depth: float
    background_depth: float
    allowed_difference: float
    max_hits: int
    tracked: int  # 0 for no forward info
    count_hits: bool


def check_tensors(
    pos: Tensor,
    col: Tensor,
    rad: Tensor,
    opacity: Tensor | None,
    cam: Tensor,
    background: Tensor | None,
) -> None:
    """Check shapes, dtypes and devices, as the native binding does."""
    check_dtype(pos, torch.float32, torch.float64, name="vert_pos")
    batch = (Dim("B"),) if pos.dim() > 2 else ()
    spheres, channels = Dim("P"), Dim("C")
    for name, tensor, dims in (
        ("vert_pos", pos, (*batch, spheres, 3)),
        ("vert_col", col, (*batch, spheres, channels)),
        ("vert_rad", rad, (*batch, spheres)),
        ("opacity", opacity, (*batch, spheres)),
        ("cam_params", cam, (*batch, Dim("K"))),
        ("bg_col", background, (channels,)),
    ):
        if tensor is not None:
            check_shape(tensor, *dims, name=name)
            check_dtype(tensor, pos.dtype, name=name)
            check_same_device(**{"vert_pos": pos, name: tensor})
    if cam.shape[-1] not in (8, 10, 11, 13):
        raise ArgumentError(f"cam_params must hold 8, 10, 11 or 13 numbers, not {cam.shape[-1]}")


def optics(cam: Tensor) -> Tensor:
    """The focal length and sensor width of each camera, and then its offsets if it has them."""
    return cam[..., 6:] if cam.shape[-1] <= 10 else cam[..., 9:]


def rotation(cam: Tensor) -> Tensor:
    """The matrices `(..., 3, 3)` whose columns are the cameras' axes."""
    if cam.shape[-1] > 10:
        first, second = cam[..., 3:6], cam[..., 6:9]
        first = first / first.norm(dim=-1, keepdim=True)
        second = second - (first * second).sum(-1, keepdim=True) * first
        second = second / second.norm(dim=-1, keepdim=True)
        return torch.stack([first, second, torch.linalg.cross(first, second)], -2)
    x, y, z = cam[..., 3:6].unbind(-1)
    zero = torch.zeros_like(x)
    cross = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).view(*x.shape, 3, 3)
    angle = root(x * x + y * y + z * z)[..., None, None] / torch.pi
    twice = (cross[..., None] * cross[..., None, :, :]).sum(-2)
    identity = torch.eye(3, dtype=cam.dtype, device=cam.device)
    matrix: Tensor = identity + angle.sinc() * cross + (angle / 2).sinc().square() / 2 * twice
    return matrix


def root(value: Tensor) -> Tensor:
    """A square root that is 0, with derivative 0, at and below zero."""
    return torch.where(value <= 0, 0, torch.where(value <= 0, 1, value).sqrt())


def longest_focal(cam: Tensor) -> Tensor:
    """The largest focal length of a batch, without a gradient."""
    focal = optics(cam.detach())[..., 0].flatten()
    return torch.cat([focal, focal.new_zeros(1)]).amax()


def min_depth(cam: Tensor, settings: Settings) -> Tensor | float:
    """The near limit, with its default filled in."""
    return settings.min_depth or longest_focal(cam) + 2e-6


def value_rules(
    rad: Tensor, opacity: Tensor | None, cam: Tensor, settings: Settings
) -> Iterator[tuple[Tensor, str]]:
    """Conditions that must hold everywhere, each with its message."""
    yield rad > 1e-6, "every radius in vert_rad must be above 1e-6"
    if opacity is not None:
        yield (opacity >= 0) & (opacity <= 1), "every opacity must be from 0 to 1"
    yield cam.isfinite(), "cam_params must be finite"
    yield rotation(cam.detach()).isfinite(), "the two vectors of a 6D rotation must not be zero or parallel"
    focal, sensor_width = optics(cam)[..., :2].unbind(-1)
    yield sensor_width > 0, "the sensor width must be positive"
    if settings.orthographic:
        yield focal == 0, "the focal length must be 0 with orthogonal_projection"
    else:
        yield focal > 1e-6, "the focal length must be above 1e-6, unless orthogonal_projection is set"
    if settings.min_depth:
        yield focal < settings.min_depth, "min_depth must exceed the focal length, or be 0 to follow it"
    else:
        yield focal + 3e-6 < settings.max_depth, "max_depth must exceed the focal length"


def warn_if_deep(shortest_focal: float, settings: Settings) -> None:
    """Warn of a far limit that leaves too little of the depth range to the scene."""
    if not settings.orthographic and settings.max_depth > 10_000 * shortest_focal:
        warnings.warn(
            "max_depth is over 10000 focal lengths, so near and far spheres will blend; "
            "set it just behind the scene",
            stacklevel=2,
        )
