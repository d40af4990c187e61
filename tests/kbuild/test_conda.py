import shutil
from pathlib import Path

import pytest
from harness import PROJECTS, REPOSITORY

from kbuild.conda import builders, contract, recipe
from kbuild.errors import UsageError
from kbuild.plan import make_plan
from kbuild.settings import Settings
from kbuild.target import Accel, Target
from kbuild.toolchain.fetched import conda_cuda

CPU = ("--format", "conda", "--python", "3.12", "--torch", "2.10", "--accel", "cpu")
CUDA = ("--format", "conda", "--python", "3.13", "--torch", "2.10", "--accel", "cu129", "--gpu-arch", "8.0")


def with_recipe(project, name):
    plain = project("plain")
    shutil.copytree(PROJECTS / "plain_recipes" / name, plain / "recipe")
    return plain


def workflow(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return make_plan(Settings(format=["conda"])).cells[0].target


def rendered(tmp_path, target, *, conda_cuda):
    (tmp_path / "variants.yaml").write_text(recipe.variant_file(target, Settings(), conda_cuda=conda_cuda))
    variables = contract.recipe_variables(target, tmp_path, "1.0", ["8.0", "9.0+PTX"], conda_cuda=conda_cuda)
    meta = PROJECTS / "plain_recipes" / "contract" / "meta.yaml"
    return builders.render(meta, tmp_path / "variants.yaml", variables, Settings()), variables


def test_the_contract_on_the_pytorch_channel(tmp_path, monkeypatch):
    target = workflow(monkeypatch, CU_VERSION="cu121", PYTORCH_VERSION="2.4.1", PYTHON_VERSION="3.12.3")
    result, variables = rendered(tmp_path, target, conda_cuda=True)
    assert result["string"] == "py312_cu121_pyt241"
    needs = {
        section: [spec.replace(" ", "") for spec in specs]
        for section, specs in result["requirements"].items()
    }
    assert needs["run"][1:] == ["pytorch==2.4.1", "pytorch-cuda>=12.1,<12.2"]
    assert needs["build"][0] == "cuda-toolkit"
    assert variables["NVCC_FLAGS"].split()[-1] == "-gencode=arch=compute_90,code=compute_90"
    assert contract.channels(target, ["conda-forge"], conda_cuda=True)[:3] == [
        "nvidia/label/cuda-12.1.0",
        "pytorch",
        "nvidia",
    ]


def test_the_contract_reaches_cuda_13_and_current_torch(tmp_path, monkeypatch):
    target = workflow(monkeypatch, CU_VERSION="cu130", PYTORCH_VERSION="2.13.0", PYTHON_VERSION="3.13")
    result, _ = rendered(tmp_path, target, conda_cuda=False)
    assert result["string"] == "py313_cu130_pyt2130"
    assert result["requirements"]["run"][1:] == ["pytorch 2.13.0.* cuda130*", "cuda-version 13.0.*"]
    assert contract.channels(target, ["conda-forge"], conda_cuda=True) == ["conda-forge"]


def test_old_torch_gets_its_pins_and_a_test_run_keeps_its_flags(monkeypatch):
    target = workflow(monkeypatch, CU_VERSION="cpu", PYTORCH_VERSION="2.1.2", PYTHON_VERSION="3.10")
    variables = contract.recipe_variables(target, Path(), "1.0", [], conda_cuda=False)
    assert (variables["CONDA_CPUONLY_FEATURE"], variables["SETUPTOOLS_CONSTRAINT"]) == (
        "- cpuonly",
        "- setuptools<70",
    )
    monkeypatch.setenv("JUST_TESTRUN", "1")
    cuda = Target("3.10", "2.1.2", "cu118", "conda")
    assert "NVCC_FLAGS" not in contract.recipe_variables(cuda, Path(), "1.0", ["8.0"], conda_cuda=False)


def test_python_version_alone_is_not_the_contract(monkeypatch):
    monkeypatch.setenv("PYTHON_VERSION", "3.9.18")
    assert contract.requested_target() is None
    with pytest.raises(UsageError, match="PYTORCH_VERSION"):
        workflow(monkeypatch, CU_VERSION="cpu")


def test_a_generated_recipe_builds_a_package_that_installs_from_a_local_channel(kbuild, project):
    plain = project("plain")
    (plain / "conda").mkdir()
    (plain / "conda" / "meta.yaml").write_text(
        "package:\n  name: plain\n  version: {{ environ['ONLY_ITS_SCRIPT_SETS'] }}\n"
    )
    record = kbuild.target("run", plain, *CPU)
    assert record["artifact"]["file"].startswith("conda/linux-64/plain-1.0-cpu_py312_h")
    assert "does not render" in record["provenance"]["notes"][0]
    assert record["tested"]["counts"] == {"passed": 2}


@pytest.mark.full
def test_an_existing_workflow_builds_through_the_contract(kbuild, project):
    variables = {"CU_VERSION": "cpu", "PYTORCH_VERSION": "2.10.0", "PYTHON_VERSION": "3.12"}
    record = kbuild.target("build", "--format", "conda", env=variables, cwd=with_recipe(project, "contract"))
    assert record["artifact"]["file"] == "conda/linux-64/plain-1.0-py312_cpu_pyt2100.conda"


@pytest.mark.full
def test_a_recipe_yaml_goes_to_rattler_build(kbuild, project):
    record = kbuild.target("run", with_recipe(project, "rattler"), *CPU)
    assert "rattler-build" in (kbuild.folder / "dist" / record["built"]["log"]).read_text()
    assert record["tested"]["counts"] == {"passed": 2}


@pytest.mark.full
@pytest.mark.parametrize("source", ["conda", "system"])
def test_a_cuda_package_builds_and_imports(kbuild, project, source):
    home = conda_cuda(Accel("cuda", "12.9"), Settings(), [], math=False).home
    choice = ["--use-conda-cuda"] if source == "conda" else []
    record = kbuild.target("run", project("twins"), *CUDA, *choice, env={"CUDA_HOME": home})
    assert record["provenance"]["toolchain"]["toolkit"] == f"CUDA 12.9 ({source})"
    assert record["artifact"]["gpu_archs"] == ["sm_80"]
    assert record["tested"]["counts"] == {"passed": 1}


@pytest.mark.full
def test_the_suites_recipe(kbuild):
    record = kbuild.target("run", REPOSITORY / "kernels_py", *CPU, "--no-bench")
    assert record["tested"]["status"] == "passed"


@pytest.mark.full
def test_kbuilds_own_recipe_renders_with_its_dependencies(tmp_path):
    (tmp_path / "variants.yaml").write_text("python:\n  - '3.12'\n")
    result = builders.render(
        REPOSITORY / "packaging/recipes/kbuild/meta.yaml", tmp_path / "variants.yaml", {}, Settings()
    )
    assert result["name"] == "kbuild"
    assert any(spec.startswith("python-installer >=") for spec in result["requirements"]["run"])
