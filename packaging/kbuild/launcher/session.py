"""The launcher of one build: takes each call from its wrapper to its result."""

import os
import re
import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from kbuild import progress, resources, scripts, upkeep
from kbuild.environment import Environment
from kbuild.launcher.call import Call, Result, language_of
from kbuild.launcher.context import Context
from kbuild.launcher.linking import Linker
from kbuild.launcher.record import Record
from kbuild.launcher.repairs import Repairs
from kbuild.launcher.server import Handover, serving
from kbuild.launcher.shortcuts import Shortcuts
from kbuild.launcher.wrappers import Wrappers
from kbuild.settings import Settings
from kbuild.toolchain.model import Toolchain


class Launcher:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._wrappers = Wrappers(context)
        self._repairs = Repairs(context, self._wrappers)
        self._shortcuts = Shortcuts(context, self._wrappers.include_dirs) if context.settings.fast else None
        self._lock = threading.Lock()
        self._rehearsed: list[Call] = []
        self._total = 0
        self._linker = Linker(context)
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
        slots = self._context.slots
        jobs = max(1, min(slots.jobs, slots.memory // resources.JOB_MEMORY))
        hook = [str(scripts.FOLDER / "build_hook"), base.get("PYTHONPATH", "")]
        return {
            **self._wrappers.variables(base),
            **dict.fromkeys(("MAX_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL"), str(jobs)),
            "PYTHONPATH": os.pathsep.join(filter(None, hook)),
            "KBUILD_SHORTCUTS": "1" if self._shortcuts else "",
            "CMAKE_EXPORT_COMPILE_COMMANDS": "1",
            "TORCH_NO_COMPILER_WRAPPER": "1",
        }

    def handle(self, call: Call) -> Result | Handover:
        call = self._repairs.prepare(call)
        program = self._context.program(call.role)
        if call.kind == "question":
            return Handover([shutil.which(program) or program, *call.words()], dict(call.variables))
        if call.variables.get("KBUILD_REHEARSAL"):
            self._rehearsed += [self._repairs.first_attempt(call)[0]] * len(call.sources)
            return Result(0)
        if call.is_probe:
            return self._context.run_plainly(call)
        self._look_ahead(call)
        call, result = self._run_with_repairs(call)
        if not result.status:
            with self._lock:
                self._record(call)
                self.record.compiled += len(call.sources)
                self.record.compiled_gpu += len(call.sources) * call.on_gpu
                progress.count(self.compiled, max(self._total, self.compiled) if self._total else None)
        return result

    def _look_ahead(self, call: Call) -> None:
        """Learn what else the build will compile, from setuptools' rehearsal or from CMake's list."""
        with self._lock:
            rehearsed, self._rehearsed = self._rehearsed, []
            files = [coming.sources[0] for coming in rehearsed]
            listing = call.cwd / "compile_commands.json"
            if not files and not self._total and listing.is_file():
                files = re.findall(r'"file": "(.*)"', listing.read_text(errors="replace"))
            if not files:
                return
            self._total = self.compiled + len(files)
            progress.count(self.compiled, self._total)
            if self._shortcuts:
                self._shortcuts.cxx_files = sum(language_of(file) == "c++" for file in files)
                self._shortcuts.begin(rehearsed)

    def _run(self, call: Call) -> Result:
        if call.kind == "link":
            result, repeated = self._linker.link(call, self._run)
            with self._lock:
                for each in repeated:
                    self._record(each)
            return result
        if not call.sources:
            return self._context.run_plainly(call)
        result = self._shortcuts.compile(call) if self._shortcuts else self._context.run_plainly(call)
        if not result.status:
            self._linker.remember(call)
        return result

    def _record(self, call: Call) -> None:
        compiler = os.path.basename(self._context.program(call.role))
        self.record.add_outputs(call)
        self.record.add_flags(compiler, call, self._repairs.machine_paths(call))

    def _run_with_repairs(self, original: Call) -> tuple[Call, Result]:
        """The command that worked, or else the first failure."""
        call, note = self._repairs.first_attempt(original)
        notes, tried = [note], {call.options}
        first = result = self._run(call)
        while result.status:
            repairs = self._repairs.after_failure(call, os.fsdecode(result.errors))
            if repair := next((repair for repair in repairs if repair[0].options not in tried), None):
                call = repair[0]
                notes.append(repair[1])
            elif original.options not in tried:
                call, notes = original, []
            else:
                return original, first
            tried.add(call.options)
            result = self._run(call)
        for note in filter(None, notes):
            self._context.note(note)
        return call, result

    def close(self) -> None:
        self._context.stop()
        if self._shortcuts:
            self._shortcuts.close()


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
            launcher.close()
    upkeep.after_build(settings)
