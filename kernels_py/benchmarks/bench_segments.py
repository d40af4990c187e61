"""Segment reductions and the CSR product against torch, torch-scatter, CuPy and SciPy."""

import math
import warnings

import torch
from every_backend import add_every_backend

import kernels_py
from kbuild.bench import benchmark, optional

cupy, cupy_sparse = optional("cupy"), optional("cupyx.scipy.sparse")
scipy_sparse = optional("scipy.sparse")
torch_scatter = optional("torch_scatter")


def offsets_of(lengths):
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def power_law(count, mean, longest, device):
    lengths = (1 - torch.rand(count, device=device)).pow(-1 / 1.2).clamp(max=longest)
    lengths = (lengths * mean / lengths.mean()).round().clamp(max=longest).long()
    lengths[count // 2] = longest
    return lengths


def segment_lengths(rows, lengths, device):
    """Each is `lengths` long. Or one holds half the rows, and the rest are 16 long or follow a power law."""
    if lengths == "half+power":
        return power_law(rows // 64, 32, rows // 2, device)
    if lengths == "half+16":
        return torch.cat([torch.tensor([rows // 2]), torch.full((rows // 32,), 16)]).to(device)
    return torch.full((rows // lengths,), lengths, device=device)


def segments(*rows):
    return [{"reduce": reduce, "F": f, "lengths": lengths, "D": d} for reduce, f, lengths, d in rows]


@benchmark(
    segments(("sum", 1000, 50, 1)),
    cpu=segments(
        *[("sum", 2**24, lengths, 1) for lengths in (2, 64, 2**20, "half+16")],
        ("sum", 200_000, 100, 64),
        ("max", 2**24, "half+power", 1),
    ),
    cuda=segments(
        *[("sum", 2**26, lengths, 1) for lengths in (2, 64, 2**20, "half+16")],
        ("sum", 10**6, 100, 64),
        ("max", 2**26, "half+power", 1),
    ),
)
def segment_reduce(case, reduce, F, lengths, D):
    sizes = segment_lengths(F, lengths, case.device)
    offsets = offsets_of(sizes)
    data = torch.randn(int(offsets[-1]), D, device=case.device).squeeze(1)

    def call():
        return kernels_py.segment_reduce(data, offsets, reduce)

    add_every_backend(case, call)
    case.reference(call, context=lambda: kernels_py.accelerators(["torch"]))
    # The peers add a long segment in one chain of float32 additions.
    loose = {"atol": 1e-3 + 1e-6 * int(sizes.max())}
    case.peer("torch", lambda: torch.segment_reduce(data, reduce, offsets=offsets, unsafe=True), **loose)
    if case.device == "cpu" or sizes.max() < 2**22:  # It gives a segment to one GPU thread, for seconds.
        case.peer("torch_scatter", lambda: torch_scatter.segment_csr(data, offsets, reduce=reduce), **loose)
    case.check(rtol=0, atol=1e-5 * math.sqrt(sizes.max()))
    case.bytes = data.nbytes + len(sizes) * (8 + 4 * D)
    if lengths in (64, 100):
        case.backward(data)


def matrices(*rows):
    return [{"R": r, "lengths": lengths, "columns": columns} for r, lengths, columns in rows]


@benchmark(
    matrices((1000, 5, "random")),
    cpu=matrices((10**6, 27, "band"), (10**6, 27, "random"), (10**6, "power", "random")),
    cuda=matrices((10**6, 27, "band"), (10**6, 27, "random"), (4 * 10**6, "power", "random")),
)
def csr_matvec(case, R, lengths, columns):
    """A square matrix with int32 indices, sorted in each row. "power" rows have mean 16 and longest R / 4."""
    device = case.device
    sizes = (
        power_law(R, 16, R // 4, device) if lengths == "power" else torch.full((R,), lengths, device=device)
    )
    indptr, rows = offsets_of(sizes), torch.repeat_interleave(sizes)
    places = torch.arange(len(rows), device=device) - indptr[rows]
    if columns == "band":
        indices = rows.clamp(max=R - lengths) + places
    else:  # One random column from each equal part of the row.
        part = (R // sizes.clamp(min=1))[rows]
        indices = places * part + torch.randint(R, rows.shape, device=device) % part
    indptr, indices = indptr.int(), indices.int()
    data, x = torch.randn(len(indices), device=device), torch.randn(R, device=device)

    def call():
        return kernels_py.csr_matvec(indptr, indices, data, x)

    def with_torch():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Sparse tensors announce that they are in beta.
            matrix = torch.sparse_csr_tensor(indptr, indices, data, (R, R))
        return lambda: matrix @ x

    def with_arrays():
        convert, sparse = (
            (cupy.asarray, cupy_sparse) if device == "cuda" else (torch.Tensor.numpy, scipy_sparse)
        )
        matrix = sparse.csr_matrix((convert(data), convert(indices), convert(indptr)), shape=(R, R))
        vector = convert(x)
        return lambda: matrix @ vector

    add_every_backend(case, call)
    case.reference(call, context=lambda: kernels_py.accelerators(["torch"]))
    case.peer("torch", setup=with_torch)
    case.peer("cupy" if device == "cuda" else "scipy", setup=with_arrays)
    if columns == "random":  # Any product must at least fetch each x[column], which the caches limit.
        case.yardstick("gather alone", lambda: x.index_select(0, indices))
    case.check(rtol=0, atol=1e-4 * math.sqrt(sizes.max()))
    case.bytes = 8 * len(data) + 12 * R
