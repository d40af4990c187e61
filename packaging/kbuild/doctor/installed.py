"""Finds the installed extensions that do not match the installed torch, by auditing them in place."""

import csv
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import Distribution
from pathlib import Path
from urllib.parse import unquote

import msgspec

from kbuild.advice import facts_of
from kbuild.audit import gpu, linking, portability
from kbuild.audit.libraries import Libraries
from kbuild.audit.package import Package, read_requirements, some
from kbuild.binary import DamagedBinaryError, is_elf, read_binary
from kbuild.binary.elf import open_elf
from kbuild.binary.libraries import supplier
from kbuild.catalogue import note
from kbuild.doctor.situation import Situation
from kbuild.findings import Finding

_NATIVE_ROW = re.compile(r"^.*\.so(?:\.\d+)*\"?(?:,.*)?$", re.MULTILINE)
# torch itself, and the large packages that it depends on.
_NEVER_EXTENSIONS = re.compile(
    r"torch|functorch|(pytorch-)?triton.*|nvidia-.*-cu\d+|nvidia-(cu|nv|nccl).*|rocm-sdk.*"
)
# How deep below an editable project's folder its binaries are looked for.
_EDITABLE_PATTERNS = ("*.so", "*/*.so", "*/*/*.so")


def check(situation: Situation) -> Iterator[Finding]:
    environment = situation.environment
    if not environment.torch:
        return
    examined = []
    with Libraries(environment.torch, environment) as libraries:
        for name, distribution in situation.packages.items():
            try:
                package = None if _NEVER_EXTENSIONS.fullmatch(name) else _as_package(name, distribution)
            except DamagedBinaryError as error:
                yield situation.finding("damaged-artifact", f"{name}: {error}")
                continue
            if package:
                examined.append(name)
                package.facts = facts_of(environment.torch, environment)
                for found in _audit(package, libraries, situation):
                    evidence = f"{name} {package.version}: {found.evidence}"
                    yield msgspec.structs.replace(found, evidence=evidence)
    yield note(
        "extensions", f"Installed extensions checked against torch: {some(examined, 12) or 'none found'}."
    )


def _audit(package: Package, libraries: Libraries, situation: Situation) -> Iterator[Finding]:
    yield from linking.check(package, libraries)
    yield from portability.check_system_libraries(package, libraries)
    yield from gpu.check_gpus(package, situation.gpu_archs, situation.gpus.driver_cuda)
    binaries = package.host_binaries.values()
    is_cpu_only = any(each.refuses_gpus for each in binaries) and not any(each.gpu_archs for each in binaries)
    if is_cpu_only and libraries.torch and libraries.torch.accel.kind != "cpu":
        evidence = f"It was built without its GPU code, and torch is for {libraries.torch.accel}."
        yield package.finding("cpu-only-build", evidence, "warning")


def _native_files(distribution: Distribution) -> dict[str, Path]:
    site = Path(str(distribution.locate_file("")))
    rows = csv.reader(_NATIVE_ROW.findall(distribution.read_text("RECORD") or ""))
    files = {row[0]: site / row[0] for row in rows}
    origin = distribution.read_text("direct_url.json") or ""
    if re.search(r'"editable": *true', origin) and (url := re.search(r'"file://([^"]+)"', origin)):
        root = Path(unquote(url[1]))
        built = (path for pattern in _EDITABLE_PATTERNS for path in root.glob(pattern))
        files |= {
            name: path
            for path in built
            if not (name := str(path.relative_to(root))).startswith(("build/", "."))
        }
    elif not files and not distribution.read_text("RECORD"):
        # `setup.py install` and `develop`, and some conda packages, list no files.
        for top in filter(str.isidentifier, (distribution.read_text("top_level.txt") or "").split()):
            built = (
                path
                for pattern in (f"{top}.*so", f"{top}/*.so", f"{top}/*/*.so")
                for path in site.glob(pattern)
            )
            files |= {os.path.relpath(path, site): path for path in built}
    return files


def _links_torch(path: Path) -> bool:
    with suppress(OSError), open_elf(path) as elf:
        return "torch" in map(supplier, elf.needed)
    return False


def _as_package(name: str, distribution: Distribution) -> Package | None:
    files = {
        path: file
        for path, file in _native_files(distribution).items()
        if os.access(file, os.R_OK) and is_elf(file)
    }
    if not any(map(_links_torch, files.values())):
        return None
    requires, torch_range, _ = read_requirements(distribution.requires or [])
    version = distribution.version or ""
    return Package(
        name=name,
        version=version,
        format="wheel",
        binaries={path: read_binary(file) for path, file in files.items()},
        files=files.keys(),
        # Its Python code is not read, so it gets the benefit of the doubt.
        preloads=True,
        label=version.partition("+")[2],
        torch_range=torch_range,
        requires=requires,
    )
