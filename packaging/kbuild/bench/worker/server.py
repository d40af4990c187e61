"""Answers the driver's requests, one line of JSON each. The driver decides what is timed when."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import importlib.metadata
import importlib.util
import json
import math
import platform
import random
import sys
import traceback
from pathlib import Path
from time import perf_counter
from typing import IO, Any, Iterator

import torch

from kbuild.bench import authoring
from kbuild.bench.authoring import Backend, Benchmark, Case, Decline, Params
from kbuild.bench.worker import checks, host, passes
from kbuild.bench.worker.clocks import DISTURBED_SHARE, CpuClock, GpuClock, Sample, Timed

_NO_REFERENCE: Any = object()


def _shown(value: Any) -> str:
    return str(getattr(value, "__name__", value)).replace("torch.", "")


def _case_name(operator: str, params: Params) -> str:
    listed = ",".join(f"{key}={_shown(value)}" for key, value in params.items())
    return f"{operator}[{listed}]" if listed else operator


def _number(value: Any) -> float | None:
    """Sizes are often computed from tensors."""
    return None if value is None else float(value)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Server:
    """Each public method is a request. One case is open at a time, and one pass of it."""

    def __init__(self) -> None:
        self._files: dict[str, dict[tuple[str, str], tuple[Benchmark, Params]]] = {}
        self._clocks: dict[str, CpuClock | GpuClock] = {}
        self._placement = host.ThreadPlacement()
        self._case = Case("cpu")
        self._pass = "forward"
        self._expected = _NO_REFERENCE
        self._timed: dict[str, Timed] = {}

    def _clock(self, device: str) -> CpuClock | GpuClock:
        if device not in self._clocks:
            self._clocks[device] = CpuClock(self._placement) if device == "cpu" else GpuClock()
        return self._clocks[device]

    def hello(self) -> dict[str, Any]:
        versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
        versions.update({name: found for name in ("cuda", "hip") if (found := getattr(torch.version, name))})
        return {"versions": versions, "has_gpu": torch.cuda.is_available()}

    def imported_versions(self) -> dict[str, str]:
        """The versions of what the benchmarks brought in, which include the peers."""
        loaded = {name for name in sys.modules if "." not in name} - _PRELOADED
        versions = {}
        for distribution in importlib.metadata.distributions():
            tops = (distribution.read_text("top_level.txt") or "").split()
            name = distribution.metadata["Name"] or ""
            if loaded.intersection([name.lower().replace("-", "_"), *tops]):
                versions[name] = distribution.version
        return versions

    def facts(self, device: str) -> dict[str, Any]:
        return self._clock(device).facts()

    def copy_bandwidth(self, device: str) -> float:
        return self._clock(device).copy_bandwidth()

    def load(self, file: str) -> list[dict[str, str]]:
        if file not in self._files:
            self._files[file] = self._import(Path(file))
        return [
            {"name": name, "device": device, "operator": benchmark.operator}
            for (name, device), (benchmark, _) in self._files[file].items()
        ]

    def _import(self, file: Path) -> dict[tuple[str, str], tuple[Benchmark, Params]]:
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))  # For helper modules beside the benchmarks.
        spec = importlib.util.spec_from_file_location(file.stem, file)
        assert spec and spec.loader
        module = sys.modules[file.stem] = importlib.util.module_from_spec(spec)
        authoring.declared.clear()
        spec.loader.exec_module(module)
        cases = {}
        for benchmark in authoring.declared:
            if getattr(benchmark.function, "__module__", "") in self._other_benchmark_modules(file):
                continue
            for device, all_params in benchmark.params_by_device.items():
                for params in all_params:
                    name = _case_name(benchmark.operator, params)
                    if (name, device) in cases:
                        raise ValueError(f"two cases are named {name}; give them different parameters")
                    cases[name, device] = benchmark, params
        return cases

    @staticmethod
    def _other_benchmark_modules(file: Path) -> set[str]:
        return {other.stem for other in file.parent.glob("bench_*.py")} - {file.stem}

    def open(self, file: str, name: str, device: str) -> dict[str, Any]:
        """Make the case's inputs, and describe it."""
        self.load(file)
        benchmark, params = self._files[file][name, device]
        self._case = case = Case(device)
        self.begin("forward")
        gc.collect()
        torch.cuda.empty_cache()  # For peers with their own allocators, and a second worker.
        random.seed(0)
        torch.manual_seed(0)
        if "numpy" in sys.modules:
            sys.modules["numpy"].random.seed(0)
        benchmark.function(case, **params)
        self._clock(device).synchronize()
        if not case.backends:
            raise ValueError("the benchmark added no backend; call case.ours(name, function)")
        if case.metric not in ("device", "host"):
            raise ValueError(f"case.metric is {case.metric!r}; it must be 'device' or 'host'")
        counts = [value for value in params.values() if type(value) is int]
        return {
            "size": _number(case.size or case.bytes or case.ops or math.prod(counts)),
            "metric": case.metric,
            "has_reference": case.oracle is not None,
            "backends": {backend.name: backend.role for backend in case.backends.values()},
            "passes": {
                name: {key: _number(amount) for key, amount in work.items()}
                for name, work in passes.passes_of(case).items()
            },
        }

    def begin(self, pass_name: str) -> None:
        self._pass, self._expected, self._timed = pass_name, _NO_REFERENCE, {}

    def _first_call(self, backend: Backend) -> tuple[Timed, Any]:
        call = passes.make_call(self._case, backend, self._pass)
        checks.poison_free_memory(self._expected, self._case.device)
        result = call()
        self._clock(self._case.device).synchronize()
        return Timed(call), passes.comparable(backend, self._pass, result)

    def reference(self) -> None:
        oracle = self._case.oracle
        assert oracle
        with passes.entered(self._case, oracle, self._pass):
            self._expected = checks.snapshot(self._first_call(oracle)[1])

    def check(self, backend: str) -> None:
        """Run a backend once and judge its result. The first peer stands in for a missing reference."""
        chosen = self._case.backends[backend]
        rule = passes.check_for(self._case, chosen, self._pass)
        with passes.entered(self._case, chosen, self._pass):
            timed, result = self._first_call(chosen)
        if chosen.role == "yardstick":
            pass
        elif self._expected is not _NO_REFERENCE:
            checks.verify(result, self._expected, rule)
        elif chosen.role == "peer":
            if result is None:
                raise TypeError("the call returned None, so there is nothing to check; return its output")
            self._expected = checks.snapshot(result)
        elif rule.compare:
            checks.verify(result, None, rule)
        else:
            raise RuntimeError("nothing to check it against: no peer ran, and there is no case.reference()")
        self._timed[backend] = timed

    def warm(self, backend: str) -> dict[str, Any]:
        """A second call, for peak memory and a first idea of the time."""
        timed, clock = self._timed[backend], self._clock(self._case.device)
        with passes.entered(self._case, self._case.backends[backend], self._pass):
            with clock.peak_memory() as peak:
                waits, start = self._placement.seconds_waited(), perf_counter()
                result = timed.call()
                timed.host_seconds = perf_counter() - start
                clock.synchronize()
                timed.seconds = perf_counter() - start
                waited = min(1.0, (self._placement.seconds_waited() - waits) / timed.seconds)
            del result
        sample = Sample(
            timed.seconds, timed.host_seconds, 0.0, disturbed=waited > DISTURBED_SHARE, waited=waited
        )
        return {**vars(sample), "peak_bytes": peak.bytes}

    def sample(self, backend: str, span: float) -> dict[str, Any]:
        with passes.entered(self._case, self._case.backends[backend], self._pass), _no_collection():
            return vars(self._clock(self._case.device).sample(self._timed[backend], span))

    def control(self) -> float:
        return self._clock(self._case.device).control()


def _failure(error: BaseException) -> dict[str, Any]:
    message = str(error).strip().partition("\n")[0]
    if isinstance(error, checks.Wrong):
        status = "wrong"
    elif isinstance(error, (Decline, NotImplementedError)):
        status = "declined"
    elif isinstance(error, ModuleNotFoundError):
        status = "missing"
    else:
        traceback.print_exc()
        status, message = "error", f"{type(error).__name__}: {message}"
    return {"status": status, "detail": message[:10_000], "fatal": not _device_is_usable()}


def _device_is_usable() -> bool:
    """After an illegal access, every later call in this process would fail too."""
    try:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def serve(requests: IO[str], replies: IO[str]) -> None:
    faulthandler.enable()
    sys.dont_write_bytecode = True  # The project's tree stays as it is.
    host.settle_malloc()
    gc.freeze()  # So that collecting between cases does not walk all of torch.
    server = Server()
    for line in requests:
        request, arguments = json.loads(line)
        try:
            reply = {"value": getattr(server, request)(**arguments)}
        except (Exception, SystemExit) as error:
            reply = _failure(error)
        sys.stdout.flush()
        print(json.dumps(reply), file=replies, flush=True)


_PRELOADED = set(sys.modules)
