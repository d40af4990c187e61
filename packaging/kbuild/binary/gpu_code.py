"""The GPU targets in a file's CUDA fatbins and HIP offload bundles. Only their headers are read."""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kbuild.binary.elf import MAGIC, Elf

# NVIDIA does not document this layout; the tests hold it against nvcc's output and cuobjdump's listing.
_FATBIN_MAGIC = b"\x50\xed\x55\xba"
_FATBIN = struct.Struct("<6xHQ")  # header size, size of the entries
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ")  # kind, header size, size, minor, major, architecture, flags
_PTX, _CUBIN = 1, 2
_ARCH_SPECIFIC, _FAMILY_SPECIFIC = 1 << 20, 1 << 21
_LARGEST_EMPTY_CUBIN = 4096

# Described in clang's "Clang Offload Bundler" manual.
_BUNDLE_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
_BUNDLE_START = re.compile(_BUNDLE_MAGIC + rb"|CCOB[\x01-\x03]\x00[\x00\x01]\x00")
_BUNDLE_ENTRY = struct.Struct("<QQQ")  # offset, size, length of the id that follows
_COMPRESSED = struct.Struct("<4xHH")  # version, method
_COMPRESSED_HEADER_BYTES = {1: 20, 2: 24, 3: 32}
_TOTAL_SIZE = {2: struct.Struct("<8xI"), 3: struct.Struct("<8xQ")}
_INDEX_BYTES = 1 << 14  # A bundle's index: room for 250 targets.
_FIRST_BLOCK_BYTES = 1 << 18  # zstd yields nothing until it has a whole block, of up to 128 KiB.
_GFX = re.compile(rb"gfx[0-9a-f]+(?:-[0-9]+)?(?:-generic)?")


class CudaCode(NamedTuple):
    archs: tuple[str, ...] = ()
    ptx_archs: tuple[str, ...] = ()
    ptx_isa: tuple[int, int] | None = None


def sort_archs(names: Iterable[str]) -> tuple[str, ...]:
    """Oldest first: sm_90 before sm_100, and gfx90a before gfx1100."""
    return tuple(sorted(set(names), key=lambda name: (len(name.rstrip("af") if "_" in name else name), name)))


def read_cuda_code(elf: Elf) -> CudaCode:
    section = elf.section(".nv_fatbin")
    if section is None:
        return CudaCode()
    cubins: set[str] = set()
    empty_cubins: set[str] = set()
    ptx: set[str] = set()
    isa = None
    position = section.start
    while (position := elf.data.find(_FATBIN_MAGIC, position, section.end)) >= 0:
        header_size, size = elf.unpack(_FATBIN, position)
        position += header_size
        end = position + size
        if header_size < _FATBIN.size or end > section.end:
            raise elf.damaged("a CUDA fatbin runs past its section")
        while position < end:
            kind, header_size, size, minor, major, number, flags = elf.unpack(_ENTRY, position)
            code = position + header_size
            position = code + size
            if header_size < _ENTRY.size or position > end:
                raise elf.damaged("a CUDA fatbin's entry is corrupt")
            suffix = "a" if flags & _ARCH_SPECIFIC else "f" if flags & _FAMILY_SPECIFIC else ""
            if kind == _PTX:
                ptx.add(f"compute_{number}{suffix}")
                isa = max(isa or (0, 0), (major, minor))
            elif kind == _CUBIN:
                small = elf.data[code:position] if size <= _LARGEST_EMPTY_CUBIN else b""
                empty = small.startswith(MAGIC) and b".text." not in small
                (empty_cubins if empty else cubins).add(f"sm_{number}{suffix}")
    # Linking with nvcc adds a cubin without kernels for its default target, which no kernel can run on.
    return CudaCode(sort_archs(cubins if cubins or ptx else empty_cubins), sort_archs(ptx), isa)


def read_hip_archs(elf: Elf) -> tuple[str, ...]:
    section = elf.section(".hip_fatbin")
    if section is None:
        return ()
    archs: set[str] = set()
    position = section.start
    while found := _BUNDLE_START.search(elf.data, position, section.end):
        start = found.start()
        compressed = found.group() != _BUNDLE_MAGIC
        if compressed:
            index, size = _decompress_index(elf, start)
        else:
            index, size = elf.data[start : start + _INDEX_BYTES], 0
        for code_end, target in _bundle_entries(elf, index):
            if gfx := _GFX.search(target):
                archs.add(gfx.group().decode())
            if not compressed:
                size = max(size, code_end)
        if start + size > section.end:
            raise elf.damaged("a HIP bundle runs past its section")
        position = max(start + size, found.end())
    return sort_archs(archs)


def _bundle_entries(elf: Elf, index: bytes) -> Iterator[tuple[int, bytes]]:
    if not index.startswith(_BUNDLE_MAGIC):
        raise elf.damaged("a HIP bundle has no header")
    position = len(_BUNDLE_MAGIC) + 8
    for _ in range(int.from_bytes(index[position - 8 : position], "little")):
        if position + _BUNDLE_ENTRY.size > len(index):
            raise elf.damaged("a HIP bundle's index is corrupt")
        offset, size, length = _BUNDLE_ENTRY.unpack_from(index, position)
        position += _BUNDLE_ENTRY.size + length
        yield offset + size, index[position - length : position]


def _decompress_index(elf: Elf, start: int) -> tuple[bytes, int]:
    """The beginning of a compressed bundle, and its size in the file (0 where the format has none)."""
    import zstandard

    version, method = elf.unpack(_COMPRESSED, start)
    size = elf.unpack(_TOTAL_SIZE[version], start)[0] if version in _TOTAL_SIZE else 0
    limit = min(size or _FIRST_BLOCK_BYTES, _FIRST_BLOCK_BYTES)
    packed = elf.data[start + _COMPRESSED_HEADER_BYTES[version] : start + limit]
    try:
        if method == 0:
            return zlib.decompressobj().decompress(packed, _INDEX_BYTES), size
        return zstandard.ZstdDecompressor().stream_reader(packed).read(_INDEX_BYTES), size
    except (zlib.error, zstandard.ZstdError) as error:
        raise elf.damaged(f"a HIP bundle does not decompress ({error})") from error
