"""Two builds of one commit give the same bytes, though they share no folder and no compiled object."""

import os
import shutil
import sys

import pytest
from harness import PROJECTS, REPOSITORY, commit_all, edit, git

SUITE = {name: REPOSITORY / name for name in ("kernels_py", "csrc")}
CPU = ["--accel", "cpu"]
CUDA = ["--accel", "cu130", "--gpu-arch", "9.0", "--toolchain", "system"]
# With no external function, nvcc makes up the namespace's name.
PRIVATE_KERNEL = """
namespace { __global__ void fill(float* out) { *out = 1; } }
template <class T> void launch(T* out) { fill<<<1, 1>>>(out); }
template void launch(float*);
"""


@pytest.mark.parametrize(
    ("folders", "project", "flags"),
    [
        pytest.param({"plain": PROJECTS / "plain"}, "plain", CPU, id="setuptools"),
        pytest.param(
            {"": PROJECTS / "cmake_stable"}, "python", CUDA, id="cmake-cuda", marks=pytest.mark.full
        ),
        pytest.param(SUITE, "kernels_py", CPU, id="suite-cpu", marks=pytest.mark.full),
        pytest.param(SUITE, "kernels_py", CUDA, id="suite-cuda", marks=pytest.mark.full),
    ],
)
def test_two_builds_of_one_commit_are_identical(kbuild, tmp_path, request, folders, project, flags):
    origin = tmp_path / "origin"
    for name, folder in folders.items():
        shutil.copytree(folder, origin / name, ignore=shutil.ignore_patterns("__pycache__", "build", "*.so"))
    for kernel in origin.glob("shared/kernel.cu"):
        kernel.write_text(PRIVATE_KERNEL)
        edit(origin / "python/CMakeLists.txt", "add_library", "set(CMAKE_SKIP_BUILD_RPATH ON)\nadd_library")
    commit_all(origin)
    toolkit = {"CUDA_HOME": request.getfixturevalue("cuda_13")} if flags == CUDA else {}
    hashes = []
    for place, zone, umask in (("a", "UTC", 0o022), ("some/longer-name", "Asia/Tokyo", 0o077)):
        root = tmp_path / place
        git(tmp_path, "clone", "-q", origin, root / "checkout")
        # The same environment under another path, as on another machine.
        os.symlink(sys.prefix, root / "env")
        variables = {"KBUILD_CACHE_DIR": root / "cache", "TZ": zone, **toolkit}
        arguments = [root / "checkout" / project, "--env", root / "env", *flags, "--out", root / "dist"]
        hashes.append(kbuild.target("build", *arguments, env=variables, umask=umask)["artifact"]["sha256"])
    assert hashes[0] == hashes[1]
