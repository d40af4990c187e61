"""The priority lists, and the one mechanism by which every operator chooses its backend."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from kernels_py.checks import ArgumentError
from kernels_py.library import ACCELERATOR

Priority = Literal["routine", "reduction"]

_NAMES = ("native", "cub", "torch")
_DEFAULT = "native,cub"
_TORCH_GPU = "rocm" if torch.version.hip else "cuda"
_GPU_BUILT = ACCELERATOR == _TORCH_GPU
_CPU_BACKENDS = ("native", "torch")
_GPU_BACKENDS = ("torch",) if not _GPU_BUILT else _NAMES if ACCELERATOR == "cuda" else ("native", "torch")


def _parse(names: Iterable[str], source: str = "the list") -> tuple[str, ...]:
    if isinstance(names, str):
        raise ArgumentError(f"expected a list of backend names, such as [{names!r}], not a string")
    parsed = tuple(name.strip() if isinstance(name, str) else name for name in names)
    for name in parsed:
        if name not in _NAMES:
            raise ArgumentError(f"unknown backend {name!r} in {source}; the backends are {', '.join(_NAMES)}")
    return parsed


def _from_environment() -> dict[str, tuple[str, ...]]:
    items = os.environ.get("KERNELS_PY_ACCELERATORS", _DEFAULT).split(",")
    names = _parse(filter(str.strip, items), "KERNELS_PY_ACCELERATORS")
    return {"routine": names, "reduction": names}


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # All threads share one dict of immutable lists, except inside an `accelerators` block.
        self.lists = _process_lists
        self.last: tuple[str, str, tuple[tuple[str, str], ...]] | None = None


_process_lists = _from_environment()
_state = _ThreadState()


def set_routine_accelerators(accelerators: Iterable[str]) -> None:
    """Set the backends to try, highest priority first, for everything but reductions over axes."""
    _state.lists["routine"] = _parse(accelerators)


def set_reduction_accelerators(accelerators: Iterable[str]) -> None:
    """Set the backends to try, highest priority first, for reductions over axes."""
    _state.lists["reduction"] = _parse(accelerators)


def get_routine_accelerators() -> list[str]:
    """A copy of the routine list."""
    return list(_state.lists["routine"])


def get_reduction_accelerators() -> list[str]:
    """A copy of the reduction list."""
    return list(_state.lists["reduction"])


@contextmanager
def accelerators(
    names: Iterable[str] | None = None,
    *,
    routine: Iterable[str] | None = None,
    reduction: Iterable[str] | None = None,
) -> Iterator[None]:
    """Give this thread its own lists for the length of a block: `names` for both, or one for each.

    The setters, called inside the block, change the block's lists. Other threads are not affected.
    """
    outer = _state.lists
    lists = dict(outer)
    if names is not None:
        lists["routine"] = lists["reduction"] = _parse(names)
    if routine is not None:
        lists["routine"] = _parse(routine)
    if reduction is not None:
        lists["reduction"] = _parse(reduction)
    _state.lists = lists
    try:
        yield
    finally:
        _state.lists = outer


def built_backends(device: torch.device | str) -> list[str]:
    """The backends that this wheel has for a device."""
    by_type = {"cpu": _CPU_BACKENDS, "cuda": _GPU_BACKENDS}
    return list(by_type.get(torch.device(device).type, ("torch",)))


class Dispatch(NamedTuple):
    """How a call was served: by which backend, and why each one ahead of it in the list declined."""

    operator: str
    backend: str
    declined: dict[str, str]


def last_dispatch() -> Dispatch | None:
    """How this thread's latest eager call was served. Calls in compiled code are not recorded."""
    last = _state.last
    return None if last is None else Dispatch(last[0], last[1], dict(last[2]))


class Backend(NamedTuple):
    """One implementation. `declines` gets the same arguments as `run`, and returns its reason or None."""

    run: Callable[..., Any]
    declines: Callable[..., str | None] | None = None


class Operator:
    """Calls the first backend in the list that takes the arguments, and else `reference`, the torch backend.

    Arguments go by position, and the first is a tensor whose device decides. With `autocast_float32`, half
    types become float32 under autocast. Everything here is traceable, so torch.compile makes the choice
    once and compiles again when the list changes.
    """

    def __init__(
        self,
        name: str,
        *,
        reference: Callable[..., Any],
        native: Backend | None = None,
        cub: Backend | None = None,
        priority: Priority = "routine",
        autocast_float32: bool = False,
    ) -> None:
        self.name = name
        self.reference = reference
        self.backends = {"native": native, "cub": cub}
        self.priority = priority
        self.autocast_float32 = autocast_float32

    def __call__(self, *args: Any) -> Any:
        first = args[0]
        if not isinstance(first, Tensor):
            raise ArgumentError(f"{self.name}: expected a tensor, got {type(first).__name__}")
        if self.autocast_float32 and torch._C._is_any_autocast_enabled() and _autocasts(first.device.type):
            with torch.autocast(first.device.type, enabled=False):
                return self(*[_widen(arg) for arg in args])

        on_gpu = first.is_cuda
        built = _GPU_BACKENDS if on_gpu else _CPU_BACKENDS if first.is_cpu else ()
        names = _state.lists[self.priority]
        run, chosen = self.reference, "torch"
        declined: tuple[tuple[str, str], ...] = ()
        for name in names:
            if name == "torch":
                break
            backend = self.backends[name]
            if on_gpu and not _GPU_BUILT and "torch" not in names:
                raise RuntimeError(_wrong_wheel(self.name))
            if backend is None:
                reason: str | None = "it does not have this operator"
            elif name not in built:
                reason = "it is not built for this device"
            elif forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
                reason = "it does not support torch.func transforms or forward-mode gradients"
            else:
                reason = None if backend.declines is None else backend.declines(*args)
                if reason is None:
                    run, chosen = backend.run, name
                    break
            declined += ((name, str(reason)),)
        result = run(*args)
        if not is_dynamo_compiling():
            _state.last = (self.name, chosen, declined)
        return result


def _autocasts(device_type: str) -> bool:
    return device_type != "meta" and torch.is_autocast_enabled(device_type)


def _widen(arg: Any) -> Any:
    return arg.float() if isinstance(arg, Tensor) and arg.dtype in (torch.float16, torch.bfloat16) else arg


def _wrong_wheel(operator: str) -> str:
    return (
        f"{operator} got a GPU tensor, but this kernels-py wheel was built for {ACCELERATOR}. Install the "
        f"{_TORCH_GPU} wheel (`kbuild install PATH/kernels_py --accel {_TORCH_GPU}` builds it), or use the "
        'slower torch backend with KERNELS_PY_ACCELERATORS=torch or kernels_py.accelerators(["torch"]).'
    )
