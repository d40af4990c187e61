"""Will `import torch` load the libraries that torch came with?"""

import re
from collections.abc import Iterator
from pathlib import Path

from kbuild.advice import facts_of
from kbuild.audit.libraries import Libraries, library_path
from kbuild.binary.elf import Elf
from kbuild.catalogue import finding
from kbuild.environment import Environment
from kbuild.findings import Finding


def check_library_path(environment: Environment) -> Iterator[Finding]:
    """LD_LIBRARY_PATH outranks the RUNPATH by which NVIDIA's libraries find each other."""
    if not (folders := library_path()):
        return
    with Libraries(environment.torch, None) as libraries:
        own = {path.name: path for folder in libraries.torch_folders for path in folder.glob("lib*.so*")}
        for folder in folders:
            others = [
                (folder / name, path)
                for name, path in own.items()
                if re.match("lib(cu|nv|nccl|torch|c10)", name) and _differs(folder / name, path)
            ]
            if lacking := [
                path.name
                for path, theirs in others
                if _lacks_symbols(libraries.open(path), libraries.open(theirs))
            ]:
                evidence = (
                    f"{folder / min(lacking)} is on LD_LIBRARY_PATH, and lacks symbols of torch's copy."
                )
                rest = ":".join(str(other) for other in folders if other != folder)
                facts = facts_of(environment.torch, environment) | {"folder": str(folder)}
                yield finding("cuda-library-shadowed", evidence, "warning", **facts, library_path=rest)


def _differs(path: Path, own: Path) -> bool:
    try:
        return not path.samefile(own) and path.stat().st_size != own.stat().st_size
    except OSError:
        return False


def _lacks_symbols(other: Elf | None, own: Elf | None) -> bool:
    return bool(other and own and not all(map(other.defines, own.symbols.defined)))
