"""Reading and writing `results.json`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from kbuild.bench.results import FORMAT, Results, Run
from kbuild.errors import UsageError
from kbuild.files import write_atomically

FILE_NAME = "results.json"
LARGEST_FILE = 1 << 30


class _Header(msgspec.Struct):
    format: int


def save(folder: Path, runs: Sequence[Run]) -> None:
    """One case a line, so that stored results are small and their diffs readable."""
    encoded = msgspec.json.encode(Results(format=FORMAT, runs=list(runs)))
    # This matches only the start of an object: inside a string the quotes would be escaped.
    write_atomically(folder / FILE_NAME, encoded.replace(b'{"name":', b'\n{"name":') + b"\n")


def load(path: Path) -> list[Run]:
    """The runs in a results file, or in the `results.json` of a folder."""
    if path.is_dir():
        path = path / FILE_NAME
    if not path.is_file():
        raise UsageError(f"There are no benchmark results at {path}. `kbuild bench` writes them.")
    if path.stat().st_size > LARGEST_FILE:
        raise UsageError(f"{path} is over 1 GiB, the limit for one results file. Split its runs.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        if (format := msgspec.json.decode(text, type=_Header).format) > FORMAT:
            raise UsageError(f"{path} has format {format}, and this kbuild reads {FORMAT}. Upgrade kbuild.")
        return msgspec.json.decode(text, type=Results).runs
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not a results file of `kbuild bench`: {error}") from error


def load_all(paths: Sequence[Path]) -> Iterator[Run]:
    """The runs in the files given, and in every `*results*.json` below the folders, one file at a time."""
    for path in paths:
        for file in sorted(path.rglob("*results*.json")) or [path]:
            yield from load(file)
