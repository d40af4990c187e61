import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import PROJECTS, REPOSITORY, Kbuild

from kbuild.settings import Settings


@pytest.fixture(scope="session", autouse=True)
def hermetic_variables():
    """Only pip's configured sources, and nothing of the caller's own build set-up."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("KBUILD_") and name != "KBUILD_CACHE_DIR":
                patch.delenv(name)
        for name in ("CU_VERSION", "CC", "CXX", "TORCH_CUDA_ARCH_LIST", "CONDA_PREFIX"):
            patch.delenv(name, raising=False)
        patch.setenv("KBUILD_TORCH_INDEX", "")
        patch.setenv("VIRTUAL_ENV", sys.prefix)
        yield


@pytest.fixture
def kbuild(tmp_path):
    return Kbuild(tmp_path)


@pytest.fixture
def project(tmp_path):
    """Copies a miniature project into the test's folder."""
    return lambda name: Path(shutil.copytree(PROJECTS / name, tmp_path / name))


@pytest.fixture(scope="session")
def cuda_13():
    """A complete enough CUDA 13.0 for `--toolchain system`: the machine's, or else a fetched one."""
    from kbuild.target import Accel
    from kbuild.toolchain.fetched import pip_cuda
    from kbuild.toolchain.installed import installed_toolkits

    accel = Accel("cuda", "13.0")
    found = [toolkit for toolkit in installed_toolkits("cuda") if toolkit.accel == accel]
    return (found[0] if found else pip_cuda(accel, Settings(), [], math=False)).home


@pytest.fixture(scope="session")
def rocm_root(tmp_path_factory):
    """A ROCm installation that can compile: the one that ROCM_PATH names, or else an assembled one."""
    if named := os.environ.get("ROCM_PATH"):
        return Path(named)
    root = tmp_path_factory.mktemp("rocm") / "root"
    subprocess.run([sys.executable, REPOSITORY / "ci" / "rocm-root", root], check=True)
    return root
