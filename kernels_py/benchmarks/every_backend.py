"""Shared by the benchmarks of reductions, scans, segments and histograms."""

from functools import partial

import kernels_py
from kbuild.bench import Decline, optional

cupy = optional("cupy")


def add_every_backend(case, call, *, plain=True, **options):
    """Time `call` with each backend forced. One that declines is shown as such, with its reason."""

    def prepare(name):
        call()
        served = kernels_py.last_dispatch()
        if served.backend != name:
            raise Decline(served.declined[name])
        return call

    for name in kernels_py.built_backends(case.device):
        if plain or name != "torch":
            forced = partial(kernels_py.accelerators, [name])
            case.ours(f"{name} backend", setup=partial(prepare, name), context=forced, **options)


def add_array_peer(case, function, *tensors, **options):
    """Time `function(module, *arrays)` in CuPy on a GPU, and in NumPy on the CPU."""

    def prepare():
        module = cupy if case.device == "cuda" else optional("numpy")
        arrays = [module.asarray(tensor.detach()) for tensor in tensors]
        return lambda: module.asarray(function(module, *arrays))

    case.peer("cupy" if case.device == "cuda" else "numpy", setup=prepare, backward=False, **options)
