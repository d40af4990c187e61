"""What every part of the launcher knows about the build in hand."""

import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kbuild import process
from kbuild.environment import Environment
from kbuild.launcher.call import Call, Result, Role
from kbuild.scripts.reaper import kill_session
from kbuild.settings import Settings
from kbuild.toolchain.model import HostCompiler, Toolchain


@dataclass
class Context:
    toolchain: Toolchain
    environment: Environment
    settings: Settings
    source: Path
    work: Path
    notes: list[str] = field(default_factory=list)
    _running: set["subprocess.Popen[str]"] = field(default_factory=set)
    stopped: bool = False

    @property
    def gpu_host(self) -> HostCompiler:
        return self.toolchain.gpu_host or self.toolchain.host

    @property
    def torch_root(self) -> Path | None:
        return Path(self.environment.torch.root) if self.environment.torch else None

    def program(self, role: Role) -> str:
        if role in ("cc", "cxx"):
            return self.toolchain.host.cc if role == "cc" else self.toolchain.host.cxx
        assert self.toolchain.gpu
        return self.toolchain.gpu.compiler

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def run(self, command: Sequence[str], cwd: Path, variables: Mapping[str, str]) -> Result:
        """Run a program to its end, or until `stop`."""
        if self.stopped:
            return Result(1)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "latin-1"}
        with process.spawn(command, cwd=cwd, env=variables, **pipes) as child:
            self._running.add(child)
            try:
                output, errors = ("", "") if self.stopped else child.communicate()
            finally:
                self._running.discard(child)
        status = child.returncode if child.returncode >= 0 else 128 - child.returncode
        return Result(status, output.encode("latin-1"), errors.encode("latin-1"))

    def run_plainly(self, call: Call) -> Result:
        return self.run([self.program(call.role), *call.words()], call.cwd, call.variables)

    def stop(self) -> None:
        self.stopped = True
        for child in list(self._running):
            kill_session(child.pid)
