"""Turns a backend into the call to time for the forward pass, the backward pass, or both together."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor

from kbuild.bench.authoring import Backend, Call, Case, Check, Decline
from kbuild.bench.worker.checks import map_tensors, tensors_in


def passes_of(case: Case) -> dict[str, dict[str, float | None]]:
    """The passes that the case asks for, each with the work that it does."""
    passes = {"forward": {"bytes": case.bytes, "ops": case.ops}}
    if case.gradient:
        passes["backward"] = {"bytes": case.gradient.bytes, "ops": case.gradient.ops}
        if case.gradient.together:
            passes["forward+backward"] = {
                key: forward + backward if forward and backward else None
                for (key, forward), backward in zip(passes["forward"].items(), passes["backward"].values())
            }
    return passes


def check_for(case: Case, backend: Backend, pass_name: str) -> Check:
    """The most specific rule given: the backend's, the backward pass's, then the case's."""
    own = Check(backend.rtol, backend.atol, backend.compare)
    if pass_name == "forward" or case.gradient is None:
        rules = [own, case.checking]
    else:  # A comparison written for outputs would not understand gradients.
        tolerances = [Check(rule.rtol, rule.atol) for rule in (own, case.checking)]
        rules = [case.gradient.check, *tolerances]
    return next((rule for rule in rules if rule != Check()), Check())


@contextlib.contextmanager
def entered(case: Case, backend: Backend, pass_name: str) -> Iterator[None]:
    """The state that a backend runs in: its own context, and inputs that need gradients if the pass does."""
    frozen = [tensor for tensor in _inputs(case, backend, pass_name) if not tensor.requires_grad]
    for tensor in frozen:
        tensor.requires_grad_(True)
    try:
        with backend.context():
            yield
    finally:
        for tensor in frozen:
            tensor.requires_grad_(False)


def _inputs(case: Case, backend: Backend, pass_name: str) -> Sequence[Tensor]:
    if pass_name == "forward" or case.gradient is None:
        return ()
    return backend.wrt or case.gradient.wrt


def make_call(case: Case, backend: Backend, pass_name: str) -> Call:
    if pass_name != "forward" and not backend.backward:
        raise Decline("no backward pass")
    forward = backend.setup() if backend.setup else backend.call
    if not callable(forward):
        raise TypeError(f"setup= of {backend.name!r} must return the function to time")
    if pass_name == "forward":
        return forward

    inputs = _inputs(case, backend, pass_name)
    result = forward()
    outputs = _differentiable(result)
    if not outputs:
        raise RuntimeError("no output requires grad; pass backward=False if this backend has no gradients")
    # Every backend gets the same upstream gradient, carried back through its conversion to its own layout.
    # Cut loose first, or an output that depends on another would add to that one's gradient.
    loose = map_tensors(lambda out: out.detach().requires_grad_(out.requires_grad), result)
    converted = _differentiable(backend.output(loose))
    generator = torch.Generator(case.device).manual_seed(1)
    upstream = [
        torch.randn(out.shape, generator=generator, device=case.device, dtype=torch.float32).to(out)
        for out in converted
    ]
    carried = torch.autograd.grad(converted, _differentiable(loose), upstream, allow_unused=True)
    used = [index for index, gradient in enumerate(carried) if gradient is not None]
    seeds = [carried[index].contiguous() for index in used]

    if pass_name == "backward":
        roots = [outputs[index] for index in used]
        return lambda: torch.autograd.grad(roots, inputs, seeds, retain_graph=True)

    def both() -> Any:
        fresh = _differentiable(forward())
        return torch.autograd.grad([fresh[index] for index in used], inputs, seeds)

    return both


def comparable(backend: Backend, pass_name: str, result: Any) -> Any:
    """A call's result in the form that the reference gives."""
    return backend.output(result) if pass_name == "forward" else backend.gradients(result)


def _differentiable(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.requires_grad]
