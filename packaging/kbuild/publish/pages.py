"""Renders a catalog as PEP 503 indexes and a front page."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from html import escape
from pathlib import Path
from urllib.parse import quote

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from kbuild.publish.catalog import Catalog, Cell, Entry
from kbuild.publish.packages import PROVENANCE_SUFFIX
from kbuild.settings import Settings
from kbuild.target import Accel, numbers
from kbuild.versions import Versions, load_versions

_FRONT_PAGE = Path(__file__).with_name("front.html")


def index_path(accel: str, torch: str = "") -> str:
    return f"whl/{accel}/torch{torch}/" if torch else f"whl/{accel}/"


def _cells(entry: Entry, versions: Versions) -> list[Cell]:
    """A stable-ABI wheel also serves the torch releases above its floor that were not in the matrix."""
    cells = {(cell.python, cell.torch, cell.accel): cell for cell in entry.cells}
    if entry.stable_abi and entry.format == "wheel":
        python_tag, abi_tag = entry.file_name.split("-")[-3:-1]
        oldest = (3, int(python_tag[3:] or 0)) if python_tag.startswith(("cp3", "py3")) else (3, 0)
        planned = {cell.python for cell in entry.cells}
        for accel in {cell.accel for cell in entry.cells}:
            for torch, release in versions.torch.items():
                if numbers(torch) < numbers(entry.stable_abi) or accel not in release.accels:
                    continue
                for python in release.pythons:
                    any_python = abi_tag == "none" or (abi_tag == "abi3" and not python.endswith("t"))
                    if python in planned or (any_python and numbers(python) >= oldest):
                        cells.setdefault((python, torch, accel), Cell(python, torch, accel))
    return list(cells.values())


def _page(title: str, lines: Iterable[str]) -> str:
    head = '<meta charset="utf-8"><meta name="pypi:repository-version" content="1.0">'
    body = "".join(f"{line}<br>\n" for line in lines)
    return (
        f'<!DOCTYPE html>\n<html lang="en"><head>{head}<title>{escape(title)}</title></head>\n'
        f"<body><h1>{escape(title)}</h1>\n{body}</body></html>\n"
    )


def _file_link(entry: Entry, root: str) -> str:
    attributes = {"href": f"{entry.url or root + quote(entry.path)}#sha256={entry.sha256}"}
    if entry.requires_python:
        attributes["data-requires-python"] = entry.requires_python
    if entry.metadata_sha256:
        # PEP 714 renamed the attribute of PEP 658, and older installers know only the first name.
        digest = f"sha256={entry.metadata_sha256}"
        attributes |= {"data-core-metadata": digest, "data-dist-info-metadata": digest}
    written = " ".join(f'{name}="{escape(value)}"' for name, value in attributes.items())
    labels = f" ({escape(', '.join(entry.labels))})" if entry.labels else ""
    return f"<a {written}>{escape(entry.file_name)}</a>{labels}"


@cache
def _version_order(version: str) -> tuple[bool, Version]:
    """Final releases outrank pre-releases, as they do for installers."""
    try:
        parsed = Version(version.partition("+")[0])
    except InvalidVersion:
        parsed = Version(".".join(map(str, numbers(version))) or "0")
    return not parsed.is_prerelease, parsed


def _front_page(served: list[tuple[Entry, list[Cell]]], indexes: Iterable[str], settings: Settings) -> str:
    """Offers the newest version of each package for each combination."""
    newest: dict[tuple[str, ...], tuple[Entry, Cell]] = {}
    for entry, cells in sorted(served, key=lambda pair: _version_order(pair[0].version)):
        for cell in cells:
            newest[entry.name, entry.format, cell.python, cell.torch, cell.accel] = entry, cell
    builds = [
        {
            "package": entry.name,
            "format": entry.format,
            "python": cell.python,
            "torch": cell.torch,
            "accel": cell.accel,
            "version": entry.version,
            "path": entry.path,
            "testedOn": cell.tested_on,
            "labels": entry.labels,
            **({"url": entry.url} if entry.url else {}),
        }
        for entry, cell in newest.values()
    ]
    # The page is public, so it names no private mirror: only torch's own index and channels known by name.
    defaults = Settings()
    data = {
        "builds": builds,
        "torchIndex": defaults.torch_index if settings.torch_index else "",
        "channels": [name for name in settings.channels if re.fullmatch(r"[\w-]+(/label/[\w.-]+)?", name)],
        "provenanceSuffix": PROVENANCE_SUFFIX,
        "accelNames": {
            accel: _accel_name(accel) for accel in sorted({cell.accel for _, cell in newest.values()})
        },
    }
    names = sorted({entry.name for entry, _ in served})
    parts = {
        "TITLE": escape(", ".join(names) if len(names) <= 3 else f"{len(names)} packages"),
        "INDEXES": "\n".join(
            f'<li><a href="{escape(quote(path))}">{escape(path)}</a></li>' for path in indexes
        ),
        "DATA": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    }
    return re.sub(r"@(TITLE|INDEXES|DATA)@", lambda match: parts[match[1]], _FRONT_PAGE.read_text("utf-8"))


def _accel_name(accel: str) -> str:
    parsed = Accel.parse(accel)
    return f"{ {'cpu': 'CPU', 'cuda': 'CUDA', 'rocm': 'ROCm'}[parsed.kind] } {parsed.version}".strip()


def render(catalog: Catalog, settings: Settings) -> Iterator[tuple[str, str]]:
    """Each page's path and text, with every page after those that it links to."""
    versions = load_versions(settings.versions)
    served = [(entry, _cells(entry, versions)) for entry in catalog.entries]
    indexes: dict[str, dict[str, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    for entry, cells in served:
        if entry.format == "wheel":
            for index in {index_path(cell.accel, torch) for cell in cells for torch in ("", cell.torch)}:
                indexes[index][canonicalize_name(entry.name)].append(entry)
    for index, projects in indexes.items():
        root = "../" * (index.count("/") + 1)
        for name, entries in projects.items():
            yield f"{index}{name}/index.html", _page(name, (_file_link(entry, root) for entry in entries))
        links = (f'<a href="{escape(name)}/">{escape(name)}</a>' for name in sorted(projects))
        yield f"{index}index.html", _page(index, links)
    in_order = sorted(indexes, key=lambda path: (path.split("/")[1], numbers(path.partition("/torch")[2])))
    yield "index.html", _front_page(served, in_order, settings)
