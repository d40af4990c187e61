"""Fixtures shared by the suite's tests. They need only an installed kernels_py."""

import contextlib
import os
import subprocess
import sys
import textwrap

import pytest
import torch

import kernels_py


def pytest_configure(config):
    config.addinivalue_line("markers", "full: long tests, run by `ci/test --full`")
    config.addinivalue_line("markers", "gpu: needs a GPU; set by the fixtures")
    config.addinivalue_line(
        "markers", "device_assert: trips a GPU assertion; leave out under compute-sanitizer"
    )
    config.addinivalue_line(
        "markers", "backends(*names): what `backend` runs over; native and torch by default"
    )


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("backends")
        names = marker.args if marker else ("native", "torch")
        # The other devices never have CUB. Anything else that is missing fails in the fixture.
        cases = [("cuda", name) for name in names if name != "cub" or not torch.version.hip]
        cases = [("cpu", name) for name in names if name != "cub"] + cases
        metafunc.parametrize(("device", "backend"), cases, indirect=True)
    elif "device" in metafunc.fixturenames:
        metafunc.parametrize("device", ["cpu", "cuda"], indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        fixtures = getattr(item, "fixturenames", ())
        device = item.callspec.params.get("device") if hasattr(item, "callspec") else None
        if device == "cuda" or "gpu" in fixtures:
            item.add_marker(pytest.mark.gpu)
            if "assert_bad_value" in fixtures:
                item.add_marker(pytest.mark.device_assert)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def gpu():
    """The GPU, for tests that need one."""
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    if kernels_py.ACCELERATOR == "cpu":
        pytest.skip("this is the CPU wheel")
    yield torch.device("cuda", torch.cuda.current_device())
    torch.cuda.empty_cache()  # Parallel workers share the card, and some tests take tens of gigabytes.


@pytest.fixture
def device(request):
    """Runs the test on the CPU and on the GPU."""
    return request.getfixturevalue("gpu") if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def forced():
    """`with forced("native"): ...` allows only that backend, and asserts that it served the last call."""

    @contextlib.contextmanager
    def force(name):
        kernels_py.backends._state.last = None
        with kernels_py.accelerators([name]):
            yield
        served = kernels_py.last_dispatch()
        assert served is not None, "no operator was called"
        assert served.backend == name, served

    return force


@pytest.fixture
def backend(request, device):
    """Runs the test on each device with each backend forced, and asserts that it served the last call.

    Calls inside `oracle` or `accelerators` blocks of the test's own should come first.
    """
    name = request.param
    assert name in kernels_py.built_backends(device), f"{name} should have been built for {device}"
    kernels_py.backends._state.last = None
    with kernels_py.accelerators([name]):
        yield name
    served = kernels_py.last_dispatch()
    assert served is None or served.backend == name, served


@pytest.fixture
def oracle():
    """`oracle(function, *args)` calls it on the torch backend, and leaves `last_dispatch` as it was."""

    def call(function, *args, **kwargs):
        last = kernels_py.backends._state.last
        with kernels_py.accelerators(["torch"]):
            result = function(*args, **kwargs)
        kernels_py.backends._state.last = last
        return result

    return call


@pytest.fixture
def run_python():
    """`run_python(code, NAME="value")` runs it in a new interpreter with those variables."""

    def run(code, **variables):
        command = [sys.executable, "-c", textwrap.dedent(code)]
        return subprocess.run(
            command, env=os.environ | variables, capture_output=True, text=True, timeout=300
        )

    return run


@pytest.fixture
def assert_bad_value(device, run_python):
    """`assert_bad_value(code, "operator")`: code that sees `torch`, `kp` and `device` meets a bad value.

    That is an exception on the CPU. On a GPU it is an assertion, which needs a process of its own.
    """

    def check(code, operator):
        code = textwrap.dedent(code)
        if device.type == "cpu":
            with pytest.raises(kernels_py.ArgumentError, match=operator):
                exec(code, {"torch": torch, "kp": kernels_py, "device": device})
            return
        process = run_python(
            f"import torch, kernels_py as kp\ndevice = torch.device(0)\n{code}\ntorch.cuda.synchronize()",
            KERNELS_PY_ACCELERATORS=",".join(kernels_py.get_routine_accelerators()),
        )
        output = process.stdout + process.stderr
        assert process.returncode != 0
        assert any("ssertion" in line and operator in line for line in output.splitlines()), output

    return check


@pytest.fixture
def deterministic():
    """Turns on `torch.use_deterministic_algorithms` for the test."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def assert_replays(gpu):
    """`assert_replays(function, tensor)`: a CUDA graph of `function()` follows changes to the tensor."""

    def check(function, tensor):
        function()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = function()
        with torch.no_grad():
            tensor.copy_(torch.rand_like(tensor))
        graph.replay()
        torch.testing.assert_close(captured, function())

    return check
