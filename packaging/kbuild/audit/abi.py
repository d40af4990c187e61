"""Does a package keep to torch's stable ABI and to Python's abi3 where it says so?"""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

from kbuild.audit.package import Package, some, some_symbols
from kbuild.binary.symbols import is_python
from kbuild.catalogue import note
from kbuild.environment import TorchInfo
from kbuild.findings import Finding, Severity
from kbuild.target import numbers
from kbuild.versions import DATA

_SHIM_HEADERS = ("stable/c/*.h", "inductor/aoti_torch/c/*.h", "inductor/aoti_torch/generated/*.h")
_HEADER_TOKEN = re.compile(
    r"^#\s*(?P<open>if)(?:\s+TORCH_FEATURE_VERSION >= TORCH_VERSION_(?P<release>\d+_\d+))?"
    r"|^#\s*(?P<close>endif)"
    r"|AOTI_TORCH_EXPORT[\s\w*]*?\b(?P<name>\w+)\(",
    re.MULTILINE,
)


def check(package: Package, torch: TorchInfo | None) -> Iterator[Finding]:
    yield from _check_torch(package, torch)
    yield from _check_abi3(package)


def shim_releases(torch: TorchInfo) -> dict[str, str]:
    """The release that added each function of the stable ABI, as torch's headers record from 2.10 on."""
    added = {}
    for pattern in _SHIM_HEADERS:
        for header in Path(torch.root, "include/torch/csrc").glob(pattern):
            gates: list[str] = []
            for token in _HEADER_TOKEN.finditer(header.read_text(encoding="utf-8")):
                if token["open"]:
                    gates.append((token["release"] or "").replace("_", "."))
                elif token["close"]:
                    gates = gates[:-1]
                else:
                    added[token["name"]] = max(gates, key=numbers, default="")
    return added


def _check_torch(package: Package, torch: TorchInfo | None) -> Iterator[Finding]:
    unstable, floor = package.torch_cxx_symbols, package.stable_floor
    if unstable:
        path, symbols = next(iter(unstable.items()))
        uses = f"{path} uses torch's C++ API ({some_symbols(symbols)})"
        if floor:
            yield package.finding(
                "stable-abi-violation", f"It claims every torch from {floor} on, but {uses}"
            )
        elif len(package.admitted_releases) > 1 and package.name not in ("torch", "pytorch", "libtorch"):
            required = (
                "does not require torch"
                if package.torch_range is None
                else f"requires torch{package.torch_range}"
            )
            evidence = f"{uses}, which changes with each release, but the package {required}"
            yield package.finding("torch-unpinned", evidence, "warning", torch_minor=package.labelled_release)
    elif package.shim_symbols:
        added = shim_releases(torch) if torch else {}
        newest = max((added.get(symbol, "") for symbol in package.shim_symbols), key=numbers)
        if floor and numbers(newest) > numbers(floor):
            late = sorted(
                name for name in package.shim_symbols if numbers(added.get(name, "")) > numbers(floor)
            )
            evidence = f"It claims every torch from {floor} on, but {some(late)} came only with {newest}"
            yield package.finding("stable-abi-violation", evidence, since=newest)
        elif not torch or package.shim_symbols <= added.keys():
            yield note(
                "stable-abi", "It keeps to torch's stable ABI" + (f", as of {newest}." if newest else ".")
            )
    if package.labelled_release and package.labelled_release not in package.admitted_releases:
        evidence = (
            f"Its label names torch {package.labelled_release}, but it requires torch{package.torch_range}"
        )
        yield package.finding("bad-metadata", evidence)


def _check_abi3(package: Package) -> Iterator[Finding]:
    floors = [
        int(found[1])
        for tag in package.tags
        if (found := re.fullmatch(r"cp3(\d{1,3})-abi3t?", f"{tag.interpreter}-{tag.abi}"))
    ]
    any_python = all(tag.abi == "none" and tag.interpreter.startswith("py") for tag in package.tags)
    used = {
        path: set(filter(is_python, binary.undefined)) - package.defined
        for path, binary in package.host_binaries.items()
    }
    if not (floors or any_python) or not any(used.values()):
        return
    table = tomllib.loads((DATA / "abi3.toml").read_text(encoding="utf-8"))
    added = {name: numbers(version)[1] for version, names in table.items() for name in names.split()}
    claim = "abi3" if floors else "for any Python"
    # A floor newer than the table may have symbols that the table lacks.
    severity: Severity = "error" if floors and min(floors) <= max(added.values()) else "warning"
    for path, symbols in used.items():
        if ".cpython-" in path and not floors:
            continue
        if outside := sorted(symbols - added.keys()):
            evidence = f"It is tagged {claim}, but {path} uses {some(outside)}, outside Python's stable ABI"
            yield package.finding("abi3-violation", evidence, severity)
        elif floors and (late := sorted(name for name in symbols if added[name] > min(floors))):
            since = max(added[name] for name in late)
            evidence = f"It is tagged cp3{min(floors)}-abi3, but {path} uses {some(late)} of 3.{since}"
            yield package.finding("abi3-violation", evidence, severity)
        elif floors and "libtorch_python.so" in package.binaries[path].needed:
            evidence = (
                f"It is tagged abi3, but {path} links libtorch_python.so, which differs for each Python"
            )
            yield package.finding("abi3-violation", evidence, "warning")
