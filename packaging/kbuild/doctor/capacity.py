"""Is there enough memory and disk?"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kbuild import cache, resources
from kbuild.catalogue import finding, note
from kbuild.findings import Finding, Severity
from kbuild.resources import GIB, JOB_MEMORY
from kbuild.settings import Settings

_TOO_LITTLE_DISK = 50 << 20
_TIGHT_DISK = 2 * GIB


def _gib(size: int) -> str:
    return f"{size / GIB:.1f} GiB"


def check(settings: Settings, output: Path) -> Iterator[Finding]:
    variable = settings.variables.get("MAX_JOBS") or os.environ.get("MAX_JOBS", "")
    asked = settings.jobs or (int(variable) if variable.isdecimal() else 1)
    free = resources.free_memory()
    if asked * JOB_MEMORY > free:
        evidence = f"{asked} compilers at once may take {_gib(asked * JOB_MEMORY)}, and {_gib(free)} is free."
        yield finding(
            "compiler-out-of-memory", evidence, "warning", fewer_jobs=str(max(1, free // JOB_MEMORY))
        )
    folders = (cache.cache_root(), Path(tempfile.gettempdir()), output.absolute())
    existing = (
        next(path for path in (folder, *folder.parents) if os.path.exists(path)) for folder in folders
    )
    for folder in {folder.stat().st_dev: folder for folder in existing}.values():
        if (space := shutil.disk_usage(folder).free) < _TIGHT_DISK:
            severity: Severity = "error" if space < _TOO_LITTLE_DISK else "warning"
            yield finding("disk-full", f"The disk that holds {folder} has {_gib(space)} free.", severity)


def describe() -> Iterator[Finding]:
    memory, jobs = _gib(resources.free_memory()), resources.default_jobs()
    yield note(
        "machine", f"{resources.cores()} cores and {memory} of free memory: enough for MAX_JOBS={jobs}."
    )
