"""Reading a wheel's name, metadata and modules."""

import ast
import contextlib
import re
import zipfile
from collections.abc import Callable, Iterator
from email.message import Message
from email.parser import BytesParser
from email.policy import compat32
from itertools import accumulate
from pathlib import Path

from kbuild.errors import UsageError

_METADATA = re.compile(r"[^/]+\.dist-info/METADATA")


@contextlib.contextmanager
def _opened(wheel: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(wheel) as archive:
            yield archive
    except zipfile.BadZipFile as error:
        raise UsageError(f"{wheel} is not a wheel: {error}. Build it again.") from error


def read_metadata(wheel: Path) -> Message:
    with _opened(wheel) as archive:
        for name in filter(_METADATA.fullmatch, archive.namelist()):
            return BytesParser(policy=compat32).parsebytes(archive.read(name), headersonly=True)
    raise UsageError(f"{wheel} has no METADATA. Build it again.")


def licence_of(metadata: Message) -> str:
    classifiers = (text for text in metadata.get_all("Classifier", []) if str(text).startswith("License ::"))
    stated = (
        metadata["License-Expression"] or metadata["License"] or next(classifiers, "").rpartition(":: ")[2]
    )
    return str(stated).strip().partition("\n")[0][:200]


def imported_on_load(wheel: Path) -> set[str]:
    with _opened(wheel) as archive:
        return imports_reached(set(archive.namelist()), archive.read)


def imports_reached(files: set[str], read: Callable[[str], bytes]) -> set[str]:
    """The outside modules that importing these files' packages reaches through unconditional imports."""
    pending = [name.removesuffix("/__init__.py") for name in files if re.fullmatch(r"\w+/__init__\.py", name)]
    seen: set[str] = set()
    while pending:
        if (module := pending.pop()) not in seen:
            seen.add(module)
            for name in files & {f"{module}.py", f"{module}/__init__.py"}:
                pending += _imports(read(name), name.split("/")[:-1])
    own = {name.partition("/")[0].partition(".")[0] for name in files}
    return {module.partition("/")[0] for module in seen} - own


def _imports(source: bytes, package: list[str]) -> Iterator[str]:
    """As paths, each with its parent packages."""
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError):
        return
    for statement in statements:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            base = []
            if isinstance(statement, ast.ImportFrom):
                base = package[: len(package) + 1 - statement.level] if statement.level else []
                base += statement.module.split(".") if statement.module else []
            for alias in statement.names:
                yield from accumulate([*base, *alias.name.split(".")], lambda path, part: f"{path}/{part}")
