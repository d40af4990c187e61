"""One table of cases for the checks in Python and their native twins."""

import ast
from types import SimpleNamespace

import pytest
import torch

import kernels_py as kp

MODES = [None, "combine_first", "ignore_first", "combine_last", "ignore_last"]
UNSOLVABLE = object()

# Shape, expressions over the dims n, m and the unnamed u, mode, values before, and then the values after or
# the end of the message.
SHAPES = [
    ((5, 3), "n, 3", None, {}, {"n": 5}),
    ((6,), "n + 1,", None, {"n": 5}, {"n": 5}),
    ((8,), "n + m,", None, {"n": 5}, {"n": 5, "m": 3}),
    ((0,), "n | 0,", None, {"n": 5}, {"n": 5}),
    ((7,), "n | 0,", None, {}, {"n": 7}),
    ((2,), "(n + 5) | m,", None, {}, {"m": 2}),
    ((4,), "(n | 1) + 3,", None, {"n": 5}, {"n": 5}),
    ((4, 3, 5), "4, n * m", "combine_last", {"n": 5, "m": 3}, {"n": 5, "m": 3}),
    ((2, 3, 4), "n, m", "combine_first", {}, {"n": 6, "m": 4}),
    ((2, 3, 4), "n, m", "ignore_first", {}, {"n": 3, "m": 4}),
    ((2, 3, 4), "n, m", "ignore_last", {}, {"n": 2, "m": 3}),
    ((2, 3), "n, m", "combine_last", {}, {"n": 2, "m": 3}),
    ((3, 6), "n, 2 * n", None, {}, {"n": 3}),
    ((7, 3), "n, n // 2", None, {}, {"n": 7}),
    ((1, 3), "n, (n - 4) // 2 + 5", None, {}, {"n": 1}),
    ((4,), "10 - (n + 1),", None, {}, {"n": 5}),
    ((4,), "n - 1 - 2,", None, {}, {"n": 7}),
    ((9,), "u,", None, {}, {"u": 9}),
    ((), "()", None, {}, {}),
    ((2, 3), "()", "ignore_last", {}, {}),
    ((None, 3), "n, m", None, {}, {"m": 3}),
    ((2, None, 3), "m, n", "combine_last", {}, {"m": 2}),
    ((4, 3), "n, 3", None, {"n": 5}, "[4, 3], expected [n(5), 3]"),
    ((4, 5), "n, n", None, {}, "[4, 5], expected [n(?), n(?)]"),
    ((None, 4, 4), "1, u, 3", None, {}, "[?, 4, 4], expected [1, ?, 3]"),
    ((4,), "u,", None, {"u": 2}, "[4], expected [2]"),
    ((2,), "n + 3,", None, {}, "[2], expected [n(?)+3]"),
    ((0,), "n - 2,", None, {"n": 1}, "[0], expected [n(1)-2]"),
    ((9,), "(n + 1) * m // 2 | 0,", None, {"n": 1, "m": 2}, "[9], expected [(((n(1)+1)*m(2))//2)|0]"),
    ((2, 3, 4), "5, 4", "combine_first", {}, "[2*3, 4], expected [5, 4]"),
    ((4, 2, 3), "4, 5", "combine_last", {}, "[4, 2*3], expected [4, 5]"),
    ((2, 3, 4), "5,", "ignore_first", {}, "(2, 3)[4], expected [5]"),
    ((4, 2, 3), "5,", "ignore_last", {}, "[4](2, 3), expected [5]"),
    ((4, 3), "n,", None, {}, "[4, 3] of rank 2, expected [n(?)] of rank 1"),
    ((), "n,", "ignore_last", {}, "[] of rank 0, expected [n(?)] of rank 1 or more"),
    ((4,), "n + m,", None, {}, UNSOLVABLE),
    ((3, 4), "m, 2 * n", None, {}, UNSOLVABLE),
    ((4,), "n // 2,", None, {}, UNSOLVABLE),
    ((4,), "n // 0,", None, {"n": 1}, UNSOLVABLE),
    ((4,), "()", "combine_first", {}, UNSOLVABLE),
]


def match_in_python(shape, source, mode, before):
    dims = {key: kp.Dim(None if key == "u" else key, before.get(key)) for key in "nmu"}
    message = ""
    try:
        kp.check_shape(shape, *eval(source, dict(dims)), mode=mode, name="x")
    except kp.ArgumentError as error:
        message = str(error)
    except kp.DimExpressionError:
        assert all(dim.value == before.get(key) for key, dim in dims.items())
        raise
    return {key: dim.value for key, dim in dims.items() if dim.value is not None}, message


def postfix(node):
    if isinstance(node, ast.Constant):
        return [ord("#"), node.value]
    if isinstance(node, ast.Name):
        return [ord("d"), "nmu".index(node.id)]
    symbol = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "/", ast.BitOr: "|"}[type(node.op)]
    return [*postfix(node.left), *postfix(node.right), ord(symbol), 0]


def match_natively(shape, source, mode, before):
    program = [code for node in ast.parse(source, mode="eval").body.elts for code in postfix(node)]
    sizes, values = [-1 if size is None else size for size in shape], [before.get(key, -1) for key in "nmu"]
    after, message = torch.ops.kernels_py._probe_shape(
        torch.empty(0), sizes, program, values, MODES.index(mode)
    )
    return {key: value for key, value in zip("nmu", after, strict=True) if value >= 0}, message


@pytest.mark.parametrize("match", [match_in_python, match_natively])
@pytest.mark.parametrize(("shape", "source", "mode", "before", "outcome"), SHAPES)
def test_shapes(match, shape, source, mode, before, outcome):
    if outcome is UNSOLVABLE:
        with pytest.raises((kp.DimExpressionError, RuntimeError), match="cannot solve"):
            match(shape, source, mode, before)
    elif isinstance(outcome, str):
        assert match(shape, source, mode, before) == (before, f"x has shape {outcome}")
    else:
        assert match(shape, source, mode, before) == (outcome, "")


IN_PYTHON = {
    "cuda": lambda a, b: kp.check_cuda(a, "a"),
    "contiguous": lambda a, b: kp.check_contiguous(a, "a"),
    "dtype": lambda a, b: kp.check_dtype(a, torch.int32, torch.int64, name="a"),
    "same_dtype": lambda a, b: kp.check_same_dtype(a=a, absent=None, b=b),
    "same_device": lambda a, b: kp.check_same_device(a=a, b=b),
}
FLOATS, LONGS = torch.ones(2, 3), torch.ones(4, dtype=torch.int64)
TENSORS = [
    ("cuda", FLOATS, "a must be on a CUDA device, but is on cpu"),
    ("contiguous", FLOATS, None),
    ("contiguous", FLOATS.T, "a must be contiguous"),
    ("dtype", LONGS, None),
    ("dtype", FLOATS, "a has dtype float32, expected int32 or int64"),
    ("dtype", FLOATS.cfloat(), "a has dtype complex64, expected int32 or int64"),
    ("same_dtype", LONGS, None),
    (
        "same_dtype",
        FLOATS,
        "b must have the same dtype as a: a is [2, 3] float32 on cpu; b is [4] int64 on cpu",
    ),
    ("same_device", FLOATS, None),
]


def messages(check, a, b):
    for run in (IN_PYTHON[check], lambda a, b: torch.ops.kernels_py._probe_tensors(a, b, check)):
        try:
            yield run(a, b)
        except ValueError as error:
            yield str(error)


@pytest.mark.parametrize(("check", "tensor", "message"), TENSORS)
def test_tensors(check, tensor, message):
    assert list(messages(check, tensor, LONGS)) == [message, message]


def test_devices(gpu):
    message = f"b must have the same device as a: a is [2, 3] float32 on {gpu}; b is [4] int64 on cpu"
    assert list(messages("same_device", FLOATS.to(gpu), LONGS)) == [message, message]
    assert list(messages("cuda", FLOATS.to(gpu), LONGS)) == [None, None]


def test_device_indices_count():
    on = [
        SimpleNamespace(shape=(1,), dtype=torch.float, device=torch.device("cuda", index)) for index in (0, 1)
    ]
    with pytest.raises(kp.ArgumentError, match=r"on cuda:0; b is \[1\] float32 on cuda:1"):
        kp.check_same_device(a=on[0], b=on[1])


def test_errors_are_value_errors_and_runtime_errors():
    for kind in (ValueError, RuntimeError):
        with pytest.raises(kind, match="tensor has shape"):
            kp.check_shape(FLOATS, 2, 4)
        with pytest.raises(kind, match="packed_to_padded: first_idxs has dtype"):
            kp.packed_to_padded(FLOATS, FLOATS[0], 2)
    with pytest.raises(kp.DimExpressionError, match="unknown mode"):
        kp.check_shape(FLOATS, 6, mode="combine")


def test_checks_compile():
    @torch.compile(fullgraph=True, dynamic=True, backend="eager")
    def total(a, b):
        n = kp.Dim("n")
        kp.check_shape(a, n, 3)
        kp.check_shape(b, (n + 2) | 1)
        return a.sum() * n.value

    assert total(FLOATS, LONGS) == 12


@pytest.mark.parametrize(("cap", "granted"), [(0, 1), (64, 64), (512, 200), (2**60, 200)])
def test_temporary_memory(device, cap, granted):
    assert (
        torch.ops.kernels_py._probe_workspace(torch.empty(0, device=device), 1 << 20, 200 << 20, cap)
        == granted << 20
    )


def test_negative_cap():
    with pytest.raises(ValueError, match="max_temp_mem_MB must not be negative"):
        torch.ops.kernels_py._probe_workspace(FLOATS, 1, 2, -1)
