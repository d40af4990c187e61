"""A writable copy of the source, so that builds and tests never touch the original."""

import glob
import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from itertools import chain, islice
from pathlib import Path

import msgspec

from kbuild import cache, progress
from kbuild.catalogue import finding
from kbuild.errors import KbuildError, UsageError
from kbuild.files import fingerprint
from kbuild.project import git
from kbuild.project.source import Source
from kbuild.settings import Settings

MAX_FILES = 1_000_000
_MAX_LINKED_FILES = 20_000
_WORTH_MENTIONING_BYTES = 200 << 20
# Left out unless git tracks them: earlier builds would be packed instead of compiled.
_LITTER = (".hg", ".tox", ".nox", ".eggs", "__pycache__", "node_modules", "*.egg-info", ".*_cache")
_PRODUCTS = ("*.so", "*.o", "*.pyc", "*.whl")
_BUILD_FOLDERS = ("build", "_skbuild", "dist")


class Tree(msgspec.Struct, frozen=True):
    """The files to stage, as paths relative to `root`."""

    root: Path
    project: Path
    files: list[str]

    def state(self) -> str:
        """A hash that changes whenever a file does, even one that a link out of the tree leads to."""
        paths = [self.root / name for name in self.files]
        targets = (Path(os.path.realpath(path)) for path in paths if path.is_symlink())
        outside = (path for path in targets if not path.is_relative_to(self.root))
        linked = list(islice(chain.from_iterable(map(_files_under, outside)), _MAX_LINKED_FILES + 1))
        if len(linked) > _MAX_LINKED_FILES:
            return os.urandom(8).hex()  # Too many to watch, so they count as changed.
        stats = ((os.fsencode(path), path.lstat()) for path in (*paths, *sorted(linked)))
        return fingerprint([(name, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for name, each in stats])


def _files_under(path: Path) -> Iterator[Path]:
    yield from (
        [path] if path.is_file() else (Path(top, name) for top, _, names in os.walk(path) for name in names)
    )


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _is_clutter(folder: Path, source: Source) -> bool:
    is_environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").is_dir()
    is_output = folder.name in _BUILD_FOLDERS and folder.parent in (source.root, source.project)
    return is_environment or (is_output and not source.archive_hash) or _matches(folder.name, _LITTER)


def _walk(path: Path, source: Source, *, tidy: bool) -> Iterator[Path]:
    """The files and links at or under `path`. Links to folders are not followed."""
    pending = [path]
    while pending:
        current = pending.pop()
        if current.is_symlink() or current.is_file():
            if current.name != ".git" and not (tidy and _matches(current.name, _PRODUCTS)):
                yield current
        elif current.name != ".git" and current.is_dir():
            is_wanted = not tidy or current == path or not _is_clutter(current, source)
            pending += current.iterdir() if is_wanted else ()


def _in_repository(repository: Path, source: Source) -> Iterator[Path]:
    nested = set(git.submodules(repository))
    for name in git.list_files(repository, "--cached"):
        path = repository / name
        if name not in nested:
            yield from [path] if os.path.lexists(path) and not _is_folder(path) else []
        elif (path / ".git").exists():
            yield from _in_repository(path, source)
        elif path.is_dir() and any(path.iterdir()):
            yield from _walk(path, source, tidy=True)
        elif path.is_relative_to(source.project):
            evidence = f"The submodule {path.relative_to(source.root)} is empty."
            raise KbuildError(
                "A submodule was not checked out.", findings=[finding("submodule-missing", evidence)]
            )
    clutter: dict[Path, bool] = {repository: False}

    def in_clutter(folder: Path) -> bool:
        if folder not in clutter:
            clutter[folder] = in_clutter(folder.parent) or _is_clutter(folder, source)
        return clutter[folder]

    for name in git.list_files(repository, "--others", "--exclude-standard"):
        if not in_clutter((repository / name).parent):
            yield from _walk(repository / name, source, tidy=True)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def list_tree(
    source: Source, settings: Settings, outputs: Sequence[Path] = (), also: Path | None = None
) -> Tree:
    """What git tracks or would track; outside git, all but environments and earlier builds.

    `also` is a folder within the source that is wanted even if git ignores it.
    """

    def absolute(pattern: str) -> str:
        return os.path.normpath(os.path.join(glob.escape(str(source.project)), pattern))

    def under(path: Path, patterns: Sequence[str]) -> bool:
        return _matches(str(path), patterns) or _matches(str(path), (f"{pattern}/*" for pattern in patterns))

    found = (
        _in_repository(source.root, source)
        if source.in_git
        else _walk(source.root, source, tidy=not source.archive_hash)
    )
    skipped = [
        folder
        for folder in (*map(Path.resolve, outputs), cache.cache_root())
        if not source.project.is_relative_to(folder)
    ]
    excluded = [absolute(pattern) for pattern in settings.source_exclude]
    paths: set[Path] = set()
    for path in found:
        if not any(map(path.is_relative_to, skipped)) and not under(path, excluded):
            paths.add(path)
        if len(paths) > MAX_FILES:
            raise UsageError(f"{source.root} holds over {MAX_FILES} files. Set `source-exclude`.")
    root = source.root
    paths.update(_walk(also, source, tidy=True) if also else ())
    for pattern in settings.source_include:
        try:
            matched = [Path(os.path.normpath(path)) for path in source.project.glob(pattern)]
        except (NotImplementedError, ValueError, IndexError) as error:
            raise UsageError(
                f"Bad source-include {pattern!r}: write a glob relative to the project."
            ) from error
        for included in matched:
            if source.archive_hash and not included.is_relative_to(source.root):
                continue  # An sdist carries what its repository kept beside it.
            root = Path(os.path.commonpath([root, included.parent]))
            paths.update(_walk(included, source, tidy=_is_folder(included)))
    return Tree(root, source.project, sorted(str(path.relative_to(root)) for path in paths))


def synchronise(tree: Tree, destination: Path, keep: Sequence[str] = ()) -> None:
    """Make `destination` hold exactly the tree's files, copying only what differs."""
    wanted = {*tree.files, *keep}
    folders = {
        str(parent)
        for name in {os.path.dirname(name) for name in wanted}
        for parent in Path(name, "x").parents
    }
    destination.mkdir(parents=True, exist_ok=True)
    pending = [destination]
    while pending:
        for path in pending.pop().iterdir():
            name = str(path.relative_to(destination))
            if _is_folder(path) and name in folders:
                pending.append(path)
            elif _is_folder(path) or name not in wanted:
                cache.remove(path)
    size = 0
    for name in tree.files:
        size += _copy_if_changed(tree.root / name, destination / name, tree.root)
    if size > _WORTH_MENTIONING_BYTES:
        progress.note(f"copied {size >> 20} MiB of source; `source-exclude` can leave data out")


def _copy_if_changed(original: Path, copy: Path, root: Path) -> int:
    status = original.lstat()
    if stat.S_ISLNK(status.st_mode):
        # A link into the tree must lead into the copy; one that leaves it keeps its destination.
        target = original.resolve()
        link = os.path.relpath(target, original.parent) if target.is_relative_to(root) else target
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.unlink(missing_ok=True)
        copy.symlink_to(link)
        return 0
    if os.path.lexists(copy):
        old = copy.lstat()
        # The change time catches an edit that kept the size and restored the modification time.
        if (old.st_size, old.st_mtime_ns) == (
            status.st_size,
            status.st_mtime_ns,
        ) and old.st_ctime_ns > status.st_ctime_ns:
            return 0
        copy.unlink()
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(original, copy)
    copy.chmod(0o755 if status.st_mode & stat.S_IXUSR else 0o644)
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
    return status.st_size


@contextmanager
def staged(tree: Tree, purpose: str) -> Iterator[Path]:
    """The root of a copy that is ours until the block ends. Its parent is free for other files."""
    folder = cache.cache_dir("stages") / f"{purpose}-{fingerprint(tree.project)}"
    with cache.locked_folder(folder):
        os.utime(folder)
        synchronise(tree, folder / "src")
        yield folder / "src"


@contextmanager
def staged_for_build(source: Source, tree: Tree) -> Iterator[tuple[Path, Path]]:
    """The staged root and the staged project."""
    with staged(tree, "build") as root:
        if source.in_git:
            git.lend_history(source.root, root / source.root.relative_to(tree.root), root.parent / "git")
        yield root, root / tree.project.relative_to(tree.root)
