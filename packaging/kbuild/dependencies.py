"""Which packages an artifact needs at run time, and which of those kbuild must build."""

from pathlib import Path

from kbuild.packages import requirements
from kbuild.packages.known import known_modules
from kbuild.wheel import contents


def run_requirements(wheel: Path) -> list[str]:
    """Those that it declares, and the well-known torch packages that it imports without declaring."""
    declared = requirements.declared_in(contents.read_metadata(wheel))
    return declared + undeclared(contents.imported_on_load(wheel), declared)


def undeclared(imported: set[str], declared: list[str]) -> list[str]:
    known = known_modules("companions") | known_modules("extensions")
    names = {
        requirements.name_of(text) for text in declared if "extra" not in str(requirements.parse(text).marker)
    }
    return [known[module] for module in sorted(imported & known.keys()) if known[module] not in names]


def extensions_among(needed: list[str]) -> list[str]:
    return [text for text in needed if requirements.name_of(text) in known_modules("extensions").values()]
