"""`kbuild test` and `kbuild install`, on one wheel that is built once."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import PROJECTS, Kbuild, commit_all

from kbuild import manifest
from kbuild.environment import inspect_environment
from kbuild.packages import overlays, requirements

ENV = ("--env", sys.executable)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    plain = Path(shutil.copytree(PROJECTS / "plain", folder / "plain"))
    (plain / "kbuild.toml").write_text('test-requires = ["iniparse"]')
    Kbuild(folder)("build", plain, *ENV, "--accel", "cpu", "--bundle")
    return folder / "dist"


@pytest.fixture
def run_tests(built, kbuild, project):
    """Replaces the project's tests, and returns the record's `tested` stage."""
    shutil.copytree(built, kbuild.folder / "dist", ignore=shutil.ignore_patterns("bundle"))
    plain = project("plain")

    def run(code, settings="", *arguments, **options):
        (plain / "tests" / "test_plain.py").write_text(f"import pytest, plain\n{code}")
        (plain / "kbuild.toml").write_text(settings)
        return kbuild.target("test", plain, *ENV, *arguments, **options)["tested"]

    return run


@pytest.fixture
def bare_environment(tmp_path):
    """An environment that holds torch and what it needs, and no pytest."""
    ours = inspect_environment(sys.executable)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    bare = inspect_environment(tmp_path / "bare")
    installed, pending = requirements.distributions(ours), ["torch"]
    while pending:
        distribution = installed[requirements.name_of(pending.pop())]
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (link := overlays.site_packages(bare) / top).exists():
                link.symlink_to(distribution.locate_file(top))
        pending += requirements.applying(distribution.requires or [], ours)
    return inspect_environment(tmp_path / "bare")


def test_a_bundle_is_tested_offline_with_no_source_and_no_compiler(built, kbuild, bare_environment):
    shutil.copytree(built, kbuild.folder / "carried, twice")
    arguments = ("test", "--from", "carried, twice", "--env", bare_environment.python, "--offline")
    assert kbuild.target(*arguments, env={"PATH": "/nonexistent"})["tested"]["counts"] == {"passed": 2}
    shutil.rmtree(kbuild.folder / "carried, twice" / "bundle" / "wheels")
    result = kbuild(*arguments, status=3, env={"KBUILD_TEST_REQUIRES": "iniparse tomli"})
    assert all(name in result.stderr for name in ("pytest", "iniparse", "tomli"))


def test_failures_are_counted_and_named(run_tests):
    tested = run_tests("def test_a(): pass\ndef test_b(): assert 0\ndef test_c(): pytest.skip()", status=1)
    assert (tested["status"], tested["counts"]) == ("failed", {"passed": 1, "failed": 1, "skipped": 1})
    assert "test_b" in tested["detail"]


def test_known_failures_and_deselection(run_tests):
    code = (
        "def test_a(): pass\n@pytest.mark.parametrize('x', [1, 2])\ndef test_b(x): assert 0\n"
        "def test_c(): assert 0"
    )
    settings = (
        'deselect = ["test_plain.py::test_c"]\n[[overrides]]\nselect = "cpu"\nknown-failures = ["test_b"]'
    )
    assert run_tests(code, settings)["counts"] == {"passed": 1, "known-failures": 2}


@pytest.mark.parametrize(
    ("code", "status"), [("", "none-collected"), ("def test_a(): pytest.skip()", "all-skipped")]
)
def test_a_run_that_proves_nothing_is_not_called_tested(run_tests, code, status):
    assert run_tests(code)["status"] == status


def test_warnings_as_errors_do_not_trip_on_kbuild(run_tests):
    assert run_tests("def test_a(): pass", 'test-args = ["-W", "error"]')["counts"] == {"passed": 1}


def test_a_time_limit(run_tests):
    assert (
        "stopped after 1 s"
        in run_tests("import time; time.sleep(600)", "test-timeout = 1", status=1)["detail"]
    )


def test_a_command_of_the_projects_own(run_tests):
    code = (
        "import unittest\nclass T(unittest.TestCase):\n def test_a(self): pass\n"
        " def test_b(self): self.skipTest('')"
    )
    tested = run_tests(code, 'test-command = "python -m unittest discover -s tests -t ."')
    assert (tested["status"], tested["counts"]) == ("passed", {"passed": 1, "skipped": 1})


def test_only_the_installed_package_counts(run_tests, tmp_path):
    (tmp_path / "other" / "plain").mkdir(parents=True)
    (tmp_path / "other" / "plain" / "__init__.py").touch()
    code = "def test_a(): assert plain.device_name()"
    assert run_tests(code, env={"PYTHONPATH": f"{Path(overlays.__file__).parents[2]}:{tmp_path / 'other'}"})[
        "counts"
    ] == {"passed": 1}
    (tmp_path / "plain" / "conftest.py").write_text(
        f"import sys; sys.path.insert(0, {str(tmp_path / 'other')!r})\nimport plain"
    )
    assert "not from the installed artifact" in run_tests("def test_a(): pass", status=1)["detail"]


def test_tests_from_a_git_url_against_a_wheel_with_no_manifest(built, kbuild, project):
    (kbuild.folder / "dist").mkdir()
    shutil.copy(next(built.glob("*.whl")), kbuild.folder / "dist")
    commit_all(project("plain"))
    record = kbuild.target("test", *ENV, "--tests", f"git+{kbuild.folder.as_uri()}/plain")
    assert (record["built"]["status"], record["tested"]["counts"]) == ("not-run", {"passed": 2})


def test_an_artifact_that_differs_from_its_manifest_is_refused(run_tests, kbuild):
    with next(kbuild.folder.glob("dist/*.whl")).open("ab") as wheel:
        wheel.write(b"\0")
    assert "differs from its manifest" in kbuild("test", "plain", *ENV, status=1).stderr


def test_install_adds_only_what_is_missing(kbuild, project, bare_environment):
    plain = project("plain")
    (plain / "kbuild.toml").write_text('run-requires = ["six", "sympy", "torch-optimizer"]\ntorch = "2.4"')
    before = set(requirements.pins(bare_environment))
    kbuild("install", plain, env={"VIRTUAL_ENV": bare_environment.prefix})
    after = set(requirements.pins(bare_environment))
    assert before < after
    assert {pin.partition("==")[0] for pin in after - before} == {
        "plain",
        "six",
        "torch-optimizer",
        "pytorch-ranger",
    }
    subprocess.run([bare_environment.python, "-c", "import plain; assert plain.device_name()"], check=True)


def test_an_older_wheel_does_not_stand_in_for_a_failed_build(run_tests, kbuild):
    with manifest.editing(kbuild.folder / "dist") as stored:
        stored.targets[0].artifact, stored.targets[0].built = None, manifest.Stage(status="failed")
    assert "failed. Build it again" in kbuild("test", "plain", *ENV, status=2).stderr


def test_an_import_check_keeps_the_result_of_the_tests(run_tests, kbuild):
    with manifest.editing(kbuild.folder / "dist") as stored:
        stored.targets[0].tested = manifest.Stage(status="failed")
    assert run_tests("", "", "--import-only")["status"] == "failed"


def test_another_projects_tests_do_not_count(run_tests, kbuild):
    (kbuild.folder / "setup.py").write_text("name = 'other'")
    assert "another project" in kbuild("test", *ENV, status=2).stderr
