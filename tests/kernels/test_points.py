"""Neighbour search, gathering and sampling. All backends add in one order, so their results are equal."""

import pytest
import torch

import kernels_py as kp
from kernels_py.clouds import AUTOMATIC, BRUTE_FORCE, TREE

ops = torch.ops.kernels_py
METHODS = (AUTOMATIC, BRUTE_FORCE, TREE)
KINDS = ("uniform", "lattice", "identical", "outliers", "scales", "nonfinite")
INF, NAN = float("inf"), float("nan")


def cloud(kind, *shape, dtype=torch.float32):
    points = torch.rand(shape, dtype=dtype)
    chance = torch.rand(shape)
    if kind == "lattice":  # duplicates and ties everywhere
        return (points * 6).floor() / 8
    if kind == "identical":
        return torch.full_like(points, 0.25)
    if kind == "outliers":
        return torch.where(chance[..., :1] < 0.02, points * 1e12, points * 0.5)
    if kind == "scales":  # squares underflow at one end and overflow at the other
        return points * 10 ** (chance[..., :1] * 70 - 35)
    if kind == "nonfinite":
        return (
            points.masked_fill(chance < 0.06, INF)
            .masked_fill(chance < 0.04, -INF)
            .masked_fill(chance < 0.02, NAN)
        )
    return points


def ragged(points, lengths, device):
    """The clouds with NaN in their padding, and their lengths."""
    lengths = torch.tensor(lengths)
    padding = torch.arange(points.shape[1]) >= lengths[:, None]
    return points.masked_fill(padding[..., None], NAN).to(device), lengths.to(device)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def check_searches(oracle, p1, p2, lengths1=None, lengths2=None, *, counts, norms=(2,), radii=(0.125,)):
    """Every native method against the torch backend, whose answer for a smaller K is a prefix."""
    clouds = (p1, p2, lengths1, lengths2)
    cases = [(ops.knn_points, norm, oracle(kp.knn_points, *clouds, norm, max(counts))) for norm in norms]
    cases += [(ops.ball_query, r, oracle(kp.ball_query, *clouds, max(counts), r, False)) for r in radii]
    for search, metric, expected in cases:
        for k in counts:
            for method in METHODS:
                assert_equal(
                    search(*clouds, k, metric, method), (expected.dists[..., :k], expected.idx[..., :k])
                )


def check_sampling(oracle, points, lengths, k, starts=None):
    _, expected = oracle(kp.sample_farthest_points, points, lengths, k, start_idxs=starts)
    for method in METHODS:
        assert_equal(ops.sample_farthest_points(points, lengths, None, starts, k, method), expected)


def line(device, *values):
    return torch.tensor(values, dtype=torch.float32, device=device)[None, :, None]


# ---- Meaning


def test_search_examples(device, backend):
    query, targets = line(device, 0), line(device, 3, 1, -1, 0.5)
    dists, idx, knn = kp.knn_points(query, targets, K=3)
    assert (idx.tolist(), dists.tolist(), knn) == ([[[3, 1, 2]]], [[[0.25, 1, 1]]], None)
    two = torch.tensor([2], device=device)
    dists, idx, knn = kp.knn_points(query, targets, lengths2=two, K=3, return_nn=True)
    assert (idx.tolist(), dists.tolist(), knn.flatten().tolist()) == ([[[1, 0, 0]]], [[[1, 9, 0]]], [1, 3, 0])
    assert kp.knn_points(query, targets, norm=1, K=6).dists.tolist() == [[[0.5, 1, 1, 3, 0, 0]]]
    dists, idx, knn = kp.ball_query(query, targets, K=2, radius=1)
    assert (idx.tolist(), dists.tolist(), knn.flatten().tolist()) == ([[[3, -1]]], [[[0.25, 0]]], [0.5, 0])
    assert kp.ball_query(query, targets, K=2, radius=1.5).idx.tolist() == [[[1, 2]]]


def test_padded_queries(device, backend):
    queries, targets, one = line(device, 0, NAN), line(device, 3, 1), torch.tensor([1], device=device)
    nearest = kp.knn_points(queries, targets, one, K=2, return_nn=True)
    assert [part[0, 1].flatten().tolist() for part in nearest] == [[0, 0], [0, 0], [3, 3]]
    within = kp.ball_query(queries, targets, one, K=2, radius=INF)
    assert [part[0, 1].flatten().tolist() for part in within] == [[0, 0], [-1, -1], [0, 0]]


def test_nan_is_the_farthest_and_never_in_a_ball(device, backend):
    query, targets = line(device, 0), line(device, NAN, INF, 2, -NAN)
    assert kp.knn_points(query, targets, K=4).idx.tolist() == [[[2, 1, 0, 3]]]
    assert kp.ball_query(query, targets, K=2, radius=INF).idx.tolist() == [[[2, -1]]]


def test_close_pairs_far_from_the_origin_keep_their_distance(device, backend):
    dists, idx, _ = kp.knn_points(line(device, 4096), line(device, 4096 + 2**-9, 4096 + 2**-10), K=2)
    assert (idx.tolist(), dists.tolist()) == ([[[1, 0]]], [[[2**-20, 2**-18]]])


def test_radius_has_the_precision_of_the_points(device, backend):
    query, target = line(device, 0), line(device, 0.5)
    assert kp.ball_query(query, target, K=1, radius=0.5 + 1e-12).idx.item() == -1
    assert kp.ball_query(query.double(), target.double(), K=1, radius=0.5 + 1e-12).idx.item() == 0


def test_nearest_agrees_with_cdist(device, backend):
    p1, p2 = torch.randn(2, 2, 300, 5, dtype=torch.float64, device=device)
    for norm in (1, 2):
        dists, idx = torch.cdist(p1, p2, p=norm).pow(norm).topk(7, largest=False)
        torch.testing.assert_close(kp.knn_points(p1, p2, norm=norm, K=7)[:2], (dists, idx))


def test_gather_example(device, backend):
    x, idx = line(device, 10, 20, 30, 40), torch.tensor([[[1, 0, 99], [-1, 3, 0]]], device=device)
    assert kp.knn_gather(x, idx, torch.tensor([2], device=device)).flatten().tolist() == [20, 10, 0, 0, 40, 0]


def test_gather_takes_int32_indices_and_lengths(device, backend):
    x = torch.tensor([[[10.0], [20.0], [30.0]]], device=device, requires_grad=True)
    idx, lengths = (torch.tensor(v, dtype=torch.int32, device=device) for v in ([[[2, -1, 0]]], [2]))
    gathered = kp.knn_gather(x, idx, lengths)
    assert gathered.flatten().tolist() == [30, 0, 0]
    assert torch.autograd.grad(gathered.sum(), x)[0].flatten().tolist() == [0, 0, 1]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
def test_sampling_integer_points(device, backend, dtype):
    points = torch.tensor([[[3], [0], [200], [90]]], dtype=dtype, device=device)
    picked, idx = kp.sample_farthest_points(points, K=3)
    assert (picked.dtype, picked.flatten().tolist(), idx.tolist()) == (dtype, [3, 200, 90], [[0, 2, 3]])
    assert kp.sample_farthest_points(points, K=1, random_start_point=True)[0].dtype == dtype


def test_sampling_examples(device, backend):
    points = line(device, 0, 1, 4, 10, 6).expand(3, -1, -1)
    lengths = torch.tensor([5, 2, 0], device=device)
    picked, idx = kp.sample_farthest_points(points, lengths, K=4)
    assert idx.tolist() == [[0, 3, 2, 4], [0, 1, -1, -1], [-1] * 4]
    assert picked.squeeze(2).tolist() == [[0, 10, 4, 6], [0, 1, 0, 0], [0] * 4]
    for counts in ([3, 0, 1], (3, 0, 1), torch.tensor([3, 0, 1], dtype=torch.int32)):
        assert kp.sample_farthest_points(points, K=counts)[1].tolist() == [[0, 3, 2], [-1] * 3, [0, -1, -1]]
    starts = torch.tensor([3, 1, 7], device=device)
    idx = kp.sample_farthest_points(points, lengths.int(), 2, True, start_idxs=starts)[1]
    assert idx.tolist() == [[3, 0], [1, 0], [-1, -1]]


def test_sampling_repeats_only_when_nothing_distinct_is_left(device, backend):
    assert kp.sample_farthest_points(line(device, 1, 1, NAN, 5, INF, 5), K=5)[1].tolist() == [[0, 3, 0, 0, 0]]
    assert kp.sample_farthest_points(line(device, 0, 2e6, 3e6), K=3)[1].tolist() == [[0, 2, 1]]
    symmetric = torch.cartesian_prod(*[torch.arange(float(side), device=device) for side in (8, 8, 5)])
    assert kp.sample_farthest_points(symmetric[None], K=320)[1].unique().numel() == 320


def test_random_starts_are_valid_and_follow_the_seed(device, backend):
    points, lengths = torch.rand(200, 9, 3, device=device), torch.full((200,), 4, device=device)
    draws = []
    for _ in range(2):
        torch.manual_seed(1)
        draws.append(kp.sample_farthest_points(points, lengths, 2, random_start_point=True)[1])
    assert_equal(*draws)
    assert draws[0][:, 0].unique().tolist() == [0, 1, 2, 3]


# ---- Every native method against the torch backend


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dims", "dtype"), [(3, torch.float32), (2, torch.float64), (5, torch.float32)])
def test_search_methods_agree(device, oracle, kind, dims, dtype):
    p1, lengths1 = ragged(cloud(kind, 4, 37, dims, dtype=dtype), [37, 20, 33, 5], device)
    p2, lengths2 = ragged(cloud(kind, 4, 2100, dims, dtype=dtype), [2100, 1025, 31, 0], device)
    check_searches(
        oracle, p1, p2, lengths1, lengths2, counts=(1, 7, 33, 200), norms=(1, 2), radii=(0.03, 0.125, 0.6)
    )


@pytest.mark.parametrize(("dims", "dtype"), [(1, torch.float32), (16, torch.float64), (67, torch.float32)])
def test_search_in_any_dimension_for_any_count(device, oracle, dims, dtype):
    p1, p2 = (cloud("uniform", 2, size, dims, dtype=dtype).to(device) for size in (35, 600))
    check_searches(oracle, p1, p2, counts=(2, 32, 64, 600, 650), radii=((dims / 7) ** 0.5,))


@pytest.mark.parametrize("kind", ["uniform", "lattice", "nonfinite"])
def test_search_in_a_deep_tree(device, oracle, kind):
    p1, p2 = (cloud(kind, 1, size, 3).to(device) for size in (12, 70_001))
    check_searches(oracle, p1, p2, counts=(1, 40), radii=(0.05,))


def test_search_of_a_cloud_in_itself(device, oracle):
    points, lengths = ragged(cloud("uniform", 2, 700, 3), [700, 411], device)
    check_searches(oracle, points, points, lengths, lengths, counts=(5,))
    check_searches(oracle, points, points, None, lengths, counts=(5,))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dims", "dtype"), [(3, torch.float32), (2, torch.float64), (7, torch.float32)])
def test_sampling_methods_agree(device, oracle, kind, dims, dtype):
    for size in (700, 2100):
        points, lengths = ragged(cloud(kind, 4, size, dims, dtype=dtype), [size, 333, 1, 0], device)
        check_sampling(oracle, points, lengths, 100, lengths // 2)


@pytest.mark.parametrize("kind", ["uniform", "lattice", "nonfinite"])
def test_sampling_large_clouds(device, oracle, kind):
    points, lengths = ragged(cloud(kind, 2, 50_001, 3), [50_001, 40], device)
    check_sampling(oracle, points, lengths, 50)


def test_millions_of_points(gpu, oracle):
    queries, targets = torch.rand(1, 3000, 3, device=gpu), torch.rand(1, 3_000_000, 3, device=gpu)
    for search, metric in ((ops.knn_points, 2), (ops.ball_query, 0.01)):
        assert_equal(
            *(search(queries, targets, None, None, 8, metric, method) for method in (TREE, BRUTE_FORCE))
        )
    check_sampling(oracle, targets, None, 40)


def test_more_clouds_than_a_grid_axis_holds(device, oracle):
    for dims in (3, 4):
        points = cloud("uniform", 66_000, 2, dims).to(device)
        assert_equal(kp.knn_points(points, points, K=2)[:2], oracle(kp.knn_points, points, points, K=2)[:2])
        assert_equal(
            kp.sample_farthest_points(points, K=2), (points, torch.tensor([[0, 1]] * 66_000, device=device))
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool])
@pytest.mark.parametrize("width", [1, 3, 64, 2500])
def test_gather_agrees(device, oracle, dtype, width):
    x = (
        (torch.rand(3 * 9 * width + 1, device=device) * 3).floor().to(dtype)[1:].view(3, 9, width)
    )  # misaligned
    idx, lengths = torch.randint(-1, 9, (3, 41, 5), device=device), torch.tensor([9, 0, 3], device=device)
    for table in (x, x.clone()):
        assert_equal(kp.knn_gather(table, idx, lengths), oracle(kp.knn_gather, table, idx, lengths))


def test_gather_beyond_32_bit_offsets(gpu):
    x = torch.randint(256, (1, 40, 1023), dtype=torch.uint8, device=gpu)
    idx = torch.randint(40, (1, 70_000, 32), device=gpu)
    gathered = kp.knn_gather(x, idx)
    assert gathered.numel() > 2**31
    assert_equal(gathered[0, -9:], x[0, idx[0, -9:]])


def test_baseline_instruction_set_gives_the_same_results(run_python):
    code = """
        import torch, kernels_py as kp
        for points in torch.rand(1, 900, 3), torch.rand(1, 900, 3).double():
            def run():
                near, within = kp.knn_points(points, points, K=9), kp.ball_query(points, points, K=9)
                return near[:2], within, kp.sample_farthest_points(points, K=99)
            native = run()
            with kp.accelerators(["torch"]):
                torch.testing.assert_close(native, run(), rtol=0, atol=0)
    """
    process = run_python(code, ATEN_CPU_CAPABILITY="default", KERNELS_PY_ACCELERATORS="native")
    assert process.returncode == 0, process.stderr


# ---- Shapes and dtypes


def everything(p1, p2, lengths1=None, lengths2=None, k=3):
    """The floating results of all four functions."""
    nearest = kp.knn_points(p1, p2, lengths1, lengths2, K=k, return_nn=True)
    manhattan = kp.knn_points(p1, p2, lengths1, lengths2, norm=1, K=k)
    within = kp.ball_query(p1, p2, lengths1, lengths2, K=k, radius=0.5)
    picked, _ = kp.sample_farthest_points(p2, lengths2, k)
    return nearest.dists, nearest.knn, manhattan.dists, within.dists, within.knn, picked


@pytest.mark.parametrize("empty", range(5))
def test_empty_axes(device, backend, empty):
    n, queries, targets, dims, k = (0 if axis == empty else size for axis, size in enumerate((2, 4, 5, 3, 3)))
    p1, p2 = (torch.rand(n, size, dims, device=device, requires_grad=True) for size in (queries, targets))
    results = everything(p1, p2, k=k)
    slots, rows = (n, queries, k), (n, queries, k, dims)
    assert [result.shape for result in results] == [slots, rows, slots, slots, rows, (n, k, dims)]
    assert not any(result.any() for result in results[:5])
    sum(result.sum() for result in results).backward()
    assert p2.grad.shape == p2.shape


def test_strided_inputs(device, backend):
    p1, p2 = (
        torch.rand(3, 20, 2, device=device).permute(2, 1, 0),
        torch.rand(2, 60, 6, device=device)[:, ::2, ::2],
    )
    lengths = torch.tensor([20, 0, 11, 0], device=device)[::2]
    dense = [tensor.contiguous() for tensor in (p1, p2, lengths, lengths)]
    assert_equal(everything(p1, p2, lengths, lengths), everything(*dense))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_are_searched_in_float32(device, backend, dtype):
    halves = [torch.rand(2, 50, 3, device=device).to(dtype).requires_grad_() for _ in range(2)]
    floats = [points.detach().float().requires_grad_() for points in halves]
    results, expected = everything(*halves), everything(*floats)
    assert_equal(results, [result.to(dtype) for result in expected])
    for result, wide in zip(results, expected, strict=True):
        grad, wide_grad = (
            torch.autograd.grad(result.sum(), halves[1]),
            torch.autograd.grad(wide.sum(), floats[1]),
        )
        torch.testing.assert_close(grad[0], wide_grad[0].to(dtype))
    with torch.autocast(device.type, dtype):
        assert_equal(kp.knn_points(halves[0], floats[1], K=3).dists, expected[0])


# ---- Gradients


def ragged_pair(device, dtype):
    p1, lengths1 = ragged(torch.rand(2, 4, 2, dtype=dtype), [4, 2], device)
    p2, lengths2 = ragged(torch.rand(2, 5, 2, dtype=dtype), [5, 2], device)
    return p1.requires_grad_(), p2.requires_grad_(), lengths1, lengths2


def test_first_and_second_derivatives(device, backend):
    p1, p2, *lengths = ragged_pair(device, torch.float64)
    inputs = [points.detach().nan_to_num().requires_grad_() for points in (p1, p2)]
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda *clouds: everything(*clouds, *lengths), inputs, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("create_graph", [False, True])
def test_padding_has_no_part_in_gradients(device, backend, oracle, create_graph):
    p1, p2, *lengths = ragged_pair(device, torch.float32)
    for search in (kp.knn_points, kp.ball_query):

        def gradients(search=search):
            dists = search(p1, p2, *lengths, K=3).dists
            incoming = torch.where(dists > 0, dists.detach(), NAN)
            return torch.autograd.grad(dists, (p1, p2), incoming, create_graph=create_graph)

        found = gradients()
        torch.testing.assert_close(found, oracle(gradients))
        assert not any(grad[1, 2:].any() for grad in found)


def test_manhattan_gradient_is_zero_where_coordinates_meet(device, backend):
    p1 = torch.tensor([[[1.0, 2.0]]], device=device, requires_grad=True)
    kp.knn_points(p1, torch.tensor([[[1.0, 5.0]]], device=device), norm=1).dists.sum().backward()
    assert p1.grad.tolist() == [[[0, -1]]]


@pytest.mark.parametrize("dims", [3, 68])
def test_contended_gradients_agree(device, oracle, dims):
    p1, p2 = (torch.rand(1, size, dims, device=device, requires_grad=True) for size in (900, 9))

    def gradients():
        return torch.autograd.grad(sum(result.square().sum() for result in everything(p1, p2)), (p1, p2))

    torch.testing.assert_close(gradients(), oracle(gradients), rtol=1e-4, atol=1e-2)


def test_deterministic_gradients_repeat(device, deterministic):
    p1, p2 = (torch.rand(2, size, 3, device=device, requires_grad=True) for size in (5000, 9))

    def gradients():
        return torch.autograd.grad(sum(result.square().sum() for result in everything(p1, p2)), (p1, p2))

    first = gradients()
    assert_equal(gradients(), first)
    torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(gradients(), first, rtol=1e-3, atol=1e-2)


# ---- Errors

BAD_ARGUMENTS = {
    "p2": lambda p, n: kp.knn_points(p, p[:1]),
    r"p2.*D\(3\)": lambda p, n: kp.ball_query(p, p[..., :2]),
    "p1": lambda p, n: kp.knn_points(p[0], p),
    "same dtype": lambda p, n: kp.knn_points(p, p.double()),
    "dtype int64": lambda p, n: kp.knn_points(p.long(), p.long()),
    "norm": lambda p, n: kp.knn_points(p, p, norm=3),
    "K must not be negative": lambda p, n: kp.knn_points(p, p, K=-1),
    "K must be an integer": lambda p, n: kp.ball_query(p, p, K=2.5),
    "radius": lambda p, n: kp.ball_query(p, p, radius=-1),
    "radius.*nan": lambda p, n: kp.ball_query(p, p, radius=NAN),
    "lengths1": lambda p, n: kp.knn_points(p, p, n[:1]),
    "lengths2 has dtype": lambda p, n: kp.knn_points(p, p, n, n.float()),
    "idx": lambda p, n: kp.knn_gather(p, n.view(1, 1, 2)),
    "idx has dtype": lambda p, n: kp.knn_gather(p, p),
    "K": lambda p, n: kp.sample_farthest_points(p, K=[1, 2, 3]),
    "K must hold integers": lambda p, n: kp.sample_farthest_points(p, K=n.float()),
    "lengths": lambda p, n: kp.sample_farthest_points(p, n[:1]),
    "lengths must be": lambda p, n: kp.sample_farthest_points(p, [4, 4]),
    "length.*outside": lambda p, n: kp.sample_farthest_points(p, n + 1),
    "start_idxs": lambda p, n: kp.sample_farthest_points(p, start_idxs=n[:1]),
}


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_bad_arguments(device, backend, message):
    with pytest.raises(ValueError, match=message):
        BAD_ARGUMENTS[message](torch.rand(2, 4, 3, device=device), torch.tensor([4, 4], device=device))


@pytest.mark.parametrize(
    ("operator", "arguments"),
    [
        ("knn_points", "p, p, None, n + 1"),
        ("ball_query", "p, p, -n"),
        ("knn_gather", "p, n.view(1, 1, 1)"),
        ("knn_gather", "p, n.view(1, 1, 1) - 1, n + 1"),
        ("sample_farthest_points", "p, start_idxs=n"),
    ],
)
def test_bad_values(assert_bad_value, backend, operator, arguments):
    setup = "p, n = torch.rand(1, 4, 3, device=device), torch.tensor([4], device=device)"
    assert_bad_value(f"{setup}\nkp.{operator}({arguments})", operator)


def test_mixed_devices_are_refused(gpu):
    points = torch.rand(1, 4, 3)
    with pytest.raises(ValueError, match="same device"):
        kp.knn_points(points.to(gpu), points)
    with pytest.raises(ValueError, match="same device"):
        kp.sample_farthest_points(points.to(gpu), torch.tensor([4]))


# ---- torch's other machinery


def test_opcheck(device):
    p1, p2 = (torch.rand(2, size, 3, device=device, requires_grad=True) for size in (4, 6))
    lengths, idx = torch.tensor([6, 2], device=device), torch.randint(2, (2, 4, 3), device=device)
    rows = torch.rand(2, 4, 3, 3, device=device, requires_grad=True)
    grad = torch.rand(2, 4, 3, device=device)
    for operator, arguments in [
        (ops.knn_points, (p1, p2, None, lengths, 3, 2, AUTOMATIC)),
        (ops.ball_query, (p1, p2, None, lengths, 3, 0.5, AUTOMATIC)),
        (ops.neighbour_distances_backward, (p1.detach(), p2.detach(), None, lengths, idx, grad, 2)),
        (ops.knn_gather, (p2, idx, lengths)),
        (ops.knn_gather_backward, (rows, idx, lengths, 6)),
        (ops.sample_farthest_points, (p2.detach(), lengths, None, None, 3, AUTOMATIC)),
    ]:
        torch.library.opcheck(operator, arguments)


def test_compiles_as_one_graph(device):
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in (7, 12):
        p1, p2 = (torch.rand(2, size + extra, 3, device=device, requires_grad=True) for extra in (0, 2))
        lengths = torch.tensor([size, 2], device=device)
        passes = [function(p1, p2, lengths, lengths) for function in (compiled, everything)]
        assert_equal(*passes)
        losses = [sum(result.square().sum() for result in results) for results in passes]
        torch.testing.assert_close(*(torch.autograd.grad(loss, (p1, p2)) for loss in losses))


def test_func_transforms_use_the_torch_backend(device):
    p1, p2 = torch.rand(2, 1, 6, 3, device=device)

    def loss(points):
        return sum(result.square().sum() for result in everything(points, p2 + points))

    found = torch.func.grad(loss)(p1)
    torch.testing.assert_close(found, torch.autograd.grad(loss(p1.requires_grad_()), p1)[0])


@pytest.mark.parametrize("shape", [(2, 100, 3), (2, 20_000, 3), (1, 20_000, 8)])
def test_replays_in_a_cuda_graph(gpu, assert_replays, shape):
    points, lengths = torch.rand(shape, device=gpu), torch.full(shape[:1], shape[1] - 9, device=gpu)
    assert_replays(lambda: everything(points[:, :64], points, None, lengths, k=8), points)
