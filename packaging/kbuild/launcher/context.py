"""What every part of the launcher knows about the build in hand."""

import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from kbuild import process, resources
from kbuild.environment import Environment
from kbuild.launcher.call import Call, Result, Role
from kbuild.launcher.once import Once
from kbuild.launcher.slots import Slots
from kbuild.scripts.reaper import kill_session
from kbuild.settings import Settings
from kbuild.toolchain.model import Toolchain

_SEARCH_PATH = re.compile(r"CPATH|C(PLUS)?_INCLUDE_PATH")
_KILLED = re.compile(rb"Killed signal terminated|died due to signal 9|command: Killed|^Killed$", re.MULTILINE)


def _slots(settings: Settings) -> Slots:
    asked = settings.variables.get("MAX_JOBS") or os.environ.get("MAX_JOBS", "")
    jobs = settings.jobs or (int(asked) if asked.isdigit() else 0)
    return Slots(jobs or resources.cores(), resources.free_memory())


class Context:
    # The urgency of a step that takes a moment and may make a long one possible or needless.
    BRIEF = 1e12

    def __init__(
        self, toolchain: Toolchain, environment: Environment, settings: Settings, source: Path, work: Path
    ) -> None:
        self.toolchain, self.environment, self.settings = toolchain, environment, settings
        self.source, self.work = source, work
        self.gpu_host = toolchain.gpu_host or toolchain.host
        self.torch_root = Path(environment.torch.root) if environment.torch else None
        self.notes: list[str] = []
        self.slots = _slots(settings)
        self.once = Once()
        self._running: set[subprocess.Popen[str]] = set()
        self._stopped = False

    def program(self, role: Role) -> str:
        if role in ("cc", "cxx"):
            return self.toolchain.host.cc if role == "cc" else self.toolchain.host.cxx
        assert self.toolchain.gpu
        return self.toolchain.gpu.compiler

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def memory_for(self, call: Call) -> int:
        """A generous guess. Kernels written with CUTLASS or Composable Kernel take far more."""
        templated = call.on_gpu and any(re.search("cutlass|composable", name) for name in call.values("-I"))
        threads = int(call.last("-t")) or self.slots.jobs if call.last("-t").isdigit() else 1
        return (
            resources.JOB_MEMORY * (2 if templated else 1) * min(threads, len(call.values("-gencode")) or 1)
        )

    def ask(self, command: Sequence[str]) -> str:
        """All that a compiler prints in answer to a question, which is asked only once."""

        def answer() -> str:
            # A view turns the search paths among these into options.
            kept = {name: value for name, value in os.environ.items() if not _SEARCH_PATH.fullmatch(name)}
            result = self._run(command, self.work, kept | {"LC_ALL": "C"})
            return os.fsdecode(result.output + result.errors)

        return self.once(tuple(command), answer)

    def _run(self, command: Sequence[str], cwd: Path, variables: Mapping[str, str]) -> Result:
        if self._stopped:
            return Result(1)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "latin-1"}
        with process.spawn(command, cwd=cwd, env=variables, **pipes) as child:
            self._running.add(child)
            try:
                output, errors = ("", "") if self._stopped else child.communicate()
            finally:
                self._running.discard(child)
        status = child.returncode if child.returncode >= 0 else 128 - child.returncode
        return Result(status, output.encode("latin-1"), errors.encode("latin-1"))

    def run(
        self,
        command: Sequence[str],
        cwd: Path,
        variables: Mapping[str, str],
        *,
        memory: int = 0,
        urgency: float = 0,
    ) -> Result:
        """Run a program when there is room for it. If it is killed all the same, it runs again alone."""
        with self.slots.taken(memory, urgency):
            result = self._run(command, cwd, variables)
        if result.status == 128 + signal.SIGKILL or (result.status and _KILLED.search(result.errors)):
            with self.slots.taken(self.slots.memory + 1, urgency):
                result = self._run(command, cwd, variables)
        return result

    def run_plainly(self, call: Call) -> Result:
        command = [self.program(call.role), *call.words()]
        # The build is waiting for this one, unlike for work begun early.
        return self.run(command, call.cwd, call.variables, memory=self.memory_for(call), urgency=self.BRIEF)

    def stop(self) -> None:
        self._stopped = True
        for child in list(self._running):
            kill_session(child.pid)
