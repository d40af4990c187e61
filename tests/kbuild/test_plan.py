import sys

import pytest
import torch
from harness import PYTHON

from kbuild.errors import UsageError
from kbuild.plan import make_plan
from kbuild.settings import load_settings
from kbuild.target import minor


def plan(project=None, **flags):
    return make_plan(
        load_settings(project, {name.replace("_", "-"): value for name, value in flags.items()}), project
    )


def ids(project=None, **flags):
    return [cell.target.id.removesuffix("-wheel") for cell in plan(project, **flags).cells]


def test_with_no_flags_the_target_is_the_active_environment(kbuild):
    (target,) = kbuild.json("plan")["targets"]
    assert (target["python"], target["torch"]) == (PYTHON, minor(torch.__version__))


def test_combinations_that_never_shipped_are_skipped_with_a_reason(kbuild):
    planned = kbuild.json(
        "plan", "--python", "3.9", "--torch", ">=2.8,<2.10", "--accel", "cpu", "--accel", "cu130"
    )
    assert [target["id"] for target in planned["targets"]] == ["py39-torch2.8-cpu-wheel"]
    reasons = {skip["id"]: skip["reason"] for skip in planned["skipped"]}
    assert "no build for cu130" in reasons["py39-torch2.8-cu130-wheel"]
    assert "no build for Python 3.9" in reasons["py39-torch2.9-cpu-wheel"]


def test_an_empty_plan_names_the_nearest_targets(kbuild):
    result = kbuild("plan", "--python", "3.13", "--torch", "2.4", "--accel", "cu124", status=2)
    assert "py312-torch2.4-cu124-wheel" in result.stderr
    assert "py313-torch2.5-cu124-wheel" in result.stderr


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"torch": "2.4", "accel": "cpu"}, ["py312-torch2.4-cpu"]),
        ({"python": "3.8"}, ["py38-torch2.4-cu124"]),
        ({"accel": "cu118"}, ["py313-torch2.7-cu118"]),
        ({"torch": "latest", "python": "3.12", "accel": "cpu"}, ["py312-torch2.16-cpu"]),
        ({"torch": "2.1", "python": "latest", "accel": "cpu"}, ["py311-torch2.1-cpu"]),
        (
            {"torch": "2.9,2.10", "python": "3.13t", "accel": "cpu"},
            ["py313t-torch2.9-cpu", "py313t-torch2.10-cpu"],
        ),
        ({"torch": "2.14", "python": ">3.14", "accel": "rocm7.14"}, ["py315-torch2.14-rocm7.14"]),
        ({"only": "py312-torch2.11-cu130-wheel"}, ["py312-torch2.11-cu130"]),
    ],
)
def test_axes(flags, expected):
    assert ids(**flags) == expected


def test_patterns_match_whole_parts_of_the_id():
    matrix = {"python": ["3.10", "3.11"], "torch": ["2.1", "2.10"], "accel": ["cpu", "cu121"]}
    assert ids(**matrix, include="torch2.1", exclude="py310-*-cu*") == [
        "py310-torch2.1-cpu",
        "py311-torch2.1-cpu",
        "py311-torch2.1-cu121",
    ]


def test_a_stable_abi_project_builds_once_per_accelerator():
    matrix = {
        "python": ["3.11", "3.12"],
        "torch": ["2.9", "2.10", "2.11"],
        "accel": ["cpu", "cu130", "rocm6.2"],
    }
    planned = plan(**matrix, stable_abi="2.10")
    assert {build.accel: len(cells) for build, cells in planned.builds().items()} == {
        "cpu": 4,
        "cu130": 4,
        "rocm6.2": 1,
    }
    assert [cell.target.accel for cell in planned.cells if not cell.testable] == ["rocm6.2"]
    assert any("begins at torch 2.10" in skip.reason for skip in planned.skipped)
    (cell,) = plan(**matrix, stable_abi="2.10", only="py312-torch2.11-cpu-wheel").cells
    assert cell.build.id == "py311-torch2.10-cpu-wheel"
    assert len(plan(**matrix, stable_abi="2.10", abi3=False, include="cpu").builds()) == 2


def test_the_projects_own_python_range_counts(tmp_path):
    (tmp_path / "setup.py").write_text("setup(python_requires='>=3.11,<3.13')")
    assert ids(tmp_path, torch="2.11", accel="cpu") == ["py312-torch2.11-cpu"]
    assert ids(tmp_path, torch="2.11", accel="cpu", python="all") == [
        "py311-torch2.11-cpu",
        "py312-torch2.11-cpu",
    ]


def test_the_table_of_versions_can_be_extended(tmp_path):
    (tmp_path / "more.toml").write_text('[torch."3.0"]\npython = "3.16"\naccel = "cu140"\ndefault = "cu140"')
    assert ids(versions=str(tmp_path / "more.toml"), torch="latest") == ["py316-torch3.0-cu140"]


def test_plain_cuda_means_the_toolkit_found(cuda_13, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", cuda_13)
    assert ids(python="3.12", torch=["2.11", "2.16"], accel="cuda") == [
        "py312-torch2.11-cu130",
        "py312-torch2.16-cu132",
    ]


def test_an_environment_cannot_serve_another_accelerator():
    with pytest.raises(UsageError, match="the environment's torch"):
        plan(env=sys.executable, accel="rocm7.2")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plan", "--accel", "cdua"], "Did you mean 'cuda'"),
        (["plan", "--torch", "lastest"], "Did you mean 'latest'"),
        (["plan", "--format", "whel"], "Did you mean 'wheel'"),
        (["plan", "--only", "py312"], "not a target id"),
        (["plan", "--env", "/no/python"], "no Python at"),
        (["biuld"], "Did you mean 'build'"),
        (["build", "./nowhere"], "not a folder"),
        (["build", "."], "no pyproject.toml or setup.py"),
        (["test"], "no artifacts"),
    ],
)
def test_bad_usage_exits_2(kbuild, arguments, message):
    assert message in kbuild(*arguments, status=2).stderr


def test_conda_targets_come_from_the_channels_metadata():
    planned = plan(format="conda", python="3.12", torch=["2.10", "2.1"], accel="cpu")
    assert "py312-torch2.10-cpu-conda" in [cell.target.id for cell in planned.cells]


def test_init_writes_settings_that_plan(kbuild, project):
    twins = project("twins")
    kbuild("init", twins)
    assert not (twins / "pyproject.toml").exists()
    assert {target["accel"][:2] for target in kbuild.json("plan", twins)["targets"]} == {"cp", "cu"}
    assert "already has" in kbuild("init", twins, status=2).stderr


def test_init_recognises_the_stable_abi_and_keeps_the_rest_of_the_file(kbuild, project):
    pyproject = project("cmake_stable") / "python" / "pyproject.toml"
    before = pyproject.read_text().partition("[tool.kbuild]")[0]
    pyproject.write_text(before)
    kbuild("init", pyproject.parent)
    assert pyproject.read_text().startswith(before)
    assert load_settings(pyproject.parent).stable_abi == "2.10"
    assert len(kbuild.json("plan", pyproject.parent)["builds"]) == 1
