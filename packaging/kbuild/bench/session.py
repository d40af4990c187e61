"""Runs a folder of benchmarks in one or more interpreters."""

import contextlib
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from kbuild import __version__
from kbuild.bench import sampling
from kbuild.bench.channel import Interpreter, Refusal, Worker
from kbuild.bench.results import CaseResult, Device, Run, rounded
from kbuild.bench.sampling import Listed, Side
from kbuild.errors import MachineError, NotApplicableError, UsageError

# A device that does the control work at under this share of its usual speed is throttled or shared.
THROTTLED_BELOW = 0.75


class NoCasesError(NotApplicableError):
    """It skips one target among several, and is bad usage if nothing else is left."""

    exit_code = UsageError.exit_code


@dataclass(frozen=True, kw_only=True)
class Options:
    keywords: Sequence[str] = ()
    devices: Sequence[str] = ()  # By default the GPU if there is one, or else the CPU.
    seconds: float = 0.5
    timeout: float = 120.0
    no_peers: bool = False
    peer_folders: Sequence[str] = ()
    threshold: float | None = None  # For comparisons.
    exact_cases: Collection[tuple[str, str]] = ()  # Exact names, each with its device.

    def selects(self, name: str, device: str) -> bool:
        if self.exact_cases:
            return (name, device) in self.exact_cases
        return not self.keywords or any(word.lower() in name.lower() for word in self.keywords)


@dataclass(kw_only=True)
class Subject:
    """One build to benchmark. Results are added to `run` as they come."""

    interpreter: Interpreter
    files: Sequence[Path]
    # An older build's own benchmarks. Only cases that `files` lack are taken, to show that they vanished.
    former_files: Sequence[Path] = ()
    run: Run = field(default_factory=Run)
    time_peers: bool = True
    uses_gpu: bool = True


#: Called with the run, its newest result, and how many cases are done of how many.
Observer = Callable[[Run, CaseResult, int, int], None]


def benchmark_files(path: Path) -> list[Path]:
    """Many projects keep scripts under the same names, which must not be run by importing them."""
    if path.is_file():
        return [path.absolute()]
    return [file for file in sorted(path.absolute().glob("bench_*.py")) if b"kbuild" in file.read_bytes()]


class Session:
    """The subjects take turns within each case, so that whatever the machine does hits them alike."""

    def __init__(self, subjects: Sequence[Subject], options: Options) -> None:
        self._subjects, self._options = subjects, options
        self._workers = [
            Worker(subject.interpreter, options.timeout, options.peer_folders) for subject in subjects
        ]
        self._listings: list[dict[tuple[str, str], Listed]] = []

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        try:
            for worker in self._workers:
                worker.start()
            yield
        finally:
            for worker in self._workers:
                worker.stop()

    def run(self, observe: Observer) -> None:
        start, session = time.monotonic(), uuid.uuid4().hex[:12]
        with self._running():
            for subject, worker in zip(self._subjects, self._workers, strict=True):
                subject.run.session = session
                self._listings.append(self._list(subject, worker, self._greet(subject, worker)))
            keys = list(dict.fromkeys(key for listing in self._listings for key in listing))
            for subject in self._subjects:
                for unloadable in subject.run.cases:
                    observe(subject.run, unloadable, 0, len(keys))
            if not keys and not any(subject.run.cases for subject in self._subjects):
                wanted = (
                    " matches -k " + " or ".join(self._options.keywords) if self._options.keywords else ""
                )
                devices = " or ".join(self._subjects[0].run.devices)
                raise NoCasesError(f"no benchmark case for {devices}{wanted}")
            for done, key in enumerate(keys, 1):
                for run, result in self._measure(key):
                    run.cases.append(result)
                    mark_throttled(run)
                    run.seconds = round(time.monotonic() - start, 1)
                    observe(run, result, done, len(keys))
            for subject, worker in zip(self._subjects, self._workers, strict=True):
                subject.run.whole = not (self._options.keywords or self._options.no_peers)
                with contextlib.suppress(Refusal):
                    subject.run.versions = worker.ask("imported_versions") | subject.run.versions

    def _greet(self, subject: Subject, worker: Worker) -> Sequence[str]:
        """Record the software and hardware, and return the devices to use."""
        run = subject.run
        try:
            hello = worker.ask("hello")
            has_gpu = hello["has_gpu"] and subject.uses_gpu
            devices = self._options.devices or ["cuda" if has_gpu else "cpu"]
            if "cuda" in devices and not hello["has_gpu"]:
                raise MachineError(f"torch {hello['versions']['torch']} sees no GPU here; use --device cpu")
            devices = [device for device in devices if device == "cpu" or has_gpu]
            run.devices = {device: Device(**worker.ask("facts", device=device)) for device in devices}
        except Refusal as refusal:
            python = subject.interpreter.python
            raise MachineError(f"{python} could not start torch for benchmarks: {refusal}") from refusal
        run.versions = {"kbuild": __version__, **hello["versions"]}
        run.date = datetime.now(UTC).isoformat(timespec="seconds")
        return devices

    def _list(
        self, subject: Subject, worker: Worker, devices: Sequence[str]
    ) -> dict[tuple[str, str], Listed]:
        listing: dict[tuple[str, str], Listed] = {}
        for file in subject.files if devices else ():
            try:
                selected = self._selected(worker, file, devices)
            except Refusal as refusal:
                status = "error" if refusal.status == "missing" else refusal.status
                subject.run.cases.append(
                    CaseResult(
                        name=file.name,
                        operator=file.stem,
                        device=devices[0],
                        status=status,
                        detail=refusal.detail,
                    )
                )
                continue
            for listed in selected:
                if twin := listing.get((listed.name, listed.device)):
                    both = f"{Path(twin.file).name} and {file.name}"
                    raise UsageError(f"{both} both declare {listed.name}; rename one with name=")
                listing[listed.name, listed.device] = listed
        for file in subject.former_files:
            with contextlib.suppress(Refusal):
                for listed in self._selected(worker, file, devices):
                    listing.setdefault((listed.name, listed.device), listed)
        return listing

    def _selected(self, worker: Worker, file: Path, devices: Sequence[str]) -> list[Listed]:
        declared = [Listed(file=str(file), **each) for each in worker.ask("load", file=str(file))]
        return [
            each
            for each in declared
            if each.device in devices and self._options.selects(each.name, each.device)
        ]

    def _measure(self, key: tuple[str, str]) -> Iterator[tuple[Run, CaseResult]]:
        present = [
            (
                subject.run,
                Side(
                    worker=worker,
                    listed=listing[key],
                    time_peers=subject.time_peers and not self._options.no_peers,
                ),
            )
            for subject, worker, listing in zip(self._subjects, self._workers, self._listings, strict=True)
            if key in listing
        ]
        for results in sampling.measure([side for _, side in present], self._options.seconds):
            for (run, side), result in zip(present, results, strict=True):
                if result is None:
                    continue
                device = run.devices[result.device]
                if result.bytes and device.copy_bytes_per_s is None:
                    with contextlib.suppress(Refusal):  # No room for the copy costs one column, not the run.
                        bandwidth = side.worker.ask("copy_bandwidth", device=result.device)
                        device.copy_bytes_per_s = rounded(bandwidth)
                yield run, result


def mark_throttled(run: Run) -> None:
    for name, device in run.devices.items():
        controls = [(case, case.control_us) for case in run.cases if case.device == name and case.control_us]
        best = min((case.best_control_us or control for case, control in controls), default=0.0)
        for case, control in controls:
            case.throttled = (device.rated_control_us or best) / control < THROTTLED_BELOW
