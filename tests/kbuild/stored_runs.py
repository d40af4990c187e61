"""Made-up benchmark results, for the tests of what reads them."""

import random

from kbuild.bench.results import CaseResult, Device, Measurement, Run, rounded


def samples(time, noise=0.005, count=30, seed=0):
    generator = random.Random(f"{time} {seed}")
    return [rounded(time * generator.lognormvariate(0, noise)) for _ in range(count)]


def case(name, ours, peer=None, *, noise=0.005, count=30, seed=0, **fields):
    backends = [Measurement(backend="mine", role="ours", samples=samples(ours, noise, count, seed))]
    if peer:
        backends.append(Measurement(backend="rival", role="peer", samples=samples(peer, noise, count, seed)))
    fields = {"operator": name.partition("[")[0], "device": "cpu", "best_control_us": 70.0} | fields
    return CaseResult(name=name, backends=backends, **fields)


def run(*cases, hardware="Some CPU", **fields):
    devices = {each.device: Device(name=hardware, copy_bytes_per_s=20e9) for each in cases}
    fields = {
        "project": "demo",
        "target": "py312-torch2.11-cpu-wheel",
        "date": "2027-01-01T00:00:00+00:00",
        "versions": {"torch": "2.11.0"},
    } | fields
    return Run(cases=list(cases), devices=devices, **fields)
