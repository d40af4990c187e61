"""What a project says of itself, read without running it."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from kbuild.errors import UsageError
from kbuild.tomlfile import read_toml

# Not "dev", which often pins tools that no longer install.
TEST_GROUPS = ("test", "tests", "testing")
_SCRIPTS = ("setup.py", "setup.cfg", "pyproject.toml", "CMakeLists.txt")


class BuildSystem(msgspec.Struct, frozen=True, rename="kebab"):
    requires: list[str] = msgspec.field(default_factory=lambda: ["setuptools"])
    build_backend: str = "setuptools.build_meta:__legacy__"
    backend_path: list[str] = []


def has_gpu_sources(files: Iterable[str]) -> bool:
    return any(name.endswith((".cu", ".hip")) for name in files)


def _pyproject(project: Path) -> dict[str, Any]:
    path = project / "pyproject.toml"
    return read_toml(path) if path.is_file() else {}


def build_system(project: Path) -> BuildSystem:
    try:
        return msgspec.convert(_pyproject(project).get("build-system", {}), BuildSystem)
    except msgspec.ValidationError as error:
        raise UsageError(f"Bad [build-system] table in pyproject.toml: {error}.") from error


def script_text(project: Path) -> str:
    """The build scripts, joined, for searching."""
    paths = (project / name for name in _SCRIPTS)
    return "\n".join(path.read_text(encoding="utf-8", errors="replace") for path in paths if path.is_file())


def requires_python(project: Path) -> str:
    table = _pyproject(project).get("project")
    if isinstance(table, dict) and isinstance(stated := table.get("requires-python"), str):
        return stated
    literal = re.search(
        r"""(?m)^[^#\n]*?python_requires\s*=\s*["']?([<>=!~][^"'#\n]*)""", script_text(project)
    )
    return literal[1].strip() if literal else ""


def test_group(project: Path) -> list[str]:
    """The test dependency group (PEP 735), with git addresses from `tool.uv.sources`."""
    document = _pyproject(project)
    groups = document.get("dependency-groups", {})
    sources = document.get("tool", {}).get("uv", {}).get("sources", {})
    pending, seen, found = [name for name in TEST_GROUPS if name in groups], set(), []
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            for item in groups.get(name, []):
                if isinstance(item, str):
                    found.append(_with_address(item, sources.get(item)))
                else:
                    pending.append(item.get("include-group"))
    return found


def _with_address(name: str, source: object) -> str:
    if not isinstance(source, dict) or "git" not in source:
        return name
    ref = source.get("rev") or source.get("tag") or source.get("branch")
    return f"{name} @ git+{source['git']}" + (f"@{ref}" if ref else "")
