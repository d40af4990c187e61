"""Compiled objects, kept by ccache on this machine and in its remote storage.

ccache cannot run the launcher's own steps, so it is given a stand-in for a compiler. That fails when
asked to compile, which makes a lookup; or hands over a finished object and the list of files that it
came from, which stores it. ccache then serves the object only while all those files are unchanged.
"""

import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from kbuild import cache, process, progress, tools, upkeep
from kbuild.errors import KbuildError
from kbuild.launcher.context import Context
from kbuild.settings import Settings
from kbuild.target import numbers

# `remote_storage` is from 4.7.
_OLDEST = (4, 7)
_STAND_IN = """#!/bin/sh
cd "$ENTRY" && cp given.o kept.o 2>/dev/null && cp given.d kept.d && cat given.txt >&2
"""


class Compiled(NamedTuple):
    object: bytes
    warnings: bytes
    # All that was read, named as in the view.
    files: list[str]


def dependency_rule(target: str, files: list[str]) -> bytes:
    escaped = (file.replace(" ", "\\ ").replace("#", "\\#").replace("$", "$$") for file in files)
    return os.fsencode(" \\\n ".join([f"{target}:", *escaped]) + "\n")


def _dependencies(rule: bytes) -> list[str]:
    words = re.findall(r"(?:[^\s\\]+|\\.)+", os.fsdecode(rule))[1:]
    return [word.replace("\\ ", " ").replace("\\#", "#").replace("$$", "$") for word in words]


def find_ccache(settings: Settings) -> str | None:
    try:
        installed = shutil.which("ccache")
        if installed and numbers(process.capture([installed, "--version"]).split()[2]) >= _OLDEST:
            return installed
        return str(tools.conda_prefix(["ccache >=4.7"], settings) / "bin" / "ccache")
    except KbuildError:
        progress.note("ccache is not installed and cannot be fetched, so objects will not be kept")
        return None


class Store:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._ccache = find_ccache(context.settings)
        self._stand_in = context.work / "keeper"
        self._stand_in.write_text(_STAND_IN)
        self._stand_in.chmod(0o755)
        self._variables = {
            "PATH": os.environ.get("PATH", os.defpath),
            "CCACHE_DIR": str(cache.cache_dir("objects")),
            "CCACHE_CONFIGPATH": os.devnull,
            "CCACHE_MAXSIZE": f"{upkeep.share(context.settings, 'objects') // 1000}k",
            "CCACHE_REMOTE_STORAGE": context.settings.remote_cache or os.getenv("CCACHE_REMOTE_STORAGE", ""),
            "CCACHE_DEPEND": "1",
            "CCACHE_COMPILERTYPE": "gcc",
            # The caller puts the compiler in the key, and checks that no file changed while it ran.
            "CCACHE_COMPILERCHECK": "none",
            "CCACHE_SLOPPINESS": "include_file_mtime,include_file_ctime",
        }

    def _ask(self, key: str, view: Path, given: Compiled | None) -> Compiled | None:
        if not self._ccache:
            return None
        (view / f"{key}.c").write_text(key)
        with tempfile.TemporaryDirectory(dir=view) as name:
            entry = Path(name)
            variables = self._variables | {"ENTRY": name}
            if given:
                (entry / "given.o").write_bytes(given.object)
                (entry / "given.txt").write_bytes(given.warnings)
                (entry / "given.d").write_bytes(dependency_rule("object", [f"{key}.c", *given.files]))
                variables["CCACHE_RECACHE"] = "1"
            outputs = ["-MD", "-MT", "object", "-MF", f"{entry.name}/kept.d", "-o", f"{entry.name}/kept.o"]
            command = [self._ccache, str(self._stand_in), "-c", f"{key}.c", *outputs]
            result = self._context.run(command, view, variables, urgency=Context.BRIEF)
            if result.status:
                return None
            files = _dependencies((entry / "kept.d").read_bytes())[1:]
            return Compiled((entry / "kept.o").read_bytes(), result.errors, files)

    def get(self, key: str, view: Path) -> Compiled | None:
        return self._ask(key, view, None)

    def put(self, key: str, view: Path, compiled: Compiled) -> None:
        self._ask(key, view, compiled)
