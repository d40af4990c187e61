"""Random scenes for the sphere renderer's tests."""

import math

import torch

INPUTS = ("vert_pos", "vert_col", "vert_rad", "opacity", "cam_params", "bg_col")


def camera(size, focal, sensor_width):
    rotation = (
        0.1 * torch.randn(3) if size <= 10 else torch.tensor([2.0, 0, 0, 0.5, 1, 0]) + 0.1 * torch.randn(6)
    )
    offsets = [2.7, -1.4] if size in (10, 13) else []
    return torch.cat([0.3 * torch.randn(3), rotation, torch.tensor([focal, sensor_width, *offsets])])


def make_scene(
    device,
    spheres=40,
    channels=3,
    batch=(),
    size=8,
    ortho=False,
    right=False,
    radius=1.2,
    dtype=torch.float64,
):
    """Spheres from far below a pixel to `radius`, some of them off the image or out of the depth range."""
    pos = (torch.rand(*batch, spheres, 3) - 0.5) * torch.tensor([9, 7, 8]) + torch.tensor(
        [0, 0, -8 if right else 8]
    )
    cameras = [camera(size, 0 if ortho else 1 + 0.2 * i, 8 if ortho else 1) for i in range(math.prod(batch))]
    tensors = {
        "vert_pos": pos,
        "vert_col": torch.rand(*batch, spheres, channels),
        "vert_rad": 0.01 + radius * torch.rand(*batch, spheres) ** 2,
        "opacity": 0.05 + 0.9 * torch.rand(*batch, spheres),
        "cam_params": torch.stack(cameras).view(*batch, size),
        "bg_col": torch.rand(channels),
    }
    scene = {name: tensor.to(device, dtype).requires_grad_() for name, tensor in tensors.items()}
    return scene | {"gamma": 0.2, "min_depth": 4.0, "max_depth": 11.5, "percent_allowed_difference": 0.0}


def converted(scene, *to):
    return scene | {name: scene[name].detach().to(*to).requires_grad_() for name in INPUTS if name in scene}


def incoming_gradient(image):
    return torch.randn(image.shape, generator=torch.Generator().manual_seed(1)).to(image)


def image_and_gradients(renderer, scene):
    image = renderer(**scene)
    names = [name for name in INPUTS if name in scene]
    gradients = torch.autograd.grad(image, [scene[name] for name in names], incoming_gradient(image))
    return {"image": image.detach(), **dict(zip(names, gradients, strict=True))}
