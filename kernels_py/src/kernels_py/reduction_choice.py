"""Which backend is fastest at reducing `(outer, length, inner)`, where `columns` is `outer * inner`.

The limits are fitted to 7000 random shapes, dtypes and folds on an H100, and to a few dozen on an AMD EPYC.
`native` wins where rows are short, or columns too few to fill the machine.
"""

import torch

from kernels_py.folds import ARGMAX, ARGMIN, PROD, SUM

_NARROW_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32)


def fastest_on_cpu(columns: int, length: int, inner: int, dtype: torch.dtype, fold: int) -> str:
    indexes = fold in (ARGMIN, ARGMAX)
    if columns * length < (2**14 if indexes else 2**17):
        return "torch"  # Its call is 10 microseconds cheaper.
    if indexes or _torch_widens_first(dtype, fold):
        return "native"
    vectorises = length >= 32 if inner == 1 else inner >= 128
    return "torch" if vectorises or length == 1 else "native"


def fastest_on_gpu(
    columns: int, length: int, inner: int, dtype: torch.dtype, fold: int, has_cub: bool
) -> str:
    if _torch_widens_first(dtype, fold):
        return "native"
    if length == 1:
        return "torch"
    if fold in (ARGMIN, ARGMAX):
        saturates = columns > 2**19 if inner > 1 else length > 2**21 or (columns > 2**11 and length > 2**8)
    elif inner > 1:
        saturates = columns > 2**17 or length > 2**20
    elif columns == 1:
        # torch keeps to a single block for longer than the others, which pays only up to here.
        if length <= 2**14:
            return "cub" if has_cub and length * dtype.itemsize <= 2**14 else "torch"
        if has_cub:
            return "cub"
        saturates = length > 2**19
    elif has_cub:
        # CUB gives each row a block, which suits rows that are neither many and short nor few and long.
        shortest = 0 if columns <= 2**9 else 2**10 if fold in (SUM, PROD) else 2**12
        return "cub" if shortest < length <= (2**14 if columns <= 2**6 else 2**15) else "native"
    else:
        saturates = columns > 2**11 and length > 2**7
    return "torch" if saturates else "native"


def _torch_widens_first(dtype: torch.dtype, fold: int) -> bool:
    """torch makes an int64 copy of the whole tensor for these."""
    return fold in (SUM, PROD) and dtype in _NARROW_INTEGERS
