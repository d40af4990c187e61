"""Histograms with exact counts, whose bins are defined by the edges that they return."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernels_py.backends import Backend, Operator
from kernels_py.checks import ArgumentError, Dim, check_dtype, check_same_device, check_shape, check_values
from kernels_py.folds import HALVES, NUMBERS, check_cap, check_tensor, widest_float
from kernels_py.library import NativeOp

_MAX_BINS = 2**30


def histogram(
    x: Tensor,
    bins: int | Sequence[float] | Tensor = 10,
    range: Sequence[float] | None = None,
    weights: Tensor | None = None,
    density: bool = False,
    *,
    max_temp_mem_MB: int = 64,
) -> tuple[Tensor, Tensor]:
    """Count the elements of `x` in each bin, and return `(hist, bin_edges)`.

    `bins` is the edges, or a number of even bins over `range`, which defaults to that of the data. Bin `i`
    holds `edges[i] <= x < edges[i + 1]`, and the last one also its upper edge; NaN and the rest are dropped.
    Counts are int64; `weights` are summed in float64, or in int64 if they are integers.
    """
    check_tensor(x, "x")
    check_cap(max_temp_mem_MB)
    if weights is not None:
        check_tensor(weights, "weights")
        weights = weights.detach()
    if x.is_complex() or isinstance(bins, str) or (weights is not None and weights.is_complex()):
        raise NotImplementedError("histogram takes neither complex numbers nor bins chosen by a named rule")
    if x.requires_grad:
        x = x.detach()

    if isinstance(bins, (int, torch.SymInt)) or getattr(bins, "ndim", None) == 0:
        count = _bin_count(bins)
        low, high = _range_of(x) if range is None else _given_range(range)
        hist, edges = _even(x, weights, count, *_usable_range(low, high, _edge_dtype(x)), max_temp_mem_MB)
    else:
        edges = _given_edges(bins, x.device)
        hist = _by_edges(x, weights, edges, max_temp_mem_MB)
    if density:
        wide = widest_float(x.device)
        hist = hist.to(wide) / (edges.to(wide).diff() * hist.sum())
    return hist, edges


def _bin_count(bins: Any) -> Any:
    count = bins if isinstance(bins, (int, torch.SymInt)) else bins.item()
    if isinstance(count, float) or not 1 <= count <= _MAX_BINS:
        raise ArgumentError(f"histogram: bins must be a whole number from 1 to {_MAX_BINS}, got {count}")
    return count


def _edge_dtype(x: Tensor) -> torch.dtype:
    return x.dtype if x.is_floating_point() else widest_float(x.device)


def _range_of(x: Tensor) -> tuple[float, float]:
    if x.numel() == 0:
        return 0.0, 1.0
    low, high = torch.stack(torch.aminmax(x)).tolist()
    return float(low), float(high)


def _given_range(range: Sequence[float]) -> tuple[float, float]:
    if len(range) != 2:
        raise ArgumentError(f"histogram: range must be (low, high), got {range}")
    return float(range[0]), float(range[1])


def _usable_range(low: float, high: float, dtype: torch.dtype) -> tuple[float, float]:
    largest = torch.finfo(dtype).max
    if not (-largest <= low <= high <= largest and high - low < math.inf):
        raise ArgumentError(
            f"histogram: the range must be in order and finite in {dtype}, got ({low}, {high}). "
            "Data that holds NaN or infinity needs an explicit range."
        )
    return (low - 0.5, high + 0.5) if low == high else (low, high)


def _given_edges(bins: Any, device: torch.device) -> Tensor:
    if isinstance(bins, Tensor):
        edges = bins.detach() if bins.is_floating_point() else bins.to(widest_float(device))
    else:
        edges = torch.tensor(bins, dtype=widest_float(device), device="cpu")
    check_shape(edges, Dim("B") + 1, name="bins")
    _bin_count(edges.shape[0] - 1)
    ordered, complaint = edges[1:] >= edges[:-1], "histogram: the edges in bins must not decrease or be NaN"
    if (
        torch.compiler.is_compiling()
        or edges.is_meta
        or (edges.is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        check_values(ordered, complaint)
    elif not ordered.all():
        raise ArgumentError(complaint)
    return edges.to(device)


def _check(x: Tensor, weights: Tensor | None) -> None:
    check_same_device(x=x, weights=weights)
    check_dtype(x, *NUMBERS, name="x")
    if weights is not None:
        if weights.shape != x.shape:
            raise ArgumentError("histogram: weights must have the shape of x")
        check_dtype(weights, *NUMBERS, name="weights")


def _total_dtype(weights: Tensor | None) -> torch.dtype:
    return (
        widest_float(weights.device) if weights is not None and weights.is_floating_point() else torch.int64
    )


# ---- The torch backend


def _by_edges_reference(x: Tensor, weights: Tensor | None, edges: Tensor, cap: int) -> Tensor:
    _check(x, weights)
    common = x.dtype if x.dtype == edges.dtype else widest_float(x.device)
    x, edges = x.flatten().to(common).contiguous(), edges.to(common).contiguous()
    # Slot 0 takes what is dropped.
    slots = torch.where(x <= edges[-1], torch.searchsorted(edges[:-1], x, right=True), 0)
    totals = x.new_zeros(edges.shape, dtype=_total_dtype(weights))
    added = totals.new_ones(1).expand(x.shape) if weights is None else weights.flatten().to(totals.dtype)
    return totals.index_add(0, slots, added)[1:]


def _even_reference(
    x: Tensor, weights: Tensor | None, bins: int, low: float, high: float, cap: int
) -> tuple[Tensor, Tensor]:
    edges = (
        torch.arange(bins + 1, dtype=widest_float(x.device), device=x.device) * ((high - low) / bins) + low
    )
    edges[-1:].fill_(high)
    edges = (edges.float() if x.dtype in HALVES else edges).to(_edge_dtype(x))
    return _by_edges_reference(x, weights, edges, cap), edges


# ---- The native and cub backends


def _even_fake(
    x: Tensor, weights: Tensor | None, bins: int, low: float, high: float, cub: bool, cap: int
) -> tuple[Tensor, Tensor]:
    _check(x, weights)
    return x.new_empty(bins, dtype=_total_dtype(weights)), x.new_empty(bins + 1, dtype=_edge_dtype(x))


def _by_edges_fake(x: Tensor, weights: Tensor | None, edges: Tensor, cap: int) -> Tensor:
    _check(x, weights)
    return x.new_empty(edges.shape[0] - 1, dtype=_total_dtype(weights))


_count_even = NativeOp("histogram_even", fake=_even_fake)
_count_by_edges = NativeOp("histogram_by_edges", fake=_by_edges_fake)


def _native_even(x: Tensor, weights: Tensor | None, bins: int, low: float, high: float, cap: int) -> Any:
    return _count_even(x, weights, bins, low, high, False, cap)


def _native_declines(x: Tensor, weights: Tensor | None, *_: Any) -> str | None:
    if (
        weights is not None
        and weights.is_cuda
        and weights.is_floating_point()
        and torch.are_deterministic_algorithms_enabled()
    ):
        return "its sums of float weights are not deterministic"
    return None


def _cub_even(x: Tensor, weights: Tensor | None, bins: int, low: float, high: float, cap: int) -> Any:
    return _count_even(x, weights, bins, low, high, True, cap)


def _cub_declines(x: Tensor, weights: Tensor | None, bins: int, *_: Any) -> str | None:
    if weights is not None or x.dtype != torch.float32:
        return "it takes only float32, without weights"
    if not 0 < x.numel() < 2**31:
        return "it counts from 1 to 2^31 - 1 elements"
    # Each of its blocks keeps a table in temporary memory, whatever the cap.
    return "it takes at most 4096 bins" if bins > 4096 else None


_even = Operator(
    "histogram",
    reference=_even_reference,
    native=Backend(_native_even, _native_declines),
    cub=Backend(_cub_even, _cub_declines),
)
_by_edges = Operator(
    "histogram", reference=_by_edges_reference, native=Backend(_count_by_edges, _native_declines)
)
