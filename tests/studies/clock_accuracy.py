"""Sets the device times of `kbuild bench` beside the profiler's. Needs a GPU.

python tests/studies/clock_accuracy.py OUT_FOLDER
"""

import statistics
import subprocess
import sys
from pathlib import Path

import torch

from kbuild.bench import benchmark


def random(*shape):
    return torch.randn(*shape, device="cuda")


def slow_host(x):
    sum(range(20_000))
    return x + 1


WORKLOADS = {
    "add 2^8": lambda: (torch.add, random(2**8), 1),
    "add 2^20": lambda: (torch.add, random(2**20), 1),
    "add 2^23": lambda: (torch.add, random(2**23), 1),
    "add 2^26": lambda: (torch.add, random(2**26), 1),
    "add 2^20 behind slow host code": lambda: (slow_host, random(2**20)),
    "sum 2^26": lambda: (torch.sum, random(2**26)),
    "cumsum 2^26": lambda: (torch.cumsum, random(2**26), 0),
    "softmax 4096x1024": lambda: (torch.softmax, random(4096, 1024), 1),
    "sort 2^22": lambda: (torch.sort, random(2**22)),
    "matmul 512": lambda: (torch.mm, random(512, 512), random(512, 512)),
    "matmul 4096": lambda: (torch.mm, random(4096, 4096), random(4096, 4096)),
}


@benchmark(cuda=[{"name": name} for name in WORKLOADS])
def workload(case, name):
    function, *arguments = WORKLOADS[name]()
    case.yardstick("torch", lambda: function(*arguments))


def profiled(name, flush, repeats=15):
    """Microseconds from the start of the call's first kernel to the end of its last, from a cold L2."""
    function, *arguments = WORKLOADS[name]()
    function(*arguments)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            flush.zero_()
            torch.cuda._sleep(4_000_000)
            function(*arguments)
            torch.cuda._sleep(0)
            torch.cuda.synchronize()
    kernels = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    kernels.sort(key=lambda event: event.time_range.start)
    spins = [index for index, event in enumerate(kernels) if "spin_kernel" in event.name]
    return statistics.median(
        kernels[after - 1].time_range.end - kernels[before + 1].time_range.start
        for before, after in zip(spins[::2], spins[1::2], strict=True)
    )


def main(out):
    from kbuild.bench import store

    bench = [sys.executable, "-m", "kbuild", "bench", "--no-build", "--env", sys.executable]
    subprocess.run([*bench, __file__, "--time", "0.2", "--out", out], check=True)
    (run,) = store.load(out)
    empty = run.devices["cuda"].empty_kernel_us
    flush = torch.empty(torch.cuda.get_device_properties(0).L2_cache_size // 2, device="cuda")
    print(f"{'workload':32}{'kbuild':>9}{'less empty':>12}{'profiler':>10}{'apart':>8}")
    for name, case in zip(WORKLOADS, run.cases, strict=True):
        ours, theirs = case.backends[0].time, profiled(name, flush)
        apart = ours - empty - theirs
        verdict = "agree" if abs(apart) <= max(2, 0.05 * theirs) else "DIFFER"
        print(f"{name:32}{ours:9.1f}{ours - empty:12.1f}{theirs:10.1f}{apart:+8.1f}  {verdict}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
