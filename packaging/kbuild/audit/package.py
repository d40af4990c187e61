"""What a package claims and what it holds, the same for a wheel, a conda package and an installed one."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.tags import Tag
from packaging.utils import canonicalize_name

from kbuild.binary import Binary
from kbuild.binary.libraries import supplier
from kbuild.binary.symbols import is_torch_cxx, is_torch_shim, readable
from kbuild.catalogue import finding
from kbuild.findings import Finding, Severity
from kbuild.target import Accel, numbers

# Of a version or a requirement. Python refuses to read much longer numbers.
MAX_FIELD_LENGTH = 2000
FIRST_STABLE_TORCH = (2, 9)
# Enough releases, past and future, to tell which ones a requirement admits.
_RELEASES = [(1, minor) for minor in range(14)] + [(2, minor) for minor in range(30)]


@dataclass(kw_only=True)
class Package:
    name: str
    version: str
    format: Literal["wheel", "conda"]
    binaries: dict[str, Binary]
    """By the path at which each is installed, relative to site-packages for a wheel."""
    files: Collection[str] = ()
    links: dict[str, str] = field(default_factory=dict)
    imports: dict[str, str] = field(default_factory=dict)
    """The import statements of each __init__.py."""
    preloads: bool = False
    """Its Python code loads libraries by path, so they need not be on an RPATH."""
    label: str = ""
    """The local version or the conda build string, where builders name torch and the accelerator."""
    torch_range: SpecifierSet | None = None
    requires: Collection[str] = ()
    tags: Collection[Tag] = ()
    declared_floor: str = ""
    facts: dict[str, str] = field(default_factory=dict)

    def finding(self, kind: str, evidence: str, severity: Severity = "error", /, **facts: str) -> Finding:
        known = {"project": self.name, "built_for": self.built_for} | self.facts | facts
        return finding(kind, evidence, severity, **known)

    @cached_property
    def host_binaries(self) -> dict[str, Binary]:
        """Less bare GPU code, and helpers for other processors that some packages carry."""
        machines = [binary.machine for binary in self.binaries.values() if binary.is_host_code]
        main = "x86_64" if "x86_64" in machines else next(iter(machines), "")
        return {path: binary for path, binary in self.binaries.items() if binary.machine == main}

    @cached_property
    def shipped(self) -> dict[str, str]:
        """The path of each library, by every name that it can be asked for."""
        # A renamed copy of a runtime keeps its soname, but the loader finds it only under its new name.
        sonames = {binary.soname: path for path, binary in self.host_binaries.items()}
        names = {name: path for name, path in sonames.items() if name and supplier(name) == "other"}
        names |= {posixpath.basename(link): to for link, to in self.links.items() if to in self.host_binaries}
        return names | {binary.name: path for path, binary in self.host_binaries.items()}

    @cached_property
    def roots(self) -> set[str]:
        """The binaries that Python or torch loads, rather than another of the package's."""
        binaries = self.host_binaries
        needed = {self.shipped.get(name) for binary in binaries.values() for name in binary.needed}
        return {path for path, binary in binaries.items() if path not in needed or binary.python_modules}

    def gravity(self, paths: Iterable[str], *, may_be_optional: bool = False) -> Severity:
        """How much it matters that these binaries cannot load.

        Numbered variants, such as one for each FFmpeg, fail without harm while another may load. So does a
        binding to a library that the user may lack, unless it is the package's main module.
        """
        broken = set(paths)
        users = {path for path in self.roots if broken.intersection(self.reach(path))}
        if users == self.roots:
            return "error"
        if may_be_optional:
            own = re.escape(self.name.replace("-", "_"))
            main = re.compile(rf"^[^/]*$|/(lib)?_?(C|ext|core|native|ops|{own})\.[^/]*$")
            return "error" if any(map(main.search, broken | users)) else "warning"
        families = Counter(re.sub(r"\d+", "0", path) for path in self.roots)
        return "warning" if all(families[re.sub(r"\d+", "0", path)] > 1 for path in users) else "error"

    def reach(self, start: str) -> list[str]:
        """A binary, and the package's own libraries that loading it brings in."""
        paths, seen = [start], {start}
        for path in paths:
            shipped = {self.shipped.get(name, start) for name in self.host_binaries[path].needed}
            paths += sorted(shipped - seen)
            seen |= shipped
        return paths

    @cached_property
    def defined(self) -> frozenset[str]:
        return frozenset[str]().union(*(binary.defined for binary in self.host_binaries.values()))

    @cached_property
    def torch_cxx_symbols(self) -> dict[str, list[str]]:
        """What each binary takes from torch's C++ API."""
        used = {
            path: sorted(filter(is_torch_cxx, binary.undefined - self.defined))
            for path, binary in self.host_binaries.items()
        }
        return {path: symbols for path, symbols in used.items() if symbols}

    @cached_property
    def shim_symbols(self) -> set[str]:
        used = (symbol for binary in self.host_binaries.values() for symbol in binary.undefined)
        return set(filter(is_torch_shim, used)) - self.defined

    @property
    def uses_torch(self) -> bool:
        needed = (name for binary in self.host_binaries.values() for name in binary.needed)
        linked = any(supplier(name) == "torch" and name not in self.shipped for name in needed)
        return bool(linked or self.torch_cxx_symbols or self.shim_symbols)

    @cached_property
    def accel(self) -> Accel | None:
        """From +cu130, +pt24cu121, +cu12torch2.8, +cu.12.8, +rocm7.2, cuda129_py312 and their like."""
        label = self.label.lower()
        if cuda := re.search(r"(?<![a-z])cu(?:da)?\.?(1\d)(?:\.?(\d)(?!\d))?", label):
            return Accel("cuda", ".".join(filter(None, cuda.groups())))
        if rocm := re.search(r"(?<![a-z])rocm\.?(\d{1,2}\.\d{1,2})?", label):
            return Accel("rocm", rocm[1] or "")
        return Accel("cpu") if re.search(r"(?<![a-z])cpu(?![a-z])", label) else None

    @cached_property
    def labelled_release(self) -> str:
        """The torch in +torch2.11, +torch.2.10, +pt24 or pyt241."""
        found = re.search(r"torch\.?([12])\.(\d{1,2})|pt([12])(\d{1,2})|pyt([12])(\d{1,2})\d", self.label)
        return ".".join(filter(None, found.groups())) if found else ""

    @cached_property
    def admitted_releases(self) -> list[str]:
        wanted = self.torch_range or SpecifierSet()
        named = [clause.version.removesuffix(".*") for clause in wanted]
        versions = [f"{major}.{minor}.{patch}" for major, minor in _RELEASES for patch in (0, 1)]
        admitted = wanted.filter(
            [*versions, *(name for name in named if len(numbers(name)) > 1)], prereleases=True
        )
        return [f"{major}.{minor}" for major, minor in sorted({numbers(name)[:2] for name in admitted})]

    @property
    def built_for(self) -> str:
        """The one torch release that it is for, if it names one."""
        return self.labelled_release or (
            self.admitted_releases[0] if len(self.admitted_releases) == 1 else ""
        )

    @property
    def stable_floor(self) -> str:
        """The oldest torch that it is for, if it claims the stable ABI.

        An open range alone is no such claim, since many projects write one carelessly. It is one beside an
        accelerator's label, as on kbuild's wheels, or where the code uses the stable ABI's C interface.
        """
        if self.declared_floor:
            return self.declared_floor
        if self.built_for or not self.admitted_releases:
            return ""
        oldest = self.admitted_releases[0]
        says_so = self.accel or self.shim_symbols or not self.torch_cxx_symbols
        return oldest if says_so and numbers(oldest) >= FIRST_STABLE_TORCH else ""

    def admits(self, torch_version: str) -> bool:
        public = torch_version.partition("+")[0]
        release = ".".join(map(str, numbers(public)[:2]))
        # A nightly or a source build counts as its release.
        spellings = (public, ".".join(map(str, numbers(public))))
        in_range = not self.torch_range or any(
            self.torch_range.contains(v, prereleases=True) for v in spellings
        )
        return in_range and self.labelled_release in ("", release)


def read_requirements(texts: Iterable[str]) -> tuple[list[str], SpecifierSet | None, list[str]]:
    """The names of what is always required, the range asked of torch, and the lines that do not parse."""
    names, torch, malformed = [], None, []
    for text in texts:
        try:
            requirement = Requirement(text[:MAX_FIELD_LENGTH])
            if "extra" in str(requirement.marker):
                continue
            names.append(canonicalize_name(requirement.name))
            # Several lines under different markers are alternatives, and do not narrow each other.
            if names[-1] == "torch" and (torch is None or not requirement.marker):
                public = SpecifierSet(re.sub(r"\+[\w.]+", "", str(requirement.specifier)))
                torch = public & torch if torch else public
        except (InvalidRequirement, InvalidSpecifier, RecursionError):
            malformed.append(text)
    return list(names), torch, malformed


def some(names: Iterable[str], limit: int = 3) -> str:
    """`a, b, c and 4 more`."""
    listed = [name if len(name) <= 240 else f"{name[:240]}..." for name in names]
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")


def some_symbols(symbols: Sequence[str]) -> str:
    """The shortest two, demangled, and how many more."""
    ordered = sorted(symbols, key=len)
    return some([*map(readable, ordered[:2]), *ordered[2:]], 2)
