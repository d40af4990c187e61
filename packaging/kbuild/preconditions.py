"""What a command needs of the machine before it starts any work."""

import os
import platform
import sys
from pathlib import Path

from kbuild.errors import MachineError, UsageError


def require_supported_machine() -> None:
    if sys.platform != "linux" or platform.machine() != "x86_64":
        raise MachineError(
            f"kbuild builds on Linux on x86-64, and this is {sys.platform} on {platform.machine()}."
        )


def require_writable(out: Path) -> None:
    existing = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UsageError(f"Cannot write to {out}. Use a writable folder for --out or --from.")
