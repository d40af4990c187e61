"""The launcher of one build: takes each call from its wrapper to its result."""

import os
import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from kbuild import progress, resources
from kbuild.environment import Environment
from kbuild.launcher.call import Call, Result
from kbuild.launcher.context import Context
from kbuild.launcher.record import Record
from kbuild.launcher.repairs import Repairs
from kbuild.launcher.server import Handover, serving
from kbuild.launcher.wrappers import Wrappers
from kbuild.settings import Settings
from kbuild.toolchain.model import Toolchain


class Launcher:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._wrappers = Wrappers(context)
        self._repairs = Repairs(context, self._wrappers)
        self._jobs = context.settings.jobs or resources.default_jobs()
        self._lock = threading.Lock()
        self.record = Record(notes=context.notes)

    @property
    def compiled(self) -> int:
        return self.record.compiled

    @property
    def compiled_gpu(self) -> int:
        return self.record.compiled_gpu

    @property
    def notes(self) -> list[str]:
        return self.record.notes

    @property
    def flags(self) -> dict[str, list[str]]:
        return self.record.flags

    def made(self, path: Path) -> bool:
        """Whether this native file holds code that this build compiled."""
        return self.record.made(path)

    def variables(self, base: Mapping[str, str]) -> dict[str, str]:
        """What to lay over `base` so that a build comes through this launcher."""
        jobs = dict.fromkeys(("MAX_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL"), str(self._jobs))
        return self._wrappers.variables(base) | jobs | {"TORCH_NO_COMPILER_WRAPPER": "1"}

    def handle(self, call: Call) -> Result | Handover:
        context = self._context
        original = self._repairs.prepare(call)
        program = context.program(call.role)
        if call.kind == "question":
            return Handover([shutil.which(program) or program, *original.words()], original.variables)
        call, note = self._repairs.first_attempt(original)
        notes = [note]
        first = result = context.run_plainly(call)
        tried = {call.options}
        while result.status:
            repairs = [*self._repairs.after_failure(call, os.fsdecode(result.errors))]
            repair = next((repair for repair in repairs if repair[0].options not in tried), None)
            if repair:
                call = repair[0]
                notes.append(repair[1])
            elif original.options not in tried:
                call, notes = original, []
            else:
                return first
            tried.add(call.options)
            result = context.run_plainly(call)
        for note in filter(None, notes):
            context.note(note)
        with self._lock:
            if not call.is_probe:
                self.record.add_outputs(call)
                self.record.add_flags(os.path.basename(program), call, self._repairs.machine_paths(call))
                self.record.compiled += len(call.sources)
                self.record.compiled_gpu += len(call.sources) * call.on_gpu
                progress.count(self.record.compiled, None)
        return result


@contextmanager
def launching(
    toolchain: Toolchain, environment: Environment, settings: Settings, *, source: Path, work: Path
) -> Iterator[Launcher]:
    """`source` is the root of the staged tree, and `work` an empty folder. The record outlives the block."""
    work.mkdir(parents=True, exist_ok=True)
    context = Context(toolchain, environment, settings, source.resolve(), work.resolve())
    launcher = Launcher(context)
    with serving(context.work, launcher.handle):
        try:
            yield launcher
        finally:
            context.stop()
