"""Shared by the benchmarks of packing, rays and compositing."""

from functools import partial

import kernels_py


def add_backends(case, call, *, plain=True):
    """Time `call` on the native backend against the `torch` one, which is both reference and peer."""
    case.ours("native", call, context=partial(kernels_py.accelerators, ["native"]))
    on_torch = partial(kernels_py.accelerators, ["torch"])
    case.reference(call, context=on_torch)
    if plain:
        case.peer("plain torch", call, context=on_torch)
