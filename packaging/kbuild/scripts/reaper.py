"""Ends kbuild's children when kbuild cannot, as after `kill -9`.

Reads `+ID` and `-ID` lines that name sessions. When the pipe closes, those still open are killed.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys


def _living_members(session: int) -> list[int]:
    members = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{name}/stat", "rb") as stat:
            state, _parent, _group, its_session = stat.read().rpartition(b")")[2].split()[:4]
            if int(its_session) == session and state != b"Z":
                members.append(int(name))
    return members


def kill_session(session: int) -> None:
    """By session, not by group: ninja gives each compiler a process group of its own."""
    signalled: set[int] = set()
    # A member may fork between the listing and the signal, hence the loop.
    while members := set(_living_members(session)) - signalled:
        for pid in members:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        signalled |= members


if __name__ == "__main__":
    sessions = set()
    for line in sys.stdin:
        if line[0] == "+":
            sessions.add(int(line[1:]))
        else:
            sessions.discard(int(line[1:]))
    for session in sessions:
        kill_session(session)
