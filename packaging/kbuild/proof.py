"""Checks, for any format, that a build compiled its native code, and for the right accelerator."""

import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from kbuild.binary import Binary, is_elf, read_binary
from kbuild.binary.libraries import supplier
from kbuild.catalogue import finding
from kbuild.errors import KbuildError, NotApplicableError
from kbuild.explain import explain_log
from kbuild.findings import Finding, errors_in
from kbuild.job import Job
from kbuild.project import declared
from kbuild.target import minor, numbers

# What each Python release took from old build scripts, and the last release without the problem.
_OUTGROWN = {
    r"KeyError: '__version__'|NameError: name '__version__'": "3.12",  # exec() into locals(), PEP 667.
    r"No module named '(imp|distutils)'|no attribute '(SafeConfigParser|ImpImporter)'": "3.11",
}


def native_files(folder: Path) -> dict[Path, Binary]:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and not path.is_symlink())
    return {path: read_binary(path) for path in files if is_elf(path)}


def gpu_archs(binaries: Mapping[Path, Binary]) -> list[str]:
    return sorted({arch for binary in binaries.values() for arch in binary.gpu_archs})


def check_native_code(
    job: Job, folder: Path, binaries: Mapping[Path, Binary], made: Callable[[Path], bool]
) -> None:
    def fail(message: str, problem: Finding) -> KbuildError:
        return KbuildError(message, findings=[problem], log=job.log)

    kind = job.target.accelerator.kind
    has_gpu_sources = declared.has_gpu_sources(job.tree.files)
    if not binaries:
        if kind == "cpu" and has_gpu_sources:
            raise NotApplicableError("the project builds native code only for GPUs")
        raise fail(
            "The project compiled no native code.", finding("extension-not-built", "It holds only Python.")
        )
    names = {path: str(path.relative_to(folder)) for path in binaries}
    allowed = job.settings.prebuilt
    foreign = [
        name
        for path, name in names.items()
        if not made(path) and not any(fnmatchcase(name, pattern) for pattern in allowed)
    ]
    if foreign:
        fix = (
            "If the script downloads a binary, set its force-build switch with --var NAME=VALUE. "
            "If the file is meant to ship as it is, list it in the `prebuilt` setting."
        )
        evidence = f"No compiler call made {', '.join(foreign[:5])}."
        raise fail(
            "The result holds a binary that this build did not compile.",
            Finding("prebuilt-binary", "error", evidence, fix),
        )
    found = {"cuda" for binary in binaries.values() if binary.cuda_archs or binary.ptx_archs}
    found |= {"rocm" for binary in binaries.values() if binary.hip_archs}
    # An extension may only call a GPU library, and so hold no kernel of its own.
    linked = {supplier(library) for binary in binaries.values() for library in binary.needed} & {
        "cuda",
        "rocm",
    }
    if kind != "cpu" and kind not in (found if has_gpu_sources else found | linked):
        evidence = f"None of {', '.join(list(names.values())[:5])} holds {kind} code."
        fix = (
            "Set the script's own GPU switch with --var NAME=VALUE."
            if has_gpu_sources
            else "The project has no GPU sources: build it with --accel cpu, which runs on any torch variant."
        )
        raise fail(
            f"The {job.target.accel} target gave a CPU build.",
            Finding("cpu-only-build", "error", evidence, fix),
        )
    if unwanted := (found | linked if kind == "cpu" else found) - {kind}:
        evidence = f"The binaries hold or link {', '.join(sorted(unwanted))} code."
        fix = "Set the script's own switch for this accelerator with --var NAME=VALUE."
        raise fail(
            f"The {job.target.accel} target gave another kind of build.",
            Finding("wrong-accelerator", "error", evidence, fix),
        )


def explained_failure(job: Job, tail: str) -> KbuildError:
    """The error for a build script that failed, naming the first real cause in its log."""
    target = job.target
    facts = {"project": job.source.label, "torch": minor(target.torch), "python": target.python}
    if target.accelerator.kind == "cuda":
        facts["cuda"] = target.accelerator.version
    findings = errors_in(explain_log(job.log, facts=facts))
    if target.accel == "cpu" and findings and findings[0].kind == "cuda-home-unset":
        return NotApplicableError("the project cannot be built without a GPU toolkit")
    for pattern, last in _OUTGROWN.items():
        if (match := re.search(pattern, tail)) and numbers(target.python) > numbers(last):
            evidence = f"The build script cannot run on Python {target.python}: {match[0]}"
            findings = [Finding("python-too-new", "error", evidence, f"Build with --python {last}.")]
    return KbuildError("The build failed.", findings=findings[:1], log=job.log)
