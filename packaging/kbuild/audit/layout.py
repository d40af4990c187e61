"""What a package should hold and does not, and what it holds and should not."""

import posixpath
import re
from collections.abc import Iterator

from kbuild.audit.package import Package, some
from kbuild.binary.libraries import supplier
from kbuild.findings import Finding
from kbuild.project.declared import has_gpu_sources

_NATIVE_IMPORT = re.compile(r"^(?:from \S+ import .*|(?:from|import) \S*)\b(_C|_ext)\b", re.MULTILINE)


def check(package: Package) -> Iterator[Finding]:
    yield from _check_search_paths(package)
    yield from _check_import_order(package)
    yield from _check_built(package)
    if package.name not in ("torch", "pytorch", "libtorch"):
        plain = {
            path: re.sub(r"-[0-9a-f]{8}\.", ".", binary.name)
            for path, binary in package.host_binaries.items()
        }
        copies = [
            path
            for path, name in plain.items()
            if re.match(r"lib(c10|torch_cpu|torch_python|cuda)\.so", name)
        ]
        if copies:
            yield package.finding("vendored-runtime", f"It ships its own {some(copies)}")


def _check_search_paths(package: Package) -> Iterator[Finding]:
    foreign: dict[str, str] = {}
    for path, binary in package.host_binaries.items():
        for entry in binary.rpaths:
            if posixpath.basename(entry.rstrip("/")) == "stubs":
                evidence = (
                    f"{path} searches {some([entry])} at run time, where a stub would stand in for the driver"
                )
                yield package.finding(
                    "link-library-missing",
                    evidence,
                    "error" if "libcuda.so.1" in binary.needed else "warning",
                )
            elif not entry.startswith(("$ORIGIN", "${ORIGIN}")):
                foreign[entry or "the working folder"] = path
    if foreign:
        yield package.finding(
            "bad-rpath", f"{some(dict.fromkeys(foreign.values()))} searches {some(foreign)}", "warning"
        )


def _check_import_order(package: Package) -> Iterator[Finding]:
    for path, binary in package.host_binaries.items():
        imports = package.imports.get(posixpath.join(posixpath.dirname(path), "__init__.py"), "")
        finds_torch = any("torch/lib" in entry for entry in binary.rpaths) or package.format == "conda"
        # Only a top-level package is sure to be the first that its user imports.
        if (
            path.count("/") != 1
            or finds_torch
            or not binary.python_modules
            or "torch" not in map(supplier, binary.needed)
        ):
            continue
        top, module = path.partition("/")[0], binary.name.partition(".")[0]
        for line in imports.splitlines():
            words = re.findall(r"\w+", line)
            if module in words:
                evidence = f"{top}/__init__.py imports {module} before torch, whose libraries that needs"
                yield package.finding("torch-libs-not-loaded", evidence, "warning", module=top)
            # Any other module of the package may import torch.
            if module in words or "torch" in line or top in words or line.lstrip().startswith("from ."):
                break


def _check_built(package: Package) -> Iterator[Finding]:
    if package.binaries or any(name.endswith((".so", ".pyd", ".dll", ".dylib")) for name in package.files):
        return
    for path, imports in package.imports.items():
        found = _NATIVE_IMPORT.search(imports)
        folder = posixpath.dirname(path)
        is_own = found and re.match(
            rf"(from|import) (\.|{re.escape(posixpath.basename(folder))}\b)", found[0]
        )
        if (
            found
            and is_own
            and not {f"{folder}/{found[1]}.py", f"{folder}/{found[1]}/__init__.py"}.intersection(
                package.files
            )
        ):
            yield package.finding(
                "extension-not-built", f"{path} imports {found[1]}, but the package has no native code"
            )
            return
    if package.accel and package.accel.kind != "cpu":
        yield package.finding(
            "extension-not-built",
            f"It is labelled {package.accel}, but has no native code",
            "warning" if package.format == "conda" else "error",
        )
    elif has_gpu_sources(package.files):
        yield package.finding(
            "extension-not-built",
            "It holds GPU sources but no binary, so it compiles at run time or not at all",
            "warning",
        )
