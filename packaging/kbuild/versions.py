"""The table of torch and CUDA releases in `data/versions.toml`."""

from functools import cache
from pathlib import Path
from typing import Literal

import msgspec

from kbuild.errors import UsageError
from kbuild.target import numbers
from kbuild.tomlfile import read_toml

DATA = Path(__file__).parent / "data"


class TorchRelease(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    python: str
    accel: str
    default: str

    @property
    def pythons(self) -> list[str]:
        return self.python.split()

    @property
    def accels(self) -> list[str]:
        return ["cpu", *self.accel.split()]


class CudaRelease(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    gcc: int
    clang: int
    driver: str
    archs: str


class Rocm(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    archs: str


class Versions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format: Literal[1]
    torch: dict[str, TorchRelease]
    cuda: dict[str, CudaRelease]
    rocm: Rocm

    def cuda_release(self, version: str) -> CudaRelease:
        """The facts of the newest listed release that is not newer than `version`."""
        listed = sorted(self.cuda, key=numbers)
        older = [name for name in listed if numbers(name) <= numbers(version)]
        return self.cuda[older[-1] if older else listed[0]]


@cache
def load_versions(override: str = "") -> Versions:
    table = read_toml(DATA / "versions.toml")
    for key, value in (read_toml(Path(override)) if override else {}).items():
        table[key] = table[key] | value if isinstance(value, dict) and key in table else value
    try:
        return msgspec.convert(table, Versions)
    except msgspec.ValidationError as error:
        raise UsageError(f"{override} is not a table of versions: {error}.") from error
