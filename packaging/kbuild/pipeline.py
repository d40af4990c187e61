"""The stages, in order, for each target. A failure is recorded, and the other targets carry on."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec

from kbuild import cache, dependencies, manifest, progress
from kbuild.doctor import check_before_build
from kbuild.environment import Environment
from kbuild.errors import KbuildError, MachineError, NotApplicableError, UsageError
from kbuild.files import fingerprint
from kbuild.findings import errors_in
from kbuild.job import Built, Job, dependency_folder, fresh_log
from kbuild.manifest import Record, Stage
from kbuild.plan import Cell, Plan
from kbuild.preconditions import require_supported_machine, require_writable
from kbuild.project import staging
from kbuild.project.source import Source, open_project
from kbuild.reuse import inputs_of, reusable
from kbuild.secrets import redact
from kbuild.settings import Settings, load_settings
from kbuild.target import Target

# What a dependency's build takes over from the project that needs it.
_PASSED_ON = (
    "toolchain",
    "gpu_arch",
    "portable",
    "debug",
    "jobs",
    "offline",
    "torch_index",
    "channels",
    "versions",
)


class Pipeline:
    """One run over one output folder. `records` and `errors` are what it has done so far."""

    def __init__(
        self, source: Source | None, settings: Settings, out: Path, environment: Environment | None
    ) -> None:
        require_supported_machine()
        require_writable(out)
        if any(map(str.isspace, str(root := cache.cache_root()))):
            # Build scripts split CC at spaces, and it lies in the cache.
            raise UsageError(f"The cache's path, {root}, has a space. Set KBUILD_CACHE_DIR to one without.")
        self.source, self.settings, self.environment = source, settings, environment
        self.out = out.resolve()
        self.records: list[Record] = []
        self.errors: list[tuple[str, KbuildError]] = []
        self.reused: set[str] = set()
        self._needed_by: tuple[str, ...] = ()

    @contextmanager
    def stage(self, record: Record, name: str, title: str, log: Path | None = None) -> Iterator[None]:
        """Time a stage, turn its failure into a status, and save the record. The block sets the stage."""
        start = time.monotonic()
        try:
            with progress.step(f"{record.id}: {title}"):
                yield
        except NotApplicableError as error:
            setattr(record, name, Stage(status="skipped", detail=str(error)))
        except KbuildError as error:
            setattr(record, name, Stage(status="failed", detail=redact(str(error)), findings=error.findings))
            self.errors.append((record.id, error))
        result: Stage = getattr(record, name)
        result.seconds = round(time.monotonic() - start, 2)
        result.log = str(log.relative_to(self.out)) if log else result.log
        manifest.save(self.out, record)

    def raise_first_error(self) -> None:
        for _, error in self.errors:
            raise error
        for record in self.records:
            if record.built.status == "skipped":
                raise UsageError(f"{record.id} cannot be built: {record.built.detail}.")

    def build(self, plan: Plan, *, rebuild: bool = False) -> list[Record]:
        """Build and audit. A target whose inputs have not changed since its last build is reused."""
        assert self.source is not None
        for warning in check_before_build(self.environment, self.settings, self.out):
            progress.note(f"{warning.evidence} {warning.fix}")
        tree = staging.list_tree(self.source, self.settings, [self.out])
        with manifest.editing(self.out) as stored:
            for cell in plan.cells:
                if not stored.find(cell.target.id):
                    stored.put(Record.of(cell.target))
        for target, cells in plan.builds().items():
            self.records += self._build_cells(target, cells, tree, rebuild)
        return self.records

    def _pins(self, target: Target) -> dict[str, list[str]]:
        if not self.settings.pins:
            return {}
        folder = Path(self.settings.pins)
        earlier = manifest.read_manifest(folder.parent if folder.is_file() else folder).find(target.id)
        if not earlier or not earlier.provenance:
            raise UsageError(f"{folder} records no build of {target.id} to take pins from.")
        return earlier.provenance.pins

    def _build_cells(
        self, target: Target, cells: list[Cell], tree: staging.Tree, rebuild: bool
    ) -> list[Record]:
        assert self.source is not None
        settings = self.settings.for_target(target)
        job = Job(
            source=self.source,
            tree=tree,
            target=target,
            settings=settings,
            environment=self.environment if target.format == "wheel" else None,
            pins=self._pins(target),
            out=self.out,
            log=self.out / "logs" / f"{target.id}.build.log",
        )
        inputs = inputs_of(job)
        # An extension given by path can change without anything here changing.
        may_reuse = not rebuild and not any(
            os.path.exists(self.source.project / spec) for spec in settings.extensions
        )
        if may_reuse and (first := reusable(self.out, inputs, cells[0].target.id)):
            progress.note(f"{target.id}: unchanged since it was built")
            self.reused.update(cell.target.id for cell in cells)
        else:
            first = Record.of(cells[0].target)
            first.built_by = target.id
            self._build_and_audit(job, first, inputs)
        records = []
        with manifest.editing(self.out) as stored:
            for cell in cells:
                record = stored.find(cell.target.id)
                if not record or cell.target.id not in self.reused or record.provenance != first.provenance:
                    record = first.shared_with(cell.target)
                if not cell.testable and record.artifact:
                    reason = f"no torch for {target.accel} is available to run it"
                    record.imported, record.tested = (
                        Stage(status="skipped", detail=reason) for _ in range(2)
                    )
                stored.put(record)
                records.append(record)
            self._forget_replaced(stored, first)
        return records

    def _forget_replaced(self, stored: manifest.Manifest, new: Record) -> None:
        """Other targets' results spoke of the bytes that this build has overwritten."""
        for record in stored.targets:
            if (
                record.artifact
                and new.artifact
                and record.artifact.file == new.artifact.file
                and record.artifact != new.artifact
            ):
                stored.put(new.shared_with(record.target))

    def _build_and_audit(self, job: Job, record: Record, inputs: str) -> None:
        from kbuild.audit import audit_artifact

        built: Built | None = None
        with self.stage(record, "built", "building", fresh_log(self.out, job.target.id, "build")):
            self._build_extensions(job, job.settings.extensions)
            made = _builder(job.target)(job)
            self._build_extensions(
                job, dependencies.lacking_from(job, dependencies.extensions_among(made.needs))
            )
            built, record.artifact, record.built = made, made.artifact, Stage(status="passed")
            record.provenance = msgspec.structs.replace(
                made.provenance,
                commit=job.source.commit(),
                dirty=job.source.is_dirty(),
                source_hash=job.source.archive_hash,
                inputs=inputs,
            )
        if built:
            with self.stage(record, "audited", "auditing"):
                findings = audit_artifact(
                    self.out / built.artifact.file, built.torch, stable_abi=built.artifact.stable_abi
                )
                if errors_in(findings):
                    raise KbuildError(f"{built.artifact.file} failed its audit.", findings=findings)
                record.audited = Stage(status="passed", findings=findings)

    def _build_extensions(self, job: Job, specs: Sequence[str]) -> None:
        """Build other extensions for the same target. Each builds its own first, which gives the order."""
        shared = dependency_folder(self.out, job.target.id)
        for spec in specs:
            beside = job.source.project / spec
            source = open_project(
                str(beside) if os.path.exists(beside) else spec, offline=job.settings.offline
            )
            chain = (*self._needed_by, job.source.label)
            if source.label in chain:
                raise UsageError(f"These extensions need each other: {' -> '.join([*chain, source.label])}.")
            inherited = {name: getattr(job.settings, name) for name in _PASSED_ON}
            settings = msgspec.structs.replace(load_settings(source.project), **inherited)
            inner = Pipeline(source, settings, shared / "builds" / fingerprint(spec), job.environment)
            inner._needed_by = chain
            progress.note(f"{job.source.label} needs {source.label}")
            record = inner.build(Plan([Cell(job.target, job.target)], []))[0]
            inner.raise_first_error()
            assert record.artifact is not None
            dependencies.collect(inner.out / record.artifact.file, shared)
            for package in dependencies.packages_in(dependency_folder(inner.out, job.target.id)):
                dependencies.collect(package, shared)

    def test(self, records: Sequence[Record], *, import_only: bool = False) -> None:
        for record in records:
            ready = record.artifact and not (record.imported.status == record.tested.status == "skipped")
            # Tests kept elsewhere may have changed even though the source has not.
            done = record.id in self.reused and record.tested.status == "passed" and not self.settings.tests
            if ready and not done:
                self._test(record, import_only)

    def _test(self, record: Record, import_only: bool) -> None:
        from kbuild.testing.installation import installed
        from kbuild.testing.loading import check_loads
        from kbuild.testing.suite import find_suite, run_suite

        settings = self.settings.for_target(record.target)
        suite = None if import_only else find_suite(self.source, settings, self.out)
        with ExitStack() as stack:
            log = fresh_log(self.out, record.id, "import")
            record.tested = record.tested if import_only else Stage(status="not-run")
            with self.stage(record, "imported", "installing and loading", log):
                tools = suite.requirements(settings) if suite else []
                installing = installed(
                    record, self.out, settings, self.environment, tools, for_tests=bool(suite)
                )
                installation = stack.enter_context(installing)
                record.imported = check_loads(record, installation, log)
            if record.imported.status != "passed" or import_only:
                return
            log = fresh_log(self.out, record.id, "test")
            with self.stage(record, "tested", "testing", log):
                needs_gpu = settings.require_gpu and record.accel != "cpu"
                if needs_gpu and not installation.environment.gpus():
                    raise MachineError("This target was to be tested on a GPU, and torch finds none.")
                record.tested = (
                    run_suite(suite, installation, settings, log) if suite else Stage(status="no-tests")
                )
                if needs_gpu and record.tested.status != "failed" and record.tested.device in ("", "cpu"):
                    record.tested.status, record.tested.detail = "failed", "no test used the GPU"
                if record.tested.status == "failed":
                    self.errors.append(
                        (record.id, KbuildError(f"Tests failed: {record.tested.detail}", log=log))
                    )


def _builder(target: Target) -> Callable[[Job], Built]:
    if target.format == "conda":
        from kbuild.conda.building import build_package

        return build_package
    from kbuild.wheel.building import build_wheel

    return build_wheel
