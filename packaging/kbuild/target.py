"""Targets and accelerators as values, with their spellings."""

import re
from functools import cache
from typing import Literal, Self

import msgspec

from kbuild.errors import UsageError, did_you_mean

Format = Literal["wheel", "conda"]
AccelKind = Literal["cpu", "cuda", "rocm"]


@cache
def numbers(version: str) -> tuple[int, ...]:
    """The leading integers of a version: (3, 13) for `3.13t`, and (2, 11, 0) for `2.11.0+cu130`."""
    match = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, match[0].split("."))) if match else ()


@cache
def minor(version: str) -> str:
    """`2.11` for `2.11.0+cu130`."""
    return ".".join(map(str, numbers(version)[:2]))


class Accel(msgspec.Struct, frozen=True):
    """An accelerator. `version` is empty for the CPU, and for plain `cuda` or `rocm`."""

    kind: AccelKind
    version: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        word = text.strip().lower()
        if word == "cpu":
            return cls("cpu")
        if word == "cuda":
            return cls("cuda")
        if match := re.fullmatch(r"cu(\d\d)(\d)|(?:cuda|cu)(\d\d)\.(\d)", word):
            return cls("cuda", ".".join(filter(None, match.groups())))
        if match := re.fullmatch(r"rocm(\d+\.\d+(\.\d+)?)?", word):
            return cls("rocm", match[1] or "")
        hint = did_you_mean(word, ["cpu", "cuda", "rocm", "cu130", "rocm7.2"])
        raise UsageError(f"Unknown accelerator {text!r}: write cpu, cuda, rocm, cu130 or rocm7.2.{hint}")

    @property
    def major(self) -> int:
        return numbers(self.version)[0] if self.version else 0

    def __str__(self) -> str:
        if self.kind == "cuda" and self.version:
            return "cu" + self.version.replace(".", "")
        return self.kind + self.version


class Target(msgspec.Struct, frozen=True):
    """One cell of the matrix. `torch` is a minor release, or a patch release where one was asked for."""

    python: str
    torch: str
    accel: str
    format: Format = "wheel"

    @classmethod
    def parse(cls, target_id: str) -> Self:
        match = re.fullmatch(r"py(\d)(\d+t?)-torch([\d.]+)-([\w.]+)-(wheel|conda)", target_id.strip().lower())
        if not match:
            raise UsageError(f"{target_id!r} is not a target id; one reads py312-torch2.11-cu130-wheel.")
        format: Format = "wheel" if match[5] == "wheel" else "conda"
        return cls(f"{match[1]}.{match[2]}", match[3], str(Accel.parse(match[4])), format)

    @property
    def id(self) -> str:
        return f"py{self.python.replace('.', '')}-torch{minor(self.torch)}-{self.accel}-{self.format}"

    @property
    def accelerator(self) -> Accel:
        return _parsed(self.accel)


_parsed = cache(Accel.parse)
