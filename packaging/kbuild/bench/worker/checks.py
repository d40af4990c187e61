"""Whether a backend's result is the reference's."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from kbuild.bench.authoring import Check


class Wrong(Exception):
    """A backend ran, and its result is not the reference's."""


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` through tuples, lists and dicts. NumPy and CuPy arrays count as tensors."""
    if isinstance(value, Tensor):
        return function(value)
    if hasattr(value, "__dlpack__"):
        return function(from_dlpack(value))
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        items = [map_tensors(function, item) for item in value]
        if hasattr(value, "n_fields"):  # What torch's own functions return.
            return type(value)(items)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found


def snapshot(value: Any) -> Any:
    """A copy, since a later backend may write to the buffer that this result lies in."""
    return map_tensors(lambda tensor: tensor.detach().clone(), value)


def poison_free_memory(like: Any, device: str) -> None:
    """Spoil the blocks that the next call is likely to be given.

    They often hold the previous backend's right answer, and would hide elements that are never written.
    """
    sizes = [tensor.numel() * tensor.element_size() for tensor in tensors_in(like) if not tensor.is_sparse]
    blocks = [torch.full((size,), 0xFF, dtype=torch.uint8, device=device) for size in sizes * 2]
    del blocks


def verify(actual: Any, expected: Any, check: Check) -> None:
    actual = map_tensors(Tensor.detach, actual)
    try:
        if check.compare is None:
            _assert_close(actual, expected, check)
            return
        verdict = check.compare(actual, expected)
    except (AssertionError, TypeError) as error:  # assert_close raises TypeError for unlike structures.
        raise Wrong(" ".join(str(error).split()) or "an assertion of the comparison failed") from error
    if verdict is not None and not verdict:
        raise Wrong("the comparison function returned False")


def _assert_close(actual: Any, expected: Any, check: Check) -> None:
    if _identical(actual, expected):  # Many times cheaper than assert_close on large tensors.
        return
    given = check.rtol is not None or check.atol is not None
    torch.testing.assert_close(
        actual,
        expected,
        rtol=(check.rtol or 0.0) if given else None,
        atol=(check.atol or 0.0) if given else None,
        equal_nan=True,
        check_device=False,
        check_dtype=False,
    )


def _identical(actual: Any, expected: Any) -> bool:
    if isinstance(actual, tuple) and isinstance(expected, tuple):
        return len(actual) == len(expected) and all(map(_identical, actual, expected))
    if isinstance(actual, (int, float)) and isinstance(expected, (int, float)):
        return actual == expected
    return (
        isinstance(actual, Tensor)
        and isinstance(expected, Tensor)
        and actual.layout == expected.layout == torch.strided
        and (actual.dtype, actual.device) == (expected.dtype, expected.device)
        and torch.equal(actual, expected)
    )
