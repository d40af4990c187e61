"""Synthetic clouds with the densities that real ones have, for the point-cloud benchmarks."""

import math

import torch


def _surface(n, p):
    around, across = torch.rand(2, n, p) * 2 * math.pi
    ring = 1 + 0.3 * across.cos()
    return torch.stack([ring * around.cos(), ring * around.sin(), 0.3 * across.sin()], 2)


def _lidar(n, p):
    """64 beams from 1.8 m up, in scan order. They meet the ground, or walls 20 m to 60 m away."""
    sweep = torch.arange(p).expand(n, p) * (64 / p)
    heading, dip = sweep.frac() * 2 * math.pi, 0.43 - sweep.floor() * 0.0072
    wall = 40 + 20 * (heading * 3).floor().sin()
    reach = torch.minimum(1.8 / dip.tan().clamp(min=1e-6), wall) + 0.02 * torch.randn(n, p)
    return torch.stack([reach * heading.cos(), reach * heading.sin(), -reach * dip.tan()], 2)


def _clusters(n, p):
    """Eight clusters, each a thousandth as wide as their spread, and 1% of outliers 10,000 times as far."""
    centres = torch.rand(8, 3, generator=torch.Generator().manual_seed(0))
    points = centres[torch.randint(8, (n, p))] + 1e-3 * torch.randn(n, p, 3)
    return torch.where(torch.rand(n, p, 1) < 0.01, 1e4 * torch.randn(n, p, 3), points)


def _duplicates(n, p):
    """Half of the points are the origin, like a depth camera's missing pixels. The rest share 4096 places."""
    return torch.randint(16, (n, p, 3)) / 16 * (torch.rand(n, p, 1) < 0.5)


_SHAPED = {"surface": _surface, "lidar": _lidar, "clusters": _clusters, "duplicates": _duplicates}


def make_clouds(kind, n, p, dims, device):
    """Points and lengths. "uniform" fills the unit cube; so does "uneven", with lengths P, P/4, P/9..."""
    points = _SHAPED[kind](n, p).to(device) if kind in _SHAPED else torch.rand(n, p, dims, device=device)
    return points, p // torch.arange(1, n + 1, device=device) ** 2 if kind == "uneven" else None
