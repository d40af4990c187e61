"""A folder of static files: pip indexes, a conda channel and a front page."""

import asyncio
import hashlib
import re
import shutil
import zipfile
from collections.abc import Callable, Sequence
from email.parser import BytesHeaderParser
from pathlib import Path

import msgspec
from packaging.utils import canonicalize_name

from kbuild import cache
from kbuild.errors import KbuildError, MachineError, UsageError
from kbuild.files import replacing, sha256, write_atomically
from kbuild.publish import pages
from kbuild.publish.catalog import FILE_NAME, Catalog, Cell, Entry, parse_catalog
from kbuild.publish.destination import Destination, State, conflict, state_of
from kbuild.publish.packages import PROVENANCE_SUFFIX, Package, tested_on
from kbuild.settings import Settings
from kbuild.target import Accel, minor

_LARGEST_METADATA = 64 << 20
_REPODATA = "conda/noarch/repodata.json"


def wheel_metadata(wheel: Path) -> bytes:
    try:
        with zipfile.ZipFile(wheel) as archive:
            [member] = [
                m for m in archive.infolist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", m.filename)
            ]
            if member.file_size > _LARGEST_METADATA:
                raise KbuildError(f"The metadata of {wheel.name} is over {_LARGEST_METADATA >> 20} MiB.")
            return archive.read(member)
    except (zipfile.BadZipFile, ValueError) as error:
        raise KbuildError(f"{wheel.name} is not a wheel with one METADATA file. Build it again.") from error


def _path_of(package: Package) -> str:
    if package.format == "conda":
        return f"conda/{package.path.parent.name}/{package.file_name}"
    if not re.fullmatch(r"\w[\w.-]*", package.artifact.name):
        raise UsageError(f"The manifest's {package.artifact.name!r} is not the name of a package.")
    return f"files/{canonicalize_name(package.artifact.name)}/{package.file_name}"


def _write_if_changed(path: Path, content: bytes) -> None:
    """An untouched file is one that a sync to a bucket does not send again."""
    if not path.is_file() or path.read_bytes() != content:
        write_atomically(path, content)


def _merged(old: Entry, new: Entry) -> Entry:
    """The same bytes published twice keep everything that either run showed of them."""
    cells = {(cell.python, cell.torch, cell.accel): cell for cell in old.cells}
    for cell in new.cells:
        key = (cell.python, cell.torch, cell.accel)
        if cell.tested_on or key not in cells:
            cells[key] = cell
    fewer = min(new.labels, old.labels, key=lambda labels: (len(labels), "untested" in labels))
    return msgspec.structs.replace(old, cells=list(cells.values()), labels=fewer)


class Folder(Destination):
    def __init__(self, name: str, settings: Settings, root: Path) -> None:
        super().__init__(name, settings)
        self.root = root
        # Where another destination keeps a wheel, by file name. This one then links to it.
        self.wheel_url: Callable[[str], str] | None = None

    def _catalog(self) -> Catalog:
        path = self.root / FILE_NAME
        if path.exists():
            return parse_catalog(path.read_bytes(), str(path))
        if self.root.exists() and not self.root.is_dir():
            raise UsageError(f"{self.name} is a file, and the destination must be a folder.")
        for taken in ("index.html", "whl", "conda"):
            if (self.root / taken).exists():
                raise UsageError(
                    f"{self.name} has its own {taken}, and no {FILE_NAME}. Publish to a new subfolder."
                )
        return Catalog()

    def survey(self, packages: Sequence[Package]) -> list[State]:
        listed = {entry.path: entry for entry in self._catalog().entries}
        states: list[State] = []
        for package in packages:
            path = _path_of(package)
            entry, own = listed.get(path), package.artifact.sha256
            stored = sha256(self.root / path) if (self.root / path).exists() else None
            if entry and entry.sha256 != own:
                states.append("different")
            elif entry and entry.url:
                states.append("present")
            else:
                state = state_of(stored, own)
                states.append("new" if state == "present" and not entry else state)
        return states

    def _store(self, package: Package, old: Entry | None) -> Entry:
        artifact, provenance = package.artifact, package.builder.provenance
        entry = Entry(
            path=_path_of(package),
            name=artifact.name,
            version=artifact.version,
            format=package.format,
            sha256=artifact.sha256,
            size=artifact.size,
            stable_abi=artifact.stable_abi,
            origin=(provenance.source_hash or provenance.commit)
            if provenance and not provenance.dirty
            else "",
            labels=list(package.labels),
            cells=[
                Cell(record.python, minor(record.torch), str(Accel.parse(record.accel)), tested_on(record))
                for record in package.records
            ],
        )
        stored = self.root / entry.path
        if package.format == "wheel":
            entry.url = old.url if old else self.wheel_url(package.file_name) if self.wheel_url else ""
            metadata = wheel_metadata(package.path)
            entry.requires_python = BytesHeaderParser().parsebytes(metadata).get("Requires-Python", "")
            if not entry.url:
                entry.metadata_sha256 = hashlib.sha256(metadata).hexdigest()
                _write_if_changed(Path(f"{stored}.metadata"), metadata)
        if not entry.url and not stored.exists():
            with replacing(stored) as scratch:
                shutil.copyfile(package.path, scratch)
        if not (old and Path(f"{stored}{PROVENANCE_SUFFIX}").exists()):
            write_atomically(Path(f"{stored}{PROVENANCE_SUFFIX}"), package.provenance())
        return _merged(old, entry) if old else entry

    def _index_channel(self) -> None:
        from rattler.index import index_fs

        try:
            asyncio.run(index_fs(self.root.resolve() / "conda", write_zst=True, write_shards=False))
        except Exception as error:  # rattler's errors share no base class.
            raise MachineError(f"Could not index the conda channel of {self.name}: {error}") from error

    def publish(self, packages: Sequence[Package], states: Sequence[State]) -> None:
        """Files, then the catalog, then the pages: a run cut short anywhere leaves no broken link."""
        with cache.locked_folder(self.root):
            # Another process may have published since the survey.
            now = zip(packages, Folder.survey(self, packages), strict=True)
            if clashes := [conflict(package, self.name) for package, state in now if state == "different"]:
                raise KbuildError(f"Nothing was published to {self.name}.", findings=clashes)
            catalog = self._catalog()
            if not catalog.entries:
                write_atomically(self.root / FILE_NAME, msgspec.json.encode(catalog))
            entries = {entry.path: entry for entry in catalog.entries}
            known = set(entries)
            for folder in {(self.root / _path_of(package)).parent for package in packages}:
                for leftover in folder.glob(".*.partial"):
                    leftover.unlink()
            for package in packages:
                path = _path_of(package)
                entries[path] = self._store(package, entries.get(path))
            new_to_channel = any(each.format == "conda" and _path_of(each) not in known for each in packages)
            if new_to_channel or ((self.root / "conda").exists() and not (self.root / _REPODATA).exists()):
                self._index_channel()
            catalog.entries = list(entries.values())
            _write_if_changed(self.root / FILE_NAME, msgspec.json.encode(catalog) + b"\n")
            for path, text in pages.render(catalog, self.settings):
                _write_if_changed(self.root / path, text.encode())
            # Without it, GitHub Pages runs Jekyll over the files.
            _write_if_changed(self.root / ".nojekyll", b"")
