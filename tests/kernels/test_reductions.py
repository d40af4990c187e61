"""sum, prod, min, max, argmin and argmax."""

import math

import pytest
import torch

import kernels_py as kp

NAMES = ["sum", "prod", "min", "max", "argmin", "argmax"]
IN_TORCH = [torch.sum, torch.prod, torch.amin, torch.amax, torch.argmin, torch.argmax]
every_backend = pytest.mark.backends("native", "cub", "torch")
only_native = pytest.mark.backends("native")

# Each is (outer, length, inner). They cross blocks, chunks and strips in every way.
SHAPES = [
    (1, 1, 1),
    (1, 1000, 1),
    (1, 300_001, 1),
    (3, 70_001, 1),
    (30_000, 3, 1),
    (3000, 9, 1),
    (900, 70, 1),
    (100, 700, 1),
    (1, 50_001, 3),
    (2, 9001, 8),
    (2, 1500, 5),
    (3, 700, 31),
    (1, 300, 1100),
    (1, 3, 40_000),
    (5000, 4, 3),
    (70_001, 3, 1),
    (3, 11, 90_001),
    (40_001, 5, 7),
    (70, 33, 65),
]


def signs_with_a_few_twos(shape, device):
    """Sums and products are exact in any order, and extremes are often tied."""
    values = torch.randint(2, shape, device=device) * 2 - 1
    return values * (1 + (torch.rand(shape, device=device) < 2 / shape[1]))


@every_backend
def test_example(device, backend):
    a = torch.tensor([[3.0, 1, 1], [2, 0, 5]], device=device, requires_grad=True)
    assert (kp.sum(a).item(), kp.argmax(a).item(), kp.argmin(a, 1).tolist()) == (12, 5, [1, 1])
    product, least = kp.prod(a, 1), kp.min(a, 1)
    assert (product.tolist(), least.tolist()) == ([3, 0], [1, 0])
    assert torch.autograd.grad(product.sum(), a)[0].tolist() == [[1, 3, 3], [0, 10, 0]]
    assert torch.autograd.grad(least.sum(), a)[0].tolist() == [[0, 0.5, 0.5], [0, 1, 0]]


@only_native
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_shape(device, backend, shape):
    a = signs_with_a_few_twos(shape, device).float()
    for name, expected in zip(NAMES, IN_TORCH, strict=True):
        for cap in (0, 64):
            assert torch.equal(getattr(kp, name)(a, 1, max_temp_mem_MB=cap), expected(a, 1)), (name, cap)


@pytest.mark.backends("cub")
@pytest.mark.parametrize("shape", [(1, 1), (1, 300_001), (3, 70_001), (3000, 9)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64], ids=str)
def test_cub(device, backend, shape, dtype):
    a = signs_with_a_few_twos(shape, device).to(dtype)
    for name, expected in zip(NAMES, IN_TORCH, strict=True):
        if dtype == torch.float32 or name in ("sum", "min", "max"):
            assert torch.equal(getattr(kp, name)(a, 1), expected(a, 1)), name


@pytest.mark.parametrize("dtype", kp.folds.NUMBERS, ids=str)
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_dtypes(device, dtype, axis):
    a = signs_with_a_few_twos((5, 5000), device).view(5000, 5).to(dtype)
    wide = (a.flatten() if axis is None else a).to(torch.float64 if dtype.is_floating_point else torch.int64)
    total = dtype if dtype.is_floating_point else torch.int64
    for name, fold, wanted in zip(
        NAMES, IN_TORCH, [total] * 2 + [dtype] * 2 + [torch.int64] * 2, strict=True
    ):
        for backend in kp.built_backends(device):
            with kp.accelerators([backend]):
                torch.testing.assert_close(getattr(kp, name)(a, axis), fold(wide, axis or 0).to(wanted))


@pytest.mark.backends("native")
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize("shape", [(7, 67, 1), (2, 20_003, 1), (70_001, 3, 1), (3, 1001, 5)], ids=str)
def test_rows_that_start_and_end_inside_a_wide_load(device, backend, dtype, shape):
    if device.type == "cpu" and dtype.itemsize < 4:
        dtype = torch.int32  # There, native has no kernel for narrow types.
    a = torch.randint(3, (math.prod(shape) + 1,), device=device).to(dtype)[1:].view(shape)
    for name in ("sum", "max", "argmin"):
        expected = IN_TORCH[NAMES.index(name)](a.long(), 1)
        result = getattr(kp, name)(a, 1)
        assert torch.equal(result, expected.to(result.dtype)), name


def test_nan_in_many_short_columns(device, backend):
    a = torch.full((3, 70_000), -math.inf, device=device)
    a[1:, 5], a[0, 6], a[2, 7] = math.nan, math.nan, 1
    assert kp.argmax(a, 0)[4:8].tolist() == [0, 1, 0, 2]
    assert kp.max(a, 0)[4:8].isnan().tolist() == [False, True, True, False]


@every_backend
@pytest.mark.parametrize("length", [3, 100, 100_000])
def test_nan_and_infinity(device, backend, length):
    a = torch.randn(4, length, device=device)
    a[0, 1] = a[0, -1] = math.nan
    a[0, 0], a[1], a[2], a[3, -1] = math.inf, -math.inf, math.inf, math.nan
    assert kp.argmin(a, 1).tolist() == kp.argmax(a, 1).tolist() == [1, 0, 0, length - 1]
    expected = torch.tensor([math.nan, -math.inf, math.inf, math.nan], device=device)
    for function in (kp.min, kp.max):
        torch.testing.assert_close(function(a, 1), expected, equal_nan=True)
        assert function(a).isnan()
    assert kp.argmin(a).item() == 1


def test_nan_down_columns(device, backend):
    a = torch.randn(50_000, 3, device=device)
    a[40_000, 0] = a[45_000, 0] = a[0, 2] = math.nan
    assert kp.argmax(a, 0).tolist() == [40_000, a[:, 1].argmax().item(), 0]
    assert kp.min(a, 0).isnan().tolist() == [True, False, True]


@every_backend
def test_extreme_integers(device, backend):
    a = torch.tensor([[-(2**63), -(2**63)], [2**63 - 1, 2**63 - 1]], device=device)
    assert kp.sum(a, 1).tolist() == [0, -2]
    assert kp.argmin(a, 1).tolist() == kp.argmax(a, 1).tolist() == [0, 0]
    assert kp.min(a, 1).tolist() == kp.max(a, 1).tolist() == [-(2**63), 2**63 - 1]


@pytest.mark.parametrize("axes", [(0, 1), (2, -2), (0, 2), (0, 1, 2), ()])
@pytest.mark.parametrize("keepdims", [False, True])
def test_several_axes(device, axes, keepdims):
    a = torch.rand(3, 4, 5, device=device, dtype=torch.float64) + 0.5
    for name in NAMES[:4]:
        expected = torch.tensor(getattr(a.cpu().numpy(), name)(axes, keepdims=keepdims), device=device)
        torch.testing.assert_close(getattr(kp, name)(a, axes, keepdims=keepdims), expected)


def test_strided_scalar_and_empty_inputs(device):
    a = torch.tensor([[1.0, 9, 2], [9, 3, 4]], device=device).T
    assert (kp.argmax(a).item(), kp.sum(a, 1).tolist()) == (1, [10, 12, 6])
    assert (kp.sum(a[0, 0]).item(), kp.argmin(a[0, 0]).item()) == (1, 0)
    empty = torch.ones(0, 3, device=device)
    assert (kp.sum(empty).item(), kp.prod(empty, 0).tolist(), kp.prod(empty).item()) == (0, [1] * 3, 1)
    for name in NAMES[2:]:
        assert getattr(kp, name)(empty, 1).shape == (0,)
        with pytest.raises(ValueError, match="nothing to reduce"):
            getattr(kp, name)(empty, 0)


def test_dtype_casts_first_and_out_receives(device):
    a, out = torch.full((2, 2), 1.5, device=device), torch.empty(2, 1, device=device)
    assert kp.sum(a, dtype=torch.int32).dtype == kp.argmax(a, dtype=torch.int32).dtype == torch.int32
    assert kp.sum(a, 1, torch.int32, out, True) is out
    assert out.tolist() == [[2], [2]]


def test_bad_arguments():
    a = torch.ones(2, 3)
    for function, options, message in [
        (kp.sum, {"axis": 2}, "out of range"),
        (kp.sum, {"axis": (1, -1)}, "twice"),
        (kp.argmin, {"axis": (0, 1)}, "must be an int"),
        (kp.max, {"axis": 0, "out": torch.empty(2)}, "out"),
        (kp.max, {"axis": 0, "out": torch.empty(3, dtype=torch.int64)}, "cannot be written"),
    ]:
        with pytest.raises(kp.ArgumentError, match=message):
            function(a, **options)


@pytest.mark.parametrize("name", NAMES[:4])
@pytest.mark.parametrize("axis", [None, 1, (1, 2)])
def test_first_and_second_derivatives(device, backend, name, axis):
    a = torch.randn(3, 4, 2, device=device, dtype=torch.float64)
    if name == "prod":
        a[0, 1, 0] = a[1, 0, 1] = a[1, 2, 1] = 0

    def function(a):
        return getattr(kp, name)(a, axis)

    assert torch.autograd.gradcheck(function, a.requires_grad_(), fast_mode=True)
    assert torch.autograd.gradgradcheck(function, a, fast_mode=True)


@every_backend
def test_float_sums_are_accurate_and_repeat(device, backend, deterministic):
    a = torch.rand(3, 1_000_000, device=device)
    first = kp.sum(a, 1)
    assert torch.equal(kp.sum(a, 1), first)
    torch.testing.assert_close(first, a.double().sum(1).float())


def test_each_list_governs_its_own_calls(device):
    a = torch.ones(1000, 3, device=device)
    with kp.accelerators(routine=["torch"], reduction=["native"]):
        kp.argmax(a, 1)
        assert kp.last_dispatch().backend == "native"
        kp.argmax(a)
        assert kp.last_dispatch() == ("argmax", "torch", {})


def test_native_steps_aside_where_it_is_no_faster(device):
    a = torch.ones(2**18 if device.type == "cpu" else 2**24, 4, device=device)
    with kp.accelerators(["native", "cub"]):
        kp.sum(a, 1)
        assert kp.last_dispatch().backend == "native"
        compiled = torch.compile(lambda a: kp.sum(a, 0), fullgraph=True, dynamic=True, backend="eager")
        assert torch.equal(compiled(a.view(64, -1)), kp.sum(a.view(64, -1), 0))
        assert kp.last_dispatch().backend == "torch"
        assert "as fast" in kp.last_dispatch().declined["native"]


def test_more_than_2_to_the_31_elements(gpu, forced):
    a = torch.ones(2**31 + 8, dtype=torch.uint8, device=gpu)
    a[-2] = 3
    with forced("native"):
        assert (kp.sum(a).item(), kp.argmax(a).item()) == (2**31 + 10, 2**31 + 6)
        assert kp.max(a.view(-1, 4), 1)[-2:].tolist() == [1, 3]
        assert kp.sum(a.view(-1, 2), 0).tolist() == [2**30 + 6, 2**30 + 4]


def test_opcheck(device):
    a = torch.randn(3, 4, 2, device=device, requires_grad=True)
    for fold in (kp.folds.PROD, kp.folds.ARGMIN):
        torch.library.opcheck(torch.ops.kernels_py.reduce_axes, (a, 1, 2, fold, False, 64))


def test_compiles_to_one_graph(device, backend):
    def function(a):
        return kp.sum(kp.max(a, -1, keepdims=True) * kp.prod(a, (1, 2))[:, None, None], 0) + kp.argmin(a)

    a = torch.randn(3, 4, 2, device=device, requires_grad=True)
    results = [torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")(a), function(a)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), a) for result in results))


@pytest.mark.parametrize("name", ["native", "cub"][: 1 if torch.version.hip else 2])
def test_replays_on_a_side_stream(gpu, forced, assert_replays, name):
    a = torch.rand(1_000_000, device=gpu)
    with forced(name):
        assert_replays(lambda: kp.argmax(a), a)
