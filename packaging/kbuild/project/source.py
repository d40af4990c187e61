"""From what the user typed as PROJECT to a tree on disk."""

import os
import tarfile
import zipfile
from pathlib import Path

import msgspec
from packaging.requirements import InvalidRequirement, Requirement

from kbuild import cache, progress
from kbuild.errors import MachineError, UsageError, did_you_mean
from kbuild.files import fingerprint, sha256, write_atomically
from kbuild.project import git
from kbuild.secrets import redact
from kbuild.settings import is_git_url

ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar", ".zip")
MAX_UNPACKED_BYTES = 20 << 30
MAX_ENTRIES = 1_000_000


class Source(msgspec.Struct, frozen=True):
    # Names it without any path of this machine: a folder's or archive's name, a URL, or `name==version`.
    label: str
    # The whole tree that a build may read: the repository, if the project lies in one.
    root: Path
    project: Path
    in_git: bool = False
    # The sha256 of the archive that it came from.
    archive_hash: str = ""

    def commit(self) -> str:
        return git.head(self.root) if self.in_git else ""

    def tags(self) -> bytes:
        """They can decide the version."""
        return os.fsencode(git.git(self.root, "for-each-ref", "refs/tags")) if self.in_git else b""

    def is_dirty(self) -> bool:
        return self.in_git and bool(git.git(self.root, "status", "--porcelain", "--untracked-files=no"))


def is_project(folder: Path) -> bool:
    return (folder / "pyproject.toml").is_file() or (folder / "setup.py").is_file()


def is_fetchable(label: str) -> bool:
    """Whether `open_source` can get a source again from its label."""
    return is_git_url(label) or "==" in label


def open_project(spec: str, *, offline: bool = False) -> Source:
    source = open_source(spec, offline=offline)
    if not is_project(source.project):
        inner = sorted({path.parent.name for path in source.project.glob("*/*") if is_project(path.parent)})
        hint = f" These folders in it have one: {', '.join(inner[:5])}." if inner else ""
        shown = source.project if os.path.isdir(spec) else redact(spec)
        raise UsageError(f"{shown} has no pyproject.toml or setup.py.{hint}")
    return source


def open_source(spec: str, *, offline: bool = False) -> Source:
    """`spec` is a folder, an archive, a git URL or a requirement, which always means its sdist."""
    path = Path(os.path.expanduser(spec))
    if os.path.isdir(path):
        folder = path.resolve()
        repository = git.repository_of(folder)
        return Source(folder.name, repository or folder, folder, in_git=bool(repository))
    if os.path.isfile(path):
        if not path.name.lower().endswith(ARCHIVE_SUFFIXES):
            raise UsageError(f"{spec} is not a source archive. Give the project's folder or its sdist.")
        return _open_archive(path, path.name)
    if is_git_url(spec):
        return _open_url(spec, offline)
    try:
        if spec.lower().endswith(ARCHIVE_SUFFIXES) and "@" not in spec:
            raise InvalidRequirement(spec)
        requirement = Requirement(spec)
    except InvalidRequirement:
        nearby = os.listdir(path.parent) if os.path.isdir(path.parent) else []
        raise UsageError(
            f"{spec!r} is not a folder, an sdist, a git URL or a requirement."
            + did_you_mean(path.name, nearby)
        ) from None
    return _open_url(requirement.url, offline) if requirement.url else _open_requirement(requirement, offline)


def _open_url(spec: str, offline: bool) -> Source:
    if not spec.startswith("git+") and spec.partition("#")[0].lower().endswith(ARCHIVE_SUFFIXES):
        return _open_archive(_download(spec, offline), redact(spec))
    url, ref, subdirectory = git.split_url(spec)
    tree = git.checkout(url, ref, offline=offline)
    project = (tree / subdirectory).resolve()
    if not project.is_dir() or not project.is_relative_to(tree):
        raise UsageError(f"{redact(url)} has no folder {subdirectory!r} at {ref}.")
    label = f"git+{redact(url)}@{git.head(tree)}" + (f"#subdirectory={subdirectory}" if subdirectory else "")
    return Source(label, tree, project, in_git=True)


def _download(url: str, offline: bool) -> Path:
    import unearth

    from kbuild.packages.indexes import download, pip_indexes

    link = unearth.Link(url)
    archive = cache.cache_dir("downloads") / f"{fingerprint(redact(url))}-{link.filename}"
    # Without a hash, the same address may hold other bytes tomorrow.
    if offline and not archive.exists():
        raise MachineError(f"Offline, and {redact(url)} is not in the cache.")
    if not offline and not (link.hash_option and archive.exists()):
        with progress.step(f"downloading {link.filename}"):
            download(pip_indexes().finder(sdists=True), link, archive)
    return archive


def _open_requirement(requirement: Requirement, offline: bool) -> Source:
    remembered = cache.cache_dir("sources") / f"requirement-{fingerprint(str(requirement).lower())}"
    is_exact = any(clause.operator == "==" and "*" not in clause.version for clause in requirement.specifier)
    if (offline or is_exact) and remembered.exists():
        label, name = remembered.read_text().splitlines()
        if (archive := cache.cache_dir("downloads") / name).exists():
            return _open_archive(archive, label)
    if offline:
        raise MachineError(f"Offline, and the source of {requirement} is not in the cache.")

    from kbuild.packages.indexes import download, find, pip_indexes

    with progress.step(f"fetching the source of {requirement}"):
        finder = pip_indexes().finder(sdists=True)
        found = [package for package in find(finder, str(requirement)) if not package.link.is_wheel]
        if not found:
            raise UsageError(
                f"There is no folder {requirement.name!r}, and pip's sources have no sdist of {requirement}. "
                f"If it publishes only wheels, give its git URL."
                + did_you_mean(requirement.name, os.listdir())
            )
        link = found[0].link
        archive = cache.cache_dir("downloads") / f"{fingerprint(link.redacted)}-{link.filename}"
        download(finder, link, archive)
    label = f"{found[0].name}=={found[0].version}"
    write_atomically(remembered, f"{label}\n{archive.name}\n")
    return _open_archive(archive, label)


def _open_archive(archive: Path, label: str) -> Source:
    digest = sha256(archive)
    tree = (
        cache.entry("sources", f"sdist-{digest[:16]}", lambda folder: _unpack(archive, folder / "tree"))
        / "tree"
    )
    children = list(tree.iterdir())
    root = children[0] if len(children) == 1 and children[0].is_dir() else tree
    return Source(label, root, root, archive_hash=digest)


def _unpack(archive: Path, folder: Path) -> None:
    def check_limits(entries: int, size: int) -> None:
        if entries > MAX_ENTRIES or size > MAX_UNPACKED_BYTES:
            limits = f"{MAX_ENTRIES} entries or {MAX_UNPACKED_BYTES >> 30} GiB"
            raise UsageError(f"{archive.name} unpacks to more than {limits}. Unpack it, and give the folder.")

    folder.mkdir()
    try:
        if archive.name.lower().endswith(".zip"):
            with zipfile.ZipFile(archive) as zipped:
                check_limits(len(zipped.infolist()), sum(entry.file_size for entry in zipped.infolist()))
                for entry in zipped.infolist():
                    os.chmod(zipped.extract(entry, folder), 0o755 if entry.is_dir() else _mode(entry))
            return
        with tarfile.open(archive) as tar:
            size = 0
            for count, member in enumerate(tar, 1):
                size += member.size
                check_limits(count, size)
                tar.extract(member, folder, filter="data")
    except (tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
        raise UsageError(f"Cannot unpack {archive.name}: {error}.") from error


def _mode(entry: zipfile.ZipInfo) -> int:
    return 0o755 if entry.external_attr >> 16 & 0o100 else 0o644
