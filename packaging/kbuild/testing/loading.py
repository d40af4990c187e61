"""The import check: every native file and the project's packages load, with no compiler in reach."""

import json
import re
from pathlib import Path

from kbuild import cache, process, scripts
from kbuild.binary import is_elf, read_binary
from kbuild.environment import has_gpu_driver
from kbuild.errors import KbuildError
from kbuild.explain import explain_log
from kbuild.findings import Finding, errors_in
from kbuild.manifest import Record, Stage
from kbuild.testing.installation import Installation
from kbuild.wheel.backend import missing_module

_SECONDS = 900
_DRIVER_LIBRARIES = {"libcuda.so.1", "libnvidia-ml.so.1"}


def _loadable(installation: Installation, name: str) -> tuple[list[list[str]], bool]:
    """What to load, as (kind, name, path), and whether any of it links the GPU driver."""
    items, needs_driver, packages = [], False, {name.replace("-", "_")}
    for file in installation.files:
        path = installation.site / file
        if re.search(r"\.so(\.\d+)*$", file) and is_elf(path):
            binary = read_binary(path)
            needs_driver |= not _DRIVER_LIBRARIES.isdisjoint(binary.needed)
            dotted = ".".join([*Path(file).parent.parts, path.name.partition(".")[0]])
            is_module = dotted.rpartition(".")[2] in binary.python_modules
            items.append(["module", dotted, str(path)] if is_module else ["library", file, str(path)])
            packages.add(dotted.partition(".")[0])
    # Not every top-level name: wheels pick up stray folders of scripts that were never meant to import.
    with_python = {
        file.partition("/")[0].removesuffix(".py") for file in installation.files if file.endswith(".py")
    }
    return items + [["package", package, ""] for package in sorted(packages & with_python)], needs_driver


def check_loads(record: Record, installation: Installation, log: Path) -> Stage:
    assert record.artifact is not None
    items, needs_driver = _loadable(installation, record.artifact.name)
    if needs_driver and not has_gpu_driver():
        return Stage(status="skipped", detail="it links the GPU driver, which this machine lacks")
    with cache.scratch("load") as folder:
        (folder / "items.json").write_text(json.dumps(items))
        no_compilers = dict.fromkeys(("CC", "CXX"), "/bin/false") | dict.fromkeys(
            ("CUDA_HOME", "ROCM_HOME"), str(folder)
        )
        command: process.Command = [
            installation.environment.python,
            scripts.FOLDER / "load_native.py",
            folder / "items.json",
        ]
        variables = installation.variables | no_compilers
        status = process.run(command, log=log, env=variables, cwd=folder, timeout=_SECONDS, check=False)
    if not status:
        return Stage(status="passed", counts={"loaded": len(items)})
    findings = errors_in(explain_log(log, facts={"project": record.artifact.name, "torch": record.torch}))
    missing = missing_module(log)
    if missing and missing not in installation.top_level_names:
        fix = "Add its package to `run-requires`, and to `extensions` if it must be built for this torch."
        findings = [Finding("undeclared-dependency", "error", f"No module named {missing!r}", fix)]
    raise KbuildError("The installed artifact does not load.", findings=findings[:1], log=log)
