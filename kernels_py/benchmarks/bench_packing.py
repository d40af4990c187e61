"""Packed and padded batches against PyTorch3D, ATen's jagged operators and plain PyTorch."""

import torch
from native_and_plain import add_backends

import kernels_py
from kbuild.bench import benchmark, optional

pytorch3d = optional("pytorch3d.ops")


def shapes(*rows):
    return [{"N": n, "M": m, "D": d, "lengths": lengths} for n, m, d, lengths in rows]


TINY = shapes((3, 24, 4, "even"))
CPU = shapes(
    (32, 50_000, 3, "even"),
    (32, 5000, 64, "even"),
    (200_000, 16, 4, "even"),
    (8, 500_000, 1, "even"),
    (64, 50_000, 3, "skewed"),
)
GPU = shapes(
    (32, 50_000, 3, "even"),
    (32, 20_000, 64, "even"),
    (4096, 256, 128, "even"),
    (200_000, 16, 4, "even"),
    (8, 500_000, 1, "even"),
    (64, 500_000, 3, "skewed"),
    (2_000_000, 6, 1, "even"),
)


def offsets_of(case, n, m, lengths):
    """Lengths are uniform in [M/2, M] ("even"), or one is M and the rest are under 1000 ("skewed")."""
    sizes = torch.randint(m // 2, m + 1, (n,)) if lengths == "even" else torch.randint(1000, (n,))
    if lengths == "skewed":
        sizes[n // 2] = m
    if n * m < 1000:
        case.metric = "host"
    offsets = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)]).to(case.device)
    return offsets, offsets[:-1], int(sizes.sum())


@benchmark(TINY, cpu=CPU, cuda=GPU)
def packed_to_padded(case, N, M, D, lengths):
    offsets, starts, rows = offsets_of(case, N, M, lengths)
    packed = torch.randn(rows, D, device=case.device)
    aten = torch.ops.aten._jagged_to_padded_dense_forward.default

    add_backends(case, lambda: kernels_py.packed_to_padded(packed, starts, M))
    case.peer("pytorch3d", lambda: pytorch3d.packed_to_padded(packed, starts, M))
    case.peer("aten", lambda: aten(packed, [offsets], [M]), backward=False)
    case.bytes = (rows + N * M) * D * 4
    if N * M < 1000:  # The backward pass is padded_to_packed, so only its overhead needs a case.
        case.backward(packed, together=True)


@benchmark(TINY)
def packed_to_padded_with_grad(case, N, M, D, lengths):
    _, starts, rows = offsets_of(case, N, M, lengths)
    packed = torch.randn(rows, D, device=case.device, requires_grad=True)

    add_backends(case, lambda: kernels_py.packed_to_padded(packed, starts, M))
    case.peer("pytorch3d", lambda: pytorch3d.packed_to_padded(packed, starts, M))


@benchmark(TINY, cpu=CPU, cuda=GPU)
def padded_to_packed(case, N, M, D, lengths):
    offsets, starts, rows = offsets_of(case, N, M, lengths)
    padded = torch.randn(N, M, D, device=case.device)
    aten = torch.ops.aten._padded_dense_to_jagged_forward.default

    add_backends(case, lambda: kernels_py.padded_to_packed(padded, starts, rows))
    case.peer("pytorch3d", lambda: pytorch3d.padded_to_packed(padded, starts, rows))
    case.peer("aten", lambda: aten(padded, [offsets], rows))
    case.bytes = 2 * rows * D * 4
