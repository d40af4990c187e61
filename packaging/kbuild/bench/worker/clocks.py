"""Timing on each kind of device. All times are in seconds."""

from __future__ import annotations

import contextlib
import re
import statistics
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from time import perf_counter
from typing import Any, Callable, Iterator

import torch

from kbuild.bench.authoring import Call
from kbuild.bench.worker.host import LIBC, MIB, ThreadPlacement, merge_free_scraps

DISTURBED_SHARE = 0.1


@dataclass
class Timed:
    """A call, and what has been learnt of its cost so far."""

    call: Call
    seconds: float = 0.0  # Until its work is complete.
    host_seconds: float = 0.0  # Until it returns.


@dataclass
class Sample:
    device: float
    host: float
    productive: float  # How long taking it took, less what was lost to other processes.
    host_bound: bool = False
    disturbed: bool = False
    waited: float = 0.0  # The share of the time that went to waiting for a core.


@dataclass
class Peak:
    bytes: int | None = None


def _per_call(call: Call, calls: int) -> float:
    start = perf_counter()
    for _ in repeat(None, calls):
        call()
    return (perf_counter() - start) / calls


def _fitting(span: float, each: float, most: int) -> int:
    return max(1, min(most, int(span / max(each, 1e-7))))


class CpuClock:
    # Short enough that most batches escape being descheduled on a busy machine.
    BATCH_SECONDS = 200e-6
    # Waits this short are the pool waking up, which belongs to the call.
    WAKING_SECONDS = 200e-6
    PATIENCE = 20
    # The first batches after another's turn meet cold caches, which matters to calls up to this long.
    WARM_BATCHES, COLD_SECONDS = 3, 5e-3

    def __init__(self, placement: ThreadPlacement) -> None:
        self._placement = placement
        self._control_data = torch.ones(16_000, dtype=torch.float32, device="cpu")  # Too small for threads.

    def synchronize(self) -> None:
        """A call on the CPU is complete when it returns."""

    def sample(self, timed: Timed, span: float) -> Sample:
        """The best of the batches that fit `span`. Those that had to wait for a core use none of it."""
        calls = _fitting(self.BATCH_SECONDS, timed.seconds, 1000)
        merge_free_scraps()
        self._placement.go_home()
        deadline = perf_counter() + self.PATIENCE * span
        batches, productive, undisturbed = [], 0.0, 0
        waits = self._placement.seconds_waited()
        while True:
            seconds = _per_call(timed.call, calls) * calls
            before, waits = waits, self._placement.seconds_waited()
            waited = max(0.0, min(waits - before, seconds))
            disturbed = waited > max(DISTURBED_SHARE * seconds, self.WAKING_SECONDS)
            batches.append((disturbed, seconds, waited))
            productive += 0 if disturbed else seconds
            undisturbed += not disturbed
            is_warm = undisturbed >= self.WARM_BATCHES or seconds > self.COLD_SECONDS
            if (not disturbed and is_warm and productive + seconds > span) or perf_counter() > deadline:
                break
        disturbed, seconds, waited = min(batches)
        timed.seconds = seconds / calls
        return Sample(timed.seconds, timed.seconds, productive, disturbed=disturbed, waited=waited / seconds)

    def control(self) -> float:
        """The time of a fixed piece of work, which tells how fast the machine is just now."""

        def work() -> None:
            for _ in range(8):
                self._control_data.mul(1.5).sum()

        self._placement.go_home()
        return min(_per_call(work, 1) for _ in range(5))

    @contextlib.contextmanager
    def peak_memory(self) -> Iterator[Peak]:
        """Growth of the resident set, so that scratch space taken outside torch counts too."""

        def resident(field: str) -> int:
            status = Path("/proc/self/status").read_text()
            return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024

        peak = Peak()
        LIBC.malloc_trim(0)
        try:
            Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        except OSError:  # Sandboxes lack the file.
            yield peak
            return
        before = resident("VmRSS")
        yield peak
        peak.bytes = max(0, resident("VmHWM") - before)

    def copy_bandwidth(self) -> float:
        self._placement.go_home()
        source = torch.ones(256 * MIB, dtype=torch.uint8, device="cpu").view(torch.float32)
        destination = source.clone()
        return 2 * 256 * MIB / min(_per_call(lambda: destination.copy_(source), 1) for _ in range(5))

    def facts(self) -> dict[str, Any]:
        model = re.search(r"model name\s*:\s*(.*)", Path("/proc/cpuinfo").read_text())
        return {"name": model[1] if model else "unknown CPU", "threads": torch.get_num_threads()}


class GpuClock:
    """CUDA events around a call that is queued in full before the device may start on it."""

    CONTROL_CYCLES = 400_000
    LONGEST_HOLD = 10e-3

    def __init__(self) -> None:
        self._properties = torch.cuda.get_device_properties(torch.cuda.current_device())
        l2_bytes = getattr(self._properties, "L2_cache_size", 128 * MIB)  # Old torch does not say.
        self._flush = torch.empty(2 * l2_bytes // 4, dtype=torch.int32, device="cuda")
        cuda: Any = torch.cuda  # These have no annotations.
        self._start, self._end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
        self._spin: Callable[[int], None] = cuda._sleep
        self._cycles_per_second = 2e9
        self._spin(50 * self.CONTROL_CYCLES)  # Wakes an idle GPU's clocks.
        self._empty_kernel = statistics.median(self._once(lambda: self._spin(0), 2e-4)[0] for _ in range(21))
        self._cycles_per_second = self.CONTROL_CYCLES / min(self.control() for _ in range(5))

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def _once(self, call: Call, hold: float) -> tuple[float, bool]:
        """Device time from a cold L2, and whether the device caught up with the host during the call."""
        self._flush.zero_()
        # A spin that ends by itself cannot deadlock a call that synchronises, as a blocking kernel would.
        self._spin(int(hold * self._cycles_per_second))
        self._start.record()
        result = call()
        self._end.record()
        caught_up = self._start.query()
        torch.cuda.synchronize()
        del result
        return self._start.elapsed_time(self._end) / 1e3, caught_up

    def sample(self, timed: Timed, span: float) -> Sample:
        start = perf_counter()
        hold = min(3 * timed.host_seconds + 200e-6, self.LONGEST_HOLD)
        if timed.seconds > self.LONGEST_HOLD:  # One call must serve for both figures.
            host: list[float] = []
            timings = [self._once(lambda: host.append(_per_call(timed.call, 1)), 200e-6)]
            timed.host_seconds = host[0]
        else:
            repeats = _fitting(span / 2, timed.seconds + hold, 5)
            timings = [self._once(timed.call, hold) for _ in range(repeats)]
            # Too few calls to fill the launch queue, which would make the host wait for the device.
            calls = _fitting(max(span / 4, 1e-3), timed.seconds, 20)
            timed.host_seconds = statistics.median(_per_call(timed.call, 1) for _ in range(calls))
            torch.cuda.synchronize()
        timed.seconds = statistics.median(seconds for seconds, _ in timings)
        host_bound = all(caught_up for _, caught_up in timings)
        return Sample(timed.seconds, timed.host_seconds, perf_counter() - start, host_bound)

    def control(self) -> float:
        """The time of a fixed number of cycles, which gives the clock rate just now."""
        return self._once(lambda: self._spin(self.CONTROL_CYCLES), 1e-4)[0] - self._empty_kernel

    @contextlib.contextmanager
    def peak_memory(self) -> Iterator[Peak]:
        peak = Peak()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield peak
        peak.bytes = torch.cuda.max_memory_allocated() - before

    def copy_bandwidth(self) -> float:
        size = min(1024 * MIB, self._properties.total_memory // 16)
        source = torch.randint(256, (size,), dtype=torch.uint8, device="cuda")
        destination = torch.empty_like(source)
        times = [self._once(lambda: destination.copy_(source), 2e-4)[0] for _ in range(7)]
        return 2 * size / statistics.median(times)

    def facts(self) -> dict[str, Any]:
        driver = ""
        for module in ("nvidia", "amdgpu"):
            with contextlib.suppress(OSError):
                driver = Path(f"/sys/module/{module}/version").read_text().strip()
        rated_khz = getattr(self._properties, "clock_rate", 0) if torch.version.cuda else 0
        return {
            "name": self._properties.name,
            "driver": driver,
            "memory_bytes": self._properties.total_memory,
            "empty_kernel_us": round(self._empty_kernel * 1e6, 2),
            "rated_control_us": round(self.CONTROL_CYCLES / rated_khz * 1e3, 2) if rated_khz else None,
        }
