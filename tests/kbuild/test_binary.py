"""The reader of native files, held against pyelftools and against what the compilers were asked for."""

import struct
import subprocess
import zlib
from pathlib import Path

import pytest
import zstandard
from elftools.elf.elffile import ELFFile
from miniatures import (
    LINK_C10,
    SOUND,
    TORCH,
    calling,
    compile_cuda,
    compile_library,
    compile_module,
    stand_in,
)

from kbuild.binary import is_elf, platform_tag, read_binary
from kbuild.binary.elf import open_elf
from kbuild.binary.symbols import demangle


def test_agrees_with_pyelftools():
    path = Path(TORCH.root, "lib/libc10.so")
    ours = read_binary(path)
    with path.open("rb") as file:
        elf = ELFFile(file)
        symbols = [
            s
            for s in elf.get_section_by_name(".dynsym").iter_symbols()
            if s["st_info"]["bind"] != "STB_LOCAL"
        ]
        needed = [tag.needed for tag in elf.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")]
        versions = {
            need.name: {each.name for each in entries}
            for need, entries in elf.get_section_by_name(".gnu.version_r").iter_versions()
        }
    assert ours.defined == {symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}
    assert ours.undefined | ours.weak == {
        symbol.name for symbol in symbols if symbol["st_shndx"] == "SHN_UNDEF"
    }
    assert (list(ours.needed), ours.required_versions, ours.soname) == (needed, versions, "libc10.so")
    with open_elf(path) as elf:
        assert all(map(elf.defines, ours.defined))
        assert not any(map(elf.defines, ours.undefined))


@pytest.mark.parametrize("style", ["gnu", "sysv"])
def test_section_headers_are_optional(tmp_path, style):
    path = compile_module(
        tmp_path / "a", SOUND, *LINK_C10, f"-Wl,--hash-style={style},-rpath,$ORIGIN:/opt/lib"
    )
    whole = read_binary(path)
    assert (whole.python_modules, whole.rpaths) == (("_C",), ("$ORIGIN", "/opt/lib"))
    data = bytearray(path.read_bytes())
    data[40:48], data[60:64] = bytes(8), bytes(4)
    path.write_bytes(data)
    assert read_binary(path) == whole
    assert is_elf(path)
    assert not is_elf(Path(__file__))


@pytest.mark.parametrize(
    ("soname", "version", "tag"),
    [
        ("libc10.so", "", "manylinux_2_17"),
        ("libcudart.so.13", "libcudart.so.13", "manylinux_2_17"),
        ("libm.so.6", "GLIBC_2.29", "manylinux_2_31"),
        ("libstdc++.so.6", "GLIBCXX_3.4.29", "manylinux_2_34"),
        ("libstdc++.so.6", "GLIBCXX_3.4.99", "linux"),
        ("libpartition.so.5", "", "linux"),
    ],
)
def test_platform_tag(tmp_path, soname, version, tag):
    library = stand_in(tmp_path, soname, "f", version)
    binary = read_binary(compile_library(tmp_path / "a.so", calling("f"), "-nostdlib", library))
    assert platform_tag([binary]) == f"{tag}_x86_64"
    if soname == "libpartition.so.5":
        assert platform_tag([binary, read_binary(library)]) == "manylinux_2_17_x86_64"


def test_cuda_targets(tmp_path, cuda_13):
    codes = [
        "arch=compute_80,code=[sm_86,compute_80]",
        "arch=compute_90a,code=sm_90a",
        "arch=compute_100f,code=sm_100f",
    ]
    flags = [f"-gencode={code}" for code in codes]
    binary = read_binary(compile_cuda(cuda_13, tmp_path / "a.so", *flags, "-Xfatbin=-compress-all"))
    assert (binary.cuda_archs, binary.ptx_archs) == (("sm_86", "sm_90a", "sm_100f"), ("compute_80",))
    assert binary.ptx_isa == (9, 0)


def hip_bundle(*targets):
    ids = [
        b"host-x86_64-unknown-linux--",
        *(b"hipv4-amdgcn-amd-amdhsa--" + name.encode() for name in targets),
    ]
    index = b"".join(struct.pack("<QQQ", 4096, 8, len(name)) + name for name in ids)
    return (b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", len(ids)) + index).ljust(8192, b"\0")


def with_section(folder, name, content):
    (folder / "section").write_bytes(content)
    path = compile_library(folder / "a.so", "int x;")
    subprocess.run(["objcopy", f"--add-section={name}={folder / 'section'}", path], check=True)
    return path


def test_hip_bundles_of_every_format(tmp_path):
    first, second, third = (
        zlib.compress(hip_bundle("gfx906")),
        zstandard.compress(hip_bundle("gfx942")),
        zstandard.compress(hip_bundle("gfx11-generic")),
    )
    bundles = [
        hip_bundle("gfx90a:xnack-", "gfx1100"),
        b"CCOB" + struct.pack("<HHIQ", 1, 0, 8192, 0) + first,
        b"CCOB" + struct.pack("<HHIIQ", 2, 1, 24 + len(second), 8192, 0) + second,
        b"CCOB" + struct.pack("<HHQQQ", 3, 1, 32 + len(third), 8192, 0) + third,
    ]
    path = with_section(tmp_path, ".hip_fatbin", b"".join(bundle.ljust(4096, b"\0") for bundle in bundles))
    assert read_binary(path).hip_archs == ("gfx906", "gfx90a", "gfx942", "gfx1100", "gfx11-generic")


@pytest.mark.full
@pytest.mark.parametrize("flags", [[], ["--offload-compress"]])
def test_hip_targets_from_clang(tmp_path, rocm_root, flags):
    command = [
        rocm_root / "llvm/bin/clang++",
        "-xhip",
        f"--rocm-path={rocm_root}",
        "-fPIC",
        "-c",
        *flags,
    ]
    command += ["--offload-arch=gfx90a", "--offload-arch=gfx1100", "-o", tmp_path / "a.o"]
    (tmp_path / "a.hip").write_text("#include <hip/hip_runtime.h>\n__global__ void f(float* x) { *x = 1; }")
    subprocess.run([*command, tmp_path / "a.hip"], check=True)
    assert read_binary(compile_library(tmp_path / "a.so", "", tmp_path / "a.o")).hip_archs == (
        "gfx90a",
        "gfx1100",
    )


def test_a_name_that_would_expand_without_end_is_left_alone():
    assert demangle("_ZN3c104cuda9SetDeviceEi") == "c10::cuda::SetDevice(int)"
    doubling = "_Z1f1AIiiE" + "".join(f"S_IS{n}_S{n}_E" for n in "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ")
    assert demangle(doubling) == doubling
