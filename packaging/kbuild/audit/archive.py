"""Reads untrusted archives within limits. No entry is ever written under its own name."""

import hashlib
import io
import os
import posixpath
import re
import stat
import struct
import tarfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple

from isal import isal_zlib

from kbuild import cache
from kbuild.binary import Binary, DamagedBinaryError
from kbuild.binary.elf import MAGIC, Elf, open_elf
from kbuild.binary.model import describe

MAX_ENTRIES = 250_000
MAX_UNPACKED_BYTES = 32 << 30
# Real packages expand less than 20 times. A small one may do as it likes, up to the allowance.
MAX_EXPANSION = 100
EXPANSION_ALLOWANCE = 256 << 20
MAX_METADATA_BYTES = 64 << 20
MAX_NAME_LENGTH = 4096

_CHUNK_BYTES = 1 << 20
_LARGEST_IN_MEMORY = 64 << 20
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, lengths of the name and the extra field
_NATIVE_NAME = re.compile(r"\.so(\.\d+)*$")
_IMPORT_LINE = re.compile(rb"^[ \t]*(?:import|from) [^\n#]{1,200}", re.MULTILINE)
_LOADING_CALLS = (b"CDLL", b"load_library", b"LoadLibrary", b"dlopen")


class Refusal(Exception):
    """The archive cannot be audited, and `kind` says why."""

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind


def unsafe(reason: str) -> Refusal:
    return Refusal("unsafe-archive", reason)


def damaged(reason: str) -> Refusal:
    return Refusal("damaged-artifact", reason)


class Member(NamedTuple):
    size: int
    digest: bytes
    binary: Binary | None
    imports: str
    """The import statements of a package's __init__.py."""
    preloads: bool


class Limits:
    """Admits an archive's entries one by one."""

    def __init__(self, archive: Path) -> None:
        self.max_bytes = min(
            MAX_UNPACKED_BYTES, max(EXPANSION_ALLOWANCE, MAX_EXPANSION * archive.stat().st_size)
        )
        self._bytes = self._entries = 0
        self._files: set[str] = set()

    def too_large(self) -> Refusal:
        return unsafe(
            f"it unpacks to more than {self.max_bytes >> 20} MiB. The limit is {MAX_EXPANSION} times an "
            f"archive's size, at least {EXPANSION_ALLOWANCE >> 20} MiB "
            f"and at most {MAX_UNPACKED_BYTES >> 30} GiB"
        )

    def admit(self, name: str, size: int, *, is_folder: bool) -> str:
        """The entry's plain name."""
        self._entries += 1
        self._bytes += size
        if self._entries > MAX_ENTRIES:
            raise unsafe(f"it has more than {MAX_ENTRIES} entries")
        if self._bytes > self.max_bytes or size < 0:
            raise self.too_large()
        if len(name) > MAX_NAME_LENGTH or "\0" in name:
            raise unsafe(f"the name {name[:80]!r} holds a NUL or is over {MAX_NAME_LENGTH} characters")
        if re.match(r"[/\\]|[A-Za-z]:", name) or ".." in re.split(r"[/\\]", name):
            raise unsafe(f"its entry {name!r} escapes its folder")
        # Names that are not UTF-8 could be neither printed nor put in JSON.
        plain = posixpath.normpath(name).encode(errors="replace").decode()
        if not is_folder:
            if plain in self._files:
                raise unsafe(f"it has two entries named {plain!r}, and installers differ on which counts")
            self._files.add(plain)
        return plain


def scan(name: str, size: int, chunks: Iterator[bytes], algorithm: str = "sha256") -> Member:
    """Hash an entry and, in the same pass, read what the checks need of it."""
    hasher = hashlib.new(algorithm)

    def hashed() -> Iterator[bytes]:
        for chunk in chunks:
            hasher.update(chunk)
            yield chunk

    stream = hashed()
    head = b""
    while len(head) < min(size, _CHUNK_BYTES) and (more := next(stream, None)):
        head += more
    binary, imports = None, ""
    if head.startswith(MAGIC):
        binary = _read_binary(name, size, chain([head], stream))
    elif _NATIVE_NAME.search(name) and not _is_foreign_library(head):
        raise damaged(f"{name} is damaged: it has no ELF header")
    elif name.endswith("/__init__.py"):
        imports = b"\n".join(_IMPORT_LINE.findall(head)[:100]).decode(errors="replace")
    for _ in stream:
        pass
    preloads = name.endswith(".py") and any(call in head for call in _LOADING_CALLS)
    return Member(size, hasher.digest(), binary, imports, preloads)


def _is_foreign_library(head: bytes) -> bool:
    """A macOS or Windows library, or a linker script."""
    is_script = re.search(rb"\b(INPUT|GROUP) ?\(", head[:4096])
    return bool(is_script) or head.startswith((b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe", b"MZ"))


def _read_binary(name: str, size: int, chunks: Iterable[bytes]) -> Binary:
    try:
        if size <= _LARGEST_IN_MEMORY:
            return describe(Elf(b"".join(chunks), posixpath.basename(name)))
        with cache.scratch("audit") as folder:
            with (folder / "binary").open("wb") as file:
                file.writelines(chunks)
            with open_elf(folder / "binary", posixpath.basename(name)) as elf:
                return describe(elf)
    except DamagedBinaryError as error:
        raise damaged(posixpath.join(posixpath.dirname(name), str(error))) from error


def read_metadata(name: str, size: int, chunks: Iterable[bytes]) -> str:
    if size > MAX_METADATA_BYTES:
        raise unsafe(f"{name} is over {MAX_METADATA_BYTES >> 20} MiB")
    return b"".join(chunks).decode("utf-8-sig", errors="replace")


class Zip:
    """A zip whose entries all passed the limits. Several threads may read it at once."""

    def __init__(self, file: IO[bytes], limits: Limits) -> None:
        self._descriptor = file.fileno()
        try:
            listed = zipfile.ZipFile(file).infolist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError) as error:
            raise damaged(f"it is not a sound zip archive ({error}); is the download complete?") from error
        self.entries: dict[str, zipfile.ZipInfo] = {}
        for entry in listed:
            is_folder = entry.filename.endswith("/")
            name = limits.admit(entry.orig_filename, entry.file_size, is_folder=is_folder)
            if stat.S_IFMT(entry.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR):
                raise unsafe(f"its entry {name!r} is a link or a device")
            if entry.flag_bits & 1 or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise damaged(f"{name} is encrypted, or compressed in a way that installers need not support")
            if not is_folder:
                self.entries[name] = entry
        if sum(entry.compress_size for entry in listed) > os.fstat(self._descriptor).st_size:
            raise unsafe("its entries overlap")

    def _packed(self, name: str) -> Iterator[bytes]:
        entry = self.entries[name]
        readable = 0 <= entry.header_offset < 1 << 62
        header = os.pread(self._descriptor, _LOCAL_HEADER.size, entry.header_offset) if readable else b""
        if len(header) < _LOCAL_HEADER.size or not header.startswith(b"PK\x03\x04"):
            raise damaged(f"{name} has no header")
        _, name_length, extra_length = _LOCAL_HEADER.unpack(header)
        start = entry.header_offset + _LOCAL_HEADER.size
        # An installer that streams the archive goes by this second copy of the name.
        local_name = os.pread(self._descriptor, name_length, start)
        if (
            local_name.decode("utf-8" if entry.flag_bits & 0x800 else "cp437", "replace")
            != entry.orig_filename
        ):
            raise unsafe(f"its entry {name!r} has another name in its own header")
        start += name_length + extra_length
        end = start + entry.compress_size
        for offset in range(start, end, _CHUNK_BYTES):
            yield os.pread(self._descriptor, min(_CHUNK_BYTES, end - offset), offset)

    def chunks(self, name: str) -> Iterator[bytes]:
        entry = self.entries[name]
        packed = self._packed(name)
        size = checksum = 0
        try:
            for chunk in _inflated(packed) if entry.compress_type else packed:
                size += len(chunk)
                if size > entry.file_size:
                    raise unsafe(f"{name} unpacks to more than the {entry.file_size} bytes that it declares")
                checksum = isal_zlib.crc32(chunk, checksum)
                yield chunk
        except isal_zlib.error as error:  # type: ignore[misc]  # Its stub calls the class an instance.
            raise damaged(f"{name} does not decompress ({error})") from error
        if (size, checksum) != (entry.file_size, entry.CRC):
            raise damaged(f"{name} does not match its checksum")

    def text(self, name: str) -> str:
        return read_metadata(name, self.entries[name].file_size, self.chunks(name))


def _inflated(packed: Iterable[bytes]) -> Iterator[bytes]:
    """ISA-L inflates about three times as fast as the zlib behind `zipfile`."""
    inflater = isal_zlib.decompressobj(-15)
    for piece in packed:
        while not inflater.eof and (chunk := inflater.decompress(piece, _CHUNK_BYTES)):
            yield chunk
            piece = inflater.unconsumed_tail


@contextmanager
def open_zip(path: Path) -> Iterator[Zip]:
    with path.open("rb") as file:
        yield Zip(file, Limits(path))


class ChunkReader(io.RawIOBase):
    """A file that reads from chunks."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._left = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "memoryview") -> int:  # type: ignore[override]
        self._left = self._left or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._left))
        buffer[:count], self._left = self._left[:count], self._left[count:]
        return count


def chunks_of(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: stream.read(_CHUNK_BYTES), b"")


class TarEntry(NamedTuple):
    name: str
    size: int
    chunks: Iterator[bytes]
    link: str
    """The entry that it is a link to, if it is one."""


def tar_entries(unpacked: IO[bytes], limits: Limits) -> Iterator[TarEntry]:
    """The files and links of a tar stream. Links may lead only to other places in the archive."""
    header_budget = MAX_METADATA_BYTES

    def metered() -> Iterator[bytes]:
        # tarfile keeps headers in memory, and they can be made any size.
        nonlocal header_budget
        for chunk in chunks_of(unpacked):
            header_budget -= len(chunk)
            if header_budget < 0:
                raise unsafe(f"its headers take more than {MAX_METADATA_BYTES >> 20} MiB")
            yield chunk

    links: set[str] = set()
    folders: set[str] = set()
    try:
        with tarfile.open(fileobj=ChunkReader(metered()), mode="r|", bufsize=1 << 16) as tar:
            for member in tar:
                name = limits.admit(member.name, member.size, is_folder=member.isdir())
                header_budget += member.size * member.isreg() + 5 * tarfile.BLOCKSIZE
                folder = name
                while (folder := posixpath.dirname(folder)) and folder not in folders:
                    folders.add(folder)
                if member.issym() or member.islnk():
                    links.add(name)
                    yield TarEntry(name, 0, iter(()), _link_target(name, member))
                elif member.isreg() and (stream := tar.extractfile(member)):
                    yield TarEntry(name, member.size, _tar_chunks(stream), "")
                elif not member.isdir():
                    raise unsafe(f"its entry {name!r} is a device or a pipe")
    except (tarfile.TarError, ValueError, RecursionError) as error:
        raise damaged(f"it is not a sound tar archive ({error})") from error
    for link in links & folders:
        raise unsafe(f"it writes entries through its link {link!r}")


def _tar_chunks(stream: IO[bytes]) -> Iterator[bytes]:
    try:
        yield from chunks_of(stream)
    except tarfile.TarError as error:
        raise damaged(f"it is cut short ({error})") from error


def _link_target(name: str, member: tarfile.TarInfo) -> str:
    base = posixpath.dirname(name) if member.issym() else ""
    target = posixpath.normpath(posixpath.join(base, member.linkname))
    # A `..` after another step could climb out through a second link.
    climbs_late = re.search(r"(^|/)(?!\.\.?/)[^/]+/+(\./+)*\.\.(/|$)", member.linkname[:MAX_NAME_LENGTH])
    if target.partition("/")[0] in ("", "..") or climbs_late or len(member.linkname) > MAX_NAME_LENGTH:
        raise unsafe(f"its link {name!r} leads out of the package, to {member.linkname[:200]!r}")
    return target
