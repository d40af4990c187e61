"""Exact neighbour search in batches of point clouds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernels_py.backends import Backend, Operator
from kernels_py.checks import ArgumentError, Dim, check_same_device, check_same_dtype, check_shape
from kernels_py.clouds import AUTOMATIC, below, check_clouds, check_count, checked_lengths, distances
from kernels_py.folds import widened
from kernels_py.gather import gather_native, gather_reference, knn_gather, scatter_add
from kernels_py.library import NativeOp

# The torch backend holds about this many distances at a time.
_CHUNK_PAIRS = 2**22


class Neighbours(NamedTuple):
    """`dists` and `idx` are `(N, P1, K)`. `knn`, if asked for, holds the neighbours: `(N, P1, K, D)`."""

    dists: Tensor
    idx: Tensor
    knn: Tensor | None


def knn_points(
    p1: Tensor,
    p2: Tensor,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
    norm: int = 2,
    K: int = 1,
    version: int = -1,
    return_nn: bool = False,
    return_sorted: bool = True,
) -> Neighbours:
    """For each query of `p1` `(N, P1, D)`, the `K` nearest of `p2` `(N, P2, D)`, by (distance, index).

    Distances are squared Euclidean for `norm=2`, and sums of absolute differences for `norm=1`. The lengths
    count each cloud's valid leading points. Slots without a neighbour have index 0 and distance 0. `version`
    and `return_sorted` are accepted for PyTorch3D's callers, and change nothing.
    """
    if norm not in (1, 2):
        raise ArgumentError(f"norm is {norm!r}. Support for 1 or 2 norm only")
    dists, idx = _knn(p1, p2, lengths1, lengths2, check_count(K), int(norm))
    return Neighbours(dists, idx, knn_gather(p2, idx, lengths2) if return_nn else None)


def ball_query(
    p1: Tensor,
    p2: Tensor,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
    K: int = 500,
    radius: float = 0.2,
    return_nn: bool = True,
    skip_points_outside_cube: bool = False,
) -> Neighbours:
    """For each query of `p1` `(N, P1, D)`, the first `K` of `p2` `(N, P2, D)` strictly within `radius`.

    They are the lowest indices, in order, and need not be the nearest. Distances are squared. Slots without a
    neighbour have index -1 and zeros. `skip_points_outside_cube` is accepted for PyTorch3D's callers, and
    changes nothing.
    """
    if not radius >= 0:
        raise ArgumentError(f"radius must be zero or more, got {radius}")
    dists, idx = _ball(p1, p2, lengths1, lengths2, check_count(K), float(radius))
    return Neighbours(dists, idx, knn_gather(p2, idx) if return_nn else None)


def _check_tensors(p1: Tensor, p2: Tensor, lengths1: Tensor | None, lengths2: Tensor | None) -> None:
    check_same_device(p1=p1, p2=p2)
    check_same_dtype(p1=p1, p2=p2)
    check_clouds(p1, "p1", lengths1=lengths1)
    check_shape(p2, Dim("N", p1.shape[0]), Dim("P"), Dim("D", p1.shape[2]), name="p2")
    check_clouds(p2, "p2", lengths2=lengths2)


def _differences(p1: Tensor, neighbours: Tensor, idx: Tensor) -> Tensor:
    return torch.where(idx[..., None] >= 0, p1[:, :, None] - neighbours, 0)


# ---- The torch backend


def _search_reference(
    operator: str,
    clouds: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
    k: int,
    norm: int,
    first: Callable[[Tensor, Tensor], Tensor],
) -> tuple[Tensor, Tensor]:
    """`first(distances, valid targets)` lists each query's neighbours in order, followed by -1."""
    _check_tensors(*clouds)
    p1, p2 = widened(clouds[0]), widened(clouds[1])
    queries = below(p1.shape[1], checked_lengths(operator, clouds[2], p1))
    targets = below(p2.shape[1], checked_lengths(operator, clouds[3], p2))[:, None]
    chunks = []
    for chunk in torch.split(p1.detach(), max(1, _CHUNK_PAIRS // max(1, targets.numel())), dim=1):
        listed = first(distances(chunk[:, :, None], p2.detach()[:, None], norm), targets)[..., :k]
        chunks.append(torch.cat([listed, listed.new_full((*listed.shape[:2], k - listed.shape[2]), -1)], 2))
    idx = torch.where(queries[..., None], torch.cat(chunks, 1), -1)
    differences = _differences(p1, gather_reference(p2, idx, None), idx)
    return distances(differences, differences.new_zeros(p1.shape[2]), norm).to(clouds[0].dtype), idx


def _knn_reference(
    p1: Tensor, p2: Tensor, lengths1: Tensor | None, lengths2: Tensor | None, k: int, norm: int
) -> tuple[Tensor, Tensor]:
    def nearest(dists: Tensor, valid: Tensor) -> Tensor:
        # NaN sorts last, and padding has the highest indices.
        order = torch.where(valid & ~dists.isnan(), dists, torch.nan).argsort(dim=2, stable=True)
        return torch.where(valid, order, -1)

    dists, idx = _search_reference("knn_points", (p1, p2, lengths1, lengths2), k, norm, nearest)
    return dists, idx.clamp(min=0)


def _ball_reference(
    p1: Tensor, p2: Tensor, lengths1: Tensor | None, lengths2: Tensor | None, k: int, radius: float
) -> tuple[Tensor, Tensor]:
    def within(dists: Tensor, valid: Tensor) -> Tensor:
        reach = dists.new_ones(()) * radius
        hits, order = (
            (valid & (dists < reach * reach)).to(torch.uint8).sort(dim=2, descending=True, stable=True)
        )
        return torch.where(hits > 0, order, -1)

    return _search_reference("ball_query", (p1, p2, lengths1, lengths2), k, 2, within)


# ---- The native backend


def _search_fake(
    p1: Tensor,
    p2: Tensor,
    lengths1: Tensor | None,
    lengths2: Tensor | None,
    k: int,
    metric: float,
    method: int,
) -> tuple[Tensor, Tensor]:
    _check_tensors(p1, p2, lengths1, lengths2)
    shape = (*p1.shape[:2], k)
    return p1.new_empty(shape), p1.new_empty(shape, dtype=torch.int64)


def _gradient_fake(p1: Tensor, p2: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return p1.new_empty(p1.shape), p2.new_empty(p2.shape)


def _save_ball(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.norm = 2
    ctx.save_for_backward(*inputs[:4], output[1])
    ctx.set_materialize_grads(False)  # or backward would fill a tensor of zeros for the indices


def _save_knn(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _save_ball(ctx, inputs, output)
    ctx.norm = inputs[5]


def _composed_gradient(
    p1: Tensor,
    p2: Tensor,
    lengths1: Tensor | None,
    lengths2: Tensor | None,
    idx: Tensor,
    grad: Tensor,
    norm: int,
) -> tuple[Tensor, Tensor]:
    """The fused gradient kernel in steps that can be differentiated, and have a deterministic form."""
    rows = below(idx.shape[1], checked_lengths("knn_points", lengths1, p1))
    slots = below(idx.shape[2], checked_lengths("knn_points", lengths2, p2))
    idx = torch.where(rows[:, :, None] & slots[:, None], idx, -1)
    differences = _differences(widened(p1), gather_native(widened(p2), idx, None), idx)
    slopes = 2 * differences if norm == 2 else differences.sign()
    shares = torch.where(idx >= 0, widened(grad), 0)[..., None] * slopes
    return shares.sum(2).to(p1.dtype), -scatter_add(shares, idx, None, p2.shape[1]).to(p2.dtype)


def _search_backward(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 7
    composed = torch.is_grad_enabled() or (grad.is_cuda and torch.are_deterministic_algorithms_enabled())
    gradient: Callable[..., Any] = _composed_gradient if composed else _gradient_native
    return *gradient(*ctx.saved_tensors, grad, ctx.norm), None, None, None, None, None


_gradient_native = NativeOp("neighbour_distances_backward", fake=_gradient_fake)
_knn_native = NativeOp("knn_points", fake=_search_fake, setup_context=_save_knn, backward=_search_backward)
_ball_native = NativeOp("ball_query", fake=_search_fake, setup_context=_save_ball, backward=_search_backward)
_knn = Operator(
    "knn_points",
    reference=_knn_reference,
    native=Backend(lambda *args: _knn_native(*args, AUTOMATIC)),
    autocast_float32=True,
)
_ball = Operator(
    "ball_query",
    reference=_ball_reference,
    native=Backend(lambda *args: _ball_native(*args, AUTOMATIC)),
    autocast_float32=True,
)
