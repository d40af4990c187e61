"""Benchmarks that fail, each in its own way."""

import os
import time

import torch

from kbuild.bench import benchmark


class BadGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@benchmark()
def answers(case):
    x = torch.randn(1000, device=case.device)
    shared = torch.empty_like(x)
    case.reference(lambda: x * 2)
    case.ours("right", lambda: x + x)
    case.ours("unwritten", lambda: torch.empty_like(x), backward=False)
    case.ours("wrong", lambda: x * 3)
    case.ours("wrong shape", lambda: (x * 2)[None], backward=False)
    case.ours("bad gradient", lambda: BadGradient.apply(x))
    case.peer("wrong peer", lambda: shared.fill_(1), backward=False)
    case.backward(x)


@benchmark()
def shared_buffer(case):
    out = torch.empty(10, device=case.device)
    case.peer("peer", lambda: out.fill_(1))
    case.ours("ours", lambda: out.fill_(2))


@benchmark()
def accidents(case):
    case.reference(lambda: 1)
    case.ours("crash", os.abort)
    case.ours("survivor", lambda: 1)


@benchmark()
def unchecked(case):
    case.ours("alone", lambda: 1)


@benchmark()
def uninstalled(case):
    case.reference(lambda: 1)
    case.ours("ours", lambda: __import__("a_module_that_is_absent"))


@benchmark()
def mistyped(case):
    case.byte = 1


@benchmark(name="stuck")
def hangs(case):
    case.reference(lambda: 1)
    case.ours("hang", lambda: time.sleep(1000))
    case.ours("survivor", lambda: 1)
