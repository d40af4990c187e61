"""Reductions and scans against torch, CuPy and NumPy."""

import math
import random

import torch
from every_backend import add_array_peer, add_every_backend

import kernels_py
from kbuild.bench import benchmark, grid

IN_TORCH = {"sum": torch.sum, "prod": torch.prod, "min": torch.amin, "max": torch.amax}
IN_TORCH |= {"argmin": torch.argmin, "argmax": torch.argmax}


def shapes(*rows):
    return [{"shape": shape, "axis": axis} for shape, axis in rows]


def random_tensor(case, shape, *, near_one=False):
    values = torch.randn(*map(int, str(shape).split("x")), device=case.device)
    return 1 + values / 100 if near_one else values


def time_reduction(case, name, shape, axis, *, peers=True):
    a = random_tensor(case, shape, near_one=name == "prod")
    arguments = () if axis is None else (axis,)
    ours = getattr(kernels_py, name)

    add_every_backend(case, lambda: ours(a, axis))
    if peers:
        case.peer("torch", lambda: IN_TORCH[name](a, *arguments))
        # NumPy adds down columns in one long chain.
        add_array_peer(
            case, lambda module, array: getattr(array, name)(axis), a, atol=1e-6 * a.numel() + 1e-3
        )
    else:
        case.ours("default", lambda: ours(a, axis))
    expected = IN_TORCH[name](a.double(), *arguments)
    case.reference(lambda: expected.float() if expected.is_floating_point() else expected)
    case.check(rtol=0, atol=1e-5 * math.sqrt(a.numel() / expected.numel()) if name in ("sum", "prod") else 0)
    case.bytes = a.nbytes + expected.numel() * (8 if name.startswith("arg") else 4)


@benchmark(
    shapes((1000, None)),
    cpu=shapes(("4194304x3", 0), ("4194304x3", 1)),
    cuda=shapes((2**26, None), ("8192x8192", 0), ("16777216x3", 1), ("4194304x16", 1)),
    name="sum",
)
def sums(case, shape, axis):
    time_reduction(case, "sum", shape, axis)


@benchmark(cpu=shapes((2**24, None)), cuda=shapes(("1048576x64", 1)))
def argmax(case, shape, axis):
    time_reduction(case, "argmax", shape, axis)


@benchmark(grid(fold=["prod", "min", "max", "argmin"], shape=["1048576x16"], axis=[1]))
def other_folds(case, fold, shape, axis):
    time_reduction(case, fold, shape, axis)


def drawn_shapes(count, seed):
    """Shapes that no threshold was tuned on: 2^12 to 2^26 elements, split at random between two axes."""
    generator = random.Random(seed)
    for _ in range(count):
        exponent, share = generator.uniform(12, 26), generator.random()
        shape = f"{round(2 ** (exponent * share))}x{round(2 ** (exponent * (1 - share)))}"
        yield {
            "fold": generator.choice(["sum", "max", "argmax"]),
            "shape": shape,
            "axis": generator.randrange(2),
        }


@benchmark(cuda=list(drawn_shapes(8, seed=2027)))
def default_choice(case, fold, shape, axis):
    time_reduction(case, fold, shape, axis, peers=False)


@benchmark(
    shapes((1000, None)),
    cpu=shapes((2**24, None), ("524288x8", 0)),
    cuda=shapes((2**26, None), ("4096x4096", 0), ("4096x4096", 1), ("4x16777216", 1), ("4194304x8", 0)),
)
def cumsum(case, shape, axis):
    a = random_tensor(case, shape)
    dim = axis or 0
    length = a.shape[dim]
    lines = a.movedim(dim, -1).reshape(-1, length)
    # torch gives a strided line to one GPU thread, which takes over a second here.
    plain = case.device == "cpu" or a.dim() == 1 or dim == 1 or length < 10**6

    def expected():
        if len(lines) > 8:
            return a.double().cumsum(dim).float()
        return torch.stack([line.double().cumsum(0) for line in lines]).movedim(-1, dim).view_as(a).float()

    add_every_backend(case, lambda: kernels_py.cumsum(a, axis), plain=plain)
    if plain:
        case.peer("torch", lambda: a.cumsum(dim))
    add_array_peer(case, lambda module, array: array.cumsum(axis), a, atol=1e-6 * length + 1e-3)
    case.reference(expected)
    case.check(rtol=0, atol=1e-4 * math.sqrt(length))
    case.bytes = 2 * a.nbytes


@benchmark(shapes(("65536x256", 1)))
def cumprod(case, shape, axis):
    a = random_tensor(case, shape, near_one=True)
    add_every_backend(case, lambda: kernels_py.cumprod(a, axis))
    case.peer("torch", lambda: a.cumprod(axis))
    add_array_peer(case, lambda module, array: array.cumprod(axis), a)
    case.reference(lambda: a.double().cumprod(axis).float())
    case.check(rtol=1e-4)
    case.bytes = 2 * a.nbytes
