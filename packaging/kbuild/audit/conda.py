"""Reads a conda package, and holds its metadata against its contents."""

import bz2
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
import zstandard
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.tags import Tag

from kbuild.audit import archive
from kbuild.audit.archive import Member, Refusal, TarEntry
from kbuild.audit.package import MAX_FIELD_LENGTH, Package, some
from kbuild.binary.libraries import supplier
from kbuild.findings import Finding

Document = TypeVar("Document")
_MACHINES = {"linux-64": "x86_64", "linux-aarch64": "aarch64", "linux-ppc64le": "ppc64le"}
# The packages, any one of which brings a library that conda does not expect of the system.
_OWNERS = {
    "torch": ("pytorch", "libtorch"),
    "cuda": ("pytorch", "libtorch", "cuda", "libcu", "libnv", "nccl", "cudnn"),
}


class _Index(msgspec.Struct):
    name: str
    version: str
    build: str
    subdir: str = ""
    depends: list[str] = []
    constrains: list[str] = []


class _PathEntry(msgspec.Struct):
    path: str = msgspec.field(name="_path")
    sha256: str | None = None


class _Paths(msgspec.Struct):
    paths: list[_PathEntry]


def _entries(path: Path) -> Iterator[TarEntry]:
    limits = archive.Limits(path)
    if path.name.lower().endswith(".tar.bz2"):
        with bz2.open(path) as stream:
            yield from archive.tar_entries(stream, limits)
        return
    with archive.open_zip(path) as outer:
        for name in outer.entries:
            if name.endswith(".tar.zst"):
                packed = archive.ChunkReader(outer.chunks(name))
                unpacked = zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True)
                yield from archive.tar_entries(unpacked, limits)


def _decode(texts: dict[str, str], name: str, shape: type[Document]) -> Document:
    try:
        return msgspec.json.decode(texts[name], type=shape)
    except KeyError:
        raise Refusal("bad-metadata", f"it has no {name}") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise Refusal("bad-metadata", f"{name} is malformed ({error})") from error


def read_conda(path: Path) -> tuple[Package, list[Finding]]:
    members: dict[str, Member] = {}
    links, texts = {}, {}
    try:
        for entry in _entries(path):
            if entry.link:
                links[entry.name] = entry.link
            elif entry.name in ("info/index.json", "info/paths.json"):
                texts[entry.name] = archive.read_metadata(entry.name, entry.size, entry.chunks)
            elif not entry.name.startswith("info/"):
                members[entry.name] = archive.scan(entry.name, entry.size, entry.chunks)
    except (zstandard.ZstdError, EOFError, OSError) as error:
        if getattr(error, "errno", None):  # A fault of the disk; bz2 gives its own errors no number.
            raise
        raise archive.damaged(f"it does not decompress ({error})") from error
    index = _decode(texts, "info/index.json", _Index)
    # Each is `name [version [build]]`.
    specs = [
        re.sub(r"^([\w.-]+)(?=[<>=!])", r"\1 ", spec[:MAX_FIELD_LENGTH]).split()
        for spec in index.depends
        if spec.strip()
    ]
    package = Package(
        name=index.name,
        version=index.version,
        format="conda",
        binaries={name: member.binary for name, member in members.items() if member.binary},
        files=members.keys() | links.keys(),
        links=links,
        imports={name: member.imports for name, member in members.items() if name.endswith("/__init__.py")},
        preloads=any(member.preloads for member in members.values()),
        label=re.sub(r"_?h[0-9a-f]{7}", "", index.build),
        torch_range=_range(specs, "pytorch"),
        requires=[spec[0] for spec in specs],
        tags=_tags(index, specs),
    )
    findings = list(_check_metadata(package, index, path))
    if "info/paths.json" in texts:
        findings += _check_paths(package, _decode(texts, "info/paths.json", _Paths), members)
    return package, findings


def _range(specs: list[list[str]], name: str) -> SpecifierSet | None:
    """conda's version syntax in Python's. Alternatives and odd versions narrow nothing."""
    versions = [spec[1] if len(spec) > 1 else "*" for spec in specs if spec[0] == name]
    result = SpecifierSet()
    for clause in (clause for version in versions if "|" not in version for clause in version.split(",")):
        if bare := re.fullmatch(r"=?(\d[\d.]*?)\.?\*?", clause):
            clause = f"=={bare[1]}.*"
        try:
            result &= SpecifierSet(clause)
        except InvalidSpecifier:
            continue
    return result if versions else None


def _tags(index: _Index, specs: list[list[str]]) -> list[Tag]:
    """The wheel tag that promises the same Python and platform."""
    glibc = next(iter(re.findall(r">=2\.(\d{1,3})", str(_range(specs, "__glibc")))), "")
    platform = {"noarch": "any"}.get(index.subdir, index.subdir.replace("-", "_") or "unknown")
    if machine := _MACHINES.get(index.subdir):
        platform = f"manylinux_2_{glibc}_{machine}" if glibc else f"linux_{machine}"
    abi = re.search(r"python_abi \S+ \*_(cp3\d{1,2})(t?)", " ".join(index.depends))
    floor = re.search(r">=3\.(\d{1,2})", str(_range(specs, "python")))
    if any(spec[0] in ("python-abi3", "_python_abi3_support") for spec in specs) and floor:
        return [Tag(f"cp3{floor[1]}", "abi3", platform)]
    return [Tag(abi[1], abi[1] + abi[2], platform) if abi else Tag("py3", "none", platform)]


def _check_metadata(package: Package, index: _Index, path: Path) -> Iterator[Finding]:
    expected = f"{index.name}-{index.version}-{index.build}"
    if not re.fullmatch(re.escape(expected) + r"\.(conda|tar\.bz2)", path.name, re.IGNORECASE):
        yield package.finding(
            "bad-metadata", f"info/index.json says {some([expected])}, unlike the file name"
        )
    needed = {
        name for binary in package.host_binaries.values() for name in binary.needed
    } - package.shipped.keys()
    for library in sorted(needed):
        owners = _OWNERS.get(supplier(library))
        if owners and not any(name.startswith(owners) for name in package.requires):
            evidence = f"It links {library}, and no run requirement brings that"
            yield package.finding("conda-overlinking", evidence, library=library)
    pins = " ".join(
        spec for spec in (*index.depends, *index.constrains) if re.match("pytorch|libtorch", spec)
    )
    if "libc10_cuda.so" in needed and not re.search("cuda|gpu", pins):
        evidence = "It links libc10_cuda.so, but lets the solver choose a CPU build of pytorch"
        yield package.finding("cpu-torch-installed", evidence, "warning")


def _check_paths(package: Package, listed: _Paths, members: dict[str, Member]) -> Iterator[Finding]:
    hashes = {entry.path: entry.sha256 for entry in listed.paths if not entry.path.startswith("info/")}
    faults = {
        "has the wrong hash for": [
            name
            for name, digest in hashes.items()
            if digest and name in members and members[name].digest.hex() != digest
        ],
        "does not list": members.keys() - hashes.keys(),
        "lists what the package lacks:": {name for name in hashes if hashes[name]} - set(package.files),
    }
    for fault, names in faults.items():
        if names:
            yield package.finding("bad-record", f"info/paths.json {fault} {some(sorted(names))}")
