"""Argument checks with named dimensions. The native twin is csrc/common; one table of cases tests both."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

Mode = Literal["combine_first", "ignore_first", "combine_last", "ignore_last"]

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MODES = ("combine_first", "ignore_first", "combine_last", "ignore_last")


class ArgumentError(ValueError, RuntimeError):
    """An argument has the wrong shape, dtype, device or value."""


class DimExpressionError(TypeError):
    """A mistake in the check itself, such as an expression with two unknowns."""


class DimExpression:
    """What a size is matched against: a `Dim`, or dims and integers joined by + - * // and |."""

    def __add__(self, other: Expected) -> DimExpression:
        return _Operation("+", self, other)

    def __radd__(self, other: int) -> DimExpression:
        return _Operation("+", other, self)

    def __sub__(self, other: Expected) -> DimExpression:
        return _Operation("-", self, other)

    def __rsub__(self, other: int) -> DimExpression:
        return _Operation("-", other, self)

    def __mul__(self, other: Expected) -> DimExpression:
        return _Operation("*", self, other)

    def __rmul__(self, other: int) -> DimExpression:
        return _Operation("*", other, self)

    def __floordiv__(self, other: Expected) -> DimExpression:
        return _Operation("//", self, other)

    def __rfloordiv__(self, other: int) -> DimExpression:
        return _Operation("//", other, self)

    def __or__(self, other: Expected) -> DimExpression:
        return _Operation("|", self, other)

    def __ror__(self, other: int) -> DimExpression:
        return _Operation("|", other, self)


Expected = DimExpression | int


class Dim(DimExpression):
    """Takes the first size that it meets; every later use must agree. `value` is None until then."""

    def __init__(self, name: str | None = None, value: int | None = None) -> None:
        self.name = name
        self.value = value

    def __repr__(self) -> str:
        return f"{self.name}({_show(self.value)})" if self.name else _show(self.value)


class _Operation(DimExpression):
    def __init__(self, op: str, left: Expected, right: Expected) -> None:
        self.op = op
        self.left = left
        self.right = right

    def __repr__(self) -> str:
        sides = (self.left, self.right)
        return self.op.join(f"({side})" if isinstance(side, _Operation) else str(side) for side in sides)


def _evaluate(expression: Expected) -> int | None:
    if isinstance(expression, Dim):
        return expression.value
    if not isinstance(expression, _Operation):
        return expression  # type: ignore[return-value]
    op = expression.op
    if op == "|":  # An alternative has no one value: it can only be matched.
        return None
    a, b = _evaluate(expression.left), _evaluate(expression.right)
    if a is None or b is None:
        return None
    if op == "//" and b == 0:
        raise DimExpressionError(f"cannot solve {expression} for a size")
    return a + b if op == "+" else a - b if op == "-" else a * b if op == "*" else a // b


def _match(expression: Expected, size: int, bound: list[Dim]) -> bool:
    value = _evaluate(expression)
    if value is not None:
        return value == size
    if isinstance(expression, Dim):
        if size < 0:
            return False
        expression.value = size
        bound.append(expression)
        return True
    if not isinstance(expression, _Operation):
        raise DimExpressionError(f"cannot solve {expression} for a size: use Dim() to match anything")
    op = expression.op
    if op == "|":  # A branch binds as its last step, so one that fails has bound nothing.
        return _match(expression.left, size, bound) or _match(expression.right, size, bound)
    left, right = _evaluate(expression.left), _evaluate(expression.right)
    if op in "+-" and left is not None:
        return _match(expression.right, size - left if op == "+" else left - size, bound)
    if op in "+-" and right is not None:
        return _match(expression.left, size - right if op == "+" else size + right, bound)
    raise DimExpressionError(f"cannot solve {expression} for a size")


def _show(item: object) -> str:
    return "?" if item is None else str(item)


def _join(items: Sequence[object], separator: str = ", ") -> str:
    return separator.join(_show(item) for item in items)


def _show_shape(shape: Sequence[int | None], extra: int, mode: Mode | None) -> str:
    if extra == 0:
        return f"[{_join(shape)}]"
    if mode == "ignore_first":
        return f"({_join(shape[:extra])})[{_join(shape[extra:])}]"
    if mode == "ignore_last":
        return f"[{_join(shape[:-extra])}]({_join(shape[-extra:])})"
    if mode == "combine_first":
        return f"[{_join(shape[:extra], '*')}*{_join(shape[extra:])}]"
    return f"[{_join(shape[:-extra])}*{_join(shape[-extra:], '*')}]"


def _product(sizes: Sequence[Any]) -> int | None:
    return None if any(size is None for size in sizes) else math.prod(sizes)


def _sizes_to_match(shape: Sequence[int | None], count: int, mode: Mode) -> Sequence[int | None]:
    extra = len(shape) - count
    if mode == "ignore_first":
        return shape[extra:]
    if mode == "ignore_last":
        return shape[:count]
    if count == 0:
        raise DimExpressionError("cannot solve for combined sizes without an expression")
    if mode == "combine_first":
        return [_product(shape[: extra + 1]), *shape[extra + 1 :]]
    return [*shape[: count - 1], _product(shape[count - 1 :])]


def check_shape(
    tensor_or_shape: Tensor | Sequence[int | None],
    *dims: Expected,
    mode: Mode | None = None,
    name: str | None = None,
) -> None:
    """Match sizes against `dims` from left to right, binding unbound dims. A size of None is unknown.

    `mode` allows a higher rank: the extra first or last sizes are ignored, or multiplied into their
    neighbour. A failed check raises `ArgumentError` and binds nothing.
    """
    shape = tensor_or_shape.shape if isinstance(tensor_or_shape, Tensor) else tensor_or_shape
    if mode is not None and mode not in _MODES:
        raise DimExpressionError(f"unknown mode {mode!r}; the modes are {', '.join(_MODES)}")
    extra = len(shape) - len(dims)
    if extra < 0 or (extra > 0 and mode is None):
        raise ArgumentError(
            f"{name or 'tensor'} has shape [{_join(shape)}] of rank {len(shape)}, "
            f"expected [{_join(dims)}] of rank {len(dims)}{' or more' if mode else ''}"
        )
    sizes = shape if mode is None else _sizes_to_match(shape, len(dims), mode)
    bound: list[Dim] = []
    try:
        for dim, size in zip(dims, sizes, strict=True):
            if size is not None and not _match(dim, size, bound):
                break
        else:
            bound = []
            return
    finally:
        for unbound in bound:
            unbound.value = None
    raise ArgumentError(
        f"{name or 'tensor'} has shape {_show_shape(shape, extra, mode)}, expected [{_join(dims)}]"
    )


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_cuda(tensor: Tensor, name: str = "tensor") -> None:
    """Require a tensor on a CUDA (or ROCm) device."""
    if not tensor.is_cuda:
        raise ArgumentError(f"{name} must be on a CUDA device, but is on {tensor.device}")


def check_contiguous(tensor: Tensor, name: str = "tensor") -> None:
    """Require a contiguous tensor."""
    if not tensor.is_contiguous():
        raise ArgumentError(f"{name} must be contiguous")


def check_dtype(tensor: Tensor, *dtypes: torch.dtype, name: str = "tensor") -> None:
    """Require one of `dtypes`."""
    if tensor.dtype not in dtypes:
        expected = " or ".join(_dtype_name(dtype) for dtype in dtypes)
        raise ArgumentError(f"{name} has dtype {_dtype_name(tensor.dtype)}, expected {expected}")


def _check_same(group: dict[str, Tensor | None], what: str, get: Callable[[Tensor], object]) -> None:
    members = [(name, tensor) for name, tensor in group.items() if tensor is not None]
    for name, tensor in members[1:]:
        if get(tensor) != get(members[0][1]):
            listing = "; ".join(
                f"{key} is [{_join(value.shape)}] {_dtype_name(value.dtype)} on {value.device}"
                for key, value in members
            )
            raise ArgumentError(f"{name} must have the same {what} as {members[0][0]}: {listing}")


def check_same_dtype(**tensors: Tensor | None) -> None:
    """Require one dtype of all the tensors, which are passed by name. None is left out."""
    _check_same(tensors, "dtype", lambda tensor: tensor.dtype)


def check_same_device(**tensors: Tensor | None) -> None:
    """Require one device, index included, of all the tensors, which are passed by name. None is left out."""
    _check_same(tensors, "device", lambda tensor: tensor.device)


def check_values(valid: Tensor, message: str) -> None:
    """For torch backends: every element must be true. Raises on the CPU and asserts elsewhere."""
    if torch._C._are_functorch_transforms_active() and not torch.compiler.is_compiling():
        valid = torch.func.debug_unwrap(valid)  # vmap can neither branch on a batch nor assert it.
    if torch.compiler.is_compiling() or not valid.is_cpu or is_fake(valid):
        torch._assert_async(valid.all(), message)
    elif not valid.all():
        raise ArgumentError(message)
