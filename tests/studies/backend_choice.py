"""Sets the suite's default backend beside the fastest one, in device time, on random shapes. Needs a GPU.

python tests/studies/backend_choice.py SEED SHAPES OUT.jsonl [KIND ...]

Each line of the output holds a shape, the default backend, and the time of each in microseconds.
"""

import json
import math
import random
import statistics
import sys
import time
from collections import defaultdict
from functools import partial

import torch

import kernels_py
from kbuild.bench.worker.clocks import GpuClock, Timed

LARGEST = 2**27
ALLOWED = 1.1
# float32 is most of what people pass.
DTYPES = ["float32"] * 4 + ["float16", "bfloat16", "float64", "int32", "int64", "uint8"]


def log_uniform(rng, low, high):
    """A quarter are powers of two, which some kernels favour."""
    size = math.exp(rng.uniform(math.log(low), math.log(high)))
    return 2 ** int(math.log2(size)) if rng.random() < 0.25 else round(size)


def values(shape, dtype):
    return torch.empty(shape, device="cuda").uniform_(0.5, 100).to(getattr(torch, dtype))


def along_an_axis(rng, functions):
    """The middle axis of (outer, length, inner), or everything."""
    size = log_uniform(rng, 2**8, LARGEST)
    layout = rng.choice(["flat", "rows", "rows", "columns", "middle"])
    length = size if layout == "flat" else log_uniform(rng, 2, size // 2)
    rest = size // length
    inner = {"columns": rest, "middle": log_uniform(rng, 1, rest)}.get(layout, 1)
    shape = {"function": rng.choice(functions), "dtype": rng.choice(DTYPES)}
    shape |= {"outer": max(1, rest // inner), "length": length, "inner": inner}
    a = values((shape["outer"], length, inner), shape["dtype"])
    return shape, partial(getattr(kernels_py, shape["function"]), a, None if layout == "flat" else 1)


def offsets_within(rng, rows):
    count = max(1, rows // log_uniform(rng, 1, rows))
    spread = rng.choice(["equal", "random", "power", "half"])
    weights = torch.ones(count, dtype=torch.float64, device="cuda")
    if spread == "random":
        weights.exponential_()
    elif spread == "power":
        weights = (1 - torch.rand_like(weights)) ** (-1 / 1.2)
    elif spread == "half":
        weights[count // 2] = count
    ends = (weights.cumsum(0) * (rows / weights.sum())).round().clamp(max=rows).long()
    return {"rows": rows, "count": count, "spread": spread}, torch.cat([ends.new_zeros(1), ends.cummax(0)[0]])


def segments(rng):
    width = 1 if rng.random() < 0.7 else log_uniform(rng, 2, 256)
    shape, offsets = offsets_within(rng, log_uniform(rng, 2**8, LARGEST) // width + 1)
    dtype = rng.choice(DTYPES)
    reduce = rng.choice(["sum", "sum", "min", "max", "mean" if "float" in dtype else "sum"])
    shape |= {"function": reduce, "dtype": dtype, "width": width}
    return shape, partial(kernels_py.segment_reduce, values((shape["rows"], width), dtype), offsets, reduce)


def histograms(rng):
    shape = {"size": log_uniform(rng, 2**8, LARGEST), "bins": log_uniform(rng, 2, 2**16)}
    shape |= {"dtype": rng.choice(DTYPES), "spread": rng.choice(["uniform", "normal"])}
    x = values(shape["size"], "float32")
    x = (x if shape["spread"] == "uniform" else x.normal_(50, 10)).to(getattr(torch, shape["dtype"]))
    return shape, partial(kernels_py.histogram, x, shape["bins"], (0, 100))


def matrices(rng):
    shape, indptr = offsets_within(rng, log_uniform(rng, 2**8, LARGEST // 4))
    shape |= {"dtype": rng.choice(["float32", "float64"]), "columns": log_uniform(rng, 2**4, 2**22)}
    indices = torch.randint(shape["columns"], (shape["rows"],), device="cuda")
    data, x = values(shape["rows"], shape["dtype"]), values(shape["columns"], shape["dtype"])
    return shape, partial(kernels_py.csr_matvec, indptr, indices, data, x)


KINDS = {
    "reductions": partial(along_an_axis, functions=["sum", "sum", "prod", "min", "max", "argmin", "argmax"]),
    "scans": partial(along_an_axis, functions=["cumsum", "cumsum", "cumprod"]),
    "segments": segments,
    "histograms": histograms,
    "matrices": matrices,
}
SHARES = {"reductions": 9, "scans": 4, "segments": 4, "histograms": 2, "matrices": 1}


def time_backends(clock, call):
    """The default backend, and the median time of each that takes the call. They take turns."""
    call()
    default, contenders, samples = kernels_py.last_dispatch().backend, {}, defaultdict(list)
    for name in kernels_py.built_backends("cuda"):
        with kernels_py.accelerators([name]):
            torch.cuda.synchronize()
            start = time.perf_counter()
            call()
            torch.cuda.synchronize()
            if kernels_py.last_dispatch().backend == name:
                contenders[name] = Timed(call, seconds=time.perf_counter() - start, host_seconds=1e-4)
    # A race that is close gets more rounds, so that noise decides neither way.
    for lead in (2, 1.3, 1.2, 1):
        for name, timed in contenders.items():
            with kernels_py.accelerators([name]):
                samples[name].append(clock.sample(timed, 3e-3).device * 1e6)
        times = {name: round(statistics.median(each), 2) for name, each in samples.items()}
        close = [name for name in contenders if times[name] <= lead * min(times.values())]
        if close == [default]:
            break
        contenders = {name: contenders[name] for name in contenders if name in close or name == default}
    return default, times


def regret(record):
    return record["times"][record["default"]] / min(record["times"].values())


def main(seed, count, out, *kinds):
    rng, clock, records = random.Random(seed), GpuClock(), defaultdict(list)
    torch.manual_seed(int(seed))
    kinds = kinds or list(KINDS)
    with open(out, "w", buffering=1) as file:
        for kind in rng.choices(kinds, [SHARES[kind] for kind in kinds], k=int(count)):
            shape, call = KINDS[kind](rng)
            default, times = time_backends(clock, call)
            records[kind].append({"kind": kind, **shape, "default": default, "times": times})
            print(json.dumps(records[kind][-1]), file=file)
    for kind, found in records.items():
        behind, worst = sum(regret(record) > ALLOWED for record in found), max(found, key=regret)
        print(f"{kind}: {behind} of {len(found)} are over 10% behind; at worst {regret(worst):.2f}x, {worst}")


if __name__ == "__main__":
    main(*sys.argv[1:])
