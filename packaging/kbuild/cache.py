"""The folder under `KBUILD_CACHE_DIR`, and how processes share what is in it."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from kbuild import progress

_COMPLETE = ".kbuild-complete"


def cache_root() -> Path:
    import platformdirs

    return Path(os.environ.get("KBUILD_CACHE_DIR") or platformdirs.user_cache_dir("kbuild")).resolve()


def cache_dir(section: str) -> Path:
    """One of `environments`, `tools`, `downloads`, `sources`, `stages`, `scratch`, `objects`, `headers`."""
    folder = cache_root() / section
    folder.mkdir(parents=True, exist_ok=True)
    return folder.resolve()  # What is installed there keeps this path, so it must not pass through a link.


@contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Hold a lock that dies with the process. It is on the folder itself, so it leaves no file behind."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            with progress.step(f"waiting for another kbuild to finish with {folder.name}"):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def empty(folder: Path) -> None:
    for child in folder.iterdir():
        remove(child)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def is_complete(folder: Path) -> bool:
    return (folder / _COMPLETE).exists()


def mark_used(folder: Path) -> None:
    os.utime(folder / _COMPLETE)


def entry(section: str, name: str, fill: Callable[[Path], None]) -> Path:
    """A folder that `fill` makes once. One left unfinished, by a kill or a full disk, is made again.

    It is filled in place rather than renamed, because environments hold their own path.
    The marker's modification time is the entry's last use.
    """
    folder = cache_dir(section) / name
    if not is_complete(folder):
        with locked_folder(folder):
            if not is_complete(folder):
                empty(folder)
                try:
                    fill(folder)
                except BaseException:
                    empty(folder)
                    raise
                (folder / _COMPLETE).touch()
    mark_used(folder)
    return folder


@contextmanager
def scratch(prefix: str) -> Iterator[Path]:
    """A temporary folder on the cache's disk, since /tmp is often small or held in memory."""
    with (
        tempfile.TemporaryDirectory(prefix=f"{prefix}-", dir=cache_dir("scratch")) as folder,
        locked_folder(Path(folder)),
    ):
        yield Path(folder)
