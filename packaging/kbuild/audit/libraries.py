"""The libraries outside a package: torch's, those that came with it, and this machine's."""

import os
import platform
import re
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cache, cached_property
from pathlib import Path

from kbuild.binary.elf import Elf, is_elf, open_elf
from kbuild.environment import Environment, TorchInfo

_DEFAULT_FOLDERS = ("/lib/x86_64-linux-gnu", "/usr/lib/x86_64-linux-gnu", "/lib64", "/usr/lib64", "/usr/lib")


@cache
def _system_folders() -> list[Path]:
    """Those that ldconfig knows, then the loader's own."""
    cached = []
    with suppress(OSError):
        cached = re.findall(rb"\0(/[^\0]+)/", Path("/etc/ld.so.cache").read_bytes())
    return list(map(Path, dict.fromkeys([*map(os.fsdecode, cached), *_DEFAULT_FOLDERS])))


def library_path() -> list[Path]:
    return [Path(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]


class Libraries(ExitStack):
    """Finds libraries by name, and keeps them open until the block ends."""

    def __init__(self, torch: TorchInfo | None, environment: Environment | None) -> None:
        super().__init__()
        self.torch, self.environment = torch, environment
        self._opened: dict[Path, Elf | None] = {}
        self._listings: dict[Path, set[str]] = {}

    def __enter__(self) -> "Libraries":
        return self

    def open(self, path: Path) -> Elf | None:
        if path not in self._opened:
            self._opened[path] = (
                self.enter_context(open_elf(path)) if os.access(path, os.R_OK) and is_elf(path) else None
            )
        return self._opened[path]

    def _listing(self, folder: Path) -> set[str]:
        if folder not in self._listings:
            self._listings[folder] = set()
            with suppress(OSError):
                self._listings[folder] = set(os.listdir(folder))
        return self._listings[folder]

    def _first(self, name: str, folders: Iterable[Path]) -> Elf | None:
        found = (self.open(folder / name) for folder in folders if name in self._listing(folder))
        return next((elf for elf in found if elf and elf.machine == platform.machine()), None)

    @cached_property
    def torch_folders(self) -> list[Path]:
        """Where torch finds its own libraries, which are all loaded by the time an extension is."""
        if not self.torch:
            return []
        root = Path(self.torch.root)
        folders = [root / "lib", *root.parent.glob("nvidia/*/lib"), *root.parent.glob("_rocm_sdk_*/lib")]
        return folders + [prefix / "lib" for prefix in root.parents[3:4] if (prefix / "conda-meta").is_dir()]

    def from_torch(self, name: str) -> Elf | None:
        if found := self._first(name, self.torch_folders):
            return found
        # ROCm's libraries lie there under bare names, and answer to their sonames once loaded.
        bare = self._first(name.partition(".so")[0] + ".so", self.torch_folders[:1])
        return bare if bare and bare.soname == name else None

    @cached_property
    def loaded_by_torch(self) -> set[str]:
        """Names alone, since a torch may be installed without its CUDA packages."""
        return self.closure(["libtorch_global_deps.so", "libtorch_python.so", "libtorch.so"])[0]

    @cached_property
    def torch_string_abi(self) -> int:
        """torch's value of _GLIBCXX_USE_CXX11_ABI."""
        c10 = self.from_torch("libc10.so")
        return int(c10 is None or any("St7__cxx11" in name for name in c10.symbols.defined))

    def from_machine(self, name: str) -> Elf | None:
        # conda's Python makes the loader look in its own `lib` first.
        base = Path(self.environment.base_prefix) if self.environment else None
        own = [base / "lib"] if base and (base / "conda-meta").is_dir() else []
        return self._first(name, [*own, *library_path(), *_system_folders()])

    def closure(self, names: Iterable[str]) -> tuple[set[str], list[Elf]]:
        """The names of these libraries and of all that they need, and those of them that were found."""
        pending = list(dict.fromkeys(names))
        seen, found = set(pending), []
        for name in pending:
            if elf := self.from_torch(name) or self.from_machine(name):
                found.append(elf)
                pending += [needed for needed in elf.needed if needed not in seen]
                seen.update(elf.needed)
        return seen, found
