"""Exact farthest-point sampling of batches of point clouds."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from kernels_py.backends import Backend, Operator
from kernels_py.checks import ArgumentError, check_values
from kernels_py.clouds import (
    AUTOMATIC,
    as_int64,
    below,
    check_clouds,
    check_count,
    checked_lengths,
    distances,
)
from kernels_py.folds import widened
from kernels_py.gather import knn_gather
from kernels_py.library import NativeOp


def sample_farthest_points(
    points: Tensor,
    lengths: Tensor | None = None,
    K: int | Sequence[int] | Tensor = 50,
    random_start_point: bool = False,
    *,
    start_idxs: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Pick `K` of `points` `(N, P, D)`, each the farthest from all earlier picks, the lowest index on a tie.

    Returns the picks `(N, max K, D)` and their indices `(N, max K)`. `K` may give a count for each cloud, and
    `lengths` counts each cloud's valid leading points; slots beyond either have index -1 and zeros. The first
    pick is `start_idxs[n]`, or else a random valid point with `random_start_point`, or else point 0.
    """
    if not isinstance(points, Tensor):
        raise ArgumentError(f"points must be a tensor, got {type(points).__name__}")
    if lengths is not None and not isinstance(lengths, Tensor):
        raise ArgumentError(f"lengths must be an int64 tensor or None, got {type(lengths).__name__}")
    counts, most = _counts(K, points.device)
    if lengths is not None:
        lengths = as_int64(lengths)
        _check_lengths_on_host(points, lengths)
    coordinates = points.detach() if points.requires_grad else points
    if not (points.is_floating_point() or points.is_complex()):
        coordinates = points.float()  # as in PyTorch3D, so that the picks are the same
    if random_start_point and start_idxs is None:
        check_clouds(coordinates, "points", lengths=lengths)
        draws = torch.randint(2**62, points.shape[:1], device=points.device)
        start_idxs = draws % (max(points.shape[1], 1) if lengths is None else lengths.clamp(min=1))
    idx: Tensor = _sample(coordinates, lengths, counts, start_idxs, most)
    return knn_gather(points, idx.unsqueeze(1)).squeeze(1), idx


def _counts(k: int | Sequence[int] | Tensor, device: torch.device) -> tuple[Tensor | None, int]:
    """Each cloud's own count, if there are such, and the largest."""
    if isinstance(k, Tensor) and k.dim() > 0:
        if k.is_floating_point():
            raise ArgumentError(f"K must hold integers, got {k.dtype}")
        return k.to(device, torch.int64), check_count(k.max().item()) if k.numel() else 0
    if isinstance(k, (list, tuple)):
        counts = [check_count(count) for count in k]
        return torch.tensor(counts, dtype=torch.int64, device=device), max([0, *counts])
    return None, check_count(k)


def _check_lengths_on_host(points: Tensor, lengths: Tensor) -> None:
    """PyTorch3D's callers expect a ValueError on a GPU too. Where we cannot wait, the kernel asserts."""
    if not lengths.is_cuda or torch.compiler.is_compiling() or is_fake(lengths):
        return
    if torch.cuda.is_current_stream_capturing() or torch._C._are_functorch_transforms_active():
        return
    if points.dim() == 3 and lengths.numel() and (longest := int(lengths.max())) > points.shape[1]:
        raise ArgumentError(
            f"sample_farthest_points: lengths holds {longest}, which is outside [0, {points.shape[1]}]"
        )


def _sample_reference(
    points: Tensor, lengths: Tensor | None, counts: Tensor | None, start_idxs: Tensor | None, k: int
) -> Tensor:
    check_clouds(points, "points", lengths=lengths, K=counts, start_idxs=start_idxs)
    count, capacity, _ = points.shape
    lengths = checked_lengths("sample_farthest_points", lengths, points)
    if counts is not None:
        check_values(counts >= 0, "sample_farthest_points: K must not be negative")
    wanted = lengths.clamp(max=k) if counts is None else torch.minimum(lengths, counts)
    latest = torch.zeros_like(lengths) if start_idxs is None else torch.where(wanted > 0, start_idxs, 0)
    check_values(
        (wanted == 0) | ((latest >= 0) & (latest < lengths)),
        "sample_farthest_points: a start index is outside its cloud",
    )
    points = widened(points)
    clouds = torch.arange(count, device=points.device)
    # The distance to the nearest pick. A point that is not finite counts as picked, or it would win for ever.
    gaps = torch.where(below(capacity, lengths) & points.isfinite().all(2), torch.inf, 0).to(points.dtype)
    picks = [latest]
    for _ in range(min(k, capacity) - 1):
        gaps = torch.fmin(gaps, distances(points[clouds, picks[-1]][:, None], points, 2))
        picks.append(gaps.argmax(1))
    idx = torch.stack(picks + [latest] * (k - len(picks)), 1)[:, :k]
    return torch.where(below(k, wanted), idx, -1)


def _sample_fake(
    points: Tensor,
    lengths: Tensor | None,
    counts: Tensor | None,
    start_idxs: Tensor | None,
    k: int,
    method: int,
) -> Tensor:
    check_clouds(points, "points", lengths=lengths, K=counts, start_idxs=start_idxs)
    return points.new_empty((points.shape[0], k), dtype=torch.int64)


_sample_native = NativeOp("sample_farthest_points", fake=_sample_fake)
_sample = Operator(
    "sample_farthest_points",
    reference=_sample_reference,
    native=Backend(lambda *args: _sample_native(*args, AUTOMATIC)),
)
