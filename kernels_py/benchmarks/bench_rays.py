"""Camera rays against plain PyTorch and the CUDA kernel of Mixture of Volumetric Primitives (MVP)."""

import torch
from native_and_plain import add_backends

import kernels_py
from kbuild.bench import Decline, benchmark, optional

mvp = optional("utilslib")  # the name under which MVP builds its extensions/utils


def shapes(*sizes):
    return [{"N": n, "H": h, "W": w, "coords": form} for n, h, w in sizes for form in ("tensor", "grid")]


@benchmark(
    shapes((1, 64, 64)),
    cpu=shapes((2, 384, 333)),
    cuda=shapes((16, 1024, 667), (4, 2048, 2048)) + shapes((301, 127, 95))[:1],
)
def compute_raydirs(case, N, H, W, coords):
    # No ray comes near an edge of the cube, where rounding would choose the face, and so the gradient.
    with torch.device(case.device):
        viewpos = torch.tensor([0.0, 0.0, -4.0]) + 0.1 * torch.rand(N, 3)
        viewrot = torch.eye(3) + 0.02 * torch.rand(N, 3, 3)
        focal = max(H, W) * (2.5 + torch.rand(N, 2))
        princpt = torch.tensor([W / 2, H / 2]) + torch.rand(N, 2)
        pixels = torch.rand(N, H, W, 2) * torch.tensor([W, H]) if coords == "tensor" else (W, H)
    cameras = (viewpos, viewrot, focal, princpt)

    def with_mvp():
        if case.device == "cpu" or coords == "grid":
            raise Decline("it needs a GPU and a tensor of coordinates")
        rays = [torch.empty(N, H, W, size, device=case.device) for size in (3, 3, 2)]
        mvp.compute_raydirs_forward(*cameras, pixels, W, H, 2.0, *rays)
        return tuple(rays)

    add_backends(case, lambda: kernels_py.compute_raydirs(*cameras, pixels, 2.0))
    case.peer("mvp", with_mvp, backward=False)
    case.check(rtol=1e-4, atol=1e-5)
    case.bytes = N * H * W * (40 if coords == "tensor" else 32)
    if N * H * W < 10_000:
        case.metric = "host"
    case.backward(*cameras, bytes=case.bytes, rtol=1e-3, atol=1e-4 * (H * W) ** 0.5)
