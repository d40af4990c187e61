"""`kbuild bench` and `kbuild run` on a real extension with a history, built for the tests' own torch."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kbuild.bench import store
from kbuild.manifest import read_manifest

BENCHMARK = """
import plain
from kbuild.bench import benchmark, optional

rival = optional("rival")

@benchmark([{{"n": n}} for n in {sizes}])
def names(case, n):
    assert "site-packages" in plain.__file__
    case.reference(lambda: n)
    case.ours("plain", lambda: plain.count(n))
    case.peer("rival", lambda: rival.count(n))
"""
COUNT = "\n\ndef count(n):\n    return len([device_name() for _ in range(n * {0})]) // {0}\n"


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The second commit makes `count` 20 times slower, and drops one case."""
    folder = tmp_path_factory.mktemp("bench") / "plain"
    shutil.copytree(Path(__file__).parents[1] / "projects" / "plain", folder)
    shutil.rmtree(folder / "tests")
    (folder / "benchmarks").mkdir()
    (folder / "benchmarks" / "bench_script.py").write_text("raise SystemExit('not for importing')")
    (folder / ".gitignore").write_text("dist")
    original = (folder / "plain" / "__init__.py").read_text()
    git(folder, "init", "--quiet")
    for repeats, sizes in ((1, [10, 20]), (20, [10])):
        (folder / "plain" / "__init__.py").write_text(original + COUNT.format(repeats))
        (folder / "benchmarks" / "bench_names.py").write_text(BENCHMARK.format(sizes=sizes))
        git(folder, "add", ".")
        git(folder, "commit", "--quiet", "--message", f"Repeat {repeats} times")
    return folder


def kbuild(project, *arguments):
    command = [sys.executable, "-m", "kbuild", *map(str, arguments), "--env", sys.executable]
    command += ["--accel", "cpu", "--time", "0.2"]
    variables = {"KBUILD_CACHE_DIR": str(project.parent / "cache")} | dict(os.environ)
    return subprocess.run(command, cwd=project, capture_output=True, text=True, env=variables)


@pytest.fixture(scope="module")
def first_run(project):
    process = kbuild(project, "run")
    assert process.returncode == 0, process.stderr
    return process


def test_run_benchmarks_the_installed_artifact_and_keeps_unchanged_results(project, first_run):
    assert "names[n=10]" in first_run.stdout
    (record,) = read_manifest(project / "dist").targets
    assert (record.benchmarked.status, record.benchmarked.device) == ("passed", "cpu")
    (run,) = store.load(project / "dist")
    assert (run.project, run.target, run.commit) == ("plain", record.id, git(project, "rev-parse", "HEAD"))
    assert run.commit_date == git(project, "show", "--no-patch", "--format=%cI")
    assert [each.status for each in run.cases[0].backends] == ["ok", "missing"]
    assert git(project, "status", "--porcelain") == ""
    assert "names[n=10]" in kbuild(project, "run").stdout
    assert store.load(project / "dist") == [run]


def test_bench_works_offline_with_peers_and_leaves_the_other_stages_recorded(project, first_run, tmp_path):
    (tmp_path / "rival.py").write_text("def count(n):\n    return n")
    process = kbuild(project, "bench", "--offline", "--peers", tmp_path, "--out", tmp_path / "out", "--json")
    assert process.returncode == 0, process.stderr
    assert len(json.loads(process.stdout)["runs"]) == 1
    assert "| LOSS |" in (tmp_path / "out" / "report.md").read_text()
    assert read_manifest(project / "dist").targets[0].imported.status == "passed"


def test_against_a_commit_builds_it_and_reports_the_slowdown_and_the_lost_case(project, first_run, tmp_path):
    process = kbuild(project, "bench", "--against", "HEAD~1", "--out", tmp_path, "--json")
    assert process.returncode == 1, process.stderr
    verdicts = {change["case"]: change["verdict"] for change in json.loads(process.stdout)["changes"]}
    assert verdicts == {"names[n=10]": "slower", "names[n=20]": "vanished"}
    assert "SLOWER" in (tmp_path / "comparison.md").read_text()
    assert store.load(tmp_path / "against")[0].commit == git(project, "rev-parse", "HEAD~1")


@pytest.mark.full
def test_against_a_folder_of_artifacts(project, first_run, tmp_path):
    shutil.copytree(project / "dist", tmp_path / "base")
    flags = ["--against", tmp_path / "base", "--threshold", "100", "--out", tmp_path]
    process = kbuild(project, "bench", "--from", "dist", *flags)
    assert process.returncode == 0, process.stderr
    assert "names[n=10]" in process.stdout


def test_mistakes_are_named_before_anything_is_built(project, tmp_path):
    process = kbuild(project, "bench", "--from", tmp_path, "--against", "no-such-branch")
    assert process.returncode == 2 and "no-such-branch" in process.stderr
    process = kbuild(project, "bench", Path(__file__).parents[1] / "projects" / "plain", "--from", tmp_path)
    assert process.returncode == 2 and "bench_*.py" in process.stderr
    assert not list(tmp_path.iterdir())
