"""Are a package's tags true of its binaries, and can a given environment load them?"""

import platform
import re
from collections.abc import Iterator

from packaging import tags

from kbuild.audit.libraries import Libraries
from kbuild.audit.package import Package, some
from kbuild.binary import platform_tag
from kbuild.binary.libraries import supplier, version_numbers
from kbuild.binary.manylinux import OLDEST, glibc_for, system_versions
from kbuild.catalogue import note
from kbuild.environment import Environment
from kbuild.findings import Finding, Severity
from kbuild.target import numbers

_LEGACY = {"manylinux1": 5, "manylinux2010": 12, "manylinux2014": 17}
# Today's torch needs this glibc itself, so a tag that overstates only below it misleads no user of torch.
_TORCH_GLIBC = 28


def check(package: Package, libraries: Libraries) -> Iterator[Finding]:
    yield from _check_platform(package)
    yield from _check_python(package)
    yield from _check_baseline(package)
    if libraries.environment:
        yield from _check_installable(package, libraries.environment)
        yield from check_system_libraries(package, libraries)


def _kind(symbol_version: str) -> str:
    return "glibc-too-old" if symbol_version.startswith("GLIBC_") else "libstdcxx-too-old"


def _check_platform(package: Package) -> Iterator[Finding]:
    platforms = sorted({tag.platform for tag in package.tags})
    loaded = {
        path: binary
        for path, binary in package.host_binaries.items()
        # conda keeps libraries for cross-compilers in `noarch` packages.
        if binary.python_modules or (".so" in path and package.format == "wheel")
    }
    if not loaded:
        if not any("linux" in name or name == "any" for name in platforms):
            yield Finding(
                "not-checked", "warning", f"It is for {some(platforms)}; only Linux binaries are read.", ""
            )
        return
    machine = next(iter(loaded.values())).machine
    if wrong := [name for name in platforms if "linux" not in name or not name.endswith(machine)]:
        evidence = f"It is tagged {some(wrong)}, but {some(loaded)} is for Linux on {machine}"
        yield package.finding("wrong-tag", evidence)
    elif package.format == "wheel":
        yield note(
            "platform", f"Its symbols and libraries allow {platform_tag(package.host_binaries.values())}."
        )


def _check_python(package: Package) -> Iterator[Finding]:
    suffixes = {
        path: found[1]
        for path in package.host_binaries
        if (found := re.search(r"\.cpython-(3\d+t?)\w*-", path))
    }
    for tag in sorted(package.tags, key=str):
        wanted = tag.abi.removeprefix("cp").rstrip("dmu")
        # A wheel may hold one build for each of several Pythons.
        has_own = {path.partition(".cpython-")[0] for path, built in suffixes.items() if built == wanted}
        wrong = [path for path in suffixes if path.partition(".cpython-")[0] not in has_own]
        several = len(set(suffixes.values())) > 1 and not tag.abi.startswith("cp")
        if modules := [path for path in wrong if package.binaries[path].python_modules and not several]:
            evidence = f"It is tagged {tag.interpreter}-{tag.abi}, but {some(modules)} is for one Python"
            yield package.finding("wrong-tag", evidence)
            return


def _promised_glibc(package: Package) -> tuple[int, str] | None:
    promises = []
    for name in {tag.platform for tag in package.tags}:
        if found := re.match(r"manylinux_2_(\d{1,3})_", name):
            promises.append((int(found[1]), name))
        elif name.partition("_")[0] in _LEGACY:
            promises.append((_LEGACY[name.partition("_")[0]], name))
    return min(promises, default=None)


def _check_baseline(package: Package) -> Iterator[Finding]:
    if not (promise := _promised_glibc(package)):
        return
    promised, tag = promise
    worst: dict[str, tuple[int, tuple[int, ...], str, str]] = {}
    for path, binary in package.host_binaries.items():
        for version in system_versions(binary):
            # conda brings its own C++ runtime.
            if package.format == "wheel" or version.startswith("GLIBC_"):
                entry = (glibc_for(version), version_numbers(version), version, path)
                worst[_kind(version)] = max(worst.get(_kind(version), entry), entry)
    for kind, (needed, _, version, path) in worst.items():
        if needed > max(promised, OLDEST if kind != "glibc-too-old" else 0):
            claim = f"is tagged {tag}" if package.format == "wheel" else f"requires __glibc >=2.{promised}"
            limit = max(promised, _TORCH_GLIBC if package.uses_torch else OLDEST)
            beyond = [
                each
                for each, binary in package.host_binaries.items()
                if any(_kind(name) == kind and glibc_for(name) > limit for name in system_versions(binary))
            ]
            severity: Severity = package.gravity(beyond) if beyond else "warning"
            evidence = f"It {claim}, but {path} needs {version}"
            yield package.finding(kind, evidence, severity, needs=version, glibc=f"2.{needed}")


def _check_installable(package: Package, environment: Environment) -> Iterator[Finding]:
    version = numbers(environment.version)[:2]
    abi = "cp" + environment.version.replace(".", "")
    platforms = list(tags.platform_tags())
    supported = {
        *tags.cpython_tags(version, [abi], platforms),
        *tags.compatible_tags(version, abi, platforms),
    }
    if supported.isdisjoint(package.tags):
        tag = min(package.tags, key=str)
        here = f"{platform.machine()} with glibc {platform.libc_ver()[1]}"
        axis = (
            f"Python {environment.version}"
            if tag.platform in (*platforms, "any")
            else f"this machine ({here})"
        )
        yield package.finding(
            "no-matching-wheel", f"It is tagged {tag}, which does not suit {axis}", wheel_tag=str(tag)
        )


def check_system_libraries(package: Package, libraries: Libraries) -> Iterator[Finding]:
    """Does the libc and libstdc++ that this environment loads have the versions that it needs?"""
    reported = set()
    for path, binary in package.host_binaries.items():
        for name, versions in binary.required_versions.items():
            is_ours = name in package.shipped or (
                package.format == "conda" and name.startswith(("libstdc", "libgcc"))
            )
            library = None if supplier(name) != "system" or is_ours else libraries.from_machine(name)
            if library and (missing := versions - library.defined_versions):
                newest = max(missing, key=lambda version: (glibc_for(version), version_numbers(version)))
                if (key := (_kind(newest), package.gravity([path]))) not in reported:
                    reported.add(key)
                    evidence = f"{path} needs {newest}, which the {name} that this environment loads lacks"
                    glibc = ".".join(map(str, version_numbers(newest)))
                    yield package.finding(key[0], evidence, key[1], needs=newest, glibc=glibc)
