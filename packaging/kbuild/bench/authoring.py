"""What a benchmark's author writes against. It only records what is said; the worker acts on it."""

from __future__ import annotations

import contextlib
import importlib
import itertools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Iterable, Literal, Mapping, Sequence

if TYPE_CHECKING:
    from torch import Tensor

Call = Callable[[], Any]
Params = Mapping[str, Any]
Role = Literal["ours", "peer", "yardstick"]


class Decline(Exception):
    """Raised by a backend, or by a whole case, that does not serve these inputs. The message says why."""


@dataclass
class Check:
    """How a result is judged: by `compare(actual, expected)` if given, or else within the tolerances."""

    rtol: float | None = None
    atol: float | None = None
    compare: Callable[[Any, Any], object] | None = None


def _unchanged(value: Any) -> Any:
    return value


@dataclass
class Backend:
    """One way to compute a case. The fields after `role` are the options of `Case.ours` and its kin."""

    name: str
    role: Role
    call: Call | None = None
    setup: Callable[[], Call] | None = None
    context: Callable[[], ContextManager[Any]] = contextlib.nullcontext
    output: Callable[[Any], Any] = _unchanged
    backward: bool = True
    wrt: Sequence[Tensor] | None = None
    gradients: Callable[[Any], Any] = _unchanged
    rtol: float | None = None
    atol: float | None = None
    compare: Callable[[Any, Any], object] | None = None

    def __post_init__(self) -> None:
        if callable(self.call) == callable(self.setup):
            raise TypeError(f"backend {self.name!r} needs one function: the call to time, or setup=")


@dataclass
class Backward:
    wrt: Sequence[Tensor]
    bytes: float | None
    ops: float | None
    together: bool
    check: Check


class Case:
    """One set of inputs on one device. A benchmark function is handed it, and fills it in."""

    # A mistyped attribute is then an error, not a figure that silently goes missing.
    __slots__ = ("backends", "bytes", "checking", "device", "gradient", "metric", "ops", "oracle", "size")

    def __init__(self, device: str) -> None:
        self.device = device
        self.bytes: float | None = None
        self.ops: float | None = None
        self.size: float | None = None
        self.metric: Literal["device", "host"] = "device"
        self.backends: dict[str, Backend] = {}
        self.oracle: Backend | None = None
        self.checking = Check()
        self.gradient: Backward | None = None

    def ours(self, name: str, call: Call | None = None, **options: Any) -> None:
        """Add one of the project's own backends."""
        self._add(Backend(name, "ours", call, **options))

    def peer(self, name: str, call: Call | None = None, **options: Any) -> None:
        """Add a rival. Without a `reference`, the first peer that runs is the reference."""
        self._add(Backend(name, "peer", call, **options))

    def yardstick(self, name: str, call: Call | None = None, **options: Any) -> None:
        """Add something timed only for scale, such as a plain copy: never checked, never a rival."""
        self._add(Backend(name, "yardstick", call, **{"backward": False, **options}))

    def reference(self, call: Call | None = None, **options: Any) -> None:
        """Give the right answer by a call that runs once and is not timed."""
        self.oracle = Backend("reference", "peer", call, **options)

    def check(
        self,
        compare: Callable[[Any, Any], object] | None = None,
        *,
        rtol: float | None = None,
        atol: float | None = None,
    ) -> None:
        """Set tolerances, or a function `(actual, expected)` that asserts or returns False."""
        self.checking = Check(rtol, atol, compare)

    def backward(
        self,
        *wrt: Tensor,
        bytes: float | None = None,
        ops: float | None = None,
        together: bool = False,
        rtol: float | None = None,
        atol: float | None = None,
        compare: Callable[[Any, Any], object] | None = None,
    ) -> None:
        """Also check and time the gradients for `wrt`; with `together`, forward and backward as one too."""
        if not wrt:
            raise TypeError("backward() needs the input tensors to differentiate for")
        self.gradient = Backward(wrt, bytes, ops, together, Check(rtol, atol, compare))

    def _add(self, backend: Backend) -> None:
        if backend.name in self.backends:
            raise ValueError(f"this case already has a backend named {backend.name!r}")
        self.backends[backend.name] = backend


@dataclass
class Benchmark:
    operator: str
    function: Callable[..., None]
    params_by_device: dict[str, list[Params]] = field(default_factory=dict)


#: Filled by `benchmark`; the worker empties it after each file that it imports.
declared: list[Benchmark] = []


def benchmark(
    cases: Iterable[Params] = (),
    *,
    cpu: Iterable[Params] = (),
    cuda: Iterable[Params] = (),
    name: str | None = None,
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Declare `function(case, **params)` a benchmark: `cases` for every device, the others for one."""
    if callable(cases):
        raise TypeError("write @benchmark([{...}, ...]), with the parameters of each case")
    shared = list(cases)
    by_device = {"cpu": [*shared, *cpu], "cuda": [*shared, *cuda]}
    if not any(by_device.values()):
        by_device = {"cpu": [{}], "cuda": [{}]}

    def declare(function: Callable[..., None]) -> Callable[..., None]:
        declared.append(Benchmark(name or function.__name__, function, by_device))
        return function

    return declare


def grid(**axes: Iterable[Any]) -> list[Params]:
    """Every combination of the values given: `grid(N=[1, 8], D=[3, 64])` is four cases."""
    return [dict(zip(axes, values)) for values in itertools.product(*axes.values())]


class _OptionalModule:
    def __init__(self, name: str) -> None:
        self._module_name = name

    def __getattr__(self, attribute: str) -> Any:
        value = getattr(importlib.import_module(self._module_name), attribute)
        setattr(self, attribute, value)  # Later look-ups are timed, and must cost what a module's do.
        return value


def optional(module: str) -> Any:
    """A module imported on first use. A backend that uses it where it is absent shows as not installed."""
    return _OptionalModule(module)
