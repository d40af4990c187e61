"""`kbuild-index.json`: what a published folder holds. Every page is rendered from it."""

import msgspec

from kbuild.errors import UsageError
from kbuild.target import Format

FORMAT = 1
FILE_NAME = "kbuild-index.json"


class Cell(msgspec.Struct, frozen=True):
    """A combination that a file was planned for."""

    python: str
    torch: str
    accel: str
    # The device on which its tests passed, if they did.
    tested_on: str = ""


class Entry(msgspec.Struct, kw_only=True, omit_defaults=True):
    # Relative to the folder. The provenance lies beside it, even where the file itself is at `url`.
    path: str
    url: str = ""
    name: str
    version: str
    format: Format
    sha256: str
    size: int
    stable_abi: str = ""
    requires_python: str = ""
    metadata_sha256: str = ""
    # The hash of the archive, or else the commit, that it was built from. Empty for a modified tree.
    origin: str = ""
    labels: list[str] = []
    cells: list[Cell]

    @property
    def file_name(self) -> str:
        return self.path.rpartition("/")[2]


class Catalog(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    entries: list[Entry] = []


class _Header(msgspec.Struct):
    format: int


def parse_catalog(content: bytes, origin: str) -> Catalog:
    try:
        text = content.decode("utf-8-sig")
        if (format := msgspec.json.decode(text, type=_Header).format) > FORMAT:
            raise UsageError(f"{origin} has format {format}, and this kbuild reads {FORMAT}. Upgrade kbuild.")
        return msgspec.json.decode(text, type=Catalog)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"{origin} is damaged ({error}). Restore it from the published copy.") from error
