"""Benchmarks that use every part of the authoring API, and pass."""

import contextlib
import os
import time

import torch

from kbuild.bench import Decline, benchmark, grid, optional

absent = optional("a_module_that_is_absent")
state = {"forced": False}


@contextlib.contextmanager
def forced():
    state["forced"] = True
    yield
    state["forced"] = False


def declines():
    raise Decline("only for even sizes")


@benchmark(grid(n=[300], dtype=[torch.float32]))
def square(case, n, dtype):
    x = torch.randn(n, 4, dtype=dtype, device=case.device)
    transposed = x.t().contiguous()
    print("printed by a benchmark:", os.environ.get("SOME_TOKEN"))
    case.ours("mul", lambda: x * x if state["forced"] else x, context=forced)
    case.peer("absent", lambda: absent.square(x))
    case.peer("pow", lambda: x**2)
    case.peer(
        "transposed",
        setup=lambda: lambda: transposed * transposed,
        output=torch.t,
        wrt=[transposed],
        gradients=lambda gradients: (gradients[0].t(),),
    )
    case.peer("numpy", lambda: x.detach().cpu().numpy() ** 2, backward=False)
    case.peer("picky", setup=declines)
    case.peer("raises", lambda: 1 / 0)
    case.yardstick("clone", x.clone)
    case.bytes = 2 * x.nbytes
    case.backward(x, bytes=3 * x.nbytes, together=True)


@benchmark()
def two_outputs(case):
    x = torch.randn(8, 8, device=case.device)

    def chained():
        doubled = x * 2
        return doubled, doubled * 3

    case.peer("apart", lambda: (x * 2, x * 6))
    case.ours("chained", chained)
    case.backward(x, rtol=1e-5, atol=1e-5)


@benchmark()
def named_outputs(case):
    x = torch.randn(8, 8, device=case.device)
    case.peer("amax", lambda: x.amax(0))
    case.ours("max", lambda: x.max(0), output=lambda result: result.values)
    case.backward(x)


@benchmark(cpu=[{}])
def slow_peer(case):
    calls = []

    def slow():
        calls.append(1)
        assert len(calls) <= 2
        time.sleep(0.5)
        return 1.0

    case.peer("slow", slow)
    case.ours("rough", lambda: 1.01, rtol=0.02)


@benchmark()
def scratch(case):
    case.ours("64 MiB", lambda: torch.ones(16 << 20, device=case.device)[:1].clone())
    case.check(lambda actual, expected: expected is None and actual.item() == 1)


@benchmark()
def passed_over(case):
    raise Decline("not today")
