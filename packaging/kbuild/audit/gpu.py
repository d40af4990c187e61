"""Which GPUs and drivers can run a package, and is a GPU build really one?"""

import re
from collections.abc import Iterable, Iterator, Sequence

from kbuild.advice import sm_to_arch
from kbuild.audit.package import Package, some
from kbuild.binary import Binary
from kbuild.binary.gpu_code import sort_archs
from kbuild.binary.libraries import supplier, version_numbers
from kbuild.catalogue import note
from kbuild.findings import Finding
from kbuild.target import numbers
from kbuild.versions import load_versions

_GPUS = {
    "6.0": "P100",
    "6.1": "GTX 10",
    "7.0": "V100",
    "7.5": "T4, RTX 20",
    "8.0": "A100",
    "8.6": "A10, RTX 30",
    "8.9": "L4, L40, RTX 40",
    "9.0": "H100, H200",
    "10.0": "B200",
    "10.3": "B300",
    "12.0": "RTX 50",
}
# PTX 8.x came with CUDA 12.x, and 9.x with 13.x, apart from these.
_CUDA_OF_PTX = {(8, 6): (12, 7), (8, 7): (12, 8), (8, 8): (12, 9)}


def _fits(target: str, gpu: tuple[int, ...]) -> bool:
    """Machine code runs on later GPUs of its major version, and PTX on all later ones."""
    found = re.fullmatch(r"(sm|compute)_(\d+)([af]?)", target)
    if not found:
        return False
    built = divmod(int(found[2]), 10)
    if found[3] == "a":
        return built == gpu
    return built <= gpu and (built[0] == gpu[0] or (found[1] == "compute" and not found[3]))


def runs_on(targets: Iterable[str], gpu: str) -> bool:
    """`gpu` is in torch's spelling: 9.0, or gfx942."""
    if gpu.startswith("gfx"):
        generic = (
            target.removesuffix("-generic").replace("-", "") for target in targets if "generic" in target
        )
        return gpu in targets or gpu.startswith(tuple(generic))
    return any(_fits(target, numbers(gpu)[:2]) for target in targets)


def cuda_for_ptx(binaries: Iterable[Binary]) -> tuple[int, ...]:
    """The CUDA version that a driver must support to compile their PTX."""
    isa = max((binary.ptx_isa for binary in binaries if binary.ptx_isa), default=None)
    return _CUDA_OF_PTX.get(isa, (isa[0] + 4, isa[1])) if isa else ()


def check(package: Package, gpus: Sequence[str]) -> Iterator[Finding]:
    yield from _check_label(package)
    yield from check_gpus(package, gpus)
    yield from _describe(package)


def _linked_runtimes(package: Package) -> set[str]:
    needed = {name for binary in package.host_binaries.values() for name in binary.needed}
    return {
        name
        for name in needed
        if re.match(r"lib(c10|torch)_(cuda|hip)|libcudart|libcuda\.", name)
        or supplier(name) in ("cuda", "rocm")
    }


def _cuda_major(package: Package) -> int:
    majors = [version_numbers(name)[:1] for name in _linked_runtimes(package) if name.startswith("libcudart")]
    return max(filter(None, majors), default=(0,))[0]


def _check_label(package: Package) -> Iterator[Finding]:
    binaries = package.host_binaries
    claimed, runtimes = package.accel, _linked_runtimes(package)
    holds = {
        "cuda": any(b.cuda_archs or b.ptx_archs for b in binaries.values()),
        "rocm": any(b.hip_archs for b in binaries.values()),
    }
    loose_code = any(not binary.is_host_code for binary in package.binaries.values()) or any(
        name.endswith((".ptx", ".fatbin")) for name in package.files
    )
    refusing = [path for path, binary in binaries.items() if binary.refuses_gpus]
    if claimed and claimed.kind == "cpu":
        if runtimes:
            yield package.finding("wrong-tag", f"It is labelled cpu, but links {some(sorted(runtimes))}")
    elif claimed and binaries and not holds[claimed.kind] and not loose_code:
        # One that only calls cuBLAS, or compiles its kernels at run time, rightly has none.
        calls_gpu = any(
            re.match(r"_*(cu|nvrtc|hip|roc)[a-z]*[A-Z]", name)
            for b in binaries.values()
            for name in b.undefined
        )
        evidence = f"It is labelled {claimed}, but {some(binaries)} holds no {claimed.kind.upper()} code"
        yield package.finding(
            "cpu-only-build",
            evidence,
            "warning" if calls_gpu and not refusing else "error",
            accel=str(claimed),
        )
    elif refusing and not any(holds.values()):
        evidence = f"{some(refusing)} was built without its GPU code, and the version does not say +cpu"
        yield package.finding("cpu-only-build", evidence, "warning")
    if claimed and claimed.kind == "cuda" and _cuda_major(package) not in (0, claimed.major):
        yield package.finding(
            "wrong-tag", f"It is labelled {claimed}, but links libcudart.so.{_cuda_major(package)}"
        )


def check_gpus(package: Package, gpus: Sequence[str], driver_cuda: tuple[int, ...] = ()) -> Iterator[Finding]:
    binaries = package.host_binaries.values()
    targets = sort_archs(target for binary in binaries for target in binary.gpu_archs)
    for gpu in gpus if targets else ():
        is_amd = gpu.startswith("gfx")
        facts = {"gfx" if is_amd else "gpu_arch": gpu}
        if not runs_on(targets, gpu):
            evidence = f"It holds {', '.join(targets)}, none of which runs on {gpu}"
            yield package.finding("rocm-no-binary" if is_amd else "no-kernel-image", evidence, **facts)
        elif not runs_on([target for target in targets if not target.startswith("compute")], gpu):
            needed = cuda_for_ptx(binaries)
            if driver_cuda < needed:
                evidence = (
                    f"Only its PTX fits {gpu}, and that needs a driver for CUDA {needed[0]}.{needed[1]}"
                )
                yield package.finding(
                    "ptx-unsupported-toolchain", evidence, "error" if driver_cuda else "warning", **facts
                )


def _describe(package: Package) -> Iterator[Finding]:
    binaries = package.host_binaries.values()
    cubins = sort_archs(arch for binary in binaries for arch in binary.cuda_archs)
    ptx = sort_archs(arch for binary in binaries for arch in binary.ptx_archs)
    if hip := sort_archs(arch for binary in binaries for arch in binary.hip_archs):
        yield note(
            "gpu-code", f"It holds AMD code objects for {', '.join(hip)}, and runs on those GPUs alone."
        )
    if not cubins and not ptx:
        return
    lines = [f"Machine code: {', '.join(cubins) or 'none'}. PTX: {', '.join(ptx) or 'none'}."]
    known = sorted({*_GPUS, *(sm_to_arch(arch[3:].rstrip("af")) for arch in cubins)}, key=numbers)

    def listed(gpus: Iterable[str]) -> str:
        return ", ".join(f"{gpu} ({_GPUS[gpu]})" if gpu in _GPUS else gpu for gpu in gpus)

    native = [gpu for gpu in known if runs_on(cubins, gpu)]
    compiled = [gpu for gpu in known if gpu not in native and runs_on(ptx, gpu)]
    ptx_cuda = cuda_for_ptx(binaries)
    major = _cuda_major(package) or (package.accel.major if package.accel else 0) or (ptx_cuda or (0,))[0]
    if native:
        driver = (
            f", with driver {load_versions().cuda_release(f'{major}.99').driver} or newer" if major else ""
        )
        lines.append(f"Runs on {listed(native)}{driver}.")
    if any(arch[-1].isdigit() for arch in ptx):
        gpus = f"{listed(compiled)} and later GPUs" if compiled else "later GPUs"
        lines.append(
            f"Runs through PTX on {gpus}, with a driver for CUDA {ptx_cuda[0]}.{ptx_cuda[1]} or newer."
        )
    if unserved := [gpu for gpu in known if gpu not in native + compiled]:
        lines.append(f"Does not run on {listed(unserved)}.")
    yield note("gpu-code", "\n".join(lines))
    if not cubins:
        evidence = (
            f"It holds PTX alone, which a driver older than CUDA {ptx_cuda[0]}.{ptx_cuda[1]} cannot compile"
        )
        yield package.finding("ptx-unsupported-toolchain", evidence, "warning")
