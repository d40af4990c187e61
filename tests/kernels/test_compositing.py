import pytest
import torch

import kernels_py as kp

each_compositor = pytest.mark.parametrize("name", ["alpha_composite", "norm_weighted_sum", "weighted_sum"])


def scene(n, k, height, width, channels, points, device, dtype=torch.double):
    indices = torch.randint(-(points // 3) - 1, points, (n, k, height, width))
    floats = torch.rand(indices.shape), torch.randn(channels, points)
    return indices.to(device), *(tensor.to(device, dtype).requires_grad_() for tensor in floats)


def one_pixel(device, alphas):
    return (
        torch.tensor([0, -1, 2], device=device).view(1, 3, 1, 1),
        torch.tensor(alphas, device=device).view(1, 3, 1, 1).requires_grad_(),
        torch.tensor([[10.0, 20.0, 30.0]], device=device, requires_grad=True),
    )


def results(function, indices, alphas, features):
    image = function(indices, alphas, features)
    grad = torch.linspace(-1, 2, image.numel(), device=image.device).view(image.shape).to(image.dtype)
    return image, *torch.autograd.grad(
        image, [tensor for tensor in (alphas, features) if tensor.requires_grad], grad
    )


def test_example(device, backend):
    inputs = one_pixel(device, [0.5, 0.9, 0.25])
    images = [
        function(*inputs).item() for function in (kp.alpha_composite, kp.weighted_sum, kp.norm_weighted_sum)
    ]
    assert images == pytest.approx([8.75, 12.5, 50 / 3])


def test_an_opaque_point_keeps_the_gradient_of_those_behind(device, backend):
    inputs = one_pixel(device, [1.0, 0.9, 0.25])
    image = kp.alpha_composite(*inputs)
    gradients = torch.autograd.grad(image, inputs[1:])
    assert [tensor.flatten().tolist() for tensor in (image, *gradients)] == [[10], [2.5, 0, 0], [1, 0, 0]]


def test_the_floor_is_a_constant(device, backend):
    inputs = one_pixel(device, [1e-5, 0.9, 2e-5])
    image = kp.norm_weighted_sum(*inputs)
    assert image.item() == pytest.approx(7)
    assert torch.autograd.grad(image, inputs[1])[0].flatten().tolist() == pytest.approx([1e5, 0, 3e5])


@each_compositor
def test_empty_slots_never_reach_a_result(device, backend, name):
    indices, alphas, features = scene(2, 5, 3, 4, 3, 6, device)
    indices[indices == 0] = -7
    indices[0, :, 0, 0] = -1
    poisoned = (
        alphas.masked_fill(indices < 0, torch.nan),
        features.index_fill(1, indices.new_zeros(1), torch.nan),
    )
    image, grad_alphas, grad_features = results(getattr(kp, name), indices, *poisoned)
    torch.testing.assert_close(
        (image, grad_alphas, grad_features), results(getattr(kp, name), indices, alphas, features)
    )
    assert not image[0, :, 0, 0].any() and not grad_alphas[indices < 0].any()


SHAPES = [
    (1, 1, 1, 1, 1, 1),
    (2, 10, 37, 131, 3, 500),
    (1, 151, 5, 7, 5, 40),
    (2, 3, 9, 11, 13, 3000),
    (1, 6, 17, 9, 32, 90),
    (1, 5, 6, 7, 71, 20),
    (1, 4, 100, 100, 3, 2),
    (0, 3, 4, 4, 3, 5),
    (2, 0, 4, 4, 3, 5),
    (2, 3, 4, 0, 3, 5),
    (2, 3, 4, 4, 0, 5),
    (2, 3, 4, 4, 3, 0),
]


@each_compositor
@pytest.mark.parametrize("shape", SHAPES)
def test_matches_torch(device, forced, oracle, name, shape):
    inputs = scene(*shape, device)
    with forced("native"):
        torch.testing.assert_close(
            results(getattr(kp, name), *inputs), oracle(results, getattr(kp, name), *inputs)
        )


@each_compositor
@pytest.mark.parametrize(
    "shape", [(1, 9, 40, 50, 3, 999), (1, 9, 20, 30, 40, 999), (66_000, 2, 1, 1, 1, 9999)]
)
def test_float32_with_a_popular_point(device, forced, oracle, name, shape):
    indices, alphas, features = scene(*shape, device, torch.float)
    indices[torch.rand(indices.shape, device=device) < 0.5] = 5
    expected = oracle(results, getattr(kp, name), indices, alphas.double(), features.double())
    with forced("native"):
        for ours, exact in zip(
            results(getattr(kp, name), indices.int(), alphas, features), expected, strict=True
        ):
            assert (ours - exact).norm() < 1e-4 * exact.norm()


@each_compositor
@pytest.mark.parametrize("frozen", [1, 2])
def test_one_gradient_with_the_layout_of_a_rasteriser(device, backend, oracle, name, frozen):
    inputs = list(scene(2, 5, 6, 7, 37, 30, device))
    inputs[frozen] = inputs[frozen].detach()
    views = [tensor.contiguous(memory_format=torch.channels_last) for tensor in inputs[:2]]
    images = oracle(getattr(kp, name), *inputs), getattr(kp, name)(*views, inputs[2].T.contiguous().T)
    torch.testing.assert_close(*images)
    torch.testing.assert_close(*(torch.autograd.grad(image.sum(), inputs[3 - frozen]) for image in images))


@each_compositor
def test_finite_differences(device, backend, name):
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(getattr(kp, name), scene(1, 3, 2, 2, 2, 4, device), nondet_tol=1e-12, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_half_types_accumulate_in_float32(device, backend, dtype):
    indices = torch.zeros(1, 4096, 1, 1, dtype=torch.int64, device=device)
    alphas, features = (
        torch.ones(shape, dtype=dtype, device=device, requires_grad=True) for shape in (indices.shape, (1, 1))
    )
    image = kp.weighted_sum(indices, alphas, features)
    assert (image.dtype, image.item(), torch.autograd.grad(image, features)[0].item()) == (dtype, 4096, 4096)
    with torch.autocast(device.type):
        assert kp.weighted_sum(indices, alphas.float(), features).dtype == torch.float32


@each_compositor
def test_deterministic_backward(device, oracle, deterministic, name):
    inputs = scene(2, 6, 40, 50, 3, 7, device, torch.float)
    first, second = (results(getattr(kp, name), *inputs) for _ in range(2))
    assert kp.last_dispatch().backend == "native"
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    exact = oracle(results, getattr(kp, name), inputs[0], inputs[1].double(), inputs[2].double())
    torch.testing.assert_close(first[2].double(), exact[2], rtol=1e-4, atol=1e-3)


def test_index_past_the_last_point(device, backend, assert_bad_value):
    code = """
        alphas = torch.ones(1, 2, 3, 3, device=device)
        kp.alpha_composite(5 * alphas.long(), alphas, torch.ones(3, 9, device=device)[:, :5])
    """
    assert_bad_value(code, "alpha_composite")


def test_bad_arguments(device, backend):
    indices, alphas, features = scene(1, 2, 3, 4, 3, 5, device)
    for inputs, message in [
        ((indices, alphas[:, :1], features), r"alphas has shape \[1, 1, 3, 4\], expected \[N\(1\), K\(2\)"),
        ((indices, alphas, features[None]), "pt_clds has shape .* of rank 3"),
        ((alphas, alphas, features), "pointsidx has dtype float64, expected int32 or int64"),
        ((indices, alphas, features.float()), "pt_clds must have the same dtype as alphas"),
        ((indices, alphas.half(), features.float()), "pt_clds must have the same dtype as alphas"),
    ]:
        with pytest.raises(kp.ArgumentError, match=message):
            kp.alpha_composite(*inputs)


@each_compositor
def test_opcheck_and_compile(device, name):
    inputs = scene(2, 3, 4, 5, 3, 6, device)
    torch.library.opcheck(getattr(torch.ops.kernels_py, name).default, inputs)
    compiled = torch.compile(getattr(kp, name), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(compiled, *inputs), results(getattr(kp, name), *inputs))


def test_graph_replay(gpu, assert_replays):
    inputs = scene(2, 3, 20, 20, 3, 60, gpu)
    assert_replays(lambda: results(kp.alpha_composite, *inputs), inputs[1])


def test_more_than_2_to_the_31_values_large(gpu):
    indices = torch.zeros((), dtype=torch.int32, device=gpu).expand(1, 1, 16_400, 16_400)
    alphas = torch.ones(indices.shape, device=gpu)
    alphas[..., -1, -1] = 0.5
    image = kp.alpha_composite(indices, alphas, torch.arange(8.0, device=gpu)[:, None])
    assert image[0, -1, -1, -2:].tolist() == [7, 3.5]
