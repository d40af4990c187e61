"""Hostile and damaged archives get a refusal that says why."""

import os
import stat
import struct
import tarfile
import zipfile

import pytest
from miniatures import compile_library, kinds_of, make_conda, make_wheel

from kbuild.audit import archive, audit_artifact


def refusal(path):
    (found,) = audit_artifact(path, None)
    assert found.severity == "error"
    return f"{found.kind}: {found.evidence}"


def with_entry(folder, entry, content=b""):
    path = make_wheel(folder, {"fast/a.py": ""})
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as wheel:
        wheel.writestr(entry, content)
    return path


def link(name, target, kind=tarfile.SYMTYPE):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, target
    return member


@pytest.mark.parametrize(
    "name", ["../outside", "/tmp/outside", "fast/../../outside", "..\\outside", "C:/outside"]
)
def test_entries_that_escape(tmp_path, name):
    for path in (with_entry(tmp_path, name), make_conda(tmp_path, {name: "x"})):
        assert refusal(path).startswith("unsafe-archive")
        assert "escapes" in refusal(path)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_links_and_twins_in_a_wheel(tmp_path):
    entry = zipfile.ZipInfo("fast/link")
    entry.external_attr = (stat.S_IFLNK | 0o777) << 16
    assert "is a link" in refusal(with_entry(tmp_path, entry, "/etc/passwd"))
    assert "two entries" in refusal(with_entry(tmp_path, "fast/./a.py"))


@pytest.mark.parametrize(
    "members",
    [
        [link("lib/a", "/etc/passwd")],
        [link("lib/a", "../../outside")],
        [link("lib/a", "../outside", tarfile.LNKTYPE)],
        [link("lib/up", ".."), link("b", "lib/up/..")],
        [link("here", "."), link("here/up", "..")],
        [link("device", "", tarfile.CHRTYPE)],
    ],
)
def test_links_that_leave_a_conda_package(tmp_path, members):
    assert refusal(make_conda(tmp_path, {}, extra=members)).startswith("unsafe-archive")


def test_links_within_a_conda_package_are_normal(tmp_path):
    members = [link("lib/libfast.so", "libfast.txt"), link("bin/fast", "../lib/libfast.txt")]
    assert kinds_of(audit_artifact(make_conda(tmp_path, {"lib/libfast.txt": ""}, extra=members), None)) == []


def test_huge_expansions(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "EXPANSION_ALLOWANCE", 1 << 20)
    zeros = {"fast/zeros": bytes(8 << 20)}
    for path in (
        make_wheel(tmp_path, zeros),
        make_conda(tmp_path, zeros),
        make_conda(tmp_path, zeros, suffix=".tar.bz2"),
    ):
        assert "unpacks to more than 1 MiB" in refusal(path)
    monkeypatch.setattr(archive, "MAX_ENTRIES", 10)
    assert "more than 10 entries" in refusal(make_wheel(tmp_path, {f"fast/{n}": "" for n in range(10)}))


def test_a_huge_tar_header(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_METADATA_BYTES", 2 << 20)
    member = tarfile.TarInfo("a")
    member.pax_headers = {"comment": "x" * (4 << 20)}
    assert "headers take more" in refusal(make_conda(tmp_path, {}, extra=[member]))


def test_an_entry_that_lies_about_its_size(tmp_path):
    path = with_entry(tmp_path, "fast/zeros", bytes(4 << 20))
    path.write_bytes(path.read_bytes().replace(struct.pack("<I", 4 << 20), struct.pack("<I", 10)))
    assert "more than the 10 bytes" in refusal(path)


def test_damage(tmp_path):
    library = compile_library(tmp_path / "a.so", "int x;").read_bytes()
    for content in (library[:5000], library[:30], b"", b"<html>Not found</html>"):
        assert "damaged-artifact" in (said := refusal(make_wheel(tmp_path, {"fast/_C.so": content})))
        assert "fast/_C.so is damaged" in said
    files = {"fast/_C.so": library}
    for path in (
        make_wheel(tmp_path, files),
        make_conda(tmp_path, files),
        make_conda(tmp_path, files, suffix=".tar.bz2"),
    ):
        path.write_bytes(path.read_bytes()[:-200])
        assert refusal(path).startswith("damaged-artifact")


def test_a_binary_too_large_for_memory_is_read_from_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "_LARGEST_IN_MEMORY", 1000)
    content = compile_library(tmp_path / "a.so", "int x;").read_bytes() + os.urandom(3 << 20)
    assert kinds_of(
        audit_artifact(make_wheel(tmp_path, {"fast/a.so": content}, tag="py3-none-any"), None)
    ) == ["wrong-tag"]
