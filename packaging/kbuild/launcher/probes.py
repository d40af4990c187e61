"""Notices a header that `__has_include` would find now, though it did not when a cached object was made."""

import os
import re
import sysconfig
from functools import lru_cache
from pathlib import Path

from kbuild.launcher.view import Portable

# Names with no suffix are the standard library's, which changes only with the compiler.
_PROBE = re.compile(rb"""__has_include\w*\s*\(\s*[<"]([^>"\n]+\.\w+)[>"]""")
_SYSTEM_FOLDERS = (
    "/usr/local/include",
    f"/usr/include/{sysconfig.get_config_var('MULTIARCH')}",
    "/usr/include",
)


@lru_cache(maxsize=1 << 14)
def _probed_by(path: Path, changed: int) -> list[str]:
    return list(map(os.fsdecode, _PROBE.findall(path.read_bytes())))


def finds_new_header(portable: Portable, files: list[str]) -> bool:
    """`files` are those that the object was made from. A needless yes costs only the preprocessing."""
    probed = {
        name for path in portable.own_files(files) for name in _probed_by(path, path.stat().st_ctime_ns)
    }
    folders = [*portable.search_folders, *_SYSTEM_FOLDERS]
    return any(
        any((portable.call.cwd / folder / name).exists() for folder in folders)
        and not any(file.endswith(f"/{name}") for file in files)
        for name in probed
    )
