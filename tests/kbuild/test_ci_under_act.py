"""The generated workflows and the composite action, run by act in host mode."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import PROJECTS, PYTHON, REPOSITORY, commit_all, git
from published import kbuild, serving
from stand_in_actions import INPUTS, write_action
from stand_in_hosts import TOKEN, github_on_this_machine

from kbuild import manifest, tools
from kbuild.cache import cache_root
from kbuild.ci.workflows import ACTIONS
from kbuild.project.source import open_project
from kbuild.settings import Settings

pytestmark = pytest.mark.full

SETTINGS = f'python = "{PYTHON}"\ntorch = "2.13"\naccel = "cpu"\ntorch-index = ""\n'
SORT_TEST = """
import torch
import torchsort

def test_ranks():
    ranks = torchsort.soft_rank(torch.tensor([[30.0, 10.0, 20.0]]), regularization_strength=1e-3)
    assert ranks.round().tolist() == [[3, 1, 2]]
"""
BENCHMARK = """
import torch
from kbuild.bench import benchmark, grid

@benchmark(grid(size=[1000]))
def ones(case, size):
    import plain

    case.peer("torch", lambda: torch.ones(size))
    case.ours("plain", lambda: torch.ones(size))
"""


@pytest.fixture
def kbuild_source(tmp_path):
    copy = tmp_path / "kbuild"
    for folder in ("packaging", ".github"):
        shutil.copytree(REPOSITORY / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, copy)
    return copy


def with_workflows(source, folder, settings, kbuild_source):
    project = Path(shutil.copytree(source, folder / "project"))
    (project / "kbuild.toml").write_text(f'{settings}\n[ci]\ninstall = "{kbuild_source}"\n')
    git(project, "init", "-q")
    kbuild("ci", "github", cwd=project)
    return project


@pytest.fixture
def github(tmp_path):
    with github_on_this_machine(tmp_path) as host:
        yield host


@pytest.fixture
def act(tmp_path, github, kbuild_source):
    command = [tools.conda_prefix(["act"], Settings()) / "bin/act", "-P", "ubuntu-24.04=-self-hosted"]
    command += ["--action-offline-mode", "--no-cache-server", "--container-daemon-socket", "-"]
    command += [
        "--action-cache-path",
        tmp_path / "act",
        "--concurrent-jobs",
        "1",
        "-s",
        f"GITHUB_TOKEN={TOKEN}",
    ]
    command += ["--local-repository", f"team/kbuild@v1={kbuild_source}"]
    for kind in INPUTS:
        write_action(kind, tmp_path / "actions" / kind)
        command += ["--local-repository", f"{ACTIONS[kind].split()[0]}={tmp_path / 'actions' / kind}"]
    (tmp_path / "artifacts").mkdir()
    given = github.variables | {"ARTIFACT_STORE": tmp_path / "artifacts", "KBUILD_CACHE_DIR": cache_root()}
    command += [word for name, value in given.items() for word in ("--env", f"{name}={value}")]
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PYTHONPATH", "GITHUB_", "GH_"))
    }
    variables = inherited | {"ACT_DISABLE_VERSION_CHECK": "1", "DOCKER_HOST": f"unix://{tmp_path}/no-docker"}

    def run(project, workflow, event, payload, *, succeeds=True):
        (tmp_path / "event.json").write_text(json.dumps(payload))
        chosen = [event, "-W", f".github/workflows/{workflow}.yml", "-e", tmp_path / "event.json"]
        with (tmp_path / "act.log").open("w") as log:
            done = subprocess.run([*command, *chosen], cwd=project, env=variables, stdout=log, stderr=log)
        output = (tmp_path / "act.log").read_text()
        assert (done.returncode == 0) == succeeds, output[-8000:]
        assert TOKEN not in output
        return output

    return run


def test_a_tag_takes_somebody_elses_project_from_plan_to_pip_install(act, github, kbuild_source, tmp_path):
    source = open_project("torchsort==0.1.10").project
    project = with_workflows(source, tmp_path, SETTINGS + 'tests = "checks"', kbuild_source)
    # Its own tests need a package that is only in git.
    (project / "checks").mkdir()
    (project / "checks/test_sort.py").write_text(SORT_TEST)
    commit_all(project)
    output = act(project, "kbuild-release", "push", {"ref": "refs/tags/v1.0"})
    assert "1 planned, 1 built, 1 tested, 1 published, 0 failed" in output
    assert github.page_builds == 1
    git(tmp_path, "clone", "-q", "--branch", "gh-pages", github.repository, "site")
    with serving(tmp_path / "site") as url:
        index = ["--isolated", "--no-deps", "--no-cache-dir", "--index-url", f"{url}/whl/cpu/torch2.13/"]
        install = [sys.executable, "-m", "pip", "install", *index, "--target", tmp_path / "user", "torchsort"]
        subprocess.run(install, check=True)
    subprocess.run([sys.executable, "-c", f"{SORT_TEST}\ntest_ranks()"], cwd=tmp_path / "user", check=True)


def test_a_tag_with_failing_tests_publishes_nothing(act, github, kbuild_source, tmp_path):
    project = with_workflows(PROJECTS / "plain", tmp_path, SETTINGS, kbuild_source)
    (project / "tests/test_broken.py").write_text("def test_broken():\n    assert 1 == 2\n")
    commit_all(project)
    output = act(project, "kbuild-release", "push", {"ref": "refs/tags/v1.0"}, succeeds=False)
    assert "1 planned, 1 built, 0 tested, 0 published, 1 failed" in output
    assert "To repeat it: kbuild test . --only" in output
    assert git(github.repository, "branch") == ""


def test_a_tag_builds_tests_and_releases_a_conda_package(act, github, kbuild_source, tmp_path):
    settings = SETTINGS + 'format = "conda"\n[publish]\nto = "github-release"'
    project = with_workflows(PROJECTS / "plain", tmp_path, settings, kbuild_source)
    commit_all(project)
    assert "1 tested, 1 published" in act(project, "kbuild-release", "push", {"ref": "refs/tags/v1.0"})
    assert len([name for name in github.assets if name.endswith(".conda")]) == 1


def test_a_pull_request_is_compared_with_its_base(act, kbuild_source, tmp_path):
    project = with_workflows(PROJECTS / "plain", tmp_path, SETTINGS, kbuild_source)
    (project / "benchmarks").mkdir()
    (project / "benchmarks/bench_ones.py").write_text(BENCHMARK)
    base = commit_all(project)
    (project / "NEWS").write_text("A change")
    head = commit_all(project)
    request = {
        "number": 1,
        "base": {"sha": base, "ref": "main"},
        "head": {"repo": {"full_name": "team/demo"}},
    }
    output = act(project, "kbuild-check", "pull_request", {"number": 1, "pull_request": request})
    for artifact, built_from in (("kbuild-baseline-1", base), ("kbuild-files-build-1", head)):
        [record] = manifest.read_manifest(tmp_path / "artifacts" / artifact).targets
        assert record.provenance.commit == built_from
    comparison = (tmp_path / "artifacts/kbuild-bench-cpu-1/comparison.md").read_text()
    assert comparison.strip().splitlines()[0] in output.partition("Summary")[2]


def test_the_composite_action_installs_kbuild_and_passes_arguments_as_text(act, tmp_path):
    project = Path(shutil.copytree(PROJECTS / "plain", tmp_path / "repository/my $(project)"))
    inputs = {
        "command": "plan",
        "project": project.name,
        "arguments": "--torch=>=2.10,<2.11\n\n--accel\ncpu\n",
    }
    steps = [
        {"uses": ACTIONS["checkout"].split()[0]},
        {"uses": "team/kbuild/.github/actions/kbuild@v1", "with": inputs},
    ]
    workflow = project.parent / ".github/workflows/own.yml"
    workflow.parent.mkdir(parents=True)
    workflow.write_text(
        json.dumps({"on": "push", "jobs": {"own": {"runs-on": "ubuntu-24.04", "steps": steps}}})
    )
    commit_all(project.parent)
    assert "torch2.10-cpu-wheel" in act(project.parent, "own", "push", {})
