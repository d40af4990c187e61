import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import kernels_py as kp


def starts_of(lengths, device, skip=0):
    sizes = torch.as_tensor(lengths, dtype=torch.int64)
    return (sizes.cumsum(0) - sizes + skip).to(device), int(sizes.sum()) + skip


def random_bits(shape, dtype, device):
    size = torch.Size(shape).numel() * dtype.itemsize
    bits = torch.randint(2 if dtype == torch.bool else 256, (size,), dtype=torch.uint8)
    return (bits.view(dtype) if size else torch.empty(0, dtype=dtype)).view(shape).to(device)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.numel():
        assert torch.equal(actual.flatten().view(torch.uint8), expected.flatten().view(torch.uint8))


def test_example(device, backend):
    inputs = torch.arange(1.0, 6.0, device=device, requires_grad=True)
    starts = torch.tensor([0, 2, 2], device=device)
    padded = kp.packed_to_padded(inputs, starts, 3)
    assert padded.tolist() == [[1, 2, 0], [0, 0, 0], [3, 4, 5]]
    assert kp.padded_to_packed(padded, starts, 5).tolist() == [1, 2, 3, 4, 5]

    truncated = kp.packed_to_padded(inputs, starts, 2, truncate=True)
    assert truncated.tolist() == [[1, 2], [0, 0], [3, 4]]
    assert torch.autograd.grad(truncated.sum(), inputs)[0].tolist() == [1, 1, 1, 1, 0]
    assert kp.padded_to_packed(truncated, starts, 5, truncate=True).tolist() == [1, 2, 3, 4, 0]


@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    lengths=st.lists(st.integers(0, 9), max_size=6),
    skip=st.integers(0, 3),
    room=st.integers(0, 11),
    rest=st.lists(st.integers(0, 4), max_size=2),
    dtype=st.sampled_from(
        [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]
    ),
)
def test_matches_a_loop_bit_for_bit(device, backend, lengths, skip, room, rest, dtype):
    starts, rows = starts_of(lengths, device, skip)
    packed = random_bits((rows, *rest), dtype, device)
    padded = random_bits((len(lengths), room, *rest), dtype, device)
    as_padded, as_packed = torch.zeros_like(padded), torch.zeros_like(packed)
    for i, (start, length) in enumerate(zip(starts.tolist(), lengths, strict=True)):
        moved = min(length, room)
        as_padded[i, :moved] = packed[start : start + moved]
        as_packed[start : start + moved] = padded[i, :moved]
    truncate = max(lengths, default=0) > room
    assert_same_bits(kp.packed_to_padded(packed, starts, room, truncate=truncate), as_padded)
    assert_same_bits(kp.padded_to_packed(padded, starts, rows, truncate=truncate), as_packed)


LENGTHS = {
    "one long": lambda: torch.tensor([3, 70_001, 0, 999]),
    "65535": lambda: torch.randint(4, (65_535,)),
    "65536": lambda: torch.randint(4, (65_536,)),
    "100000": lambda: torch.randint(4, (100_000,)),
    "mostly empty": lambda: torch.randint(6, (70_000,)) * (torch.rand(70_000) < 0.001),
    "medium": lambda: torch.randint(300, (777,)),
}


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.uint8, 3), (torch.half, 1), (torch.float, 3), (torch.float, 4)]
)
def test_large_batches(device, forced, oracle, lengths, dtype, width):
    sizes = LENGTHS[lengths]()
    starts, rows = starts_of(sizes, device, skip=5)
    room = int(sizes.max())
    packed = random_bits((rows, width), dtype, device)
    with forced("native"):
        assert_same_bits(
            kp.packed_to_padded(packed, starts, room), oracle(kp.packed_to_padded, packed, starts, room)
        )
        for truncate in (False, True):
            padded = random_bits((len(sizes), room - truncate, width), dtype, device)
            assert_same_bits(
                kp.padded_to_packed(padded, starts, rows, truncate=truncate),
                oracle(kp.padded_to_packed, padded, starts, rows, truncate=truncate),
            )


def test_outputs_too_large_for_the_cache(device, forced):
    packed = random_bits((6_000_011, 3), torch.uint8, device)
    starts = torch.tensor([0, 2_999_999], device=device)
    with forced("native"):
        padded = kp.packed_to_padded(packed, starts, 3_100_001)
        assert torch.equal(kp.padded_to_packed(padded, starts, len(packed)), packed)
    assert torch.equal(padded[1, :3_000_012], packed[2_999_999:])
    assert not padded[0, 2_999_999:].any() and not padded[1, 3_000_012:].any()


def test_views(device, backend):
    starts = torch.tensor([0, 9, 4, 9, 7, 9], device=device)[::2]
    base = torch.randn(200, dtype=torch.complex64, device=device)
    views = [
        base.real[:40].view(4, 10).T,
        base.imag.contiguous()[1:41].view(10, 4),  # contiguous, but off a 16-byte boundary
        base[:80].view(20, 4)[::2].conj(),
        base[:4].expand(10, 4),
    ]
    for view in views:
        expected = kp.packed_to_padded(view.resolve_conj().clone(), starts.contiguous(), 5)
        assert torch.equal(kp.packed_to_padded(view, starts, 5), expected)


@pytest.mark.parametrize("axis", [0, 2, 3, -1, -3])
def test_max_size_dim(device, backend, axis):
    starts = torch.tensor([0, 2, 5], device=device)
    padded = torch.randn(3, 4, 5, 6, device=device)
    moved = padded.movedim(1, axis).contiguous()
    assert torch.equal(kp.padded_to_packed(moved, starts, 9, axis), kp.padded_to_packed(padded, starts, 9))


def test_derivatives_of_every_order(device, backend):
    starts = torch.tensor([1, 3, 3], device=device)
    packed = torch.randn(7, 2, dtype=torch.double, device=device, requires_grad=True)
    padded = torch.randn(3, 3, 2, dtype=torch.double, device=device, requires_grad=True)
    for function, inputs in [
        (lambda x: kp.packed_to_padded(x, starts, 3, truncate=True) ** 3, packed),
        (lambda x: kp.padded_to_packed(x, starts, 7, truncate=True) ** 3, padded),
    ]:
        assert torch.autograd.gradcheck(function, inputs)
        assert torch.autograd.gradgradcheck(function, inputs)


BAD_STARTS = {
    "too long": [0, 1],
    "decreasing": [3, 2],
    "negative": [-1, 2],
    "past the end": [2, 6],
    "huge": [0, 2**62],
}


def bad_call(operator, fault):
    shape, size = ((5, 4), 3) if operator == "packed_to_padded" else ((2, 3, 4), 5)
    starts = f"torch.tensor({BAD_STARTS[fault]}, device=device)"
    return f"kp.{operator}(torch.ones({shape}, device=device), {starts}, {size})"


@pytest.mark.parametrize("fault", BAD_STARTS)
@pytest.mark.parametrize("name", ["native", "torch"])
@pytest.mark.parametrize("operator", ["packed_to_padded", "padded_to_packed"])
def test_every_bad_start_raises(name, operator, fault):
    with kp.accelerators([name]), pytest.raises(kp.ArgumentError, match=operator):
        eval(bad_call(operator, fault), {"torch": torch, "kp": kp, "device": "cpu"})


@pytest.mark.parametrize(
    ("operator", "fault"), [("packed_to_padded", "too long"), ("padded_to_packed", "huge")]
)
def test_bad_starts_name_the_operator(device, backend, assert_bad_value, operator, fault):
    assert_bad_value(bad_call(operator, fault), operator)


def test_bad_arguments(device, backend):
    packed, starts = torch.ones(5, 2, device=device), torch.tensor([0, 2], device=device)
    for call, message in [
        (lambda: kp.packed_to_padded(packed, starts.int(), 3), "first_idxs has dtype int32, expected int64"),
        (lambda: kp.packed_to_padded(packed, starts[None], 3), r"first_idxs has shape \[1, 2\] of rank 2"),
        (lambda: kp.packed_to_padded(packed, [0, 2], 3), "first_idxs must be an int64 tensor"),
        (lambda: kp.packed_to_padded(packed, starts, torch.tensor(3)), "max_size must be a Python int"),
        (lambda: kp.packed_to_padded(packed, starts, -1), "max_size must not be negative"),
        (lambda: kp.packed_to_padded(packed[0, 0], starts, 3), "inputs has shape .* of rank 0"),
        (
            lambda: kp.padded_to_packed(packed, starts, 5),
            r"inputs has shape \[5, 2\], expected \[N\(2\), M\(\?\)\]",
        ),
        (lambda: kp.padded_to_packed(packed, starts, 5.0), "num_inputs must be a Python int"),
        (lambda: kp.padded_to_packed(packed, starts, 5, 2), "max_size_dim is 2"),
    ]:
        with pytest.raises(kp.ArgumentError, match=message):
            call()


def test_impossible_sizes(device):
    packed, starts = torch.ones(5, 2, device=device), torch.tensor([0, 2], device=device)
    with pytest.raises(kp.ArgumentError, match="no tensor can have shape"):
        kp.packed_to_padded(packed, starts, 2**62)
    with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        kp.packed_to_padded(packed, starts, 2**50)


def test_opcheck(device):
    starts = torch.tensor([0, 2, 2], device=device)
    packed = torch.randn(5, 3, device=device, requires_grad=True)
    padded = torch.randn(3, 4, 2, device=device, requires_grad=True)
    torch.library.opcheck(torch.ops.kernels_py.packed_to_padded.default, (packed, starts, 4, False))
    torch.library.opcheck(torch.ops.kernels_py.padded_to_packed.default, (padded, starts, 5, False))


def test_compiles_once_for_all_sizes(device, backend):
    def round_trip(packed, starts):
        padded = kp.packed_to_padded(packed, starts, packed.shape[0] - 1)
        return kp.padded_to_packed(2 * padded, starts, packed.shape[0])

    torch.compiler.reset()
    compiled = torch.compile(round_trip, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, stance in [(7, "default"), (11, "fail_on_recompile")]:
        packed = torch.randn(rows, 4, device=device, requires_grad=True)
        with torch.compiler.set_stance(stance):
            result = compiled(packed, torch.tensor([0, 2, 2], device=device))
        assert torch.equal(result, 2 * packed)
        assert (torch.autograd.grad(result.sum(), packed)[0] == 2).all()


def test_graph_replay(gpu, assert_replays):
    packed, starts = torch.rand(5000, 3, device=gpu), torch.tensor([0, 2000, 2100], device=gpu)
    assert_replays(
        lambda: kp.padded_to_packed(kp.packed_to_padded(packed, starts, 3000), starts, 5000), packed
    )


def test_mixed_devices(gpu):
    with pytest.raises(kp.ArgumentError, match="first_idxs must have the same device as inputs"):
        kp.packed_to_padded(torch.ones(3, device=gpu), torch.tensor([0]), 3)


def test_last_gpu_leaves_the_current_one_alone(gpu):
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    padded = kp.packed_to_padded(torch.ones(2, device=last), torch.tensor([0], device=last), 3)
    assert (padded.tolist(), padded.device, torch.cuda.current_device()) == ([[1, 1, 0]], last, gpu.index)


def test_more_than_2_to_the_32_elements_large(gpu):
    room = 2**31 + 3
    packed = torch.ones(2 * room - 4, dtype=torch.uint8, device=gpu)
    packed[-1] = 7
    starts = torch.tensor([0, room - 1], device=gpu)
    padded = kp.packed_to_padded(packed, starts, room)
    assert padded[:, -5:].tolist() == [[1, 1, 1, 1, 0], [1, 7, 0, 0, 0]]
    assert torch.equal(kp.padded_to_packed(padded, starts, len(packed)), packed)
