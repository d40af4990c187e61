"""Point-cloud search and sampling against PyTorch3D, cdist with topk, SciPy's cKDTree and fpsample."""

from functools import partial

import torch
from point_clouds import make_clouds

import kernels_py
from kbuild.bench import Decline, benchmark, optional
from kernels_py.clouds import BRUTE_FORCE

pytorch3d = optional("pytorch3d.ops")
spatial = optional("scipy.spatial")
fpsample = optional("fpsample")

SHAPED = ("surface", "lidar", "clusters", "duplicates")


def cases(names, *rows):
    """Rows hold the named sizes, then optionally the dimension and the kind of cloud."""
    keys = (*names.split(), "D", "cloud")
    return [dict(zip(keys, row, strict=False)) for row in rows]


def decline_if_slow(case, work, *, cpu, cuda):
    if work > {"cpu": cpu, "cuda": cuda}[case.device]:
        raise Decline("a call would take too long")


def each_cloud(points, lengths):
    counts = [points.shape[1]] * len(points) if lengths is None else lengths.tolist()
    return [cloud[:count].detach().numpy() for cloud, count in zip(points, counts, strict=True)]


def mostly_equal(actual, expected):
    """For peers that round differently, and so decide a few borderline points the other way."""
    return torch.isclose(actual, expected, rtol=1e-4, atol=1e-7).float().mean().item() > 0.99


# ---- Search. Distances are compared rather than indices, because the peers break ties as they like.

searches = partial(cases, "N Q P K")
CPU_SEARCHES = searches(
    (4, 1024, 4096, 16), (1, 16_384, 16_384, 16), (1, 20_000, 100_000, 8), (1, 4096, 8192, 64)
)
GPU_SEARCHES = searches(
    (32, 1024, 4096, 16),
    (8, 16_384, 16_384, 16),
    (1, 200_000, 200_000, 8),
    (4, 8192, 8192, 64),
    *((1, 50_000, 50_000, 16, 3, kind) for kind in SHAPED),
    (16, 50_000, 50_000, 16, 3, "uneven"),
    (8, 2048, 2048, 20, 64),
)


def search_inputs(case, n, q, p, dims, kind):
    (p1, lengths1), (p2, lengths2) = (make_clouds(kind, n, size, dims, case.device) for size in (q, p))
    case.size = n * (q + p)
    return p1, p2, lengths1, lengths2


def brute_force_peer(case, clouds, name, call, **options):
    def setup():
        p1, p2, *_ = clouds
        decline_if_slow(case, p1.numel() * p2.shape[1], cpu=7e7, cuda=5e11)
        return call

    case.peer(name, setup=setup, **options)


def cdist_with_topk(p1, p2, lengths1, lengths2, k):
    """In pieces of 2^28 distances. Uneven clouds go one by one."""
    if lengths1 is not None:
        dists = p1.new_zeros((*p1.shape[:2], k))
        for n, (queries, targets) in enumerate(zip(lengths1.tolist(), lengths2.tolist(), strict=True)):
            dists[n, :queries] = cdist_with_topk(p1[None, n, :queries], p2[None, n, :targets], None, None, k)
        return dists
    pieces = p1.split(max(1, 2**28 // (p2.shape[0] * p2.shape[1])), dim=1)
    return torch.cat([torch.cdist(piece, p2).topk(k, largest=False).values for piece in pieces], 1)


def kd_tree_peer(case, clouds, query, **options):
    """query(tree, queries, workers) for each cloud, on as many threads as torch has. Building is timed."""

    def setup():
        if case.device != "cpu":
            raise Decline("CPU only")
        pairs = list(zip(each_cloud(clouds[0], clouds[2]), each_cloud(clouds[1], clouds[3]), strict=True))
        # Sliding-midpoint splits are its faster kind.
        build = partial(spatial.cKDTree, balanced_tree=False)
        return lambda: [query(build(targets), queries, torch.get_num_threads()) for queries, targets in pairs]

    case.peer("cKDTree", setup=setup, backward=False, **options)


@benchmark(
    searches((1, 128, 512, 4)),
    cpu=CPU_SEARCHES
    + searches(*((1, 20_000, 20_000, 16, 3, kind) for kind in SHAPED[:3]), (1, 512, 2048, 20, 64)),
    cuda=GPU_SEARCHES + searches((1, 10**6, 10**6, 8), (1, 10**7, 10**7, 8)),
)
def knn_points(case, N, Q, P, K, D=3, cloud="uniform"):
    clouds = search_inputs(case, N, Q, P, D, cloud)
    case.ours("native", lambda: kernels_py.knn_points(*clouds, K=K).dists)
    if Q * P > 1e11:  # beyond every peer, so brute force checks a few of the queries
        few = (clouds[0][:, :256], *clouds[1:])
        case.reference(lambda: torch.ops.kernels_py.knn_points(*few, K, 2, BRUTE_FORCE)[0])
        case.check(lambda actual, expected: torch.equal(actual[:, :256], expected))
        return
    case.reference(lambda: torch.ops.kernels_py.knn_points(*clouds, K, 2, BRUTE_FORCE)[0])
    case.check(rtol=1e-5, atol=1e-12)
    brute_force_peer(case, clouds, "pytorch3d", lambda: pytorch3d.knn_points(*clouds, K=K).dists)
    if Q * P < 1e10:
        # cdist expands the square, so its error follows the size of the coordinates and not of the distance.
        error = 1e-5 * max(points.square().sum(2).max().item() for points in clouds[:2])
        call = partial(cdist_with_topk, *clouds, K)
        brute_force_peer(case, clouds, "cdist+topk", call, output=torch.square, atol=error, backward=False)
    kd_tree_peer(
        case,
        clouds,
        lambda tree, queries, workers: tree.query(queries, K, workers=workers)[0],
        output=lambda found: torch.stack([torch.from_numpy(dists) for dists in found]).square().float(),
    )
    if (Q, P) == (1024, 4096):
        case.backward(*clouds[:2], compare=lambda *grads: all(map(mostly_equal, *grads)))


@benchmark(searches((1, 128, 512, 4)), cpu=CPU_SEARCHES, cuda=GPU_SEARCHES)
def ball_query(case, N, Q, P, K, D=3, cloud="uniform"):
    """The radius gives a typical query K hits."""
    clouds = search_inputs(case, N, Q, P, D, cloud)
    probes = kernels_py.knn_points(clouds[0][:1, :: Q // 128], clouds[1][:1], K=K)
    radius = max(probes.dists[..., -1].median().sqrt().item() * 1.001, 1e-6)

    def run(module):
        return lambda: module.ball_query(*clouds, K=K, radius=radius, return_nn=case.device != "cpu").idx

    def lowest(found):
        rows = [[(hits + [-1] * K)[:K] for hits in lists] for lists in found]
        return torch.tensor(rows)

    case.ours("native", run(kernels_py))
    case.reference(lambda: torch.ops.kernels_py.ball_query(*clouds, K, radius, BRUTE_FORCE)[1])
    brute_force_peer(case, clouds, "pytorch3d", run(pytorch3d), compare=mostly_equal)
    kd_tree_peer(
        case,
        clouds,
        lambda tree, queries, workers: tree.query_ball_point(
            queries, radius, workers=workers, return_sorted=True
        ),
        output=lowest,
        compare=mostly_equal,
    )


@benchmark(cpu=cases("N Q P K", (4, 1024, 4096, 16, 64)), cuda=cases("N Q P K", (32, 1024, 4096, 16, 64)))
def knn_gather(case, N, Q, P, K, D):
    features = torch.randn(N, P, D, device=case.device)
    idx = torch.randint(P, (N, Q, K), device=case.device)
    batch = torch.arange(N, device=case.device)[:, None, None]

    case.ours("native", lambda: kernels_py.knn_gather(features, idx))
    case.peer("indexing", lambda: features[batch, idx])
    case.peer("pytorch3d", lambda: pytorch3d.knn_gather(features, idx), backward=case.device != "cpu")
    case.bytes = features.nbytes + idx.nbytes + idx.numel() * D * 4
    case.backward(features, rtol=1e-4, atol=1e-4)


# ---- Sampling

samplings = partial(cases, "N P K")


def samples_alike(points, lengths, picked, _):
    """Against our picks from the same start, since fpsample starts where it likes.

    One pick that rounding decides otherwise changes all later ones, but hardly the last pick's distance.
    """

    def last_gap(idx):
        picks = kernels_py.knn_gather(points, idx[:, None]).squeeze(1)
        return kernels_py.knn_points(picks[:, -1:], picks[:, :-1]).dists

    picked = picked.to(points.device)
    _, ours = kernels_py.sample_farthest_points(points, lengths, picked.shape[1], start_idxs=picked[:, 0])
    return torch.allclose(last_gap(picked), last_gap(ours), rtol=0.05)


@benchmark(
    samplings((1, 1024, 64)),
    cpu=samplings((8, 4096, 1024), (1, 40_000, 2048), (1, 200_000, 4096), (1, 100_000, 1024, 3, "lidar")),
    cuda=samplings(
        (32, 4096, 1024),
        (8, 40_000, 2048),
        (1, 200_000, 4096),
        *((1, 50_000, 1024, 3, kind) for kind in SHAPED),
        (16, 50_000, 128, 3, "uneven"),
        (8, 2048, 512, 64),
        (1, 10**7, 4096),
    ),
)
def sample_farthest_points(case, N, P, K, D=3, cloud="uniform"):
    points, lengths = make_clouds(cloud, N, P, D, case.device)
    case.size = N * P

    def with_pytorch3d():
        decline_if_slow(case, P * K * (N if case.device == "cpu" else 1), cpu=4e7, cuda=1e9)
        return lambda: pytorch3d.sample_farthest_points(points, lengths, K)[1]

    def with_fpsample(height):
        if case.device != "cpu":
            raise Decline("CPU only")
        sample, arrays = fpsample.bucket_fps_kdline_sampling, each_cloud(points, lengths)
        return lambda: [sample(array, K, height, start_idx=0) for array in arrays]

    case.ours("native", lambda: kernels_py.sample_farthest_points(points, lengths, K)[1])
    case.reference(
        lambda: torch.ops.kernels_py.sample_farthest_points(points, lengths, None, None, K, BRUTE_FORCE)
    )
    similar = partial(samples_alike, points, lengths)
    case.peer("pytorch3d", setup=with_pytorch3d, compare=similar)
    # Its fastest exact method, whose best tree height is near one of these.
    for height in (P.bit_length() - 10, P.bit_length() - 8):
        case.peer(
            f"fpsample h={height}",
            setup=partial(with_fpsample, height),
            output=lambda found: torch.stack([torch.from_numpy(idx.astype("int64")) for idx in found]),
            compare=similar,
        )
