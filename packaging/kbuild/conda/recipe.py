"""Finding a project's recipe, and writing one that follows conda-forge's conventions."""

import json
import re
from collections.abc import Iterator, Sequence
from email.message import Message
from pathlib import Path

from packaging.version import Version

from kbuild.conda import contract
from kbuild.errors import UsageError
from kbuild.files import fingerprint
from kbuild.packages import requirements
from kbuild.packages.known import known_modules
from kbuild.settings import Settings
from kbuild.target import Target
from kbuild.toolchain.fetched import MATH_LIBRARIES
from kbuild.versions import load_versions
from kbuild.wheel.contents import licence_of

RECIPE_FILES = ("meta.yaml", "recipe.yaml")
_USUAL_PLACES = (
    "recipe",
    "conda.recipe",
    "conda-recipe",
    "conda",
    "conda/*",
    "packaging/*",
    "packaging/conda/*",
)
# What conda-forge's own pytorch is built with.
_GCC = 14


def find_recipe(project: Path, setting: str) -> Path | None:
    if setting:
        named = Path(setting)
        for path in (named, *(named / name for name in RECIPE_FILES)):
            if path.is_file():
                return path.resolve()
        raise UsageError(f"There is no meta.yaml or recipe.yaml at {setting}.")
    for place in _USUAL_PLACES:
        found = [path for name in RECIPE_FILES for path in sorted(project.glob(f"{place}/{name}"))]
        if len({path.parent for path in found}) > 1:
            listed = ", ".join(str(path.relative_to(project)) for path in found)
            raise UsageError(f"The project has several recipes ({listed}). Choose one with `recipe`.")
        if found:
            return found[0]
    return None


def conda_name(name: str) -> str:
    return known_modules("conda").get(name, name)


def conda_spec(requirement: str) -> str:
    name, specifier = requirements.name_of(requirement), requirements.parse(requirement).specifier
    clauses = sorted(re.sub(r"\+.*", "", str(clause)).replace("===", "==") for clause in specifier)
    return f"{conda_name(name)} {','.join(clauses)}".strip()


def _block_yaml(value: object, indent: str = "") -> Iterator[str]:
    """Block style throughout, since conda-build reads a trailing `[...]` as a selector."""
    if isinstance(value, dict):
        for key, item in value.items():
            if isinstance(item, dict | list):
                yield from [f"{indent}{key}:", *_block_yaml(item, indent + "  ")] if item else []
            else:
                yield f"{indent}{key}: {json.dumps(item)}"
    elif isinstance(value, list):
        yield from (f"{indent}- {item if str(item).startswith('{{') else json.dumps(item)}" for item in value)


def _as_yaml(value: object) -> str:
    return "\n".join(_block_yaml(value)) + "\n"


def variant_file(target: Target, settings: Settings, *, conda_cuda: bool) -> str:
    accel = target.accelerator
    gcc = str(
        min(_GCC, load_versions(settings.versions).cuda_release(accel.version).gcc) if accel.version else _GCC
    )
    variants = {
        "python": target.python,
        "pytorch": target.torch,
        "c_compiler": "gcc",
        "cxx_compiler": "gxx",
        "c_compiler_version": gcc,
        "cxx_compiler_version": gcc,
        "c_stdlib": "sysroot",
        "c_stdlib_version": "2.28",
        "cuda_compiler": "cuda-nvcc" if accel.version else "None",
        "cuda_compiler_version": accel.version or "None",
        "kbuild_cuda": "conda" if conda_cuda else "system" if accel.version else "none",
    }
    return _as_yaml({name: [value] for name, value in variants.items()})


def _inert(text: str) -> str:
    """A recipe is a Jinja template with selectors, and the project's text must not reach either."""
    return re.sub(r"[{}\[\]#%\n]", " ", text).strip()


def generate(
    target: Target,
    metadata: Message,
    project: Path,
    root: Path,
    build_needs: Sequence[str],
    run_needs: Sequence[str],
    *,
    conda_cuda: bool,
) -> str:
    accel = target.accelerator
    torch = contract.torch_specs(target)
    variant = f"cuda{accel.version.replace('.', '')}" if accel.version else "cpu"
    host_cuda = ["cuda-cudart-dev", *(f"lib{name}-dev" for name in MATH_LIBRARIES)] if accel.version else []
    compilers = ["{{ compiler('c') }}", "{{ compiler('cxx') }}", "{{ stdlib('c') }}"]
    tools = [conda_spec(text) for text in build_needs if requirements.name_of(text) in ("cmake", "ninja")]
    host = [conda_spec(text) for text in build_needs if conda_spec(text) not in tools]
    run = [conda_spec(text) for text in run_needs if requirements.name_of(text) != "torch"]
    inner = f"./{project.relative_to(root)}"
    if _inert(inner) != inner or "'" in inner:
        raise UsageError(f"conda-build cannot build in a folder named {inner}. Rename it.")
    return _as_yaml(
        {
            "package": {
                "name": conda_name(requirements.name_of(metadata["Name"])),
                "version": Version(metadata["Version"]).public,
            },
            "source": {"path": str(root)},
            "build": {
                "number": 0,
                "string": f"{variant}_py{target.python.replace('.', '')}_h{fingerprint(target.id)[:7]}_0",
                "script": f"$PYTHON -m pip install '{inner}' --no-deps --no-build-isolation --no-index -v",
                # torch has loaded these before the package asks for them.
                "missing_dso_whitelist": ["*/libtorch*.so", "*/libc10*.so", "*/libcuda.so*"],
            },
            "requirements": {
                "build": [*compilers, *["{{ compiler('cuda') }}"] * conda_cuda, *sorted({"ninja", *tools})],
                "host": ["python", "pip", *torch, *host_cuda, *dict.fromkeys(host)],
                # pytorch's run export pins the release but not the variant.
                "run": [
                    "python",
                    *([torch[0], "__cuda"] if accel.version else [f"pytorch {target.torch}.*"]),
                    *run,
                ],
            },
            "about": {
                "license": _inert(licence_of(metadata)),
                "summary": _inert(str(metadata["Summary"] or "")),
            },
        }
    )
