"""Running the real command line, and looking at what it made."""

import hashlib
import json
import os
import subprocess
import sys
import zipfile
from email.parser import BytesParser
from pathlib import Path

import kbuild

REPOSITORY = Path(__file__).parents[2]
PROJECTS = REPOSITORY / "tests" / "projects"
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# A release whose default wheel is a CUDA 13.0 build.
CUDA_TARGET = ("--python", PYTHON, "--torch", "2.11", "--accel", "cu130")


class Kbuild:
    def __init__(self, folder):
        self.folder = folder

    def start(self, *arguments, env=None, **options):
        variables = {**os.environ, "PYTHONPATH": str(Path(kbuild.__file__).parents[1]), **(env or {})}
        return subprocess.Popen(
            [sys.executable, "-m", "kbuild", *map(str, arguments)],
            env={name: str(value) for name, value in variables.items() if value is not None},
            **{
                "cwd": self.folder,
                "stdout": subprocess.PIPE,
                "stderr": subprocess.PIPE,
                "text": True,
                **options,
            },
        )

    def __call__(self, *arguments, status=0, **options):
        with self.start(*arguments, **options) as child:
            stdout, stderr = child.communicate()
        assert "Traceback" not in stderr, stderr
        assert child.returncode == status, stderr
        return subprocess.CompletedProcess(child.args, status, stdout, stderr)

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def target(self, *arguments, **options):
        """The record of the only target."""
        (record,) = self.json(*arguments, **options)["targets"]
        return record


def metadata(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
        return BytesParser().parsebytes(archive.read(name))


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def git(folder, *arguments):
    identity = [
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "protocol.file.allow=always",
    ]
    command = ["git", "-C", folder, *identity, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def commit_all(folder):
    git(folder, "init", "-q")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "Add everything")
    return git(folder, "rev-parse", "HEAD")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def kinds(stage):
    return [finding["kind"] for finding in stage.get("findings", [])]
