"""`kbuild bench` and `kbuild run` on a real extension with a history, built for the tests' own torch."""

import json
import shutil
import sys

import pytest
from harness import PROJECTS, Kbuild, commit_all, git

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


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """The second commit makes `count` 20 times slower, and drops one case."""
    folder = tmp_path_factory.mktemp("bench") / "plain"
    shutil.copytree(PROJECTS / "plain", folder)
    shutil.rmtree(folder / "tests")
    (folder / "benchmarks").mkdir()
    (folder / "benchmarks" / "bench_script.py").write_text("raise SystemExit('not for importing')")
    (folder / ".gitignore").write_text("dist")
    original = (folder / "plain" / "__init__.py").read_text()
    for repeats, sizes in ((1, [10, 20]), (20, [10])):
        (folder / "plain" / "__init__.py").write_text(original + COUNT.format(repeats))
        (folder / "benchmarks" / "bench_names.py").write_text(BENCHMARK.format(sizes=sizes))
        commit_all(folder)
    return folder


def kbuild(folder, *arguments, status=0):
    return Kbuild(folder)(
        *arguments, "--env", sys.executable, "--accel", "cpu", "--time", "0.2", status=status
    )


@pytest.fixture(scope="module")
def first_run(history):
    return kbuild(history, "run")


def test_run_benchmarks_the_installed_artifact_and_keeps_unchanged_results(history, first_run):
    assert "names[n=10]" in first_run.stdout
    (record,) = read_manifest(history / "dist").targets
    assert (record.benchmarked.status, record.benchmarked.device) == ("passed", "cpu")
    (run,) = store.load(history / "dist")
    assert (run.project, run.target, run.commit) == ("plain", record.id, git(history, "rev-parse", "HEAD"))
    assert run.commit_date == git(history, "show", "--no-patch", "--format=%cI")
    assert [each.status for each in run.cases[0].backends] == ["ok", "missing"]
    assert git(history, "status", "--porcelain") == ""
    assert "names[n=10]" in kbuild(history, "run").stdout
    assert store.load(history / "dist") == [run]


def test_bench_works_offline_with_peers_and_leaves_the_other_stages_recorded(history, first_run, tmp_path):
    (tmp_path / "rival.py").write_text("def count(n):\n    return n")
    process = kbuild(history, "bench", "--offline", "--peers", tmp_path, "--out", tmp_path / "out", "--json")
    assert len(json.loads(process.stdout)["runs"]) == 1
    assert "| LOSS |" in (tmp_path / "out" / "report.md").read_text()
    assert read_manifest(history / "dist").targets[0].imported.status == "passed"


@pytest.mark.full
def test_against_a_commit_builds_it_and_reports_the_slowdown_and_the_lost_case(history, first_run, tmp_path):
    process = kbuild(history, "bench", "--against", "HEAD~1", "--out", tmp_path, "--json", status=1)
    verdicts = {change["case"]: change["verdict"] for change in json.loads(process.stdout)["changes"]}
    assert verdicts == {"names[n=10]": "slower", "names[n=20]": "vanished"}
    assert "SLOWER" in (tmp_path / "comparison.md").read_text()
    assert store.load(tmp_path / "against")[0].commit == git(history, "rev-parse", "HEAD~1")


def test_against_a_folder_of_artifacts(history, first_run, tmp_path):
    shutil.copytree(history / "dist", tmp_path / "base")
    flags = ["--against", tmp_path / "base", "--threshold", "100", "--out", tmp_path]
    process = kbuild(history, "bench", "--from", "dist", *flags)
    assert "names[n=10]" in process.stdout


def test_mistakes_are_named_before_anything_is_built(history, tmp_path):
    process = kbuild(history, "bench", "--from", tmp_path, "--against", "no-such-branch", status=2)
    assert "no-such-branch" in process.stderr
    process = kbuild(history, "bench", PROJECTS / "plain", "--from", tmp_path, status=2)
    assert "bench_*.py" in process.stderr
    assert not list(tmp_path.iterdir())
