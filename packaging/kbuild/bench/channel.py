"""The driver's end of a worker process, which may crash or hang at any request."""

import contextlib
import json
import os
import select
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from kbuild import process
from kbuild.bench.results import Status
from kbuild.secrets import redactor

# The target's interpreter lacks kbuild, and must not see the packages installed beside it. The channel
# moves off stdin and stdout before torch is imported, so that nothing printed or read can touch it.
_BOOTSTRAP = """
import os, sys, types
requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
# Idle OpenMP threads spin for milliseconds by default, on cores that the next to be timed needs.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")
os.environ.setdefault("KMP_BLOCKTIME", "1")
sys.modules["kbuild"] = types.ModuleType("kbuild")
sys.modules["kbuild"].__path__ = [sys.argv[1]]
sys.path += sys.argv[2:]
del sys.argv[1:]
from kbuild.bench.worker.server import serve
serve(requests, replies)
"""
_START_SECONDS = 300.0


class Refusal(Exception):
    """A request came to nothing. If `fatal`, the worker is gone and the next request starts a fresh one."""

    def __init__(self, status: Status, detail: str, fatal: bool) -> None:
        super().__init__(detail)
        self.status, self.detail, self.fatal = status, detail, fatal


@dataclass(frozen=True, kw_only=True)
class Interpreter:
    python: str
    variables: Mapping[str, str] | None = None
    cwd: Path | None = None
    #: Given each line that the benchmarks print, tracebacks included.
    on_output: Callable[[str], object]


class Worker:
    def __init__(self, interpreter: Interpreter, timeout: float, peer_folders: Sequence[str]) -> None:
        self._interpreter, self._timeout = interpreter, timeout
        self._command = [
            interpreter.python,
            "-c",
            _BOOTSTRAP,
            str(Path(__file__).parent.parent),
            *peer_folders,
        ]
        self._hide = redactor(interpreter.variables or {})
        self._lifetime = contextlib.ExitStack()
        self._child: subprocess.Popen[str] | None = None
        self._answered = False

    def start(self) -> "subprocess.Popen[str]":
        """Returns at once, so that several workers can import torch at the same time."""
        if self._child is None:
            reading, writing = os.pipe()
            copier = threading.Thread(target=self._copy_output, args=(reading,), daemon=True)
            copier.start()
            self._lifetime.callback(copier.join, 5)
            with open(writing, "wb") as output:
                spawned = process.spawn(
                    self._command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=output,
                    env=self._interpreter.variables,
                    cwd=self._interpreter.cwd,
                )
                self._child = self._lifetime.enter_context(spawned)
            for pipe in self._pipes():
                self._lifetime.enter_context(pipe)
        return self._child

    def _pipes(self) -> tuple[IO[str], IO[str]]:
        assert self._child and self._child.stdin and self._child.stdout
        return self._child.stdin, self._child.stdout

    def _copy_output(self, descriptor: int) -> None:
        with open(descriptor, encoding="utf-8", errors="replace") as output:
            for line in output:
                self._interpreter.on_output(self._hide(line))

    def ask(self, request: str, **arguments: Any) -> Any:
        if not self._answered and request != "hello":
            self.ask("hello")  # Importing torch does not count against a case's time limit.
        child = self.start()
        requests, replies = self._pipes()
        timeout = self._timeout if self._answered else _START_SECONDS
        with contextlib.suppress(BrokenPipeError):  # Shows below as the end of its output.
            os.write(requests.fileno(), json.dumps([request, arguments]).encode() + b"\n")
        if not select.select([replies], [], [], timeout)[0]:
            self.stop()
            raise Refusal("timeout", f"no answer within {timeout:g} s", fatal=True)
        line = replies.readline()
        if not line:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(5)
            self.stop()
            code = child.returncode
            cause = (signal.strsignal(-code) or f"signal {-code}") if code < 0 else f"exit code {code}"
            raise Refusal("crashed", cause, fatal=True)
        self._answered = True
        reply = json.loads(line)
        if "value" in reply:
            return reply["value"]
        if reply["fatal"]:
            self.stop()
        raise Refusal(reply["status"], self._hide(reply["detail"])[:300], reply["fatal"])

    def stop(self) -> None:
        self._child, self._answered = None, False
        self._lifetime.close()
