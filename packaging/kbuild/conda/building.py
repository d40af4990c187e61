"""Building one conda package."""

import json
import os
import shutil
from email.message import Message
from email.parser import BytesParser
from pathlib import Path

import msgspec
from packaging.version import Version

from kbuild import cache, dependencies, process, progress, proof, tools
from kbuild.conda import builders, channel, contract, inside, recipe
from kbuild.conda.installing import torch_environment
from kbuild.environment import Environment
from kbuild.errors import KbuildError, MachineError, UsageError
from kbuild.files import replacing, sha256
from kbuild.job import Built, Job, dependency_folder
from kbuild.manifest import Artifact, Provenance
from kbuild.packages import requirements
from kbuild.packages.installing import Supply
from kbuild.project import staging, switches
from kbuild.secrets import redact_variables, redactor
from kbuild.toolchain import archs as architectures
from kbuild.toolchain.select import system_toolkit
from kbuild.versions import load_versions
from kbuild.wheel import contents
from kbuild.wheel.backend import Backend, log_tail


class _Build:
    def __init__(self, job: Job, work: Path) -> None:
        self.job, self.work = job, work
        settings, accel = job.settings, job.target.accelerator
        if accel.kind == "rocm" or settings.toolchain == "pip":
            raise UsageError("conda packages are for cpu or CUDA, with the system's toolkit or conda's.")
        self.toolkit = system_toolkit(accel, settings)
        self.conda_cuda = accel.kind == "cuda" and not self.toolkit
        self.archs = architectures.requested(settings, "cuda") if accel.version else []
        if accel.version and not self.archs:
            self.archs = load_versions(settings.versions).cuda_release(accel.version).archs.split()
        self.channels = contract.channels(job.target, settings.channels, conda_cuda=self.conda_cuda)
        self.notes: list[str] = []
        self.variants = work / "variants.yaml"
        self.variants.write_text(recipe.variant_file(job.target, settings, conda_cuda=self.conda_cuda))

    def read_metadata(self, project: Path, base: Environment) -> tuple[Message, list[str]]:
        """The project's own metadata and build requirements, as it states them under the target's torch."""
        backend = Backend(project, base, Supply(self.job.settings), self.job.log)
        # A GPU-only script wants to see a toolkit even to say its name.
        chosen = (
            switches.switches(project, self.job.target.accelerator, self.archs) | self.job.settings.variables
        )
        if self.archs:
            from kbuild.toolchain.fetched import conda_cuda

            toolkit = self.toolkit or conda_cuda(
                self.job.target.accelerator, self.job.settings, [], math=False
            )
            chosen["CUDA_HOME"] = toolkit.home
        else:
            chosen["CUDA_HOME"] = ""
        folder = backend.prepare_metadata(
            self.work, lambda env: switches.without_overruling(env.variables()) | chosen
        )
        self.notes += backend.notes
        return BytesParser().parsebytes((folder / "METADATA").read_bytes(), headersonly=True), backend.wanted

    def own_recipe(self, root: Path, variables: dict[str, str]) -> Path | None:
        job = self.job
        found = recipe.find_recipe(job.source.project, job.settings.recipe)
        if not found:
            return None
        # Its relative source path must lead into the copy.
        staged = root / found.relative_to(job.tree.root) if found.is_relative_to(job.tree.root) else found
        if staged.name == "meta.yaml":
            try:
                builders.render(staged, self.variants, variables, job.settings)
            except process.CommandError as error:
                if job.settings.recipe or contract.requested_target():
                    raise KbuildError(f"{found} does not render: {error}") from error
                reason = error.output.strip().splitlines()[-1]
                self.notes.append(f"generated a recipe, as the project's own does not render ({reason})")
                return None
        return staged

    def run(self, root: Path, project: Path, base: Environment) -> tuple[list[Path], Message, dict[str, str]]:
        job, settings = self.job, self.job.settings
        metadata, build_needs = self.read_metadata(project, base)
        staging.synchronise(job.tree, root, keep=[".git"])  # Reading metadata leaves files behind.
        version = Version(metadata["Version"]).public
        chosen = switches.switches(project, job.target.accelerator, self.archs) | settings.variables
        variables = contract.recipe_variables(
            job.target, project, version, self.archs, conda_cuda=self.conda_cuda
        )
        variables |= {"CUDA_HOME": self.toolkit.home} if self.toolkit else {}
        variables |= chosen | {"CONDA_OVERRIDE_CUDA": job.target.accelerator.version}
        own = self.own_recipe(root, variables)
        if not own:
            declared = [*requirements.declared_in(metadata), *settings.run_requires]
            needs = requirements.applying(declared, base)
            text = recipe.generate(
                job.target, metadata, project, root, build_needs, needs, conda_cuda=self.conda_cuda
            )
            (self.work / "recipe").mkdir()
            (self.work / "recipe" / "meta.yaml").write_text(text, encoding="utf-8")
        orders = inside.Orders(settings=settings, variables=chosen, archs=self.archs, toolkit=self.toolkit)
        ours = {
            name: value for name, value in os.environ.items() if name.startswith(("KBUILD_", "SSL_CERT_"))
        }
        hook = inside.write_hook(self.work, orders, ours | {"KBUILD_CACHE_DIR": str(cache.cache_root())})
        channels = [*channel.existing_channels(dependency_folder(job.out, job.target.id)), *self.channels]
        with progress.step("running the conda builder"):
            packages = builders.run_builder(
                own or self.work / "recipe" / "meta.yaml",
                self.variants,
                hook,
                channels,
                variables,
                settings,
                job.log,
                test=bool(own) and contract.runs_recipe_tests(),
            )
        return packages, metadata, chosen


def _unpack(package: Path, folder: Path) -> Path:
    from rattler.package_streaming import extract

    extract(package, folder / package.name)
    return folder / package.name


def build_package(job: Job) -> Built:
    with cache.scratch("conda") as work:
        build = _Build(job, work)
        base = torch_environment(
            job.target,
            msgspec.structs.replace(job.settings, channels=build.channels),
            job.pins.get("conda", []),
        )
        with staging.staged_for_build(job.source, job.tree) as (root, project):
            try:
                packages, metadata, chosen = build.run(root, project, base)
            except process.CommandError as error:
                raise proof.explained_failure(job, log_tail(job.log)) from error
        reports = inside.read_reports(work)
        if not packages or not reports:
            raise MachineError("The conda builder ran no build script, or made no package.", log=job.log)
        # Of a recipe's several outputs, the one with the most native files stands for the target.
        unpacked = {package: _unpack(package, work / "unpacked") for package in packages}
        binaries = {package: proof.native_files(folder) for package, folder in unpacked.items()}
        main = max(packages, key=lambda package: len(binaries[package]))
        everything = {path: binary for each in binaries.values() for path, binary in each.items()}
        proof.check_native_code(
            job, work / "unpacked", everything, lambda path: any(each.record.made(path) for each in reports)
        )
        local = job.out / channel.LOCAL_CHANNEL
        for package in packages:
            with replacing(local / package.parent.name / package.name) as partial:
                shutil.copyfile(package, partial)
        channel.index(local)
        index = json.loads((unpacked[main] / "info" / "index.json").read_bytes())
        site = next(unpacked[main].glob("lib/python*/site-packages"), unpacked[main])
        files = {str(path.relative_to(site)) for path in site.rglob("*.py")}
        imported = contents.imports_reached(files, lambda name: (site / name).read_bytes())
    path, report = local / main.parent.name / main.name, reports[0]
    declared = [*requirements.declared_in(metadata), *job.settings.run_requires]
    for note in build.notes:
        progress.note(note)
    artifact = Artifact(
        file=str(path.relative_to(job.out)),
        name=index["name"],
        version=index["version"],
        sha256=sha256(path),
        size=path.stat().st_size,
        license=index.get("license") or "",
        gpu_archs=proof.gpu_archs(everything),
    )
    provenance = Provenance(
        source=job.source.label,
        python=base.full_version,
        torch=base.require_torch().version,
        toolchain=report.toolchain.summary(),
        variables=redact_variables(chosen),
        flags={name: list(map(redactor(chosen), flags)) for name, flags in report.record.flags.items()},
        pins={"conda": tools.installed_pins(Path(base.prefix))},
        notes=[*build.notes, *report.record.notes],
    )
    needs = declared + dependencies.undeclared(imported, declared)
    return Built(artifact=artifact, provenance=provenance, torch=base.torch, needs=needs)
