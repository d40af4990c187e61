"""Does every library and symbol that a package needs resolve?"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from kbuild.audit.libraries import Libraries
from kbuild.audit.package import Package, some, some_symbols
from kbuild.binary import Binary
from kbuild.binary.elf import Elf
from kbuild.binary.libraries import supplier, version_numbers
from kbuild.binary.symbols import is_python, is_torch_cxx, is_torch_shim, readable, string_abi
from kbuild.environment import TorchInfo
from kbuild.findings import Finding, Severity, errors_in, most_important_first
from kbuild.target import minor

# What Python and `import torch` put within every library's reach.
_GLOBAL_SCOPE = ("libc.so.6", "libm.so.6", "libpthread.so.0", "libdl.so.2", "libtorch_global_deps.so")
_GPU_HALF = re.compile(r"lib(c10|torch)_(cuda|hip)")
_GPU_SYMBOL = re.compile(r"cuda|hip|cublas", re.IGNORECASE)
# Runtimes that come with the driver or the process, and differ from machine to machine.
_RUNTIME_SYMBOL = re.compile(r"_*(cu[A-Z]|cuda[A-Z]|nv|hip[A-Z]|omp_|GOMP_|kmpc_|[atu]b?san_|llvm_)")
_MAX_NAMED = 200

# A kind, its severity, and the end of the evidence.
_Absence = tuple[str, Severity, str]


def check(package: Package, libraries: Libraries) -> list[Finding]:
    torch = libraries.torch
    # A stable-ABI project compiles against any torch, so a GPU build may meet one without its accelerator.
    claimed = package.accel
    skip_gpu = not torch or (
        not libraries.environment
        and not (claimed and (claimed.kind, claimed.major) == (torch.accel.kind, torch.accel.major))
        and bool(package.stable_floor or (claimed and claimed.kind == "rocm"))
    )
    found = [
        each
        for checker in (_check_libraries, _check_symbols)
        for each in islice(checker(package, libraries, skip_gpu), _MAX_NAMED)
    ]
    if not torch and package.uses_torch:
        evidence = "Its symbols were not resolved, since no torch that it claims is at hand."
        found.append(
            Finding("not-checked", "warning", evidence, "Name an environment with one: --env PYTHON")
        )
    elif torch and package.uses_torch and not package.admits(torch.version):
        found = _with_claim(package, torch, found)
    return most_important_first(sorted(found, key=lambda each: each.kind != "torch-abi-mismatch"))


def _with_claim(package: Package, torch: TorchInfo, found: list[Finding]) -> list[Finding]:
    """Add that the package is for another torch, which is an error only where something fails to resolve."""
    claim = f"torch{package.torch_range}" if package.torch_range else f"torch {package.labelled_release}"
    evidence = f"{package.name} is for {claim}, and this is torch {torch.version}."
    broken = bool(errors_in(found))
    if not broken and package.torch_cxx_symbols and package.built_for != minor(torch.version):
        evidence += " Its symbols resolve, but the layout of torch's types may have changed."
    same = [each for each in found if each.kind == "torch-abi-mismatch"]
    evidence = "\n".join([evidence, *(each.evidence for each in same)])
    merged = package.finding("torch-abi-mismatch", evidence, "error" if broken else "warning")
    return [merged, *(each for each in found if each not in same)]


def _check_libraries(package: Package, libraries: Libraries, skip_gpu: bool) -> Iterator[Finding]:
    users: dict[str, list[str]] = defaultdict(list)
    for path, binary in package.host_binaries.items():
        for name in binary.needed:
            if name not in package.shipped:
                users[name].append(path)
    # Libraries that are missing in the same way make one finding.
    groups: dict[_Absence, list[str]] = defaultdict(list)
    for name, paths in list(users.items())[:_MAX_NAMED]:
        is_gpu = supplier(name) in ("cuda", "rocm") or _GPU_HALF.match(name)
        if not (is_gpu and skip_gpu) and (absence := _absence(package, libraries, name, paths)):
            groups[absence].append(name)
    wanted = {"accel": str(package.accel)} if package.accel and package.accel.kind != "cpu" else {}
    for (kind, severity, reason), names in groups.items():
        evidence = f"{some(users[names[0]], 1)} needs {some(names)}, {reason}"
        yield package.finding(kind, evidence, severity, library=names[0], **wanted)
    yield from _check_own_libraries(package)


def _absence(package: Package, libraries: Libraries, name: str, paths: list[str]) -> _Absence | None:
    """How a library that these binaries need is missing, if it is."""
    torch, source = libraries.torch, supplier(name)
    if source in ("system", "driver", "openmp") or libraries.from_torch(name):
        return None
    if source == "torch":
        if not torch:
            return None
        is_cpu = _GPU_HALF.match(name) and torch.accel.kind == "cpu"
        kind = "cpu-torch-installed" if is_cpu else "torch-abi-mismatch"
        return kind, "error", f"which torch {torch.version} does not have"
    if torch and name in libraries.loaded_by_torch:
        return None
    is_here = libraries.from_machine(name) or _on_own_path(package, paths, name, libraries)
    if torch and source in ("cuda", "rocm"):
        if _brings_its_own(package, name):
            return None
        reason = f"which torch {torch.version} ({torch.accel}) does not bring"
        if is_here:
            return "cuda-runtime-missing", "warning", f"{reason}; it loads only where that is installed apart"
        return "cuda-runtime-missing", "warning" if _chooses_a_runtime(package) else "error", reason
    if package.format == "conda":
        return None
    if is_here:
        return "library-missing", "warning", "which this machine has but the wheel does not"
    # A dependency's library cannot be seen from here.
    stem = re.sub(r"^lib|[_.-].*", "", name).lower()
    from_elsewhere = source == "python" or any(stem in other for other in package.requires)
    severity = "warning" if from_elsewhere else package.gravity(paths, may_be_optional=True)
    return "library-missing", severity, "which the wheel lacks"


def _chooses_a_runtime(package: Package) -> bool:
    """Whether it holds builds for several GPU runtimes, of which it loads the one that fits."""
    needed = {name for binary in package.host_binaries.values() for name in binary.needed}
    runtimes = {name for name in needed if name.startswith(("libcudart.so", "libamdhip64.so"))}
    return len(runtimes) > 1


def _brings_its_own(package: Package, library: str) -> bool:
    """Whether a requirement of its own supplies a GPU library. In conda, the solver keeps them in step."""
    stem = re.sub(r"^lib|(Lt)?\.so.*", "", library).lower().replace("cudart", "runtime")
    major = version_numbers(library)[:1]
    for name in package.requires:
        suffix = re.search(r"-cu(\d+)$", name)
        agrees = not suffix or stem != "runtime" or (int(suffix[1]),) == major
        if (
            name.startswith(("nvidia", "cuda", "rocm", "lib", "hip"))
            and (stem in name or "toolkit" in name)
            and agrees
        ):
            return True
    return package.format == "conda" and any(re.match("cuda|hip|rocm", name) for name in package.requires)


def _on_own_path(package: Package, paths: list[str], name: str, libraries: Libraries) -> bool:
    """Whether an RPATH leads to the library, were the package installed beside torch."""
    site = Path(libraries.torch.root).parent if libraries.torch else Path("/nonexistent")
    return "/" not in name and any(
        libraries.open(Path(posixpath.normpath(site / folder), name))
        for path in paths
        for folder in _search_folders(path, package.host_binaries[path])
    )


def _search_folders(path: str, binary: Binary) -> list[str]:
    origin = posixpath.dirname(path) or "."
    return [
        posixpath.normpath(re.sub(r"\$ORIGIN|\$\{ORIGIN\}", lambda _: origin, each)) for each in binary.rpaths
    ]


def _check_own_libraries(package: Package) -> Iterator[Finding]:
    """A library that the package ships is found only if some RPATH leads to it."""
    if package.preloads or package.format == "conda":
        return
    binaries = package.host_binaries
    folders = {folder for path, binary in binaries.items() for folder in _search_folders(path, binary)}
    for path, binary in binaries.items():
        for name in binary.needed:
            home = posixpath.dirname(package.shipped.get(name, "")) or "."
            if name in package.shipped and home not in folders and supplier(name) == "other":
                evidence = f"{path} needs {name}, which is in the wheel but on no RPATH"
                yield package.finding("library-missing", evidence, package.gravity([path]))


def _unresolved(symbols: Iterable[str], scope: list[Elf]) -> list[str]:
    # torch's libraries first, since most lookups end there.
    ordered = sorted(scope, key=lambda elf: (elf.name != "libc10.so", supplier(elf.name) != "torch"))
    return sorted(symbol for symbol in symbols if not any(elf.defines(symbol) for elf in ordered))


def _check_symbols(package: Package, libraries: Libraries, skip_gpu: bool) -> Iterator[Finding]:
    torch = libraries.torch
    if not torch:
        return
    everything = libraries.closure(["libtorch_python.so", "libtorch.so"])[1]
    lacking: dict[str, list[str]] = {}
    roots = package.roots
    all_needed = [name for binary in package.host_binaries.values() for name in binary.needed]
    shared_scope = libraries.closure([*all_needed, *_GLOBAL_SCOPE])[1]
    for path, binary in package.host_binaries.items():
        wanted = [
            name for name in binary.undefined - binary.versioned - package.defined if not is_python(name)
        ]
        if not wanted:
            continue
        needed = [
            name
            for each in package.reach(path)
            for name in package.binaries[each].needed
            if name not in package.shipped
        ]
        absent = [name for name in needed if not (libraries.from_torch(name) or libraries.from_machine(name))]
        # A library that another one loads sees all that its loader sees.
        scope = libraries.closure([*needed, *_GLOBAL_SCOPE])[1] if path in roots else shared_scope
        missing = _unresolved(wanted, scope)
        if skip_gpu or any(map(_GPU_HALF.match, absent)):
            missing = [name for name in missing if not _GPU_SYMBOL.search(name)]
        nowhere = set(_unresolved(missing, everything))
        if of_torch := sorted(name for name in nowhere if is_torch_cxx(name) or is_torch_shim(name)):
            lacking[path] = of_torch
        if unlinked := [name for name in missing if name not in nowhere and is_torch_cxx(name)]:
            evidence = f"{path} uses {some_symbols(unlinked)} without linking the torch library that has it"
            yield package.finding("undefined-symbol", evidence, "error" if path in roots else "warning")
        others = sorted(name for name in nowhere.difference(of_torch) if not _RUNTIME_SYMBOL.match(name))
        if (
            others
            and all(supplier(name) != "other" for name in absent)
            and not _GPU_SYMBOL.search(" ".join(absent))
        ):
            evidence = f"{path} needs {some_symbols(others)}, which nothing that it links defines"
            yield package.finding("undefined-symbol", evidence, package.gravity([path]))
    if lacking:
        yield from _explain_lacking(package, torch, lacking, libraries.torch_string_abi, everything)


def _explain_lacking(
    package: Package, torch: TorchInfo, lacking: dict[str, list[str]], torch_abi: int, scope: list[Elf]
) -> Iterator[Finding]:
    symbols = sorted({symbol for names in lacking.values() for symbol in names})
    twins = _with_other_string_abi(symbols, torch_abi, scope)
    others = [symbol for symbol in symbols if symbol not in twins]
    for kind, names in (("cxx11-abi-mismatch", twins), ("torch-abi-mismatch", others)):
        if names:
            paths = [path for path in lacking if not set(lacking[path]).isdisjoint(names)]
            evidence = f"{some(paths)} needs {some_symbols(names)}, which torch {torch.version} "
            evidence += "has only under the other string ABI" if names is twins else "does not export"
            abi = string_abi(names[0])
            built_for = "" if package.built_for == minor(torch.version) else package.built_for
            yield package.finding(kind, evidence, abi="" if abi is None else str(abi), built_for=built_for)


def _with_other_string_abi(symbols: list[str], torch_abi: int, scope: list[Elf]) -> list[str]:
    """Those that torch exports, but under the other value of _GLIBCXX_USE_CXX11_ABI."""
    suspects = [symbol for symbol in symbols[:_MAX_NAMED] if string_abi(symbol) == 1 - torch_abi]
    if not suspects:
        return []
    # Both spellings agree up to the first mention of a string.
    stems = tuple(re.split(r"R?K?(?:Ss|NSt7__cxx11)|B5cxx11|E", symbol)[0] for symbol in suspects)
    exported = (name for elf in scope if supplier(elf.name) == "torch" for name in elf.symbols.defined)
    spellings = {readable(name) for name in exported if name.startswith(stems)}
    return [symbol for symbol in suspects if readable(symbol) in spellings]
