"""Building one wheel."""

import os
from pathlib import Path

import msgspec

from kbuild import cache, dependencies, process, progress, proof
from kbuild.binary import platform_tag
from kbuild.catalogue import finding
from kbuild.environment import Environment
from kbuild.errors import KbuildError, MachineError
from kbuild.files import replacing, sha256
from kbuild.job import Built, Job, dependency_folder
from kbuild.launcher import launching
from kbuild.manifest import Artifact, Provenance
from kbuild.packages import requirements
from kbuild.packages.installing import Supply
from kbuild.packages.provision import has_headers, provision
from kbuild.project import declared, staging, switches
from kbuild.secrets import redact_variables, redactor
from kbuild.toolchain.model import Toolchain
from kbuild.toolchain.select import require_some_compiler, select_toolchain, system_toolkit
from kbuild.wheel import contents, finishing
from kbuild.wheel.backend import Backend, log_tail


def _prepare(job: Job) -> tuple[Environment, Toolchain]:
    settings, accel = job.settings, job.target.accelerator
    require_some_compiler(settings)
    system_toolkit(accel, settings)
    # The stable ABI's headers are the same in every variant, and the CPU one is the smallest.
    torch_target = msgspec.structs.replace(job.target, accel="cpu") if settings.stable_abi else job.target
    base = job.environment or provision(torch_target, settings, job.pins.get("pip", []))
    if "cpp_extension" in declared.script_text(job.source.project) and not has_headers(base):
        problem = finding("python-headers-missing", f"{base.include} has no Python.h.", python=base.version)
        raise MachineError(f"{base.python} cannot build extensions.", findings=[problem])
    return base, select_toolchain(accel, settings, base, job.pins.get("toolchain", []))


def build_wheel(job: Job) -> Built:
    settings, target = job.settings, job.target
    base, toolchain = _prepare(job)
    torch = base.require_torch()
    progress.note(f"torch {torch.version}, " + ", ".join(toolchain.summary().values()))
    supply = Supply(settings, [dependency_folder(job.out, target.id)], job.pins.get("pip", []))
    with staging.staged_for_build(job.source, job.tree) as (root, project), cache.scratch("build") as work:
        backend = Backend(project, base, supply, job.log)
        chosen = switches.switches(project, target.accelerator, toolchain.archs) | settings.variables
        with (
            progress.step("compiling"),
            launching(toolchain, base, settings, source=root, work=work / "launcher") as launcher,
        ):

            def variables(environment: Environment) -> dict[str, str]:
                given = switches.without_overruling(environment.variables()) | chosen
                given |= {"PWD": str(project), "TMPDIR": str(work)}
                return given | launcher.variables(given)

            try:
                raw = backend.build_wheel(work, variables)
            except process.CommandError as error:
                raise proof.explained_failure(job, log_tail(job.log)) from error
        folder = work / "unpacked"
        finishing.unpack(raw, folder)
        binaries = proof.native_files(folder)
        proof.check_native_code(job, folder, binaries, launcher.made)
        private: list[str | Path] = [
            cache.cache_root(),
            *map(cache.cache_dir, ("tools", "environments", "stages", "scratch")),
            base.prefix,
            torch.root,
            *([toolchain.gpu.home] if toolchain.gpu else []),
        ]
        private += [] if base.base_prefix in ("/usr", "/usr/local") else [base.base_prefix]
        finishing.strip_search_paths(
            binaries, [path for path in private if path not in ("/usr", "/usr/local")]
        )
        wheel = finishing.UnpackedWheel(folder)
        wheel.add_local_version(finishing.local_version(target, stable=bool(settings.stable_abi)))
        wheel.require(
            finishing.torch_requirement(torch.version, settings.stable_abi),
            torch.version,
            settings.run_requires,
        )
        has_modules = any(binary.python_modules for binary in binaries.values())
        wheel.retag(_python_tags(job, wheel.tags, has_modules), platform_tag(binaries.values()))
        path = job.out / wheel.file_name()
        with replacing(path) as partial:
            wheel.pack(partial)
    notes = [*backend.notes, *wheel.notes]
    if target.accel == "cpu" and torch.accel.kind != "cpu":
        notes.append(f"built against a {torch.accel} torch, with GPU code forced off")
    for note in notes:
        progress.note(note)
    artifact = Artifact(
        file=path.name,
        name=requirements.wheel_name(path),
        version=path.name.split("-")[1],
        sha256=sha256(path),
        size=path.stat().st_size,
        license=contents.licence_of(contents.read_metadata(path)),
        stable_abi=settings.stable_abi,
        gpu_archs=proof.gpu_archs(binaries),
    )
    provenance = Provenance(
        source=job.source.label,
        python=base.full_version,
        torch=torch.version,
        toolchain=toolchain.summary(),
        variables=redact_variables(switches.inherited(job.source.project, os.environ) | chosen),
        flags={name: list(map(redactor(chosen), flags)) for name, flags in launcher.flags.items()},
        pins={"pip": requirements.pins(backend.environment), "toolchain": toolchain.pins()},
        notes=[*notes, *launcher.notes],
    )
    return Built(
        artifact=artifact, provenance=provenance, torch=torch, needs=dependencies.run_requirements(path)
    )


def _python_tags(job: Job, tags: list[tuple[str, str]], has_modules: bool) -> list[tuple[str, str]]:
    """The backend's tags, unless they promise more Pythons than a module can serve, or fewer than planned."""
    digits = job.target.python.replace(".", "")
    if has_modules and all(abi == "none" for _, abi in tags):
        tags = [(f"cp{digits.removesuffix('t')}", f"cp{digits}")]
    if job.settings.stable_abi and job.settings.abi3 and not all(abi in ("abi3", "none") for _, abi in tags):
        raise KbuildError(
            f"The wheel is tagged {'-'.join(tags[0])}, so it cannot serve every Python. "
            "Build it with py_limited_api, or set `abi3 = false` to build once for each Python."
        )
    return tags
