"""Reads a wheel, and holds its file name, metadata and RECORD against its contents."""

import base64
import csv
import io
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from email.message import Message
from email.parser import HeaderParser
from pathlib import Path

from packaging.tags import Tag, parse_tag
from packaging.utils import (
    InvalidWheelFilename,
    canonicalize_name,
    canonicalize_version,
    parse_wheel_filename,
)

from kbuild.audit.archive import Member, Refusal, Zip, open_zip, scan
from kbuild.audit.package import MAX_FIELD_LENGTH, Package, read_requirements, some
from kbuild.findings import Finding

_ALGORITHMS = ("sha256", "sha384", "sha512")
_WORTH_A_THREAD = 1 << 20
_MAX_THREADS = 4
_MAX_TAG_LENGTH = 200

# For each path, the algorithm, the digest and the size, as written.
Record = dict[str, tuple[str, str, str]]


def read_wheel(path: Path) -> tuple[Package, list[Finding]]:
    with open_zip(path) as archive:
        info = _info_folder(archive)
        metadata, wheel = (_headers(archive.text(f"{info}/{name}")) for name in ("METADATA", "WHEEL"))
        record = _read_record(archive, f"{info}/RECORD")
        members = _scan_all(archive, record)
    try:
        name, version, _, tags = parse_wheel_filename(path.stem + ".whl")
    except (InvalidWheelFilename, ValueError) as error:
        raise Refusal("bad-metadata", f"no installer accepts this file name ({error})") from error
    requires, torch_range, malformed = read_requirements(map(str, metadata.get_all("Requires-Dist", [])))
    installed = {
        re.sub(r"^[^/]+\.data/(plat|pure)lib/", "", path): member for path, member in members.items()
    }
    package = Package(
        name=name,
        version=str(version),
        format="wheel",
        binaries={path: member.binary for path, member in installed.items() if member.binary},
        files=installed.keys(),
        imports={path: member.imports for path, member in installed.items() if path.endswith("/__init__.py")},
        preloads=any(member.preloads for member in members.values()),
        label=version.local or "",
        torch_range=torch_range,
        requires=requires,
        tags=tags,
    )
    findings = [
        *_check_metadata(package, info, metadata, wheel),
        *_check_record(package, info, record, members),
    ]
    if malformed:
        findings.append(package.finding("bad-metadata", f"METADATA has a bad requirement: {some(malformed)}"))
    return package, findings


def _headers(text: str) -> Message:
    return HeaderParser().parsestr(re.split(r"\r?\n\r?\n", text, maxsplit=1)[0])


def _info_folder(archive: Zip) -> str:
    folders = {top for name in archive.entries if (top := name.partition("/")[0]).endswith(".dist-info")}
    if len(folders) != 1:
        raise Refusal("bad-metadata", f"it has {len(folders)} .dist-info folders, and a wheel has one")
    info = folders.pop()
    for name in ("METADATA", "WHEEL"):
        if f"{info}/{name}" not in archive.entries:
            raise Refusal("bad-metadata", f"it has no {info}/{name}")
    return info


def _read_record(archive: Zip, name: str) -> Record:
    text = archive.text(name) if name in archive.entries else ""
    try:
        rows = [[*row, "", ""] for row in csv.reader(io.StringIO(text, newline="")) if row]
    except csv.Error as error:
        raise Refusal("bad-record", f"its RECORD is not CSV ({error})") from error
    return {
        os.path.normpath(path): (digest.partition("=")[0], digest.partition("=")[2].rstrip("="), size.strip())
        for path, digest, size, *_ in rows
        if not path.endswith("/")
    }


def _scan_all(archive: Zip, record: Record) -> dict[str, Member]:
    def read(name: str) -> Member:
        algorithm = record[name][0] if name in record and record[name][0] in _ALGORITHMS else "sha256"
        return scan(name, archive.entries[name].file_size, archive.chunks(name), algorithm)

    # Inflating and hashing release the interpreter's lock, which pays only for large files.
    large = [name for name, entry in archive.entries.items() if entry.file_size >= _WORTH_A_THREAD]
    large.sort(key=lambda name: -archive.entries[name].file_size)
    pool = ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1))
    try:
        futures = {name: pool.submit(read, name) for name in large}
        members = {name: read(name) for name in archive.entries if name not in futures}
        return members | {name: future.result() for name, future in futures.items()}
    finally:
        pool.shutdown(cancel_futures=True)


def _check_metadata(package: Package, info: str, metadata: Message, wheel: Message) -> Iterator[Finding]:
    folder_name, _, folder_version = info.removesuffix(".dist-info").rpartition("-")
    stated = {
        "METADATA": (str(metadata.get("Name", "")).strip(), str(metadata.get("Version", "")).strip()),
        "Its .dist-info folder": (folder_name, folder_version),
    }
    for place, (name, version) in stated.items():
        public, _, local = canonicalize_version(version[:MAX_FIELD_LENGTH]).partition("+")
        ours, _, our_local = canonicalize_version(package.version).partition("+")
        if (canonicalize_name(name), public, local) != (package.name, ours, our_local):
            # Several projects add their label to the file name alone, which pip lets pass and uv may not.
            lenient = (canonicalize_name(name), public, local) == (package.name, ours, "")
            evidence = f"{place} says {name[:100]} {version[:100]}, unlike the file name"
            yield package.finding("bad-metadata", evidence, "warning" if lenient else "error")
    listed: set[Tag] = set()
    for text in map(str, wheel.get_all("Tag", [])):
        try:
            listed |= parse_tag(text.strip()[:_MAX_TAG_LENGTH])
        except ValueError:
            yield package.finding("bad-metadata", f"WHEEL has a malformed tag: {some([text])}")
    if listed != set(package.tags):
        evidence = f"WHEEL lists other tags than the file name: {some(sorted(map(str, listed))) or 'none'}"
        yield package.finding("wrong-tag", evidence, "warning")


def _check_record(
    package: Package, info: str, record: Record, members: dict[str, Member]
) -> Iterator[Finding]:
    if not record:
        yield package.finding("bad-record", f"{info}/RECORD is missing or empty")
        return
    unsigned = {f"{info}/RECORD{suffix}" for suffix in ("", ".jws", ".p7s")}

    def differs(name: str) -> bool:
        algorithm, digest, size = record[name]
        member = members[name]
        actual = base64.urlsafe_b64encode(member.digest).rstrip(b"=").decode()
        return algorithm not in _ALGORITHMS or digest != actual or size not in ("", str(member.size))

    faults = {
        "RECORD has the wrong hash or size for": filter(differs, (members.keys() & record.keys()) - unsigned),
        "RECORD does not list": members.keys() - record.keys() - unsigned,
        "RECORD lists what the wheel lacks:": record.keys() - members.keys() - unsigned,
    }
    for fault, names in faults.items():
        if listed := some(sorted(names)):
            yield package.finding("bad-record", f"{fault} {listed}")
