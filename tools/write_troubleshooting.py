"""Writes docs/troubleshooting.md from kbuild's catalogue of kinds."""

import re
from pathlib import Path

from kbuild.catalogue import Kind, finding, kinds

PAGE = Path(__file__).parents[1] / "docs/troubleshooting.md"
HEAD = """\
# Troubleshooting

<!-- Made from packaging/kbuild/data/kinds.toml by tools/write_troubleshooting.py. -->

Search this page for your error, or let `kbuild explain LOG` find it. The fixes here are the general ones: the
commands in [Diagnosing failures](diagnosing.md) fill in your package, versions and paths.
"""
STAGES = {
    "setup": "Before the first compile",
    "compile": "Compiling",
    "link": "Linking",
    "package": "In the package",
    "import": "Importing",
    "run": "Running",
}


def _literal(text: str) -> str:
    """Keeps Markdown from reading commands as emphasis, links, tags or mathematics."""
    parts = re.split(r"(`[^`]*`)", text)
    return "".join(
        part if part.startswith("`") else re.sub(r"([*<$\[]|\b_)", r"\\\1", part) for part in parts
    )


def _entry(name: str, kind: Kind) -> str:
    commands = [f"`kbuild {word}`" for word in kind.caught.split() if word != "prevented"]
    caught = f"Found by {', '.join(commands)}." + " A kbuild build avoids it." * ("prevented" in kind.caught)
    looks = "".join(f"    {line}\n" for line in kind.looks)
    lines = finding(name, "").fix.splitlines()
    fix = "\n\n".join(f"  {line}" if line.startswith("  ") else _literal(line) for line in lines)
    cause = _literal(kind.cause)
    return f"### `{name}`\n\n{looks}\n{cause}\n\n**Fix:** {fix}\n\n{caught}\n"


def page() -> str:
    sections = [HEAD]
    for stage, title in STAGES.items():
        sections.append(f"## {title}\n")
        sections += [_entry(name, kind) for name, kind in kinds().items() if kind.stage == stage]
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
