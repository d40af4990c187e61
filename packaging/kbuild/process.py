"""Child processes: logged, free of secrets, and never outliving kbuild."""

import os
import shlex
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from kbuild import scripts
from kbuild.errors import KbuildError, MachineError
from kbuild.scripts.reaper import kill_session
from kbuild.secrets import redactor

Command = Sequence[str | Path]
Variables = Mapping[str, str]


class CommandError(KbuildError):
    """A child process ended badly. `output` is set when it was captured rather than logged."""

    def __init__(self, message: str, *, log: Path | None = None, output: str = "") -> None:
        super().__init__(message, log=log)
        self.output = output


class TimeLimitError(CommandError):
    """A child process was killed at its time limit."""


@cache
def _reaper() -> "subprocess.Popen[bytes]":
    """A process that cleans up if this one is killed."""
    command = [sys.executable, "-I", "-S", str(scripts.FOLDER / "reaper.py")]
    silent = subprocess.DEVNULL
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=silent, stderr=silent, bufsize=0, start_new_session=True
    )


@contextmanager
def spawn(command: Command, **options: Any) -> Iterator["subprocess.Popen[str]"]:
    """Start a process, with `Popen`'s options; it and all its descendants end with the block."""
    reaper = _reaper().stdin
    assert reaper is not None
    options = {"stdin": subprocess.DEVNULL, "encoding": "utf-8", "errors": "replace", **options}
    try:
        child = subprocess.Popen(command, start_new_session=True, **options)
    except (FileNotFoundError, PermissionError) as error:
        raise MachineError(f"Cannot run {command[0]}: {error.strerror}. Install it, or fix PATH.") from error
    try:
        reaper.write(b"+%d\n" % child.pid)
        # Linux shares the cores between sessions first, so a new one would escape `nice kbuild`.
        with suppress(OSError):
            Path(f"/proc/{child.pid}/autogroup").write_text(str(os.nice(0)))
        yield child
    finally:
        kill_session(child.pid)
        child.wait()
        reaper.write(b"-%d\n" % child.pid)


def run(
    command: Command,
    *,
    log: Path,
    env: Variables | None = None,
    cwd: Path | None = None,
    timeout: float | None = None,
    check: bool = True,
    on_line: Callable[[str], None] | None = None,
) -> int:
    """Run a command, appending its output to `log`. `env` replaces the environment."""
    hide = redactor(env or {})
    name = Path(command[0]).name
    write_errors: list[OSError] = []
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a", encoding="utf-8", buffering=1) as file:
        file.write(hide(f"$ {shlex.join(map(str, command))}\n"))

        def copy_output(child: "subprocess.Popen[str]") -> None:
            assert child.stdout is not None
            with child.stdout:
                try:
                    for line in map(hide, child.stdout):
                        file.write(line)
                        if on_line:
                            on_line(line)
                except OSError as error:
                    write_errors.append(error)

        copier = None
        try:
            with spawn(command, env=env, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
                copier = threading.Thread(target=copy_output, args=(child,), daemon=True)
                copier.start()
                status = child.wait(timeout)
        except subprocess.TimeoutExpired:
            raise TimeLimitError(f"{name} was stopped after {timeout:g} s.", log=log) from None
        finally:
            if copier:
                copier.join(timeout=5)  # A daemon that left the session may hold the pipe open.
    if write_errors:
        raise write_errors[0]
    if check and status:
        raise CommandError(f"{name} exited with status {status}.", log=log)
    return status


def capture(
    command: Command, *, env: Variables | None = None, cwd: Path | None = None, timeout: float | None = None
) -> str:
    """The standard output of a command that must succeed."""
    name = Path(command[0]).name
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "errors": "surrogateescape"}
    with spawn(command, env=env, cwd=cwd, **pipes) as child:
        try:
            output, complaints = child.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            raise TimeLimitError(f"{name} did not answer within {timeout:g} s.") from None
    if child.returncode:
        said = redactor(env or {})(complaints.strip() or output.strip())
        summary = "\n".join(said.splitlines()[-6:]) or f"exit status {child.returncode}"
        raise CommandError(f"{name} failed: {summary}", output=said)
    return output
