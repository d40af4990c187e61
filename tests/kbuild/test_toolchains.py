"""Real GPU builds, with each source of toolchain. None of them needs a GPU."""

import subprocess
import sys
import zipfile

import pytest
from harness import CUDA_TARGET, PYTHON, REPOSITORY, edit, kinds

from kbuild.binary import read_binary
from kbuild.environment import has_gpu_driver

ENV = ("--env", sys.executable)


def test_a_cuda_target_holds_cuda_code_with_no_gpu_present(kbuild, project, cuda_13):
    hostile = {"CUDA_HOME": cuda_13, "FORCE_ONLY_CPU": "1", "FORCE_CUDA": "0"}
    record = kbuild.target("run", project("twins"), *CUDA_TARGET, "--toolchain", "system", env=hostile)
    assert record["artifact"]["version"] == "2.0+torch2.11.cu130"
    assert {"sm_75", "sm_90", "sm_120"} <= set(record["artifact"]["gpu_archs"])
    assert record["provenance"]["toolchain"]["toolkit"] == "CUDA 13.0 (system)"
    assert record["imported"]["counts"] == {"loaded": 3}
    assert record["tested"]["counts"] == {"passed": 1}


def test_a_script_that_leaves_the_gpu_out_fails_a_cuda_target(kbuild, project, cuda_13):
    edit(
        project("twins") / "setup.py", 'os.getenv("FORCE_CUDA", "0") == "1" or shutil.which("nvcc")', "False"
    )
    record = kbuild.target("build", "twins", *CUDA_TARGET, env={"CUDA_HOME": cuda_13}, status=1)
    assert kinds(record["built"]) == ["cpu-only-build"]


def test_pip_toolchain_forces_the_build_and_the_architectures(kbuild, project):
    arguments = (*CUDA_TARGET, "--toolchain", "pip", "--gpu-arch", "8.6+PTX")
    record = kbuild.target("run", project("gpu_only"), *arguments)
    assert record["provenance"]["toolchain"]["toolkit"] == "CUDA 13.0 (pip)"
    assert record["provenance"]["variables"]["GPU_ONLY_FORCE_BUILD"] == "TRUE"
    assert record["artifact"]["gpu_archs"] == ["compute_86", "sm_86"]
    if not has_gpu_driver():
        assert record["tested"]["status"] == "all-skipped"
        assert "torch finds none" in kbuild("test", "gpu_only", "--require-gpu", status=3).stderr


def test_a_missing_cuda_is_fetched_and_the_stable_abi_needs_no_cuda_torch(kbuild, project):
    arguments = (*ENV, "--accel", "cu126", "--gpu-arch", "7.0", "--use-conda-cuda")
    record = kbuild.target("build", project("cmake_stable") / "python", *arguments)
    assert record["provenance"]["toolchain"]["toolkit"] == "CUDA 12.6 (conda)"
    assert record["artifact"]["file"].startswith("cmake_stable-0.5+cu126-py3-none-manylinux_2_")
    assert record["artifact"]["gpu_archs"] == ["sm_70"]


def test_a_portable_wheel_needs_no_more_than_manylinux_2_28(kbuild, project, tmp_path):
    record = kbuild.target("run", project("plain"), *ENV, "--accel", "cpu", "--portable")
    wheel = tmp_path / "dist" / record["artifact"]["file"]
    assert int(wheel.name.rpartition("manylinux_2_")[2].partition("_")[0]) <= 28
    assert record["tested"]["counts"] == {"passed": 2}
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if ".so" in name)
        binary = read_binary(tmp_path / archive.extract(name, tmp_path / "unpacked"))
    assert binary.rpaths == ()
    assert "libstdc++.so.6" in binary.needed


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (
            ["--torch", "2.4", "--accel", "cu118", "--toolchain", "system"],
            3,
            "No installed toolkit fits cu118",
        ),
        ([*CUDA_TARGET[2:], "--gpu-arch", "6.0"], 3, "cannot compile for 6.0"),
        ([*CUDA_TARGET[2:], "--gpu-arch", "sm_90"], 2, "Did you mean '9.0'"),
        (["--torch", "2.2", "--accel", "rocm5.6"], 3, "set ROCM_PATH"),
    ],
)
def test_a_mismatch_is_refused_before_torch_is_fetched(
    kbuild, project, cuda_13, tmp_path, arguments, status, message
):
    variables = {"CUDA_HOME": cuda_13, "KBUILD_CACHE_DIR": tmp_path / "cache"}
    result = kbuild("build", project("twins"), "--python", "3.11", *arguments, env=variables, status=status)
    assert message in result.stderr
    assert not list(tmp_path.glob("cache/environments/*"))


def test_no_compiler_is_found_out_first(kbuild, project):
    result = kbuild(
        "build", project("plain"), *ENV, "--toolchain", "system", env={"PATH": "/nonexistent"}, status=3
    )
    assert "no C++ compiler" in result.stderr


@pytest.mark.full
def test_a_missing_python_is_fetched(kbuild, project):
    target = ("--python", "3.14", "--torch", "2.11", "--accel", "cpu")
    record = kbuild.target("run", project("plain"), *target, env={"PYENV_ROOT": "/nonexistent"})
    assert "-cp314-cp314-" in record["artifact"]["file"]
    assert record["tested"]["counts"] == {"passed": 2}


@pytest.mark.full
def test_the_old_string_abi_with_a_portable_toolchain(kbuild, project):
    record = kbuild.target(
        "run", project("plain"), "--python", "3.9", "--torch", "2.1", "--accel", "cpu", "--portable"
    )
    assert record["tested"]["counts"] == {"passed": 2}


@pytest.mark.full
def test_one_command_builds_the_suite_for_every_accelerator(kbuild, tmp_path):
    subprocess.run([sys.executable, REPOSITORY / "ci" / "rocm-root", tmp_path / "rocm"], check=True)
    accels = [word for accel in ("cpu", "cu126", "cu130", "rocm") for word in ("--accel", accel)]
    arguments = ("--python", PYTHON, "--torch", "2.13", *accels, "--gpu-arch", "9.0;gfx90a;gfx942;gfx1100")
    records = kbuild.json(
        "build", REPOSITORY / "kernels_py", *arguments, env={"ROCM_PATH": tmp_path / "rocm"}
    )["targets"]
    archs = [record["artifact"]["gpu_archs"] for record in records]
    assert archs == [[], ["sm_90"], ["sm_90"], ["gfx1100", "gfx90a", "gfx942"]]
    assert records[-1]["tested"]["status"] == "skipped"
