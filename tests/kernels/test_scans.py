"""cumsum and cumprod."""

import math

import pytest
import torch

import kernels_py as kp

every_backend = pytest.mark.backends("native", "cub", "torch")
only_native = pytest.mark.backends("native")

# Each is (outer, length, inner). They cross tiles, chunks and strips in every way.
SHAPES = [
    (1, 1, 1),
    (1, 5888, 1),
    (1, 5889, 1),
    (1, 300_001, 1),
    (3, 70_001, 1),
    (40_000, 1, 1),
    (3, 1, 9000),
    (30_000, 3, 1),
    (41, 70, 1),
    (500, 257, 1),
    (1, 50_001, 3),
    (2, 9001, 8),
    (1, 300, 1100),
    (5000, 4, 3),
    (3, 2, 90_001),
    (70, 33, 65),
]


def signs_with_a_few_twos(shape, device):
    """Their products are exact in any order."""
    values = torch.randint(2, shape, device=device) * 2.0 - 1
    return values * (1 + (torch.rand(shape, device=device) < 4 / shape[1]))


@every_backend
def test_example(device, backend):
    x = torch.tensor([2.0, 0, 3], device=device, requires_grad=True)
    assert kp.cumsum(x).tolist() == [2, 2, 5]
    assert kp.cumprod(x).tolist() == [2, 0, 0]
    assert torch.autograd.grad(kp.cumprod(x).sum(), x)[0].tolist() == [1, 8, 0]
    assert torch.autograd.grad(kp.cumsum(x).sum(), x)[0].tolist() == [3, 2, 1]


@only_native
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", ["cumsum", "cumprod"])
def test_values_and_gradients_on_every_shape(device, backend, shape, name):
    x = signs_with_a_few_twos(shape, "cpu").double().requires_grad_()
    grad = torch.randint(-2, 3, shape).double()
    expected = getattr(torch, name)(x, 1)
    expected_grad = torch.autograd.grad(expected, x, grad)[0]
    for dtype, cap in ((torch.float32, 64), (torch.float64, 64), (torch.float64, 0)):
        result = getattr(kp, name)(x.to(device, dtype), 1, max_temp_mem_MB=cap)
        assert torch.equal(result.cpu().double(), expected)
        torch.testing.assert_close(torch.autograd.grad(result, x, grad.to(result))[0], expected_grad)


@pytest.mark.parametrize("name", ["native", "cub"][: 1 if torch.version.hip else 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_scan_of_thousands_of_tiles(gpu, forced, name, dtype):
    x = torch.randint(-3, 4, (20_000_003,), device=gpu)
    with forced(name):
        assert torch.equal(kp.cumsum(x.to(dtype)).long(), x.cumsum(0))


@pytest.mark.parametrize("dtype", kp.folds.NUMBERS, ids=str)
@pytest.mark.parametrize("axis", [None, 0, -1])
def test_dtypes(device, backend, dtype, axis):
    x = signs_with_a_few_twos((300, 300), device).long().to(dtype)
    wanted = dtype if dtype.is_floating_point else torch.int64
    wide = (x.flatten() if axis is None else x).to(torch.float64 if dtype.is_floating_point else wanted)
    assert torch.equal(kp.cumsum(x, axis), wide.cumsum(axis or 0).to(wanted))
    if axis is not None:
        torch.testing.assert_close(kp.cumprod(x, axis), wide.cumprod(axis).to(wanted))


@every_backend
def test_integers_wrap(device, backend):
    x = torch.tensor([2**62, 2**62, 4], device=device)
    assert kp.cumprod(x).tolist() == [2**62, 0, 0]
    assert kp.cumsum(x).tolist() == [2**62, -(2**63), 4 - 2**63]


def test_dtype_casts_first_and_out_receives(device, backend):
    x, out = torch.tensor([1.5, 1.5], device=device), torch.empty(2, device=device)
    assert kp.cumsum(x, dtype=torch.int32).dtype == torch.int32
    assert kp.cumsum(x, dtype=torch.int32, out=out) is out
    assert out.tolist() == [1, 2]


def test_nan_stays_in_its_row(device, backend):
    x = torch.ones(3, 10_000, device=device)
    x[1, 5] = math.nan
    assert kp.cumsum(x, 1).isnan().sum(1).tolist() == [0, 9995, 0]


def test_strided_empty_and_scalar_inputs(device, backend):
    x = torch.arange(24.0, device=device).view(4, 6).T[::2]
    assert torch.equal(kp.cumsum(x, 1), x.cumsum(1))
    assert torch.equal(kp.cumsum(x), x.flatten().cumsum(0))
    assert kp.cumsum(x[0, 1]).tolist() == [6]
    empty = torch.ones(3, 0, device=device, requires_grad=True)
    assert kp.cumsum(empty).shape == (0,)
    assert torch.autograd.grad(kp.cumprod(empty, 1).sum(), empty)[0].shape == (3, 0)


@pytest.mark.parametrize("function", [kp.cumsum, kp.cumprod])
@pytest.mark.parametrize("axis", [0, 1])
def test_first_and_second_derivatives_with_zeros(device, backend, function, axis):
    x = torch.randn(4, 5, device=device, dtype=torch.float64)
    x[1, 1] = x[1, 3] = x[2, 0] = 0
    assert torch.autograd.gradcheck(lambda x: function(x, axis), x.requires_grad_(), fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda x: function(x, axis), x, fast_mode=True)


@only_native
def test_float_results_repeat_bit_for_bit(device, backend, deterministic):
    x = torch.randn(3_000_000, device=device)
    first = kp.cumsum(x)
    assert all(torch.equal(kp.cumsum(x), first) for _ in range(5))
    torch.testing.assert_close(first.cpu(), x.cpu().double().cumsum(0).float(), rtol=0, atol=2e-3)


def test_cub_declines_floats_in_deterministic_mode(gpu, deterministic):
    with kp.accelerators(["cub", "native"]):
        kp.cumsum(torch.ones(5, device=gpu))
    assert kp.last_dispatch().backend == "native"


def test_bad_arguments():
    x = torch.ones(2, 3)
    for options, message in [
        ({"axis": 2}, "out of range"),
        ({"axis": (0, 1)}, "must be an int"),
        ({"out": torch.empty(2, 3)}, "out"),
        ({"max_temp_mem_MB": -1}, "negative"),
    ]:
        with pytest.raises(kp.ArgumentError, match=message):
            kp.cumsum(x, **options)


def test_more_than_2_to_the_31_elements(gpu, forced):
    x = torch.zeros(2**31 + 8, dtype=torch.float16, device=gpu)
    x[5] = x[2**31 - 2] = x[-1] = 1
    with forced("native"):
        assert kp.cumsum(x)[-12:].tolist() == [1] * 2 + [2] * 9 + [3]
        assert kp.cumsum(x.view(-1, 8), 0)[-1].tolist() == [0, 0, 0, 0, 0, 1, 1, 1]


def test_opcheck(device):
    x = torch.randn(3, 4, device=device, requires_grad=True)
    torch.library.opcheck(torch.ops.kernels_py.scan_axis, (x, 1, kp.folds.PROD, False, False, 64))


def test_compiles_to_one_graph(device, backend):
    def function(x):
        return kp.cumsum(kp.cumprod(x, -1))

    x = torch.randn(3, 4, device=device, requires_grad=True)
    results = [torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")(x), function(x)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), x) for result in results))


@pytest.mark.parametrize("name", ["native", "cub"][: 1 if torch.version.hip else 2])
def test_replays_on_a_side_stream(gpu, forced, assert_replays, name):
    x = torch.rand(100_000, device=gpu, dtype=torch.float64)
    with forced(name):
        assert_replays(lambda: kp.cumsum(x), x)
