"""Everything that kbuild wants to know of one native file, as a value."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kbuild.binary.elf import Elf, open_elf
from kbuild.binary.gpu_code import read_cuda_code, read_hip_archs

# PEP 793 adds the second hook in Python 3.15.
_MODULE_HOOKS = ("PyInit_", "PyModExport_")
_NO_GPU_SUPPORT = re.compile(rb"ot compiled with (GPU|CUDA) support")


@dataclass(frozen=True, kw_only=True)
class Binary:
    name: str
    machine: str
    """x86_64, aarch64 and so on; cuda or amdgpu for a file of bare GPU code."""
    needed: tuple[str, ...]
    rpaths: tuple[str, ...]
    soname: str | None
    undefined: frozenset[str] = field(repr=False)
    """Symbols that must come from elsewhere."""
    weak: frozenset[str] = field(repr=False)
    """Symbols that are used if something defines them."""
    versioned: frozenset[str] = field(repr=False)
    """The undefined symbols that the linker found in a library with symbol versions."""
    defined: frozenset[str] = field(repr=False)
    required_versions: Mapping[str, frozenset[str]] = field(hash=False)
    """By library: {"libc.so.6": {"GLIBC_2.28", ...}}."""
    python_modules: tuple[str, ...]
    cuda_archs: tuple[str, ...]
    ptx_archs: tuple[str, ...]
    ptx_isa: tuple[int, int] | None
    """The newest PTX language version in the file, which a driver must know to compile it."""
    hip_archs: tuple[str, ...]
    refuses_gpus: bool
    """It holds no GPU code, but does hold the error with which a CPU-only build turns GPU tensors away."""

    @property
    def gpu_archs(self) -> tuple[str, ...]:
        return (*self.cuda_archs, *self.ptx_archs, *self.hip_archs)

    @property
    def is_host_code(self) -> bool:
        return self.machine not in ("cuda", "amdgpu")


def read_binary(path: Path) -> Binary:
    """Raises DamagedBinaryError for a file that is no sound ELF file."""
    with open_elf(path) as elf:
        return describe(elf)


def describe(elf: Elf) -> Binary:
    symbols, cuda = elf.symbols, read_cuda_code(elf)
    modules = {name.partition("_")[2] for name in symbols.defined if name.startswith(_MODULE_HOOKS)}
    hip_archs = read_hip_archs(elf)
    constants = None if cuda.archs or cuda.ptx_archs or hip_archs else elf.section(".rodata")
    return Binary(
        name=elf.name,
        machine=elf.machine,
        needed=elf.needed,
        rpaths=elf.rpaths,
        soname=elf.soname,
        undefined=symbols.undefined,
        weak=symbols.weak,
        versioned=symbols.versioned,
        defined=symbols.defined,
        required_versions=elf.required_versions,
        python_modules=tuple(sorted(modules)),
        cuda_archs=cuda.archs,
        ptx_archs=cuda.ptx_archs,
        ptx_isa=cuda.ptx_isa,
        hip_archs=hip_archs,
        refuses_gpus=bool(constants and _NO_GPU_SUPPORT.search(elf.data, *constants)),
    )
