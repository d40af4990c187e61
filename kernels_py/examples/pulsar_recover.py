"""Recover a scene from sixteen pictures of it, and then the camera that took another.

Needs kernels-py, pillow and tqdm. Writes pulsar_scene.png and pulsar_camera.png.
"""

import argparse
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import avg_pool2d, mse_loss, normalize
from tqdm import trange

from kernels_py.pulsar import Renderer

SPHERES, VIEWS = 1000, 16
renderer = Renderer(width=96, height=96, max_num_balls=SPHERES)


def render(spheres: dict[str, Tensor], cameras: Tensor) -> Tensor:
    """One picture for each camera. `expand` shares the spheres among them."""
    shared = {name: tensor.expand(len(cameras), *tensor.shape) for name, tensor in spheres.items()}
    images: Tensor = renderer(**shared, cam_params=cameras, gamma=0.15, min_depth=5, max_depth=20)
    return images


def looking_at_origin(directions: Tensor) -> Tensor:
    """Cameras 12 units away: position, the rotation's first two rows, focal length, sensor width."""
    forward = normalize(directions, dim=-1)
    right = normalize(torch.linalg.cross(torch.tensor([[0.0, 1, 0]]), forward), dim=-1)
    rotation = torch.stack([right, torch.linalg.cross(forward, right), forward], -1)
    optics = torch.tensor([1.5, 1.0]).expand(len(directions), 2)
    return torch.cat([-12 * forward, rotation[:, :2].flatten(1), optics], -1)


def knot() -> dict[str, Tensor]:
    t = torch.linspace(0, 2 * torch.pi, 240)
    path = [t.sin() + 2 * (2 * t).sin(), t.cos() - 2 * (2 * t).cos(), -1.2 * (3 * t).sin()]
    colours = 0.45 + 0.45 * (t[:, None] + torch.tensor([0, 2.1, 4.2])).cos()
    return {"vert_pos": torch.stack(path, -1), "vert_col": colours, "vert_rad": torch.full_like(t, 0.45)}


def save(rows: list[Tensor], path: Path) -> None:
    sheet = torch.cat([torch.cat(list(row.detach()), 1) for row in rows])
    Image.fromarray((255 * sheet.clamp(0, 1)).round().byte().cpu().numpy()).save(path, optimize=True)


def recover_scene(cameras: Tensor, pictures: Tensor, steps: int) -> dict[str, Tensor]:
    spheres = {
        "vert_pos": (6 * torch.rand(SPHERES, 3) - 3).requires_grad_(),
        "vert_col": torch.full((SPHERES, 3), 0.5, requires_grad=True),
        "vert_rad": torch.full((SPHERES,), 0.25, requires_grad=True),
        "opacity": torch.full((SPHERES,), 0.3, requires_grad=True),
    }
    rates = {"vert_pos": 0.05, "vert_col": 0.03, "vert_rad": 0.005, "opacity": 0.02}
    optimizer = torch.optim.Adam([{"params": [spheres[name]], "lr": rate} for name, rate in rates.items()])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in (progress := trange(steps, desc="scene")):
        chosen = torch.randperm(VIEWS)[:4]
        loss = mse_loss(render(spheres, cameras[chosen]), pictures[chosen])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        with torch.no_grad():
            spheres["vert_rad"].clamp_(min=0.1)
            spheres["opacity"].clamp_(0, 1)
            spheres["vert_col"].clamp_(0, 1)
        progress.set_postfix(loss=loss.item(), refresh=False)
    return {name: tensor.detach() for name, tensor in spheres.items()}


def recover_camera(spheres: dict[str, Tensor], guess: Tensor, picture: Tensor, steps: int) -> Tensor:
    """The camera at every step."""
    position, rotation, optics = (part.clone() for part in guess.split([3, 6, 2], -1))
    groups = [{"params": [position.requires_grad_()], "lr": 0.1}, {"params": [rotation.requires_grad_()]}]
    optimizer = torch.optim.Adam(groups, lr=0.01)
    history = []
    for step in (progress := trange(steps, desc="camera")):
        history.append(torch.cat([position, rotation, optics], -1))
        # Comparing blurred copies pulls the knot into place even from where it does not overlap itself.
        error = (render(spheres, history[-1]) - picture).movedim(-1, 1)
        loss = avg_pool2d(error, max(1, 32 - step // 6), stride=2).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        progress.set_postfix(loss=loss.item(), refresh=False)
    return torch.cat(history).detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the pictures")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    torch.set_default_device(options.device)
    torch.manual_seed(0)

    cameras = looking_at_origin(torch.randn(VIEWS, 3))
    spheres = recover_scene(cameras, render(knot(), cameras), steps=400)
    unseen = looking_at_origin(torch.randn(6, 3))
    truth, recovered = render(knot(), unseen), render(spheres, unseen)
    save([truth, recovered], options.out / "pulsar_scene.png")
    print(f"mean colour error in new views: {(truth - recovered).abs().mean():.4f}")

    camera, guess = looking_at_origin(torch.tensor([[0.2, -0.1, 1], [0.45, 0.1, 1]])).split(1)
    guess = guess + torch.tensor([0.5, -0.5, -1, 0, 0.1, 0, 0, 0, 0, 0, 0])
    picture = render(knot(), camera)
    history = recover_camera(spheres, guess, picture, steps=400)
    save(
        [torch.cat([render(spheres, history[[0, 5, 20, 80, -1]]), picture])],
        options.out / "pulsar_camera.png",
    )
    misses = (history - camera)[:, :3].norm(dim=-1)
    print(f"camera position error: from {misses[0]:.2f} to {misses[-1]:.2f}")


if __name__ == "__main__":
    main()
