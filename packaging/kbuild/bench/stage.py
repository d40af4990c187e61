"""The pipeline's bench stage: installs artifacts away from the source, times them, and writes the reports."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kbuild import cache, manifest, process, progress
from kbuild.bench import figures, store
from kbuild.bench.channel import Interpreter
from kbuild.bench.interleaving import interleave
from kbuild.bench.results import CaseResult, Run
from kbuild.bench.session import Options, Session, Subject, benchmark_files
from kbuild.environment import has_gpu_driver
from kbuild.errors import KbuildError, UsageError
from kbuild.job import fresh_log
from kbuild.manifest import Record, Stage
from kbuild.pipeline import Pipeline
from kbuild.project import git
from kbuild.project.source import Source
from kbuild.settings import Settings
from kbuild.testing.installation import installed

BASELINE_FOLDER = "against"


def project_benchmarks(source: Source | None, settings: Settings) -> list[Path]:
    return benchmark_files(source.project / settings.benchmarks) if source else []


def commit_date(source: Source | None, commit: str) -> str:
    if source and source.in_git and commit:
        with contextlib.suppress(process.CommandError):  # Built elsewhere, from a commit that is not here.
            return git.git(
                source.root, "show", "--no-patch", "--format=%cI", "--end-of-options", commit
            ).strip()
    return ""


def source_at(source: Source, ref: str) -> Source:
    """The project as it was at another commit, checked out in the cache."""
    if not source.in_git:
        raise UsageError(f"{source.label} is not in a git repository. Give --against a folder of artifacts.")
    try:
        commit = git.git(
            source.root, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}"
        ).strip()
    except process.CommandError as error:
        raise UsageError(
            f"{ref!r} is neither a folder of artifacts nor a commit here. In a shallow clone, fetch it first."
        ) from error
    tree = git.checkout(source.root.as_uri(), commit, offline=False)
    return Source(source.label, tree, tree / source.project.relative_to(source.root), in_git=True)


@dataclass
class Bench:
    """Benchmarks a pipeline's artifacts, each in turns with the same target of `baseline` if there is one."""

    pipeline: Pipeline
    out: Path
    options: Options = field(default_factory=Options)
    baseline: Pipeline | None = None
    runs: list[Run] = field(default_factory=list)
    baseline_runs: list[Run] = field(default_factory=list)

    def time(self, records: Sequence[Record]) -> None:
        stored = manifest.read_manifest(self.pipeline.out)
        for record in records:
            # A record chosen for an environment starts afresh, and saving it must not erase its tests.
            if (known := stored.find(record.id)) and known.artifact == record.artifact:
                record.imported, record.tested = known.imported, known.tested
            log = fresh_log(self.pipeline.out, record.id, "bench")
            with self.pipeline.stage(record, "benchmarked", "benchmarking", log):
                run = self._run(record, log)
                run.raise_failures(log)
                timed = [case for case in run.cases if case.timed()]
                record.benchmarked = Stage(
                    status="passed" if timed else "all-skipped",
                    detail=figures.headline(run),
                    device=", ".join(
                        name if name == "cpu" else each.name for name, each in run.devices.items()
                    ),
                    counts={"cases": len(timed)},
                )
        if any(run.cases for run in self.runs):
            from kbuild.bench import report  # pandas takes half a second to import.

            report.publish(self.out, self.runs)
        if self.baseline_runs:
            store.save(self.out / BASELINE_FOLDER, self.baseline_runs)

    def _run(self, record: Record, log: Path) -> Run:
        def observe(_run: Run, _case: CaseResult, done: int, total: int) -> None:
            progress.count(done, total, "cases")
            store.save(self.out, [*self.runs, subject.run])

        with contextlib.ExitStack() as stack:
            subject = stack.enter_context(self._subject(self.pipeline, record, log))
            try:
                if self.baseline:
                    earlier = next((each for each in self.baseline.records if each.id == record.id), None)
                    if earlier is None:
                        raise UsageError(f"The artifacts given to --against have none for {record.id}.")
                    old = stack.enter_context(self._subject(self.baseline, earlier, log))
                    old.time_peers = False
                    old.former_files = project_benchmarks(self.baseline.source, self.baseline.settings)
                    interleave(old, subject, self.options, observe)
                    self.baseline_runs.append(old.run)
                else:
                    Session([subject], self.options).run(observe)
            except KbuildError as error:
                error.log = log if log.stat().st_size else None
                raise
        self.runs.append(subject.run)
        return subject.run

    @contextlib.contextmanager
    def _subject(self, pipeline: Pipeline, record: Record, log: Path) -> Iterator[Subject]:
        assert record.artifact is not None
        settings = pipeline.settings.for_target(record.target)
        # Both builds face the newer benchmarks, so that only the project's code differs.
        wanted = self.pipeline.settings.for_target(record.target)
        commit, dirty = (
            (record.provenance.commit, record.provenance.dirty) if record.provenance else ("", False)
        )
        with (
            installed(
                record, pipeline.out, settings, pipeline.environment, wanted.bench_requires
            ) as installation,
            cache.scratch("bench") as scratch,
            log.open("a", encoding="utf-8", buffering=1) as output,
        ):
            yield Subject(
                interpreter=Interpreter(
                    python=installation.environment.python,
                    variables=installation.variables,
                    cwd=scratch,
                    on_output=output.write,
                ),
                files=project_benchmarks(self.pipeline.source, wanted),
                uses_gpu=record.accel != "cpu",
                run=Run(
                    project=record.artifact.name,
                    version=record.artifact.version,
                    target=record.id,
                    commit=commit,
                    dirty=dirty,
                    commit_date=commit_date(self.pipeline.source, commit),
                ),
            )


def _still_valid(pipeline: Pipeline) -> list[Run]:
    """Stored results of the targets that have not changed since."""
    unchanged = {
        record.id
        for record in pipeline.records
        if record.id in pipeline.reused and record.benchmarked.status == "passed"
    }
    stored = store.load(pipeline.out) if unchanged and (pipeline.out / store.FILE_NAME).exists() else []
    return [run for run in stored if run.target in unchanged and run.whole and not run.failures()]


def bench_stage(pipeline: Pipeline, options: Options) -> list[Run]:
    """What `kbuild run` does after the tests, for the targets that load and have not failed them."""
    if not project_benchmarks(pipeline.source, pipeline.settings):
        return []
    bench = Bench(pipeline, pipeline.out, options, runs=[] if options.keywords else _still_valid(pipeline))
    pending = []
    for record in pipeline.records:
        is_sound = record.imported.status == "passed" and record.tested.status != "failed"
        if not is_sound or any(run.target == record.id for run in bench.runs):
            continue
        if record.accel != "cpu" and not has_gpu_driver():
            with pipeline.stage(record, "benchmarked", "benchmarking"):
                record.benchmarked = Stage(status="skipped", detail="there is no GPU here to benchmark on")
        else:
            pending.append(record)
    bench.time(pending)
    return bench.runs
