"""Uploads to a conda channel host, through anaconda-client."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import msgspec

from kbuild import process, scripts, tools
from kbuild.errors import UsageError
from kbuild.publish.destination import Host, State, state_of
from kbuild.publish.packages import Package
from kbuild.publish.simple import digest_of
from kbuild.settings import Settings


class _File(msgspec.Struct):
    basename: str
    md5: str
    sha256: str | None = None


class Anaconda(Host):
    formats = ("conda",)
    credentials = "ANACONDA_API_TOKEN"

    def __init__(self, name: str, settings: Settings, owner: str, label: str) -> None:
        super().__init__(name, settings)
        self.owner = owner
        self.label = label

    @cached_property
    def _programs(self) -> Path:
        return tools.conda_prefix(["anaconda-client>=1.13,<2"], self.settings) / "bin"

    def survey(self, packages: Sequence[Package]) -> list[State]:
        names = sorted({package.artifact.name for package in packages})
        script = scripts.FOLDER / "list_anaconda_files.py"
        try:
            answer = process.capture(
                [self._programs / "python", "-I", script, self.owner, *names], timeout=600
            )
        except process.CommandError as error:
            raise self.explain(error) from error
        listed = {file.basename: file for file in msgspec.json.decode(answer, type=list[_File])}
        states: list[State] = []
        for package in packages:
            file = listed.get(f"{package.path.parent.name}/{package.file_name}")
            if file and not file.sha256:
                with package.path.open("rb") as stream:
                    states.append(state_of(file.md5, digest_of(stream, "md5")))
            else:
                states.append(state_of(file.sha256 if file else None, package.artifact.sha256))
        return states

    def upload(self, packages: Sequence[Package]) -> None:
        if not os.environ.get(self.credentials):
            raise UsageError(f"Set {self.credentials} to upload to {self.name}.")
        client: process.Command = [self._programs / "python", "-I", self._programs / "binstar"]
        options = ["--no-progress", f"--user={self.owner}", f"--label={self.label}"]
        process.capture([*client, "upload", *options, *(package.path.resolve() for package in packages)])
