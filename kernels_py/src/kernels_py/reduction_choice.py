"""Which backend is fastest at reducing `(outer, length, inner)`, where `columns` is `outer * inner`.

The limits were measured on an H100 and an AMD EPYC. tests/studies/backend_choice.py checks those for GPUs.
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
        return "native"
    if dtype.itemsize < 4:
        # Where four columns are aligned torch loads them at once, which pays on columns of middling length.
        packs = inner % 4 == 0 and inner >= 2**13 and 2**4 < length <= 2**8 and columns * length >= 2**23
        return "torch" if packs else "native"
    # Otherwise the others keep up only where all run at the speed of memory.
    if columns * length < 2**26:
        return "native"
    if columns == 1:
        return "native" if fold != SUM else "cub" if has_cub else "torch"
    return "torch" if inner >= 2**15 and length > 2**5 else "native"


def _torch_widens_first(dtype: torch.dtype, fold: int) -> bool:
    """torch makes an int64 copy of the whole tensor for these."""
    return fold in (SUM, PROD) and dtype in _NARROW_INTEGERS
