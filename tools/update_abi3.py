"""Rewrites kbuild's table of Python's stable ABI from abi3info, which conda-forge does not carry."""

import textwrap
from pathlib import Path

import abi3info

TABLE = Path(__file__).parents[1] / "packaging/kbuild/data/abi3.toml"
HEAD = "# The symbols of Python's stable ABI, by the release that added them. Made by tools/update_abi3.py.\n"

if __name__ == "__main__":
    added: dict[tuple[int, int], list[str]] = {}
    for symbol, member in (*abi3info.FUNCTIONS.items(), *abi3info.DATAS.items()):
        added.setdefault((member.added.major, member.added.minor), []).append(symbol.name)
    entries = (
        f'"{major}.{minor}" = """\n{textwrap.fill(" ".join(sorted(names)), 110)}\n"""\n'
        for (major, minor), names in sorted(added.items())
    )
    TABLE.write_text(HEAD + "".join(entries))
