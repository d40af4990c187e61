"""Unmodified projects from PyPI, and kbuild itself as its users install it."""

import subprocess
import sys

import pytest
from harness import CUDA_TARGET, REPOSITORY

pytestmark = pytest.mark.full
CPU = ("--env", sys.executable, "--accel", "cpu")


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_kbuild_builds_torch_scatter(tmp_path, origin):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    run(sys.executable, "-m", "venv", "tool")
    source = f"git+{REPOSITORY.as_uri()}"
    if origin == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", REPOSITORY)
        (source,) = tmp_path.glob("kbuild-*.whl")
    run("tool/bin/pip", "install", source)
    assert "no tests" in run(
        "env", "-u", "PYTHONPATH", "tool/bin/kbuild", "run", "torch-scatter==2.1.2", *CPU
    )


def test_torch_sparse_gets_torch_scatter_built_for_it(kbuild):
    record = kbuild.target("run", "torch-sparse==0.6.18", *CPU)
    assert record["imported"]["status"] == "passed"
    assert list(kbuild.folder.glob("dist/dependencies/*/torch_scatter-*+torch*.whl"))


def test_a_cuda_extension_with_a_fetched_toolkit_is_manylinux(kbuild):
    record = kbuild.target(
        "build", "torchsort==0.1.10", *CUDA_TARGET, "--toolchain", "conda", "--gpu-arch", "9.0"
    )
    assert int(record["artifact"]["file"].rpartition("manylinux_2_")[2].partition("_")[0]) <= 28
    assert record["artifact"]["gpu_archs"] == ["sm_90"]


def test_one_suite_wheel_serves_three_torch_releases_and_three_pythons(kbuild):
    suite = REPOSITORY / "kernels_py"
    pairs = ["py311-torch2.13-cpu-wheel", "py312-torch2.10-cpu-wheel", "py313-torch2.11-cpu-wheel"]
    records = kbuild.json("run", suite, *(word for pair in pairs for word in ("--only", pair)), "--no-bench")[
        "targets"
    ]
    assert len({record["artifact"]["sha256"] for record in records}) == 1
    assert [record["tested"]["status"] for record in records] == ["passed"] * 3
