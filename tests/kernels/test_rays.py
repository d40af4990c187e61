import math

import pytest
import torch

import kernels_py as kp


def scene(n, height, width, device, dtype=torch.double):
    """Cameras inside and outside the cube, with skewed axes, so that rays use every face and some miss."""
    tensors = [
        3 * torch.randn(n, 3),
        torch.linalg.qr(torch.randn(n, 3, 3)).Q + 0.1 * torch.randn(n, 3, 3),
        (1 + torch.rand(n, 2)) * max(height, width, 1) / 2,
        torch.rand(n, 2) * torch.tensor([width, height]),
        torch.rand(n, height, width, 2) * torch.tensor([width, height]),
    ]
    return [tensor.to(device, dtype).requires_grad_() for tensor in tensors]


def example(device, position=(0, 0, -4)):
    values = ([position], torch.eye(3)[None].tolist(), [[4, 4]], [[0, 0]])
    return [torch.tensor(value, dtype=torch.float, device=device, requires_grad=True) for value in values]


def test_example(device, backend):
    cameras = example(device)
    raypos, raydir, tminmax = kp.compute_raydirs(*cameras, (4, 1), 2.0)
    assert raypos.tolist() == [[[[0, 0, -2]] * 4]]
    assert raydir[0, 0, ::3].flatten().tolist() == pytest.approx([0, 0, 1, 0.6, 0, 0.8])
    assert tminmax[0, 0, ::3].flatten().tolist() == pytest.approx([1, 3, 1.25, 5 / 3])
    gradients = torch.autograd.grad(tminmax[0, 0, 3, 0], cameras)
    assert gradients[0].tolist() == [pytest.approx([0, 0, -0.625])]
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_rays_along_a_face_skip_nan(device, backend):
    # x is 0/0 at one face and infinite at the other.
    cameras = example(device, position=(2, 0, -4))
    tminmax = kp.compute_raydirs(*cameras, (1, 1), 2.0)[2]
    assert tminmax.flatten().tolist() == [1, -math.inf]
    gradients = torch.autograd.grad(tminmax, cameras, torch.ones_like(tminmax))
    assert gradients[0].tolist() == [[0, 0, -0.5]]


def test_ties_go_to_the_lowest_axis_and_a_clamped_tmin_has_no_gradient(device, backend):
    cameras = example(device, position=(0, 0, 0))
    tminmax = kp.compute_raydirs(*cameras, torch.full((1, 1, 1, 2), 4.0, device=device), 1.0)[2]
    assert tminmax.flatten().tolist() == pytest.approx([0, 3**0.5])
    assert torch.autograd.grad(tminmax.sum(), cameras[0])[0].tolist() == [pytest.approx([-(3**0.5), 0, 0])]


@pytest.mark.parametrize("grid", [False, True])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (3, 5, 7), (2, 111, 89), (2, 32, 64), (66_000, 1, 1), (0, 4, 4), (2, 0, 3)]
)
def test_matches_torch(device, forced, oracle, shape, grid):
    inputs = scene(*shape, device)
    arguments = [*inputs[:4], (shape[2], shape[1]) if grid else inputs[4], 1.5]
    leaves = inputs[:4] if grid else inputs
    expected = oracle(kp.compute_raydirs, *arguments)
    with forced("native"):
        actual = kp.compute_raydirs(*arguments)
    torch.testing.assert_close(actual, expected)
    grads = [torch.randn_like(output) for output in actual]
    torch.testing.assert_close(
        torch.autograd.grad(actual, leaves, grads),
        torch.autograd.grad(expected, leaves, grads),
        rtol=1e-6,
        atol=1e-7,
    )


@pytest.mark.parametrize("shape", [(3, 67, 131), (2, 32, 64)])
def test_float32_is_accurate(device, backend, oracle, shape):
    single = scene(*shape, device, torch.float)
    double = [tensor.detach().double().requires_grad_() for tensor in single]
    expected, actual = oracle(kp.compute_raydirs, *double, 1.5), kp.compute_raydirs(*single, 1.5)
    steep = (expected[1].abs() > 0.05).all(-1, keepdim=True)  # t is ill-conditioned along a face
    weights = [steep * torch.rand_like(output) for output in expected]
    for ours, exact, weight in zip(actual, expected, weights, strict=True):
        torch.testing.assert_close(ours * weight, exact * weight, rtol=1e-4, atol=1e-5)
    gradients = torch.autograd.grad(actual, single, [weight.float() for weight in weights])
    for ours, exact in zip(gradients, torch.autograd.grad(expected, double, weights), strict=True):
        assert (ours - exact).norm() < 1e-4 * exact.norm()


def test_finite_differences(device, backend):
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(
            lambda *tensors: kp.compute_raydirs(*tensors, 2.0), scene(2, 2, 2, device), fast_mode=True
        )


def test_a_recorded_backward_counts_a_repeated_argument_once(device):
    viewpos, viewrot, focal = scene(2, 2, 2, device)[:3]
    total = kp.compute_raydirs(viewpos, viewrot, focal, focal, (2, 2), 2.0)[1].sum()
    torch.testing.assert_close(
        *(torch.autograd.grad(total, focal, create_graph=flag) for flag in (True, False))
    )


@pytest.mark.parametrize("output", range(3))
def test_one_output_with_an_expanded_gradient_and_strided_inputs(device, backend, oracle, output):
    inputs = scene(3, 5, 4, device)
    views = [tensor.transpose(0, -1).contiguous().transpose(0, -1) for tensor in inputs]
    results = [oracle(kp.compute_raydirs, *inputs, 2.0), kp.compute_raydirs(*views, 2.0)]
    torch.testing.assert_close(
        *(torch.autograd.grad(rays[output].sum(), inputs, materialize_grads=True) for rays in results)
    )


def test_backward_repeats_bit_for_bit(device, deterministic):
    inputs = scene(2, 150, 200, device, torch.float)
    first, second = (torch.autograd.grad(kp.compute_raydirs(*inputs, 2.0)[1].sum(), inputs) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_autocast_computes_in_float32(device, backend):
    inputs = scene(2, 3, 4, device, torch.bfloat16)
    with pytest.raises(kp.ArgumentError, match="viewpos has dtype bfloat16, expected float32 or float64"):
        kp.compute_raydirs(*inputs, 2.0)
    with torch.autocast(device.type):
        rays = kp.compute_raydirs(*inputs, 2.0)
    torch.testing.assert_close(rays, kp.compute_raydirs(*(tensor.float() for tensor in inputs), 2.0))


def test_bad_arguments(device, backend):
    good = [*scene(2, 3, 4, device), 2.0]
    for position, value, message in [
        (1, good[1][:1], r"viewrot has shape \[1, 3, 3\], expected \[N\(2\), 3, 3\]"),
        (2, good[2].float(), "focal must have the same dtype as viewpos"),
        (4, good[4][0], "pixelcoords has shape .* of rank 3"),
        (4, good[4][..., :1], r"pixelcoords has shape \[2, 3, 4, 1\]"),
        (4, (4, -1), "two sizes"),
        (4, (4.0, 3.0), "two sizes"),
        (5, 0.0, "volradius must be positive"),
    ]:
        with pytest.raises(kp.ArgumentError, match=message):
            kp.compute_raydirs(*good[:position], value, *good[position + 1 :])


def test_opcheck(device):
    torch.library.opcheck(torch.ops.kernels_py.compute_raydirs.default, (*scene(2, 3, 4, device), 4, 3, 2.0))


@pytest.mark.parametrize("grid", [False, True])
def test_compiles(device, backend, grid):
    *cameras, coords = scene(2, 3, 4, device)
    torch.compiler.reset()
    compiled = torch.compile(kp.compute_raydirs, fullgraph=True, backend="aot_eager")
    results = [
        function(*cameras, (4, 3) if grid else coords, 2.0) for function in (compiled, kp.compute_raydirs)
    ]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(rays[2].sum(), cameras) for rays in results))


def test_graph_replay(gpu, assert_replays):
    cameras = scene(2, 1, 1, gpu)[:4]
    assert_replays(
        lambda: torch.autograd.grad(kp.compute_raydirs(*cameras, (70, 50), 2.0)[1].sum(), cameras), cameras[1]
    )


def test_more_than_2_to_the_31_values_large(gpu):
    cameras = [tensor.detach() for tensor in example(gpu)]
    corner = torch.tensor([[[[26_999.0, 26_999.0]]]], device=gpu)
    last = [output[:, -1:, -1:] for output in kp.compute_raydirs(*cameras, (27_000, 27_000), 2.0)]
    torch.testing.assert_close(last, kp.compute_raydirs(*cameras, corner, 2.0))
