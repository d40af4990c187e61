"""Compositing and silhouette blending against PyTorch3D and plain PyTorch."""

from types import SimpleNamespace

import torch
from native_and_plain import add_backends

import kernels_py
from kbuild.bench import benchmark, optional

compositing = optional("pytorch3d.renderer.compositing")
blending = optional("pytorch3d.renderer.blending")


def scenes(*rows):
    return [dict(zip(("N", "K", "size", "C", "P", "slots"), row, strict=True)) for row in rows]


TINY = scenes((1, 4, 64, 3, 1000, "random"))
CPU = scenes((1, 10, 256, 3, 200_000, "random"), (1, 16, 64, 32, 20_000, "random"))
GPU = scenes((4, 10, 512, 3, 200_000, "random"), (4, 32, 256, 32, 200_000, "random"))
MORE_GPU = scenes(
    (4, 10, 512, 3, 200_000, "popular"),
    (4, 32, 256, 32, 200_000, "popular"),
    (4, 10, 512, 3, 200_000, "rasterised"),
    (2, 7, 300, 10, 50, "random"),
)


def composite(case, name, N, K, size, C, P, slots):
    """Slots name "random" points; half of them name one ("popular"); or they are "rasterised"."""
    with torch.device(case.device):
        if slots == "rasterised":  # Points are four pixels wide, back slots are empty, and K and C come last.
            coarse = torch.randint(P, (N, size // 4, size // 4, K))
            coarse[torch.arange(K) > torch.randint(K, (N, size // 4, size // 4, 1))] = -1
            indices = coarse.repeat_interleave(4, 1).repeat_interleave(4, 2).permute(0, 3, 1, 2)
            features = torch.rand(P, C).T
        else:
            indices, features = torch.randint(P, (N, K, size, size)), torch.rand(C, P)
        if slots == "popular":
            indices[torch.rand(indices.shape) < 0.5] = 7
        alphas = 0.05 + 0.9 * torch.rand_like(indices, dtype=torch.float32)

    def sums_agree(actual, expected):  # Millions of terms may meet in one point, in any order.
        return all(
            (ours - exact).norm() <= 1e-3 * exact.norm() for ours, exact in zip(actual, expected, strict=True)
        )

    # Plain PyTorch adds up one point's gradient in a single thread, which would take seconds.
    uneven = slots != "random" or P < 1000
    add_backends(case, lambda: getattr(kernels_py, name)(indices, alphas, features), plain=not uneven)
    case.peer("pytorch3d", lambda: getattr(compositing, name)(indices, alphas, features))
    case.check(rtol=1e-4, atol=1e-5)
    case.bytes = indices.nbytes + alphas.nbytes + features.nbytes + N * C * size * size * 4
    if size <= 64 and K == 4:
        case.metric = "host"
    case.backward(alphas, features, bytes=case.bytes + alphas.nbytes + features.nbytes, compare=sums_agree)


@benchmark(TINY, cpu=CPU, cuda=GPU + MORE_GPU)
def alpha_composite(case, **scene):
    composite(case, "alpha_composite", **scene)


@benchmark([], cpu=CPU[:1], cuda=GPU)
def norm_weighted_sum(case, **scene):
    composite(case, "norm_weighted_sum", **scene)


@benchmark([], cpu=CPU[:1], cuda=GPU)
def weighted_sum(case, **scene):
    composite(case, "weighted_sum", **scene)


def meshes(*rows):
    return [dict(zip(("N", "size", "K", "empty"), row, strict=True)) for row in rows]


@benchmark(
    meshes((1, 64, 4, 0.0)),
    cpu=meshes((1, 256, 50, 0.0), (1, 128, 100, 0.9)),
    cuda=meshes((8, 256, 50, 0.0), (4, 1024, 100, 0.9), (16, 512, 3, 0.5)),
)
def sigmoid_alpha_blend(case, N, size, K, empty):
    shape = (N, size, size, K)
    with torch.device(case.device):
        colors, dists = torch.rand(*shape, 3), 1e-4 * (3 + torch.randn(shape))
        filled = (2 * torch.rand(N, size, size, 1) * (1 - empty) * K).round() if empty else K
        faces = torch.where(torch.arange(K) < filled, torch.randint(10_000, shape), -1)
    fragments, params = SimpleNamespace(pix_to_face=faces, dists=dists), kernels_py.BlendParams()

    add_backends(case, lambda: kernels_py.sigmoid_alpha_blend(colors, fragments, params))
    case.peer("pytorch3d", lambda: blending.sigmoid_alpha_blend(colors, fragments, params))
    case.check(rtol=1e-4, atol=1e-5)
    # Every face index, the distances of the valid slots, and a colour in and out for each pixel.
    read = faces.nbytes + 4 * int((faces >= 0).sum())
    case.bytes = read + 28 * N * size * size
    if size <= 64:
        case.metric = "host"
    case.backward(dists, bytes=read + dists.nbytes + 4 * N * size * size, rtol=1e-3, atol=0.05)
