"""Making a built wheel tell the truth: its version, its torch, its platform and its search paths."""

import base64
import csv
import hashlib
import io
import os
import re
import shutil
import stat
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from kbuild import process
from kbuild.binary import Binary
from kbuild.errors import KbuildError
from kbuild.packages import requirements
from kbuild.target import Target, minor
from kbuild.tools import companion_program

_ZIP_EPOCH = 315532800


def local_version(target: Target, *, stable: bool) -> str:
    return target.accel if stable else f"torch{minor(target.torch)}.{target.accel}"


def torch_requirement(built_with: str, floor: str) -> str:
    """torch keeps its C++ ABI within a minor release, and not between nightlies."""
    if floor:
        return f"torch>={floor}"
    version = Version(built_with)
    return f"torch=={version.public}" if version.is_prerelease else f"torch=={minor(built_with)}.*"


def unpack(wheel: Path, folder: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        for entry in archive.infolist():
            path = Path(archive.extract(entry, folder))
            if entry.external_attr >> 16 & stat.S_IXUSR:
                path.chmod(0o755)


def strip_search_paths(binaries: dict[Path, Binary], private: Sequence[str | Path]) -> None:
    """Drop RPATH entries that lead into this machine's environments, toolchains or stage."""
    patchelf = companion_program("patchelf")
    for path, binary in binaries.items():
        kept = [
            entry
            for entry in binary.rpaths
            if not any(map(Path(os.path.normpath(entry)).is_relative_to, private))
        ]
        if len(kept) != len(binary.rpaths):
            change = ["--force-rpath", "--set-rpath", ":".join(kept)] if kept else ["--remove-rpath"]
            process.capture([patchelf, *change, path])


class UnpackedWheel:
    """Headers are edited as text, so that all else in them stays byte for byte."""

    def __init__(self, folder: Path) -> None:
        found = list(folder.glob("*.dist-info"))
        if len(found) != 1:
            raise KbuildError(
                f"The backend made a wheel with {len(found)} .dist-info folders instead of one."
            )
        self._folder, self._info = folder, found[0]
        self.notes: list[str] = []

    def _values(self, file: str, field: str) -> list[str]:
        head = (self._info / file).read_text(encoding="utf-8").partition("\n\n")[0]
        return [value.strip() for value in re.findall(rf"^{field}:(.*)$", head, re.MULTILINE | re.IGNORECASE)]

    def _set(self, file: str, field: str, values: Sequence[str]) -> None:
        head, _, body = (self._info / file).read_text(encoding="utf-8").partition("\n\n")
        lines = head.rstrip("\n").split("\n")
        old = [index for index, line in enumerate(lines) if line.lower().startswith(f"{field.lower()}:")]
        kept = [line for index, line in enumerate(lines) if index not in old]
        position = old[0] if old else len(kept)
        kept[position:position] = [f"{field}: {value}" for value in values]
        (self._info / file).write_text("\n".join(kept) + "\n\n" + body, encoding="utf-8")

    @property
    def name(self) -> str:
        return self._values("METADATA", "Name")[0]

    @property
    def version(self) -> str:
        return self._values("METADATA", "Version")[0]

    @property
    def tags(self) -> list[tuple[str, str]]:
        """Its (Python, ABI) pairs."""
        return list(
            dict.fromkeys((tag.split("-")[0], tag.split("-")[1]) for tag in self._values("WHEEL", "Tag"))
        )

    def add_local_version(self, label: str) -> None:
        version = Version(self.version)
        # The project's own label stays, less the parts that ours states anew.
        own = re.sub(r"(^|\.)(cpu|cu\d+|rocm\d+(\.\d+)*|torch\d+(\.\d+)*)(?=\.|$)", "", version.local or "")
        self._set(
            "METADATA", "Version", [f"{version.public}+{'.'.join(filter(None, [own.strip('.'), label]))}"]
        )

    def drop_local_version(self) -> None:
        self._set("METADATA", "Version", [Version(self.version).public])

    def require(self, torch: str, built_with: str, others: Sequence[str]) -> None:
        kept, range_ = [], requirements.parse(torch)
        for text in self._values("METADATA", "Requires-Dist"):
            declared = requirements.parse(text)
            if requirements.name_of(text) != "torch" or "extra" in str(declared.marker):
                kept.append(text)
            elif not declared.specifier.contains(built_with, prereleases=True):
                self.notes.append(f"the wheel requires {torch}, in place of the project's {text}")
            elif ">=" in torch and not declared.marker:
                # On the stable ABI the project's own bounds still say something.
                range_.specifier &= SpecifierSet(
                    ",".join(str(each) for each in declared.specifier if each.operator != "==")
                )
        self._set("METADATA", "Requires-Dist", [*dict.fromkeys([*kept, *others]), str(range_)])

    def retag(self, pairs: Sequence[tuple[str, str]], platform: str) -> None:
        self._set("WHEEL", "Tag", [f"{python}-{abi}-{platform}" for python, abi in pairs])
        self._set("WHEEL", "Root-Is-Purelib", ["false"])

    def _stem(self) -> str:
        return f"{canonicalize_name(self.name).replace('-', '_')}-{Version(self.version)}"

    def file_name(self) -> str:
        columns = zip(*(tag.split("-") for tag in self._values("WHEEL", "Tag")), strict=True)
        tags = (".".join(sorted(set(column))) for column in columns)
        return "-".join([self._stem(), *self._values("WHEEL", "Build"), *tags]) + ".whl"

    def pack(self, path: Path) -> None:
        """The same files always give the same bytes."""
        stem = self._stem()
        for data in self._folder.glob(f"{self._info.stem}.data"):
            data.rename(self._folder / f"{stem}.data")
        self._info = self._info.rename(self._folder / f"{stem}.dist-info")
        record = self._info / "RECORD"
        for stale in self._info.glob("RECORD*"):
            stale.unlink()
        files = sorted(
            filter(Path.is_file, self._folder.rglob("*")), key=lambda file: (self._info in file.parents, file)
        )
        table = io.StringIO()
        rows = csv.writer(table, lineterminator="\n")
        for file in files:
            with file.open("rb") as stream:
                digest = base64.urlsafe_b64encode(hashlib.file_digest(stream, "sha256").digest()).rstrip(b"=")
            rows.writerow([file.relative_to(self._folder), f"sha256={digest.decode()}", file.stat().st_size])
        rows.writerow([record.relative_to(self._folder), "", ""])
        record.write_text(table.getvalue(), encoding="utf-8")
        moment = time.gmtime(max(_ZIP_EPOCH, int(os.environ.get("SOURCE_DATE_EPOCH") or 0)))[:6]
        with zipfile.ZipFile(path, "w") as archive:
            for file in (*files, record):
                entry = zipfile.ZipInfo(str(file.relative_to(self._folder)), moment)
                entry.compress_type, entry.file_size = zipfile.ZIP_DEFLATED, file.stat().st_size
                entry.external_attr = (
                    stat.S_IFREG | (0o755 if file.stat().st_mode & stat.S_IXUSR else 0o644)
                ) << 16
                with file.open("rb") as source, archive.open(entry, "w") as destination:
                    shutil.copyfileobj(source, destination, 1 << 20)
