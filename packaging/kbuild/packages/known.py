"""The table of well-known modules in `data/modules.toml`."""

from functools import cache
from typing import Literal

from kbuild.tomlfile import read_toml
from kbuild.versions import DATA


@cache
def known_modules(kind: Literal["build", "companions", "extensions", "conda"]) -> dict[str, str]:
    table: dict[str, str] = read_toml(DATA / "modules.toml")[kind]
    return table
