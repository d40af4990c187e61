"""histogram, against NumPy's search of the edges that it returns."""

import math

import numpy as np
import pytest
import torch

import kernels_py as kp

every_backend = pytest.mark.backends("native", "cub", "torch")
only_native = pytest.mark.backends("native")


def by_definition(x, edges, weights=None):
    x, edges = x.cpu().double().numpy().ravel(), edges.cpu().double().numpy()
    inside = (x >= edges[0]) & (x <= edges[-1])
    bins = np.searchsorted(edges[:-1], x[inside], side="right") - 1
    weights = None if weights is None else weights.cpu().double().numpy().ravel()[inside]
    return torch.from_numpy(np.bincount(bins, weights, minlength=len(edges) - 1))


def around(edges):
    """Each edge, and the floats on both sides of it."""
    return torch.cat([edges, edges.nextafter(edges + math.inf), edges.nextafter(edges - math.inf)])


@every_backend
def test_example(device, backend):
    x = torch.tensor([0, 0.5, 1, 2, 2.5, math.nan], device=device)
    assert kp.histogram(x, [0, 0.5, 2.5])[0].tolist() == [1, 4]
    hist, edges = kp.histogram(x, 2, (0, 2))
    assert (hist.tolist(), edges.tolist()) == ([2, 2], [0, 1, 2])
    assert (hist.dtype, edges.dtype) == (torch.int64, torch.float32)


@every_backend
@pytest.mark.parametrize("limits", [(-3, 3), (0.1, 0.7), (1000, 1000.01), (-3e38, 3e38), (0, 1e-42)], ids=str)
@pytest.mark.parametrize("bins", [1, 7, 1000])
def test_values_at_the_edges(device, backend, limits, bins):
    for dtype in (torch.float64, torch.float32):
        edges = torch.from_numpy(np.linspace(*limits, bins + 1)).to(device, dtype)
        x = torch.cat([around(edges), torch.tensor([math.nan, math.inf, -math.inf], device=device)])
        hist, returned = kp.histogram(x, bins, limits)
        assert torch.equal(returned, edges)
        assert torch.equal(hist.cpu(), by_definition(x, edges))


@pytest.mark.parametrize("dtype", kp.folds.NUMBERS, ids=str)
@pytest.mark.parametrize("bins", [10, 3000])
def test_dtypes_and_the_detected_range(device, backend, dtype, bins):
    x = (torch.rand(70_001, device=device) * 100).to(dtype)[1:]
    hist, edges = kp.histogram(x, bins)
    assert edges.dtype == (dtype if dtype.is_floating_point else torch.float64)
    assert hist.sum() == len(x)
    assert torch.equal(hist.cpu(), by_definition(x, edges))


@only_native
@pytest.mark.parametrize(("size", "bins"), [(1000, 65_536), (4_200_000, 65_536), (100_000, 1_000_000)])
def test_many_bins(device, backend, size, bins):
    x = torch.randn(size, device=device)
    for cap in (0, 64):
        hist, edges = kp.histogram(x, bins, (-3, 3), max_temp_mem_MB=cap)
        assert torch.equal(
            hist.cpu(),
            torch.bincount(torch.bucketize(x[x.abs() <= 3], edges[1:-1], right=True), minlength=bins).cpu(),
        )


@pytest.mark.parametrize(
    "edges",
    [
        [0, 0.1, 0.2, 0.3],
        [-1, 0, 0, 0, 1, 1],
        [2, 2],
        [-math.inf, 0, math.inf],
        [-1e300, 0.1, 1e300],
        np.logspace(-3, 1, 500).tolist(),
    ],
    ids=["even", "repeated", "one point", "infinite", "beyond float32", "logarithmic"],
)
def test_given_edges(device, backend, edges):
    wide = torch.tensor(edges, dtype=torch.float64, device=device)
    for x in (around(wide), torch.cat([around(wide.float()), torch.randn(40_000, device=device)])):
        hist, returned = kp.histogram(x, edges, range=(5, 6))
        assert torch.equal(returned, wide)
        assert torch.equal(hist.cpu(), by_definition(x, wide))
        assert torch.equal(kp.histogram(x, wide.float())[0].cpu(), by_definition(x, wide.float()))


def test_integers_meet_the_last_edge_exactly(device, backend):
    assert kp.histogram(torch.arange(5, device=device), [0, 1, 2.5])[0].tolist() == [1, 2]
    assert kp.histogram(torch.arange(5, device=device), torch.tensor([0, 1, 3]))[0].tolist() == [1, 3]


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.float32, torch.float64, torch.bool, torch.int32], ids=str
)
@pytest.mark.parametrize("bins", [5, 40_000])
def test_weights(device, backend, dtype, bins):
    x = torch.randn(300, 201, device=device).T
    weights = (torch.randn(201, 300, device=device) * 9).to(dtype)
    hist, edges = kp.histogram(x, bins, (-2, 2), weights)
    assert hist.dtype == (torch.float64 if dtype.is_floating_point else torch.int64)
    torch.testing.assert_close(hist.cpu().double(), by_definition(x, edges, weights))


def test_the_weights_of_dropped_values_reach_nothing(device, backend):
    x, weights = torch.tensor([0.5, 9, math.nan], device=device), torch.tensor([2, math.nan, math.inf])
    assert kp.histogram(x, 2, (0, 1), weights.to(device))[0].tolist() == [0, 2]


def test_density(device, backend):
    x, edges = torch.randn(1000, device=device, requires_grad=True), [-2, -1, 0.5, 2]
    hist, _ = kp.histogram(x, edges, density=True)
    assert not hist.requires_grad
    torch.testing.assert_close(hist.cpu().numpy(), np.histogram(x.detach().cpu(), edges, density=True)[0])


def test_empty_and_constant_data(device, backend):
    hist, edges = kp.histogram(torch.ones(0, device=device), 2)
    assert (hist.tolist(), edges.tolist()) == ([0, 0], [0, 0.5, 1])
    hist, edges = kp.histogram(torch.full((3,), 4, device=device), np.int64(2))
    assert (hist.tolist(), edges.tolist()) == ([0, 3], [3.5, 4, 4.5])


@pytest.mark.backends("native", "cub")
def test_counts_pass_2_to_the_24(device, backend):
    assert kp.histogram(torch.ones(2**24 + 1, device=device), 2, (0, 1))[0].tolist() == [0, 2**24 + 1]


@pytest.mark.parametrize("size", [2**31 + 5, 2**32 + 5])
def test_counts_pass_32_bits(gpu, forced, size):
    with forced("native"):
        assert kp.histogram(torch.ones(size, dtype=torch.uint8, device=gpu), 2, (0, 1))[0].tolist() == [
            0,
            size,
        ]


@pytest.mark.full
def test_counts_pass_32_bits_on_the_cpu(forced):
    with forced("native"):
        assert kp.histogram(torch.ones(2**32 + 5, dtype=torch.uint8), 1, (0, 1))[0].tolist() == [2**32 + 5]


def test_float_weights_repeat_in_deterministic_mode(device, deterministic):
    x, weights = torch.randn(2, 200_000, device=device, dtype=torch.float64)
    assert torch.equal(*(kp.histogram(x, 4, (-1, 1), weights)[0] for _ in range(2)))


def test_bad_arguments(device, backend):
    x = torch.ones(3, device=device)
    for arguments, message in [
        ((x, 0), "bins must be"),
        ((x, 2, (1, 0)), "range must be"),
        ((x, 2, (0, math.inf)), "range must be"),
        ((x.half(), 2, (0, 1e5)), "finite in torch.float16"),
        ((x * math.nan, 2), "explicit range"),
        ((x, [0, 2, 1]), "must not decrease"),
        ((x, torch.tensor([0, math.nan], device=device)), "must not decrease"),
        ((x, [0]), "bins"),
        ((x, [[0, 1]]), "bins"),
        ((x, 2, None, x[1:]), "shape of x"),
    ]:
        with pytest.raises(kp.ArgumentError, match=message):
            kp.histogram(*arguments)
    for arguments in [(x, "auto"), (x * 1j,)]:
        with pytest.raises(NotImplementedError):
            kp.histogram(*arguments)


def test_opcheck(device):
    x = torch.randn(50, device=device)
    torch.library.opcheck(torch.ops.kernels_py.histogram_even, (x, None, 4, 0.0, 1.0, False, 64))
    torch.library.opcheck(torch.ops.kernels_py.histogram_by_edges, (x, x, x.sort().values, 64))


def test_compiles_to_one_graph(device, backend):
    def function(x):
        hist, edges = kp.histogram(x, 4, (-1, 1))
        return hist, kp.histogram(x, edges * 2, weights=x, density=True)

    x = torch.randn(50, device=device)
    torch.testing.assert_close(torch.compile(function, fullgraph=True, backend="aot_eager")(x), function(x))


@pytest.mark.parametrize("name", ["native", "cub"][: 1 if torch.version.hip else 2])
def test_replays_on_a_side_stream(gpu, forced, assert_replays, name):
    x, edges = torch.randn(100_000, device=gpu), torch.tensor([0, 0.1, 1], device=gpu)
    assert_replays(lambda: kp.histogram(x, edges), x)
    with forced(name):
        assert_replays(lambda: kp.histogram(x, 9, (0, 1)), x)
