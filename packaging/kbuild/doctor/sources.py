"""What a project's own files promise to run into here, read without running them."""

import re
from collections.abc import Iterator
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from kbuild.audit.libraries import Libraries
from kbuild.doctor.compilers import required_standard
from kbuild.doctor.situation import Situation
from kbuild.environment import TorchInfo
from kbuild.findings import Finding, Severity
from kbuild.project.declared import requires_python

_RECIPES = ("*/meta.yaml", "*/*/meta.yaml", "*/recipe.yaml", "*/*/recipe.yaml")


def check(situation: Situation) -> Iterator[Finding]:
    project, environment = situation.project, situation.environment
    if not project:
        return
    yield from _check_submodules(situation, project)
    yield from _check_python(situation, project)
    imports_it = re.search(r"^(import|from) pkg_resources", situation.script, re.MULTILINE)
    if imports_it and not any(Path(folder, "pkg_resources").is_dir() for folder in environment.paths):
        evidence = "The build script imports pkg_resources, which this environment does not have."
        yield situation.finding("pkg-resources-removed", evidence)
    recipes = [path for pattern in _RECIPES for path in project.glob(pattern)]
    wants_cuda = any(
        re.search(rb"__cuda|cuda\*|cuda-version|pytorch-gpu", path.read_bytes()) for path in recipes
    )
    if wants_cuda and not situation.gpus.driver and not situation.variable("CONDA_OVERRIDE_CUDA"):
        evidence = "Its conda recipe asks for CUDA, and with no GPU driver conda finds no __cuda."
        yield situation.finding("conda-unsatisfiable", evidence, "warning")
    if environment.torch:
        yield from _check_flags(situation, environment.torch)
        yield from _check_gpu_switch(situation, environment.torch)


def _check_submodules(situation: Situation, project: Path) -> Iterator[Finding]:
    listing = project / ".gitmodules"
    text = listing.read_text(encoding="utf-8-sig", errors="replace") if listing.is_file() else ""
    for name in re.findall(r'^\s*path\s*=\s*"?(.+?)"?\s*$', text, re.MULTILINE):
        folder = project / name
        if not any(child.name != ".git" for child in folder.glob("*")):
            # git makes the empty folder of a live submodule, and an archive may leave it out.
            severity: Severity = "error" if folder.is_dir() or not (project / ".git").exists() else "warning"
            yield situation.finding("submodule-missing", f"The submodule {name} is empty.", severity)


def _check_python(situation: Situation, project: Path) -> Iterator[Finding]:
    wanted, version = requires_python(project), situation.environment.full_version
    try:
        if not SpecifierSet(wanted).contains(version.rstrip("+"), prereleases=True):
            evidence = f"The project needs Python {wanted}, and this is {version}."
            yield situation.finding("no-matching-wheel", evidence, python_range=wanted)
    except InvalidSpecifier:
        return  # The script computes it.


def _check_flags(situation: Situation, torch: TorchInfo) -> Iterator[Finding]:
    flags = " ".join([situation.script, *map(situation.variable, ("CFLAGS", "CXXFLAGS", "NVCC_FLAGS"))])
    standard = required_standard(torch)
    named = [int(year) for year in re.findall(r"-std=(?:c|gnu)\+\+(1\d|2\d)", flags)]
    # A script that names a new enough standard too presumably chooses between them.
    if named and max(named) < standard:
        evidence = f"The build passes -std=c++{max(named)}, and torch {torch.version} needs C++{standard}."
        yield situation.finding("cxx-standard-too-old", evidence, standard=str(standard))
    forced = set(re.findall(r"-D_GLIBCXX_USE_CXX11_ABI=([01])\b", flags))
    if len(forced) == 1:
        with Libraries(torch, None) as libraries:
            if (abi := forced.pop()) != str(libraries.torch_string_abi):
                evidence = f"The build passes -D_GLIBCXX_USE_CXX11_ABI={abi}, unlike torch {torch.version}."
                yield situation.finding("cxx11-abi-mismatch", evidence, forced_abi=abi)


def _check_gpu_switch(situation: Situation, torch: TorchInfo) -> Iterator[Finding]:
    if not situation.has_gpu_sources:
        return
    script = situation.script
    if torch.accel.kind == "cpu":
        gpu_only = "CUDAExtension" in script and "CppExtension" not in script
        evidence = f"The project has GPU sources, and torch {torch.version} is a CPU build."
        if not situation.settings.stable_abi:
            yield situation.finding("cpu-torch-installed", evidence, "error" if gpu_only else "warning")
    elif (
        "cuda.is_available" in script and not situation.gpu_archs and situation.variable("FORCE_CUDA") != "1"
    ):
        evidence = "No GPU is visible and FORCE_CUDA is not 1, so a pip build leaves the GPU sources out."
        yield situation.finding("cpu-only-build", evidence, "warning")
