"""The oldest Linux that a set of native files can load on (PEP 600)."""

from __future__ import annotations

import platform
from collections.abc import Iterable

from kbuild.binary.libraries import supplier, version_numbers
from kbuild.binary.model import Binary

# For each manylinux_2_N, the newest symbol versions that every mainstream distribution with that glibc has.
_FAMILIES = ("GLIBCXX", "CXXABI", "GCC", "ZLIB")
_POLICIES: dict[int, tuple[tuple[int, ...], ...]] = {
    17: ((3, 4, 19), (1, 3, 7), (4, 8, 0), (1, 2, 5, 2)),
    24: ((3, 4, 22), (1, 3, 10), (4, 8, 0), (1, 2, 5, 2)),
    27: ((3, 4, 24), (1, 3, 11), (7, 0, 0), (1, 2, 9)),
    31: ((3, 4, 28), (1, 3, 12), (7, 0, 0), (1, 2, 9)),
    34: ((3, 4, 29), (1, 3, 13), (7, 0, 0), (1, 2, 9)),
    35: ((3, 4, 30), (1, 3, 13), (12, 0, 0), (1, 2, 9)),
    37: ((3, 4, 30), (1, 3, 13), (12, 0, 0), (1, 2, 12)),
    39: ((3, 4, 33), (1, 3, 15), (14, 0, 0), (1, 2, 12)),
}
_UNNUMBERED = {"GLIBC_ABI_DT_RELR": 36, "GLIBC_ABI_GNU2_TLS": 42, "CXXABI_TM_1": 17, "CXXABI_FLOAT128": 24}
_ESTABLISHED = (*_POLICIES, 26, 28, 36, 38)
OLDEST = min(_POLICIES)
"""No torch runs on an older glibc than 2.17, so no tag is more portable than that."""
NO_POLICY = 1000


def glibc_for(symbol_version: str) -> int:
    """The N of the first manylinux_2_N that has this symbol version, or NO_POLICY."""
    if symbol_version in _UNNUMBERED:
        return _UNNUMBERED[symbol_version]
    family, numbers = symbol_version.partition("_")[0], version_numbers(symbol_version)
    if family == "GLIBC":
        return numbers[1] if len(numbers) > 1 else NO_POLICY
    if family == "LIBATOMIC":
        return 24
    if family not in _FAMILIES:
        return OLDEST
    column = _FAMILIES.index(family)
    return next((glibc for glibc, row in _POLICIES.items() if numbers <= row[column]), NO_POLICY)


def system_versions(binary: Binary) -> set[str]:
    """The symbol versions that a file asks of the system's own libraries."""
    required = binary.required_versions
    return {name for library in required if supplier(library) == "system" for name in required[library]}


def platform_tag(binaries: Iterable[Binary]) -> str:
    """The most portable tag that is true of a wheel with these files.

    torch's libraries, the CUDA and ROCm runtimes and the driver come from elsewhere. Any other library
    that is neither among the files nor on every Linux makes the wheel a plain `linux_x86_64` one.
    """
    host = [binary for binary in binaries if binary.is_host_code]
    machine = host[0].machine if host else platform.machine()
    shipped = {name for binary in host for name in (binary.name, binary.soname)}
    outside = {supplier(name) for binary in host for name in binary.needed if name not in shipped}
    glibc = max((glibc_for(name) for binary in host for name in system_versions(binary)), default=OLDEST)
    if glibc == NO_POLICY or outside & {"other", "python"}:
        return f"linux_{machine}"
    return f"manylinux_2_{min((n for n in _ESTABLISHED if n >= glibc), default=glibc)}_{machine}"
