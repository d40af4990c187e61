"""The cores and memory that this process may really use, inside a container too."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

GIB = 2**30
# g++ peaks near 2 GB on a file that includes torch/extension.h.
JOB_MEMORY = 5 * GIB // 2


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's control group and those above it, since each one's limit binds."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _field(text: str, name: str) -> int:
    found = re.search(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else 0


def cores(root: Path = Path("/")) -> int:
    counts = [len(os.sched_getaffinity(0))]
    for group in _cgroups("cpu", root):
        version_1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        quota, period = _read(group / "cpu.max").split() or version_1
        if quota.isdigit():
            counts.append(math.ceil(int(quota) / int(period)))
    return min(counts)


def free_memory(root: Path = Path("/")) -> int:
    """Bytes that can be taken without swapping or being killed."""
    amounts = [_field(_read(root / "proc/meminfo"), "MemAvailable") * 1024]
    for group in _cgroups("memory", root):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            used = int(_read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or 0)
            statistics = _read(group / "memory.stat")
            # Cached files count as used, but are given up on demand.
            cached = sum(
                _field(statistics, f"total_{kind}") or _field(statistics, kind)
                for kind in ("inactive_file", "active_file")
            )
            amounts.append(int(limit) - used + cached)
    return max(0, min(amounts))


def default_jobs() -> int:
    return max(1, min(cores(), free_memory() // JOB_MEMORY))
