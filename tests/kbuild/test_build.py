"""Real builds of the miniature projects, for the CPU."""

import json
import shutil
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest
import torch
from harness import PROJECTS, PYTHON, Kbuild, commit_all, edit, kinds, metadata, snapshot

from kbuild.target import minor

TORCH = minor(torch.__version__)
CPU = ("--env", sys.executable, "--accel", "cpu")


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    project = Path(shutil.copytree(PROJECTS / "plain", folder / "plain"))
    commit = commit_all(project)
    before = snapshot(project), set(Path(sysconfig.get_path("purelib")).iterdir())
    result = Kbuild(folder)("run", project, *CPU, "--var", "DEPLOY_TOKEN=not-for-any-log")
    (record,) = json.loads((folder / "dist" / "manifest.json").read_text())["targets"]
    return folder, before, commit, result, record


def test_run_builds_audits_loads_and_tests(first_run):
    *_, commit, result, record = first_run
    assert [record[stage]["status"] for stage in ("built", "audited", "imported", "tested")] == ["passed"] * 4
    assert (record["tested"]["counts"], record["tested"]["device"]) == ({"passed": 2}, "cpu")
    assert record["provenance"]["commit"] == commit
    assert "1/1 files" in result.stderr
    assert "2 passed on cpu" in result.stdout


def test_the_wheel_names_its_torch_in_both_places(first_run):
    (wheel,) = (first_run[0] / "dist").glob("*.whl")
    assert wheel.name.startswith(f"plain-1.0+torch{TORCH}.cpu-cp")
    assert metadata(wheel)["Version"] == f"1.0+torch{TORCH}.cpu"
    assert metadata(wheel).get_all("Requires-Dist") == [f"torch=={TORCH}.*"]


def test_neither_the_project_nor_the_environment_changes(first_run):
    folder, before, *_ = first_run
    assert (snapshot(folder / "plain"), set(Path(sysconfig.get_path("purelib")).iterdir())) == before


def test_secrets_reach_no_output(first_run):
    files = [path for path in (first_run[0] / "dist").rglob("*") if path.is_file()]
    assert first_run[-1]["provenance"]["variables"]["DEPLOY_TOKEN"] == "***"
    assert not [path for path in files if b"not-for-any-log" in path.read_bytes()]


def test_an_unchanged_target_is_reused_and_a_changed_one_is_rebuilt(first_run, tmp_path):
    folder, *_, first = first_run
    kbuild, out = Kbuild(folder), shutil.copytree(folder / "dist", tmp_path / "out")
    arguments = ("plain", *CPU, "--out", out, "--var", "DEPLOY_TOKEN=not-for-any-log")
    assert "reused" in kbuild("run", *arguments).stdout
    again = kbuild.target("build", *arguments, "--rebuild", "--pins", folder / "dist")
    assert again["artifact"]["sha256"] == first["artifact"]["sha256"]
    assert again["provenance"]["pins"] == first["provenance"]["pins"]
    assert again["tested"]["status"] == "not-run"
    changed = kbuild.target("build", *arguments, env={"CXXFLAGS": "-DANOTHER"})
    assert changed["provenance"]["variables"]["CXXFLAGS"] == "-DANOTHER"


def test_a_compile_error_shows_the_first_error_and_the_log(kbuild, project):
    edit(project("plain") / "csrc" / "module.cpp", "text << c10", "txet << c10")
    result = kbuild("build", "plain", *CPU, status=1)
    assert "txet" in result.stderr
    assert "txet" in Path(result.stderr.rpartition("log: ")[2].splitlines()[0]).read_text()
    assert not list((kbuild.folder / "dist").glob("*.whl"))


def test_an_old_project_gets_past_what_a_pin_or_a_flag_would_fix(kbuild, project, tmp_path):
    with tarfile.open(tmp_path / "legacy-3.0.tar.gz", "w:gz") as sdist:
        sdist.add(project("legacy"), "legacy-3.0")
    target = ("--python", "3.11", "--torch", TORCH, "--accel", "cpu")
    record = kbuild.target("run", "legacy-3.0.tar.gz", *target)
    notes = "\n".join(record["provenance"]["notes"])
    for repair in ("pkg_resources", "psutil", "c++14", "build requirement torch==1.13.1", "in place of"):
        assert repair in notes
    assert record["artifact"]["file"].startswith(f"legacy_ops-3.0+vendor.torch{TORCH}.cpu-cp311")
    assert (record["imported"]["status"], record["tested"]["status"]) == ("passed", "no-tests")


@pytest.mark.full
def test_a_script_that_a_python_has_outgrown_names_one_that_runs_it(kbuild, project):
    record = kbuild.target(
        "build", project("legacy"), "--python", "3.13", "--torch", "2.11", "--accel", "cpu", status=1
    )
    assert record["built"]["findings"][0]["fix"].count("--python 3.12") == 1


def test_a_cpu_target_stays_one_with_nvcc_in_reach(kbuild, project, cuda_13):
    nearby = {"FORCE_CUDA": "1", "CUDA_HOME": cuda_13, "PATH": f"{cuda_13}/bin:/usr/bin:/bin"}
    record = kbuild.target("run", project("twins"), *CPU, env=nearby)
    assert record["artifact"]["gpu_archs"] == []
    assert record["tested"]["counts"] == {"passed": 1}


def test_a_gpu_only_projects_cpu_target_is_skipped(kbuild, project):
    record = kbuild.target("build", project("gpu_only"), *CPU, status=2)
    assert record["built"]["status"] == "skipped"


def test_a_binary_that_was_not_compiled_fails_the_build(kbuild, tmp_path):
    (tmp_path / "setup.py").write_text(
        "import os, shutil, setuptools, torch\n"
        "os.makedirs('fetched', exist_ok=True)\n"
        "open('fetched/__init__.py', 'w').close()\n"
        "shutil.copy(torch._C.__file__, 'fetched/_C.so')\n"
        "setuptools.setup(name='fetched', packages=['fetched'], package_data={'': ['*.so']})\n"
    )
    assert kinds(kbuild.target("build", *CPU, status=1)["built"]) == ["prebuilt-binary"]
    assert not list(tmp_path.glob("dist/*.whl"))


def test_a_project_without_native_code_is_an_error(kbuild, tmp_path):
    (tmp_path / "setup.py").write_text("import setuptools; setuptools.setup(name='pure', packages=[])")
    assert kinds(kbuild.target("build", *CPU, status=1)["built"]) == ["extension-not-built"]


def test_cmake_on_the_stable_abi_from_a_git_url(kbuild, project):
    repository = project("cmake_stable")
    commit_all(repository)
    record = kbuild.target("run", f"git+{repository.as_uri()}#subdirectory=python", *CPU)
    assert record["artifact"]["file"].startswith("cmake_stable-0.5+cpu-py3-none-")
    assert metadata(kbuild.folder / "dist" / record["artifact"]["file"]).get_all("Requires-Dist") == [
        "torch>=2.10"
    ]
    assert record["tested"]["counts"] == {"passed": 1}


def test_extensions_that_need_extensions(kbuild, project):
    project("plain")
    dependent = project("dependent")
    failed = kbuild.target("run", dependent, *CPU, status=1)
    assert kinds(failed["imported"]) == ["undeclared-dependency"]
    assert "extensions" in failed["imported"]["findings"][0]["fix"]
    (dependent / "kbuild.toml").write_text('extensions = ["../plain"]')
    record = kbuild.target("run", dependent, *CPU)
    assert record["tested"]["counts"] == {"passed": 1}
    (built,) = kbuild.folder.glob(f"dist/dependencies/{record['id']}/*.whl")
    assert built.name.startswith(f"plain-1.0+torch{TORCH}.cpu")

    (kbuild.folder / "plain" / "kbuild.toml").write_text('extensions = ["../dependent"]')
    assert "need each other" in kbuild("build", dependent, *CPU, status=2).stderr


def test_a_matrix_carries_on_past_a_failure(kbuild, project):
    plain = project("plain")
    (plain / "kbuild.toml").write_text(
        f'python = "{PYTHON}"\ntorch = ["2.11", "{TORCH}"]\naccel = "cpu"\n'
        '[[overrides]]\nselect = "torch2.11"\n'
        'variables = { CXXFLAGS = "--no-such-flag", CFLAGS = "--no-such-flag" }'
    )
    records = kbuild.json("build", plain, status=1)["targets"]
    assert [record["built"]["status"] for record in records] == ["failed", "passed"]


def test_an_unwritable_output_is_refused_first(kbuild, project):
    assert (
        "Cannot write" in kbuild("build", project("plain"), *CPU, "--out", "/dev/null/dist", status=2).stderr
    )
