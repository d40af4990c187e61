"""The sphere renderer against PyTorch3D's Pulsar, at the default `percent_allowed_difference`.

PyTorch3D differentiates only a pixel's five nearest hits and rescales the result, so its gradients are
timed but cannot be checked. Most of its GPU memory bypasses torch's allocator, and is missing from its peak.
"""

from functools import partial

import torch

import kernels_py
from kbuild.bench import benchmark, optional

pulsar3d = optional("pytorch3d.renderer.points.pulsar")


def scene(side, spheres, radii, channels=3, batch=1):
    return {"side": side, "spheres": spheres, "radii": radii, "channels": channels, "batch": batch}


def similar_images(actual, expected, mean_error):
    # Rounding decides whether a pixel on a sphere's rim is hit, so a few pixels may differ by much.
    return actual.shape == expected.shape and (actual - expected).abs().mean() < mean_error


def similar_gradients(actual, expected):
    if isinstance(actual, dict):
        return all(gradient.isfinite().all() for gradient in actual["not derivatives"])
    return all((a - e).abs().sum() < 0.02 * e.abs().sum() for a, e in zip(actual, expected, strict=True))


@benchmark(
    [scene(64, 100, "0.3-0.9")],
    cpu=[scene(128, 1000, "0.05-0.5"), scene(128, 10_000, "0.04-0.28")],
    cuda=[
        scene(1024, 10_000, "0.005-0.205"),
        scene(1024, 1_000_000, "0.005-0.035"),
        scene(1000, 1_000_000, "0.00001-1"),
        scene(512, 100_000, "0.047-0.094", batch=4),  # 2 to 4 pixels
        scene(512, 100_000, "0.047-0.094", channels=16, batch=4),
        scene(1024, 10, "1-3"),
    ],
)
def pulsar(case, side, spheres, radii, channels, batch):
    least, most = map(float, radii.split("-"))
    leading = (batch,) if batch > 1 else ()
    with torch.device(case.device):
        pos = 10 * torch.rand(*leading, spheres, 3) + torch.tensor([-5, -5, 25])
        col = torch.rand(*leading, spheres, channels)
        rad = least + (most - least) * torch.rand(*leading, spheres)
        cam = torch.tensor([0, 0, 0, 0, 0, 0, 5, 2.0]).repeat(*leading, 1)

    def with_renderer(renderer_class):
        renderer = renderer_class(side, side, spheres, n_channels=channels).to(case.device)
        return lambda: renderer(pos, col, rad, cam, 0.1, 45.0)

    def in_float64():
        renderer = kernels_py.pulsar.Renderer(side, side, spheres, n_channels=channels)
        return renderer(pos.double(), col.double(), rad.double(), cam.double(), 0.1, 45.0).float()

    # The dense torch backend can only hold the smallest scene; the tests tie the float64 kernels to it.
    case.reference(
        in_float64, context=partial(kernels_py.accelerators, ["torch" if side <= 64 else "native"])
    )
    native = partial(kernels_py.accelerators, ["native"])
    case.ours("native", setup=lambda: with_renderer(kernels_py.pulsar.Renderer), context=native)
    # Its exponential is up to 4% off, and it stops early at other places.
    case.peer(
        "pytorch3d",
        setup=lambda: with_renderer(pulsar3d.Renderer),
        compare=partial(similar_images, mean_error=0.03),
        gradients=lambda gradients: {"not derivatives": gradients},
    )
    case.check(partial(similar_images, mean_error=1e-4))
    case.size = batch * spheres
    case.backward(pos, col, rad, together=True, compare=similar_gradients)
