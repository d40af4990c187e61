"""Removes the luck from this process's CPU times: where its threads run, and when it takes page faults."""

from __future__ import annotations

import contextlib
import ctypes
import os
from pathlib import Path

import torch

MIB = 1 << 20
LIBC = ctypes.CDLL(None)
LIBC.malloc.restype = ctypes.c_void_p


def settle_malloc() -> None:
    """Have glibc reuse blocks under 32 MiB, as it mostly comes to in a long-running program.

    Its thresholds otherwise move as blocks are freed, and a case's page faults depend on what ran before.
    """
    trim_threshold, mmap_threshold = -1, -3
    LIBC.mallopt(mmap_threshold, 32 * MIB)
    LIBC.mallopt(trim_threshold, 1024 * MIB)


def merge_free_scraps() -> None:
    """Have glibc merge the scraps that aligned allocations leave in its per-thread cache.

    They keep a freed tensor's block from being reused, so that by luck one process walks through two or
    three times the memory of its twin, and is slower by half. Fresh blocks, freed first, take their place.
    """
    for size in range(24, 200, 16):
        for block in reversed([LIBC.malloc(size) for _ in range(16)]):
            LIBC.free(ctypes.c_void_p(block))


def _core_of(cpu: int) -> str:
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return siblings.read_text() if siblings.exists() else ""


class ThreadPlacement:
    """Gives each thread of torch's pool cores of its own. Make it before anything has started the pool.

    On a busy machine two of them otherwise come to share a core, where one spins at a barrier while the
    other waits to run: a call then takes hundreds of times as long, for seconds on end.
    """

    def __init__(self) -> None:
        self._cpus = sorted(os.sched_getaffinity(0), key=_core_of)
        before = set(os.listdir("/proc/self/task"))
        torch.ones(MIB, dtype=torch.uint8, device="cpu")
        pool = sorted(map(int, set(os.listdir("/proc/self/task")) - before))
        # A few stand for all: reading more between two batches would let the pool fall asleep.
        files = [f"/proc/self/task/{thread}/schedstat" for thread in (os.getpid(), *pool[:7])]
        self._schedules = [os.open(file, os.O_RDONLY) for file in files if os.path.exists(file)]
        share = len(self._cpus) // (len(pool) + 1)
        self._home = self._cpus[:share] if pool else []
        for index, thread in enumerate(pool if share else [], 1):
            os.sched_setaffinity(thread, self._cpus[index * share : (index + 1) * share])

    def seconds_waited(self) -> float:
        """How long these threads have been ready to run while something else had their core, in all."""
        nanoseconds = 0
        for schedule in self._schedules:
            with contextlib.suppress(OSError):  # The pool may shrink.
                nanoseconds += int(os.pread(schedule, 100, 0).split()[1])
        return nanoseconds / 1e9

    def go_home(self) -> None:
        """Move this thread to its cores without binding it, since a peer's own threads would inherit that."""
        if self._home:
            os.sched_setaffinity(0, self._home)
            os.sched_setaffinity(0, self._cpus)
