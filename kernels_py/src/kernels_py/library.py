"""Loads the native library and gives its operators their fake kernels and gradients."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernels_py.checks import ArgumentError

_below_autograd = torch._C._AutoDispatchBelowAutograd
_any_requires_grad = torch._C._any_requires_grad


def _load() -> str:
    path = Path(__file__).with_name("libkernels_py.so")
    if not path.exists():
        raise ImportError(
            f"{path} is missing. This is a source tree: run `pip install` on it, and import that."
        )
    library = ctypes.CDLL(str(path))
    library.kernels_py_accelerator.restype = ctypes.c_char_p
    return str(library.kernels_py_accelerator().decode())


ACCELERATOR = _load()
"""What this wheel was built for: "cpu", "cuda" or "rocm"."""


class NativeOp:
    """The operator `torch.ops.kernels_py.<name>`, called with all its arguments, by position.

    `fake`, `setup_context` and `backward` are as for `torch.library.register_fake` and `register_autograd`,
    and are registered there. Eager calls take a shorter way to the same functions, because torch's own
    Python autograd layer costs more than a small kernel does.
    """

    def __init__(
        self,
        name: str,
        *,
        fake: Callable[..., Any],
        setup_context: Callable[..., None] | None = None,
        backward: Callable[..., Any] | None = None,
    ) -> None:
        self.name = name
        # A developer's build may leave families out, and only CUDA builds have the CUB operators.
        self.built = hasattr(torch.ops.kernels_py, name)
        if not self.built:
            return
        self.overload = getattr(torch.ops.kernels_py, name).default
        self._kernel = self.overload._op
        self._apply: Callable[..., Any] | None = None
        torch.library.register_fake(self.overload, fake)
        if backward is not None:
            torch.library.register_autograd(self.overload, backward, setup_context=setup_context)
            self._apply = self._autograd_function(setup_context, backward)

    def __call__(self, *args: Any) -> Any:
        if not self.built:
            raise RuntimeError(f"{self.name} is not in this build of kernels_py")
        if is_compiling():
            return self.overload(*args)
        try:
            if torch.is_grad_enabled() and _any_requires_grad(*args):
                return (self._apply or self._kernel)(*args)
            with _below_autograd():
                return self._kernel(*args)
        except ValueError as error:
            raise ArgumentError(f"{self.name}: {error}") from None
        except MemoryError as error:
            raise torch.OutOfMemoryError(f"{self.name}: {error}") from None

    def _autograd_function(
        self, setup_context: Callable[..., None] | None, backward: Callable[..., Any]
    ) -> Callable[..., Any]:
        kernel = self._kernel

        def forward(ctx: Any, *args: Any) -> Any:
            with _below_autograd():
                output = kernel(*args)
            if setup_context is not None:
                setup_context(ctx, args, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(self.name.title().replace("_", ""), (torch.autograd.Function,), methods)
        # Function.apply only adds support for torch.func transforms, under which native backends decline.
        return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return,misc]


def differentiable_gradients(
    reference: Callable[..., Any], args: Sequence[Any], wanted: Sequence[bool], grads: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """The gradients of `args` by way of the torch backend, for a backward pass that runs with grad enabled.

    That is one under `create_graph=True`, whose results must be differentiable, which a kernel's are not.
    """
    # Views are nodes of their own, so an argument that is passed twice, or made from another, counts once.
    args = [arg.view_as(arg) if want else arg for arg, want in zip(args, wanted, strict=True)]
    result = reference(*args)
    outputs = result if isinstance(result, tuple) else (result,)
    used = [
        (out, grad)
        for out, grad in zip(outputs, grads, strict=True)
        if grad is not None and out.requires_grad
    ]
    if not used:
        return (None,) * len(args)
    roots, seeds = zip(*used, strict=True)
    leaves = [arg for arg, want in zip(args, wanted, strict=True) if want]
    found = iter(torch.autograd.grad(roots, leaves, seeds, create_graph=True, allow_unused=True))
    return tuple(next(found) if want else None for want in wanted)
