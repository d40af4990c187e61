"""The parts of an ELF file that the dynamic loader uses.

Tables are unpacked in bulk from a memory map. libtorch has over 100,000 dynamic symbols, which takes a
general ELF library seconds and this reader a few hundredths of one.
"""

from __future__ import annotations

import mmap
import os
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from kbuild.errors import KbuildError

MAGIC = b"\x7fELF"
MAX_NAME_BYTES = 1 << 16

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<I4xQQ8xQ16x")  # type, offset, address, size in the file
_SECTION = struct.Struct("<II16xQQ24x")  # name, type, offset, size
_SECTION_FLAGS = struct.Struct("<8xQ48x")
_DYNAMIC = struct.Struct("<qQ")
_SYMBOL = struct.Struct("<IBxH16x")  # name, binding and type, section
_VERNEED = struct.Struct("<2xHIII")  # count, file, first entry, next
_VERNAUX = struct.Struct("<4xH2xII")  # flags, name, next
_VERDEF = struct.Struct("<12xII")  # first entry, next
_HALF, _WORD = struct.Struct("<H"), struct.Struct("<I")
_GNU_HASH = struct.Struct("<III4x")  # buckets, first hashed symbol, Bloom words

_PT_LOAD, _PT_DYNAMIC = 1, 2
_SHT_NOBITS, _SHT_DYNSYM = 8, 11
_DT_NEEDED, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ = 1, 4, 5, 6, 10
_DT_SONAME, _DT_RPATH, _DT_RUNPATH = 14, 15, 29
_DT_GNU_HASH, _DT_VERSYM, _DT_VERDEF, _DT_VERNEED = 0x6FFFFEF5, 0x6FFFFFF0, 0x6FFFFFFC, 0x6FFFFFFE
_STB_LOCAL, _STB_WEAK = 0, 2
_STT_OBJECT, _STT_TLS = 1, 6
_SHF_GROUP = 0x200
_VER_FLG_WEAK = 2
_MACHINES = {3: "i686", 21: "ppc64le", 22: "s390x", 62: "x86_64", 183: "aarch64", 190: "cuda", 224: "amdgpu"}

Data = mmap.mmap | bytes


class DamagedBinaryError(KbuildError):
    """A native file is cut short, or its tables contradict each other."""


class Section(NamedTuple):
    start: int
    end: int


class Symbols(NamedTuple):
    defined: frozenset[str]
    undefined: frozenset[str]
    weak: frozenset[str]
    versioned: frozenset[str]


def is_elf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


@contextmanager
def open_elf(path: Path, name: str = "") -> Iterator[Elf]:
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size == 0:
            raise DamagedBinaryError(f"{path.name} is damaged: it is empty")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield Elf(data, name or path.name)


@lru_cache(maxsize=1 << 12)
def _gnu_hash_of(name: str) -> int:
    code = 5381
    for byte in name.encode():
        code = (code * 33 + byte) & 0xFFFFFFFF
    return code


class Elf:
    """A view of one file. Each table is read when first asked for, and every offset is checked."""

    def __init__(self, data: Data, name: str) -> None:
        self.data, self.name = data, name
        # Names may overlap, so a crafted table could otherwise expand to the square of its size.
        self._name_budget = 8 * len(data) + MAX_NAME_BYTES
        if data[:4] != MAGIC or len(data) < 20:
            raise self.damaged("it has no ELF header")
        if data[4] not in (1, 2) or data[5] not in (1, 2):
            raise self.damaged("its header names no word size or byte order")
        number = int.from_bytes(data[18:20], "little" if data[5] == 1 else "big")
        self.machine = _MACHINES.get(number, f"machine-{number}")
        self._segments: list[tuple[int, int, int, int]] = []
        self._sections: list[tuple[int, int, int, int]] = []
        self._section_names = self._sections_at = 0
        # torch runs only on 64-bit little-endian hosts; of other files the machine is all that matters.
        if data[4:6] == b"\x02\x01" and self.machine not in ("cuda", "amdgpu"):
            self._read_headers()

    def damaged(self, reason: str) -> DamagedBinaryError:
        return DamagedBinaryError(f"{self.name} is damaged: {reason}")

    def unpack(self, layout: struct.Struct, offset: int) -> tuple[Any, ...]:
        return layout.unpack(self._slice(offset, layout.size))

    def _slice(self, offset: int, size: int) -> bytes:
        if offset + size > len(self.data):
            raise self.damaged(f"a table at byte {offset} runs past its end; is it cut short?")
        return self.data[offset : offset + size]

    def _table(self, layout: struct.Struct, offset: int, count: int) -> Iterator[Any]:
        return layout.iter_unpack(self._slice(offset, layout.size * count))

    def _read_headers(self) -> None:
        *_, segments_at, sections_at, _, _, _, segments, _, sections, names = self.unpack(_HEADER, 0)
        self._segments = list(self._table(_SEGMENT, segments_at, segments))
        self._sections = list(self._table(_SECTION, sections_at, sections))
        self._section_names, self._sections_at = names, sections_at
        for kind, offset, _, size in self._segments:
            if kind == _PT_LOAD and size and offset + size > len(self.data):
                raise self.damaged("a segment runs past its end; is it cut short?")

    def section(self, name: str) -> Section | None:
        if self._section_names >= len(self._sections):
            return None
        names_at = self._sections[self._section_names][2]
        wanted = name.encode() + b"\0"
        for name_at, kind, offset, size in self._sections:
            start = names_at + name_at
            if kind != _SHT_NOBITS and self.data[start : start + len(wanted)] == wanted:
                if offset + size > len(self.data):
                    raise self.damaged(f"section {name} runs past its end")
                return Section(offset, offset + size)
        return None

    @cached_property
    def _dynamic(self) -> dict[int, list[int]]:
        entries: dict[int, list[int]] = defaultdict(list)
        found = next((segment for segment in self._segments if segment[0] == _PT_DYNAMIC), None)
        if found:
            for tag, value in self._table(_DYNAMIC, found[1], found[3] // _DYNAMIC.size):
                if tag == 0:
                    break
                entries[tag].append(value)
        return dict(entries)

    def _offset(self, tag: int) -> int:
        """Where in the file the table that a dynamic entry points to begins."""
        for address in self._dynamic.get(tag, [])[:1]:
            for kind, offset, start, size in self._segments:
                if kind == _PT_LOAD and start <= address < start + size:
                    return offset + address - start
        raise self.damaged(f"dynamic table {tag:#x} lies in no segment")

    @cached_property
    def _strings(self) -> Section:
        start = self._offset(_DT_STRTAB)
        return Section(start, min(start + self._dynamic.get(_DT_STRSZ, [0])[0], len(self.data)))

    def _string(self, index: int) -> str:
        first, last = self._strings
        start = min(first + index, last)
        end = self.data.find(b"\0", start, last)
        self._name_budget -= end - start + 1
        if not 0 <= end - start <= MAX_NAME_BYTES or self._name_budget < 0:
            raise self.damaged("its table of names is corrupt")
        return self.data[start:end].decode(errors="replace")

    def _named(self, tag: int) -> tuple[str, ...]:
        return tuple(map(self._string, self._dynamic.get(tag, ())))

    @cached_property
    def needed(self) -> tuple[str, ...]:
        return self._named(_DT_NEEDED)

    @property
    def soname(self) -> str | None:
        return next(iter(self._named(_DT_SONAME)), None)

    @property
    def has_runpath(self) -> bool:
        """A RUNPATH is searched after LD_LIBRARY_PATH, and an RPATH before it."""
        return _DT_RUNPATH in self._dynamic

    @property
    def rpaths(self) -> tuple[str, ...]:
        lists = self._named(_DT_RUNPATH if self.has_runpath else _DT_RPATH)
        return tuple(entry for text in lists if text for entry in text.split(":"))

    @cached_property
    def _gnu_hash(self) -> tuple[int, int, int]:
        """The number of buckets, the first hashed symbol, and where the buckets begin."""
        table = self._offset(_DT_GNU_HASH)
        buckets, first, bloom = self.unpack(_GNU_HASH, table)
        return buckets, first, table + _GNU_HASH.size + 8 * bloom

    def _hash_chain(self, index: int) -> Iterator[tuple[int, int]]:
        """The symbols of one bucket, from `index` on, with their hashes less the lowest bit."""
        buckets, first, buckets_at = self._gnu_hash
        while index >= max(first, 1):
            (code,) = self.unpack(_WORD, buckets_at + 4 * (buckets + index - first))
            yield index, code >> 1
            if code & 1:
                return
            index += 1

    def defines(self, name: str) -> bool:
        """Looks one symbol up as the loader does, which spares reading all of a large library's."""
        if _DT_GNU_HASH not in self._dynamic or not self._gnu_hash[0]:
            return name in self.symbols.defined
        buckets, _, buckets_at = self._gnu_hash
        wanted = _gnu_hash_of(name)
        for index, code in self._hash_chain(self.unpack(_WORD, buckets_at + 4 * (wanted % buckets))[0]):
            if code == wanted >> 1:
                name_at, _, section = self.unpack(_SYMBOL, self._offset(_DT_SYMTAB) + index * _SYMBOL.size)
                start, spelled = self._strings.start + name_at, name.encode() + b"\0"
                if section and self.data[start : start + len(spelled)] == spelled:
                    return True
        return False

    def _symbol_count(self) -> int:
        for _, kind, _, size in self._sections:
            if kind == _SHT_DYNSYM:
                return size // _SYMBOL.size
        # Section headers are optional. Without them, only the hash table knows how many symbols there are.
        if _DT_HASH in self._dynamic:
            return int(self.unpack(_WORD, self._offset(_DT_HASH) + 4)[0])
        buckets, first, buckets_at = self._gnu_hash
        last = max((start for (start,) in self._table(_WORD, buckets_at, buckets)), default=0)
        return max((index + 1 for index, _ in self._hash_chain(last)), default=first)

    @cached_property
    def symbols(self) -> Symbols:
        defined, undefined, weak, versioned = groups = tuple(list[int]() for _ in Symbols._fields)
        if _DT_SYMTAB in self._dynamic:
            table = self._table(_SYMBOL, self._offset(_DT_SYMTAB), self._symbol_count())
            versions_at = self._offset(_DT_VERSYM) if _DT_VERSYM in self._dynamic else None
            for index, (name, info, section) in enumerate(table):
                binding = info >> 4
                if name and binding != _STB_LOCAL:
                    (defined if section else weak if binding == _STB_WEAK else undefined).append(name)
                    # Versions 0 and 1 mean none.
                    if not section and versions_at and self.unpack(_HALF, versions_at + 2 * index)[0] > 1:
                        versioned.append(name)
        return Symbols(*(frozenset(map(self._string, names)) for names in groups))

    def merged_variables(self) -> Iterator[tuple[bytes, int]]:
        """An object's variables of which a link keeps one copy: their names, and their symbols' places."""
        table, names = self.section(".symtab"), self.section(".strtab")
        if not table or not names:
            raise self.damaged("it has no table of symbols, or too many sections")
        flags = [flag for (flag,) in self._table(_SECTION_FLAGS, self._sections_at, len(self._sections))]
        symbols = self._table(_SYMBOL, table.start, (table.end - table.start) // _SYMBOL.size)
        for index, (name, info, section) in enumerate(symbols):
            is_weak_variable = info >> 4 == _STB_WEAK and info & 15 in (_STT_OBJECT, _STT_TLS)
            if is_weak_variable and section < len(flags) and flags[section] & _SHF_GROUP:
                start = names.start + name
                yield self.data[start : self.data.find(b"\0", start)], table.start + index * _SYMBOL.size

    def _chain(self, layout: struct.Struct, offset: int) -> Iterator[tuple[int, tuple[Any, ...]]]:
        """Follows records whose last field is the distance to the next."""
        while True:
            record = self.unpack(layout, offset)
            self._name_budget -= layout.size
            if self._name_budget < 0:
                raise self.damaged("its table of symbol versions is corrupt")
            yield offset, record
            if not record[-1]:
                return
            offset += record[-1]

    @property
    def required_versions(self) -> dict[str, frozenset[str]]:
        """The symbol versions, such as GLIBC_2.28, that each library must define for this file to load."""
        if _DT_VERNEED not in self._dynamic:
            return {}
        required: dict[str, set[str]] = defaultdict(set)
        for offset, (count, library, first, _) in self._chain(_VERNEED, self._offset(_DT_VERNEED)):
            entries = self._chain(_VERNAUX, offset + first) if count else ()
            required[self._string(library)].update(
                self._string(name) for _, (flags, name, _) in entries if not flags & _VER_FLG_WEAK
            )
        return {library: frozenset(names) for library, names in required.items()}

    @property
    def defined_versions(self) -> frozenset[str]:
        if _DT_VERDEF not in self._dynamic:
            return frozenset()
        return frozenset(
            self._string(self.unpack(_WORD, offset + first)[0])
            for offset, (first, _) in self._chain(_VERDEF, self._offset(_DT_VERDEF))
        )
