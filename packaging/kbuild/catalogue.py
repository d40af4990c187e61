"""The kinds of failure in `data/kinds.toml`, and findings made from them."""

import tomllib
from functools import cache
from typing import Literal

import msgspec

from kbuild.advice import write_fix
from kbuild.findings import Finding, Severity
from kbuild.versions import DATA

Stage = Literal["setup", "compile", "link", "package", "import", "run"]


class Sign(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    match: str
    near: str = ""


class Kind(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The head of `data/kinds.toml` explains the fields."""

    stage: Stage
    caught: str
    looks: list[str]
    cause: str
    fixes: list[str]
    signs: list[str | Sign] = []
    headers: list[str | Sign] = []
    warns: list[str | Sign] = []

    @property
    def after_install(self) -> bool:
        return self.stage in ("import", "run")


@cache
def kinds() -> dict[str, Kind]:
    return msgspec.convert(tomllib.loads((DATA / "kinds.toml").read_text("utf-8")), dict[str, Kind])


def finding(kind: str, evidence: str, severity: Severity = "error", /, **facts: str) -> Finding:
    """A finding whose fix is the most specific one that these facts allow.

    A fact that is empty, or that a command would take for an option, counts as unknown.
    """
    entry = kinds()[kind]
    defaults = {"project": "PACKAGE" if entry.after_install or entry.stage == "package" else "."}
    known = {name: value for name, value in facts.items() if value and value[0] != "-"}
    return Finding(kind, severity, evidence, write_fix(entry.fixes, defaults | known))


def note(kind: str, evidence: str) -> Finding:
    """A fact worth showing, with nothing to fix."""
    return Finding(kind, "info", evidence, "")
