import threading

import pytest
import torch

import kernels_py as kp
from kernels_py.backends import Backend, Operator

SETTERS = [
    (kp.set_routine_accelerators, kp.get_routine_accelerators, kp.get_reduction_accelerators),
    (kp.set_reduction_accelerators, kp.get_reduction_accelerators, kp.get_routine_accelerators),
]


@pytest.fixture(autouse=True)
def _restore_lists():
    routine, reduction = kp.get_routine_accelerators(), kp.get_reduction_accelerators()
    yield
    kp.set_routine_accelerators(routine)
    kp.set_reduction_accelerators(reduction)


def marking(**options):
    """Adds 1 on native, which declines float64, 2 on cub and 3 on torch."""
    return Operator(
        "mark",
        native=Backend(lambda x: x + 1, lambda x: "no float64" if x.dtype == torch.double else None),
        cub=Backend(lambda x: x + 2),
        reference=lambda x: x + 3,
        **options,
    )


def in_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


@pytest.mark.parametrize(("set_list", "get_list", "get_other"), SETTERS)
def test_setters(set_list, get_list, get_other):
    other = get_other()
    set_list([" cub", "native "])
    get_list().clear()
    assert (get_list(), in_thread(get_list), get_other()) == (["cub", "native"], ["cub", "native"], other)
    for bad, message in [
        (["native", "cutensor"], "unknown backend 'cutensor'"),
        ("cub", "not a string"),
        ([0], "unknown"),
    ]:
        with pytest.raises(ValueError, match=message):
            set_list(bad)
    assert get_list() == ["cub", "native"]


def test_environment(run_python):
    code = """
        import importlib, os, kernels_py.backends as b
        for value in [None, "", "native,cutensor"]:
            if value is not None:
                os.environ["KERNELS_PY_ACCELERATORS"] = value
                importlib.reload(b)
            print(b.get_routine_accelerators(), b.get_reduction_accelerators())
    """
    process = run_python(code, KERNELS_PY_ACCELERATORS=" cub, ,native,")
    assert process.stdout.splitlines() == ["['cub', 'native'] ['cub', 'native']", "[] []"]
    assert "unknown backend 'cutensor' in KERNELS_PY_ACCELERATORS" in process.stderr


def test_walks_the_list(device):
    mark, single = marking(), torch.zeros((), device=device)
    kp.set_routine_accelerators(["native", "cub"])
    assert (mark(single), kp.last_dispatch()) == (1, ("mark", "native", {}))
    declined = {"native": "no float64"}
    if "cub" in kp.built_backends(device):
        assert (mark(single.double()), kp.last_dispatch()) == (2, ("mark", "cub", declined))
    else:
        declined["cub"] = "it is not built for this device"
        assert (mark(single.double()), kp.last_dispatch()) == (3, ("mark", "torch", declined))
    for names in ([], ["torch", "native"]):
        kp.set_routine_accelerators(names)
        assert (mark(single), kp.last_dispatch()) == (3, ("mark", "torch", {}))


def test_each_operator_reads_its_own_list():
    with kp.accelerators(routine=["native"], reduction=[]):
        assert (marking()(torch.zeros(())), marking(priority="reduction")(torch.zeros(()))) == (1, 3)


def test_real_errors_propagate():
    broken = Operator("broken", native=Backend(lambda x: 1 // 0), reference=lambda x: x)
    with kp.accelerators(["native"]), pytest.raises(ZeroDivisionError):
        broken(torch.zeros(()))


def test_blocks_restore_both_lists_and_belong_to_their_thread():
    kp.set_routine_accelerators(["native"])
    kp.set_reduction_accelerators(["cub"])
    mark = marking()
    with pytest.raises(KeyError), kp.accelerators([]):
        with kp.accelerators(reduction=["native"]):
            assert (kp.get_routine_accelerators(), kp.get_reduction_accelerators()) == ([], ["native"])
        assert mark(torch.zeros(())) == 3
        assert in_thread(lambda: (kp.last_dispatch(), mark(torch.zeros(())))) == (None, 1)
        assert kp.last_dispatch().backend == "torch"
        kp.set_reduction_accelerators(["torch"])
        raise KeyError
    assert (kp.get_routine_accelerators(), kp.get_reduction_accelerators()) == (["native"], ["cub"])


def test_compiled_code_follows_the_list():
    mark, zero = marking(), torch.zeros(())
    compiled = torch.compile(lambda x: mark(x), fullgraph=True, backend="eager")
    kp.set_routine_accelerators(["native"])
    assert (compiled(zero), compiled(zero.double())) == (1, 3)
    with kp.accelerators([]):
        assert (compiled(zero), in_thread(lambda: compiled(zero))) == (3, 1)
    kp.set_routine_accelerators([])
    assert compiled(zero) == 3


def test_a_block_inside_compiled_code():
    mark = marking()

    @torch.compile(fullgraph=True, backend="eager")
    def both(x):
        with kp.accelerators([]):
            plain = mark(x)
        return plain, mark(x)

    kp.set_routine_accelerators(["native"])
    assert both(torch.zeros(())) == (3, 1)
    kp.set_routine_accelerators(["cub"])
    assert in_thread(kp.get_routine_accelerators) == ["cub"]


def test_transforms_and_other_devices_use_torch(device):
    kp.set_routine_accelerators(["native"])
    starts, packed = torch.tensor([0, 2], device=device), torch.rand(2, 3, device=device)
    expected = torch.stack([kp.packed_to_padded(row, starts, 2) for row in packed])
    assert torch.equal(
        torch.vmap(kp.packed_to_padded, (0, 0, None))(packed, starts.expand(2, 2), 2), expected
    )
    assert "torch.func" in kp.last_dispatch().declined["native"]
    with torch.autograd.forward_ad.dual_level():
        dual = kp.packed_to_padded(torch.autograd.forward_ad.make_dual(*packed), starts, 2)
        assert torch.equal(torch.autograd.forward_ad.unpack_dual(dual).tangent, expected[1])
    assert kp.packed_to_padded(packed.to("meta"), starts.to("meta"), 4).shape == (2, 4, 3)
    assert kp.last_dispatch().backend == "torch"


def test_gpu_tensor_without_gpu_code(monkeypatch):
    class OnGpu(torch.Tensor):
        is_cuda, is_cpu = True, False

    monkeypatch.setattr(kp.backends, "_GPU_BUILT", False)
    monkeypatch.setattr(kp.backends, "_GPU_BACKENDS", ("torch",))
    mark, tensor = marking(), torch.zeros(()).as_subclass(OnGpu)
    with kp.accelerators(["native"]), pytest.raises(RuntimeError, match=r"Install the (cuda|rocm) wheel"):
        mark(tensor)
    for names in ([], ["native", "torch"]):
        with kp.accelerators(names):
            assert mark(tensor) == 3


def test_sse2_kernels_give_the_same_bits(run_python):
    code = """
        import torch, kernels_py as kp
        torch.manual_seed(0)
        shapes = [(2, 3), (2, 3, 3), (2, 2), (2, 2), (2, 9, 70, 2)]
        inputs = [(torch.randint(1, 999, shape) / 256).requires_grad_() for shape in shapes]
        rays = kp.compute_raydirs(*inputs, 2.0)
        print([tensor.tolist() for tensor in rays + torch.autograd.grad(rays, inputs, rays)])
    """
    plain, best = run_python(code, ATEN_CPU_CAPABILITY="default"), run_python(code)
    assert plain.returncode == 0, plain.stderr
    assert plain.stdout == best.stdout
