"""Histograms of normal values against torch, CuPy and NumPy."""

import torch
from every_backend import add_array_peer, add_every_backend

import kernels_py
from kbuild.bench import benchmark

LIMITS = (-4.0, 4.0)


def sizes(*rows):
    return [{"n": n, "bins": bins, "edges": edges} for n, bins, edges in rows]


@benchmark(
    sizes((10**4, 16, "even")),
    cpu=sizes((2**23, 256, "even"), (2**21, 256, "uneven"), (2**23, 65536, "even")),
    cuda=sizes((2**26, 256, "even"), (2**26, 256, "uneven"), (2**28, 65536, "even")),
)
def histogram(case, n, bins, edges):
    x = torch.randn(n, device=case.device)
    if edges == "uneven":
        bins = torch.linspace(-2, 2, bins + 1, device=case.device).sinh()

    def call():
        return kernels_py.histogram(x, bins, LIMITS)[0]

    def close(actual, expected):
        """The peers round values next to an edge in their own ways."""
        return bool((torch.as_tensor(actual).to(expected) - expected).abs().sum() <= n / 50)

    add_every_backend(case, call)
    case.reference(call, context=lambda: kernels_py.accelerators(["torch"]))
    if edges == "even":
        case.peer("torch", lambda: torch.histc(x, bins, *LIMITS), compare=close)
        add_array_peer(case, lambda module, array: module.histogram(array, bins, LIMITS)[0], x, compare=close)
    else:
        if case.device == "cpu":
            case.peer("torch", lambda: torch.histogram(x, bins).hist, compare=close)
        add_array_peer(case, lambda module, *arrays: module.histogram(*arrays)[0], x, bins, compare=close)
    case.bytes = x.nbytes
