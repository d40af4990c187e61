import math
from typing import NamedTuple

import pytest
import torch

import kernels_py as kp


class Fragments(NamedTuple):
    pix_to_face: torch.Tensor
    dists: torch.Tensor


def blend(colors, faces, dists, sigma=0.5):
    return kp.sigmoid_alpha_blend(colors, Fragments(faces, dists), kp.BlendParams(sigma))


def scene(shape, device, dtype=torch.double):
    colors, dists = torch.rand(*shape, 3), torch.randn(shape) + math.log(shape[3]) / 2
    colors, dists = (tensor.to(device, dtype).requires_grad_() for tensor in (colors, dists))
    return colors, torch.randint(-3, 9, shape, device=device), dists


def results(colors, faces, dists, sigma=0.5, function=blend):
    rgba = function(colors, faces, dists, sigma)
    return rgba, *torch.autograd.grad(rgba, (colors, dists), rgba.detach() + 1)


def alpha_and_gradient(device, faces, dists, sigma):
    faces, dists = (torch.tensor(values, device=device).view(1, 1, 1, -1) for values in (faces, dists))
    alpha = blend(torch.ones(*faces.shape, 3, device=device), faces, dists.requires_grad_(), sigma)[..., 3]
    return alpha.item(), torch.autograd.grad(alpha, dists)[0].flatten().tolist()


def test_example(device, backend):
    alpha, gradient = alpha_and_gradient(device, [4, -1, 2**31], [0, math.nan, -1e-4 * math.log(3)], 1e-4)
    assert [alpha, *gradient] == pytest.approx([0.875, -625, 0, -937.5])
    assert kp.BlendParams() == (1e-4, 1e-4, (1.0, 1.0, 1.0))


def test_gradient_survives_near_full_coverage(device, backend):
    alpha, gradient = alpha_and_gradient(device, [0, 1], [-20.0, -20.0], 1.0)
    assert alpha == 1
    assert gradient == pytest.approx([-math.exp(-40)] * 2, rel=1e-4, abs=0)


@pytest.mark.parametrize(
    ("dist", "alpha"), [(-1e9, 1), (-math.inf, 1), (-0.0089, 1), (1e9, 0), (math.inf, 0)]
)
def test_far_faces(device, backend, dist, alpha):
    assert alpha_and_gradient(device, [0], [dist], 1e-4) == (alpha, [pytest.approx(0, abs=1e-30)])


def test_an_empty_pixel_keeps_the_colour_of_slot_zero(device, backend):
    colors, faces, dists = scene((1, 2, 2, 3), device)
    rgba, grad_colors, grad_dists = results(colors, torch.full_like(faces, -1), dists)
    assert torch.equal(rgba[..., :3], colors[..., 0, :])
    assert torch.equal(grad_colors[..., 0, :], rgba[..., :3] + 1)
    assert not (rgba[..., 3].any() or grad_dists.any() or grad_colors[..., 1:, :].any())


@pytest.mark.parametrize("dtype", [torch.float, torch.double])
@pytest.mark.parametrize(
    "shape",
    [(2, 9, 13, k) for k in (1, 2, 3, 7, 33, 50, 151, 257, 1100)]
    + [(66_000, 1, 1, 2), (0, 2, 2, 2), (2, 0, 2, 2)],
)
def test_matches_torch(device, forced, oracle, shape, dtype):
    colors, faces, dists = scene(shape, device, dtype)
    faces[:, ::2, :, shape[3] // 4 :] = -1
    expected = [tensor.to(dtype) for tensor in oracle(results, colors.double(), faces, dists.double())]
    with forced("native"):
        torch.testing.assert_close(results(colors, faces, dists), expected)


def test_finite_differences(device, backend):
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(blend, scene((1, 2, 2, 3), device), fast_mode=True)


def test_views(device, backend):
    inputs = scene((2, 3, 4, 5), device)
    for a, b in [(0, 3), (1, 2), (2, -1)]:
        views = [tensor.transpose(a, b).contiguous().transpose(a, b) for tensor in inputs]
        torch.testing.assert_close(results(*views), results(*inputs))


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.double])
def test_the_output_has_the_dtype_of_the_colours(device, backend, dtype):
    colors, faces, dists = scene((2, 3, 4, 5), device, dtype)
    single = blend(colors.float(), faces, dists.float())
    for rgba in (blend(colors, faces, dists), blend(colors, faces, dists.float())):
        torch.testing.assert_close(rgba, single.to(dtype), rtol=1e-5, atol=1e-6)
    with torch.autocast(device.type):
        assert blend(colors, faces, dists).dtype == torch.promote_types(dtype, torch.float)


def test_bad_arguments(device, backend):
    colors, faces, dists = scene((1, 2, 3, 4), device, torch.float)
    for inputs, message in [
        ((colors, faces, dists, 0.0), "sigma must be positive"),
        ((colors, faces, dists, math.nan), "sigma must be positive"),
        ((colors[..., :2], faces, dists), r"colors has shape \[1, 2, 3, 4, 2\]"),
        ((colors, faces[:, :1], dists), r"dists has shape \[1, 2, 3, 4\]"),
        ((colors, faces.int(), dists), "pix_to_face has dtype int32"),
        ((colors[:, :, :, :0], faces[..., :0], dists[..., :0]), "K must be at least 1"),
    ]:
        with pytest.raises(kp.ArgumentError, match=message):
            blend(*inputs)


def test_opcheck_and_compile(device):
    colors, faces, dists = scene((2, 3, 4, 5), device, torch.float)
    rgb = colors[..., 0, :].detach().requires_grad_()
    torch.library.opcheck(torch.ops.kernels_py.sigmoid_alpha_blend.default, (rgb, faces, dists, 0.5))
    compiled = torch.compile(blend, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        results(colors, faces, dists, function=compiled), results(colors, faces, dists)
    )


def test_graph_replay(gpu, assert_replays):
    inputs = scene((2, 20, 20, 5), gpu)
    assert_replays(lambda: results(*inputs), inputs[2])
