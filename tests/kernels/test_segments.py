"""segment_reduce and csr_matvec."""

import math

import pytest
import torch

import kernels_py as kp

MODES = ["sum", "mean", "min", "max"]
every_backend = pytest.mark.backends("native", "cub", "torch")
fast_backends = pytest.mark.backends("native", "cub")
only_native = pytest.mark.backends("native")


def offsets_of(lengths, start=0):
    return torch.cat([lengths.new_full((1,), start), lengths.cumsum(0) + start])


def lengths_of(kind, rows):
    """Distributions that end segments inside tiles, on their edges, and many tiles away."""
    if kind == "pairs":
        return torch.full((rows // 2,), 2)
    if kind == "short":
        return torch.randint(40, (rows // 20,))
    if kind == "one":
        return torch.tensor([rows])
    if kind == "tile_edges":
        return torch.tensor(
            [1791, 1792, 0, 1790, 3839, 3840, 0, 3838, 32767, 32768, 119, 120, 1] * (rows // 70_000 + 1)
        )
    if kind == "empty_runs":
        lengths = torch.zeros(rows, dtype=torch.int64)
        lengths[rows // 3], lengths[rows // 2] = rows // 2, 5
        return lengths
    lengths = (torch.rand(rows // 30) ** -0.8).long().clamp(max=rows // 8)
    lengths[len(lengths) // 2] = rows // 2
    return lengths


KINDS = ["pairs", "short", "one", "tile_edges", "empty_runs", "power_law"]


def small_integers(*shape, device, dtype=torch.float32):
    """Their sums are exact in any order."""
    return torch.randint(-4, 5, shape, device=device).to(dtype)


@every_backend
def test_example(device, backend):
    data = torch.tensor([2.0, 5, 5, 1], device=device, requires_grad=True)
    offsets = torch.tensor([0, 3, 3, 4], device=device)
    results = [kp.segment_reduce(data, offsets, mode) for mode in MODES]
    assert [result.tolist() for result in results] == [[12, 0, 1], [4, 0, 1], [2, 0, 1], [5, 0, 1]]
    assert torch.autograd.grad(results[3].sum(), data)[0].tolist() == [0, 0.5, 0.5, 1]


@fast_backends
@pytest.mark.parametrize("kind", KINDS)
def test_every_distribution_of_lengths(device, backend, oracle, kind):
    for rows in (1000, 150_000, *([5_000_000] if device.type == "cuda" else [])):
        offsets = offsets_of(lengths_of(kind, rows), start=3).to(device)
        data = small_integers(int(offsets[-1]) + 5, device=device)
        data[:3] = data[-5:] = math.nan
        for mode in MODES:
            expected = oracle(kp.segment_reduce, data, offsets, mode)
            torch.testing.assert_close(kp.segment_reduce(data, offsets, mode), expected)
        assert torch.equal(kp.segment_reduce(data, offsets.int(), "max"), expected)


@only_native
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rest", [(2,), (3,), (2, 5), (33,)])
def test_rows_of_several_elements(device, backend, oracle, kind, rest):
    offsets = offsets_of(lengths_of(kind, 200_000 // math.prod(rest))[:50_000], start=1).to(device)
    data = torch.randn(int(offsets[-1]) + 2, *rest, device=device, dtype=torch.float64, requires_grad=True)
    for mode in ("mean", "min"):
        expected, result = (
            oracle(kp.segment_reduce, data, offsets, mode),
            kp.segment_reduce(data, offsets, mode),
        )
        torch.testing.assert_close(result, expected)
        grad = torch.randn_like(result)
        torch.testing.assert_close(*(torch.autograd.grad(y, data, grad) for y in (result, expected)))


@only_native
@pytest.mark.parametrize("kind", KINDS)
def test_gradient_over_every_distribution(device, backend, kind):
    lengths = lengths_of(kind, 100_000).to(device)
    data = torch.randn(int(lengths.sum()) + 4, device=device, requires_grad=True)
    grad = torch.randn(len(lengths), device=device)
    kp.segment_reduce(data, offsets_of(lengths, start=2)).backward(grad)
    assert torch.equal(data.grad, torch.nn.functional.pad(grad.repeat_interleave(lengths), (2, 2)))


@only_native
@pytest.mark.parametrize("width", [1, 1500])
def test_the_cap_on_temporary_memory_changes_no_result(device, backend, width):
    offsets = offsets_of(lengths_of("power_law", 2000)).to(device)
    data = small_integers(int(offsets[-1]), width, device=device)
    expected = torch.stack([rows.sum(0) for rows in data.split(offsets.diff().tolist())])
    for cap in (0, 64):
        assert torch.equal(kp.segment_reduce(data, offsets, max_temp_mem_MB=cap), expected)


@pytest.mark.parametrize("dtype", kp.folds.NUMBERS, ids=str)
@pytest.mark.parametrize("width", [1, 3])
def test_dtypes(device, backend, dtype, width):
    lengths = torch.tensor([0, 5, 9000, 1, 0, 40, 0])
    data = small_integers(int(lengths.sum()), width, device=device).to(dtype)
    for mode in MODES if dtype.is_floating_point else ["sum", "min", "max"]:
        fold = {"sum": torch.sum, "mean": torch.mean, "min": torch.amin, "max": torch.amax}[mode]
        pieces = data.double().split(lengths.tolist())
        expected = torch.stack([fold(rows, 0) if len(rows) else rows.sum(0) for rows in pieces])
        wanted = torch.int64 if mode == "sum" and not dtype.is_floating_point else dtype
        result = kp.segment_reduce(data, offsets_of(lengths).to(device), mode)
        torch.testing.assert_close(result, expected.to(wanted))


@every_backend
def test_extreme_integers(device, backend):
    data = torch.tensor([-(2**63), -(2**63), 2**63 - 1, 2**63 - 1, 3], device=device)
    offsets = torch.tensor([0, 2, 5], device=device)
    assert kp.segment_reduce(data, offsets, "min").tolist() == [-(2**63), 3]
    assert kp.segment_reduce(data, offsets, "max").tolist() == [-(2**63), 2**63 - 1]
    assert kp.segment_reduce(data, offsets).tolist() == [0, 1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_accumulate_in_float32(device, backend, dtype):
    data = torch.ones(1_000_000, device=device, dtype=dtype)
    offsets = torch.tensor([0, 10_000, 1_000_000], device=device)
    assert kp.segment_reduce(data, offsets, "mean").tolist() == [1, 1]


@every_backend
@pytest.mark.parametrize("mode", MODES)
def test_nan_and_infinity_stay_in_their_segment(device, backend, mode):
    data = torch.ones(80_000, device=device)
    data[0], data[50_000], data[79_999] = math.nan, math.nan, -math.inf
    offsets = torch.tensor([0, 3, 4, 79_000, 79_001, 79_999, 80_000], device=device)
    expected = torch.tensor([math.nan, 1, math.nan, 1, 998 if mode == "sum" else 1, -math.inf], device=device)
    torch.testing.assert_close(kp.segment_reduce(data, offsets, mode), expected, equal_nan=True)


@every_backend
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("rows", "offsets"), [(0, [0]), (0, [0, 0, 0]), (4, [2]), (4, [4, 4]), (4, [0, 0])])
def test_nothing_to_reduce(device, backend, mode, rows, offsets):
    data = torch.full((rows,), math.nan, device=device, requires_grad=True)
    result = kp.segment_reduce(data, torch.tensor(offsets, device=device), mode)
    assert result.tolist() == [0] * (len(offsets) - 1)
    assert torch.autograd.grad(result.sum(), data)[0].tolist() == [0] * rows


def test_empty_rows_go_to_torch(device):
    assert kp.segment_reduce(torch.ones(4, 0, device=device), torch.tensor([0, 4], device=device)).shape == (
        1,
        0,
    )


def test_strided_inputs(device, backend):
    data = small_integers(6, 50, device=device).T[::2]
    offsets = torch.tensor([0, -1, 10, -1, 25], device=device)[::2]
    assert torch.equal(kp.segment_reduce(data, offsets), torch.stack([data[:10].sum(0), data[10:].sum(0)]))


@pytest.mark.parametrize("mode", MODES)
def test_first_and_second_derivatives(device, backend, mode):
    data = torch.randn(9, 2, device=device, dtype=torch.float64, requires_grad=True)
    offsets = torch.tensor([1, 1, 4, 5, 8, 8], device=device)

    def function(data):
        return kp.segment_reduce(data, offsets, mode)

    assert torch.autograd.gradcheck(function, data, fast_mode=True, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(function, data, fast_mode=True, nondet_tol=1e-12)


def test_ties_at_zero_share_the_whole_gradient(device, backend):
    data = torch.zeros(4, device=device, requires_grad=True)
    kp.segment_reduce(data, torch.tensor([0, 4], device=device), "max").backward(torch.ones(1, device=device))
    assert data.grad.tolist() == [0.25] * 4


@every_backend
def test_results_repeat_bit_for_bit(device, backend, deterministic):
    offsets = offsets_of(lengths_of("power_law", 100_000)).to(device)
    data = torch.randn(int(offsets[-1]), device=device)
    assert torch.equal(kp.segment_reduce(data, offsets), kp.segment_reduce(data, offsets))


def test_the_thread_count_changes_no_bit(forced):
    offsets = offsets_of(lengths_of("power_law", 500_000))
    data, threads, results = torch.randn(int(offsets[-1])), torch.get_num_threads(), []
    with forced("native"):
        for count in (1, 3, threads):
            torch.set_num_threads(count)
            results.append(kp.segment_reduce(data, offsets))
    assert torch.equal(results[0], results[1])


@pytest.mark.parametrize("backend_name", ["native", "torch"])
def test_any_bad_offset_is_refused_on_the_cpu(backend_name):
    data, good = torch.ones(100_000), torch.arange(0, 100_001, 2)
    for place in (0, 1, 10_922, 10_923, 10_924, 25_000, 49_999, 50_000):
        for value in (-1, 100_001, 2**63 - 1, -(2**63), good[place] + 3, good[place] - 3):
            offsets = good.clone()
            offsets[place] = value
            with kp.accelerators([backend_name]), pytest.raises(kp.ArgumentError, match="offsets must"):
                kp.segment_reduce(data, offsets)


@fast_backends
@pytest.mark.parametrize("damage", ["offsets[-1] += 1", "offsets[1_000_000] -= 3", "offsets[7] = 2**62"])
def test_bad_offsets(backend, assert_bad_value, damage):
    code = f"""
        offsets = torch.arange(0, 4_000_001, 2, device=device)
        {damage}
        kp.segment_reduce(torch.ones(4_000_000, device=device), offsets)
    """
    assert_bad_value(code, "segment_reduce")


@pytest.mark.parametrize(
    ("data", "offsets", "mode", "message"),
    [
        (torch.ones(3), torch.tensor([0, 3]), "prod", "reduce must be"),
        (torch.ones(3), torch.tensor([0.0, 3]), "sum", "offsets has dtype"),
        (torch.ones(3), torch.tensor([[0, 3]]), "sum", "offsets"),
        (torch.ones(3), torch.tensor([], dtype=torch.int64), "sum", "offsets"),
        (torch.tensor(1.0), torch.tensor([0, 1]), "sum", "data"),
        (torch.ones(3).int(), torch.tensor([0, 3]), "mean", "data has dtype"),
    ],
)
def test_bad_arguments(device, backend, data, offsets, mode, message):
    with pytest.raises(kp.ArgumentError, match=message):
        kp.segment_reduce(data.to(device), offsets.to(device), mode)


def test_more_than_2_to_the_31_rows(gpu, forced):
    rows = 2**31 + 1001
    data = torch.ones(rows, dtype=torch.uint8, device=gpu)
    data[-1] = 7
    offsets = torch.tensor([0, 2**31 + 5, rows - 2, rows], device=gpu)
    with forced("native"):
        assert kp.segment_reduce(data, offsets).tolist() == [2**31 + 5, 994, 8]


# ---- csr_matvec


def matrix(kind, entries, device, dtype=torch.float32, index=torch.int64, columns=500):
    indptr = offsets_of(lengths_of(kind, entries)).to(device, index)
    count = int(indptr[-1])
    indices = torch.randint(columns, (count,), device=device, dtype=index)
    data, x = (small_integers(size, device=device, dtype=dtype) for size in (count, columns))
    return indptr, indices, data, x


def test_csr_example(device, backend):
    indptr, indices = torch.tensor([0, 2, 2, 3], device=device), torch.tensor([0, 2, 1], device=device)
    data, x = (torch.tensor(v, device=device, requires_grad=True) for v in ([1.0, 2, 3], [4.0, 5, 6]))
    y = kp.csr_matvec(indptr, indices, data, x)
    y.sum().backward()
    assert (y.tolist(), data.grad.tolist(), x.grad.tolist()) == ([16, 0, 15], [4, 6, 5], [1, 3, 2])


@only_native
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("index", [torch.int32, torch.int64])
def test_csr_over_every_distribution(device, backend, oracle, kind, index):
    arguments = matrix(kind, 3_000_000 if device.type == "cuda" else 100_000, device, index=index)
    leaves = [tensor.requires_grad_() for tensor in arguments[2:]]
    expected, y = oracle(kp.csr_matvec, *arguments), kp.csr_matvec(*arguments)
    assert torch.equal(y, expected)
    grad = small_integers(len(y), device=device)
    torch.testing.assert_close(*(torch.autograd.grad(result, leaves, grad) for result in (y, expected)))


@pytest.mark.parametrize("dtype", kp.folds.FLOATS, ids=str)
def test_csr_equals_the_dense_product(device, backend, dtype):
    indptr, indices, data, x = matrix("short", 2000, device, dtype, columns=7)
    rows = torch.repeat_interleave(indptr.diff())
    dense = torch.zeros(len(indptr) - 1, 7, device=device).index_put_((rows, indices), data.float(), True)
    assert torch.equal(kp.csr_matvec(indptr, indices, data, x), (dense * x).sum(1).to(dtype))


def test_csr_ignores_entries_outside_every_row(device, backend):
    indptr, indices = torch.tensor([1, 2], device=device), torch.tensor([-5, 1, 99], device=device)
    data = torch.tensor([math.nan, 2, math.nan], device=device, requires_grad=True)
    x = torch.tensor([math.nan, 3], device=device, requires_grad=True)
    y = kp.csr_matvec(indptr, indices, data, x)
    y.sum().backward()
    assert (y.tolist(), data.grad.tolist(), x.grad.tolist()) == ([6], [0, 3, 0], [0, 2])


@pytest.mark.parametrize(("rows", "columns"), [(0, 0), (3, 0), (3, 2)])
def test_csr_without_entries(device, backend, rows, columns):
    indptr = torch.zeros(rows + 1, dtype=torch.int32, device=device)
    data, x = (torch.ones(size, device=device, requires_grad=True) for size in (0, columns))
    y = kp.csr_matvec(indptr, indptr[:0], data, x)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([0] * rows, [0] * columns)


def test_csr_first_and_second_derivatives(device, backend):
    indptr, indices, data, x = matrix("short", 60, device, torch.float64, columns=5)
    leaves = (data.requires_grad_(), x.requires_grad_())

    def function(data, x):
        return kp.csr_matvec(indptr, indices, data, x)

    assert torch.autograd.gradcheck(function, leaves, fast_mode=True, nondet_tol=1e-10)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True, nondet_tol=1e-10)


def test_csr_gradient_repeats_in_deterministic_mode(device, backend, deterministic):
    indptr, indices, data, x = matrix("short", 50_000, device, columns=3)
    y = kp.csr_matvec(indptr, indices, torch.randn_like(data), x.requires_grad_())
    assert torch.equal(*(torch.autograd.grad(y.sum(), x, retain_graph=True)[0] for _ in range(2)))


@only_native
@pytest.mark.parametrize(("indptr", "column"), [([0, 2], 2), ([0, 2], -1), ([0, 2, 1, 2], 0)])
def test_csr_bad_values(backend, assert_bad_value, indptr, column):
    code = f"""
        indptr, indices = torch.tensor({indptr}, device=device), torch.tensor([0, {column}], device=device)
        kp.csr_matvec(indptr, indices, torch.ones(2, device=device), torch.ones(2, device=device))
    """
    assert_bad_value(code, "csr_matvec")


def test_csr_bad_arguments(device, backend):
    indptr, indices, data, x = matrix("one", 4, device)
    for arguments, message in [
        ((indptr.int(), indices, data, x), "same dtype"),
        ((indptr, indices, data, x.double()), "same dtype"),
        ((indptr, indices, data[1:], x), "nnz"),
        ((indptr, indices, data, x[None]), "x"),
        ((indptr, indices, data.long(), x.long()), "data has dtype"),
    ]:
        with pytest.raises(kp.ArgumentError, match=message):
            kp.csr_matvec(*arguments)


# ---- With the rest of torch


def test_opcheck(device):
    indptr, indices, data, x = matrix("short", 100, device)
    data, x = torch.randn_like(data).requires_grad_(), x.requires_grad_()
    operators = torch.ops.kernels_py
    for fold in (kp.folds.MEAN, kp.folds.MAX):
        torch.library.opcheck(operators.segment_reduce, (data, indptr, fold, False, 64))
    torch.library.opcheck(operators.csr_matvec, (indptr, indices, data, x, 64))


def test_compiles_to_one_graph(device, backend):
    def function(indptr, indices, data, x):
        return kp.csr_matvec(indptr, indices, data, x) + kp.segment_reduce(data, indptr, "max")

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    indptr, indices, data, x = matrix("short", 200, device)
    leaves = (data.requires_grad_(), x.requires_grad_())
    results = [call(indptr, indices, *leaves) for call in (compiled, function)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), leaves) for result in results))


@pytest.mark.parametrize("name", ["native", "cub"][: 1 if torch.version.hip else 2])
def test_replays_on_a_side_stream(gpu, forced, assert_replays, name):
    indptr, indices, data, x = matrix("power_law", 100_000, gpu)
    with forced(name):
        assert_replays(lambda: kp.segment_reduce(data, indptr, "mean"), data)
    assert_replays(lambda: kp.csr_matvec(indptr, indices, data, x), x)
