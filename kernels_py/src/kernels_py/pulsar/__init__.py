"""A differentiable renderer of spheres, with the interface of Pulsar."""

from kernels_py.pulsar.renderer import Renderer

__all__ = ["Renderer"]
