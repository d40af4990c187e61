"""Host time of the argument checks and of the choice of backend, against hand-written equivalents."""

import torch

import kernels_py
from kbuild.bench import benchmark, grid
from kernels_py.backends import Backend, Operator


@benchmark(grid(tensors=[1, 6]))
def check_shape(case, tensors):
    group = [torch.empty(5, 7, 3, device=case.device) for _ in range(tensors)]

    def with_dims():
        n, p = kernels_py.Dim("N"), kernels_py.Dim("P")
        for tensor in group:
            kernels_py.check_shape(tensor, n, p, 3, name="points")
        return n.value

    def by_hand():
        n, p, _ = group[0].shape
        return n if all(tensor.shape == (n, p, 3) for tensor in group) else None

    case.ours("python", with_dims)
    case.yardstick("by hand", by_hand)
    case.reference(by_hand)
    case.metric = "host"


@benchmark([{}])
def choose_backend(case):
    tensor = torch.empty(3, device=case.device)
    operator = Operator("dim", reference=torch.Tensor.dim, native=Backend(torch.Tensor.dim))
    case.ours("through the list", lambda: operator(tensor))
    case.yardstick("direct", lambda: tensor.dim())
    case.reference(tensor.dim)
    case.metric = "host"
