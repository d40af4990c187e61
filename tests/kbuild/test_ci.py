"""The generated workflows, and the commands that their jobs call."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from harness import REPOSITORY
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from published import add_build, kbuild

from kbuild import manifest, tools
from kbuild.ci import actions, jobs, selection, workflows
from kbuild.ci.matrix import make_matrices
from kbuild.ci.merging import merge, output_folders
from kbuild.findings import Finding
from kbuild.plan import Cell, make_plan
from kbuild.settings import CiSettings, Settings
from kbuild.target import Target
from kbuild.versions import load_versions

EVERYTHING = """
python = ["3.11", "3.12"]
torch = ["2.10", "2.11"]
accel = ["cpu", "cu130", "rocm7.1"]

[publish]
to = ["github-pages", "github-release", "anaconda:team", "https://index.invalid/"]

[ci]
install = "git+https://example.invalid/kbuild@0123456789abcdef"
cpu-runner = ["self-hosted", "big"]
cuda-runner = "4-core-ubuntu-gpu-t4"
rocm-runner = ["self-hosted", "mi300"]
rocm-image = "rocm/dev-ubuntu-24.04:{version}"
secrets = ["KBUILD_REMOTE_CACHE"]
check-command = "make lint"
"""
SHIPPED = [
    Target(python, torch, accel)
    for torch, release in load_versions().torch.items()
    for python in release.pythons
    for accel in release.accels
]
ALL_ACCELS = sorted({target.accel for target in SHIPPED})


def project_with(folder, settings):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "setup.py").touch()
    (folder / "kbuild.toml").write_text(settings)
    return folder


def generate(folder, settings):
    kbuild("ci", "github", cwd=project_with(folder, settings))
    return {
        path.stem.partition("-")[2]: yaml.safe_load(path.read_text()) for path in folder.glob(".github/*/*")
    }


def steps_of(workflow):
    return [step for job in workflow["jobs"].values() for step in job["steps"]]


def lint(root):
    prefix = tools.conda_prefix(["actionlint", "shellcheck"], Settings())
    files = sorted(root.glob(".github/workflows/*.yml"))
    assert len(files) == 3
    subprocess.run([prefix / "bin/actionlint", "-shellcheck", prefix / "bin/shellcheck", *files], check=True)
    zizmor = shutil.which("zizmor", path=Path(sys.executable).parent)
    audited = [*files, *root.glob(".github/actions/*/action.yml")]
    subprocess.run([zizmor, "--offline", "--persona=pedantic", "--strict-collection", *audited], check=True)


@pytest.mark.parametrize("settings", ["", EVERYTHING], ids=["defaults", "everything"])
def test_the_workflows_pass_actionlint_and_zizmor(tmp_path, settings):
    generate(tmp_path, settings)
    lint(tmp_path)


def test_this_repositorys_workflows_are_current_and_clean():
    kbuild("ci", "github", "kernels_py", "--check", cwd=REPOSITORY)
    lint(REPOSITORY)
    assert workflows.ACTIONS["uv"] in (REPOSITORY / ".github/actions/kbuild/action.yml").read_text()


def test_privileges_go_only_where_they_are_needed(tmp_path):
    generated = generate(tmp_path, EVERYTHING)
    for scope, workflow in generated.items():
        assert workflow["permissions"] == {}
        assert not [step for step in steps_of(workflow) if "${{" in step.get("run", "")]
        for name, job in workflow["jobs"].items():
            publishes = (scope, name) == ("release", "publish")
            assert ("write" in job["permissions"].values()) == publishes
            assert ("TWINE_PASSWORD" in json.dumps(job)) == publishes
            on_gpu = any(label in job["runs-on"] for label in ("t4", "mi300"))
            assert on_gpu == (name in ("test-cuda", "test-rocm", "bench-cuda", "bench-rocm"))
            assert on_gpu == any(" --gpu " in step.get("run", "") for step in job["steps"])
            if scope == "check":
                assert "head.repo.full_name == github.repository" in job["if" if on_gpu else "runs-on"]
    assert not [step for step in steps_of(generated["release"]) if "actions/cache" in step.get("uses", "")]


def test_a_folders_name_stays_text(tmp_path):
    name = 'a "b": $(touch x) #\'é'
    project_with(tmp_path / name, "")
    kbuild("ci", "github", name, cwd=tmp_path)
    workflow = yaml.safe_load((tmp_path / ".github/workflows/kbuild-check.yml").read_text())
    assert workflow["env"]["PROJECT"] == f"./{name}"
    assert "touch" not in json.dumps(workflow["jobs"])


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ('install = "kbuild"', "whoever owns that name"),
        ('install = "kbuild>=1"', "whoever owns that name"),
        ('install = "git+https://me:hunter22@example.invalid/kbuild"', "credentials"),
        ('environment = "${{ secrets.X }}"', "plain text"),
        ('cuda-runner = "it\'s"', "runner's label"),
        ('schedule = "weekly"', "cron"),
        ('secrets = ["A B"]', "name of a secret"),
        ('cuda-runers = "t4"', "Did you mean 'cuda-runner'"),
    ],
)
def test_bad_settings_are_named_and_nothing_is_written(tmp_path, setting, said):
    assert said in kbuild("ci", "github", cwd=project_with(tmp_path, f"[ci]\n{setting}"), status=2).stderr
    assert not (tmp_path / ".github").exists()


def test_check_notices_what_is_stale_and_a_persons_workflow_is_never_replaced(tmp_path):
    def run(*arguments, status=0):
        return kbuild("ci", "github", *arguments, cwd=tmp_path, status=status)

    project_with(tmp_path, "")
    run("--check", status=1)
    run()
    check, newest = (tmp_path / f".github/workflows/kbuild-{name}.yml" for name in ("check", "newest"))
    check.write_bytes(b"\xef\xbb\xbf" + check.read_bytes().replace(b"\n", b"\r\n"))
    run("--check")
    project_with(tmp_path, '[ci]\nschedule = ""')
    assert newest.name in run("--check", status=1).stderr
    run()
    assert not newest.exists()
    check.write_text("name: mine")
    assert "not written by kbuild" in run(status=2).stderr
    assert check.read_text() == "name: mine"


def ids_in(matrix):
    return sorted(each for job in matrix for each in job.targets.replace(",", " ").split())


@hypothesis_settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(
    accels=st.just(ALL_ACCELS)
    | st.lists(st.sampled_from(ALL_ACCELS), unique=True).map(lambda a: ["cpu", *a]),
    stable_abi=st.booleans(),
    gpus=st.lists(st.sampled_from(["cuda", "rocm"]), unique=True),
    disk_gb=st.integers(1, 200),
    targets_per_job=st.integers(1, 8),
)
def test_every_target_is_built_once_and_tested_once_within_the_job_limit(
    accels, stable_abi, gpus, disk_gb, targets_per_job
):
    targets = [target for target in SHIPPED if target.accel in accels]
    first = {target.accel: target for target in reversed(targets)}
    cells = [Cell(target, first[target.accel] if stable_abi else target) for target in targets]
    ci = CiSettings(disk_gb=disk_gb, targets_per_job=targets_per_job, rocm_image="rocm:{version}")
    matrices = make_matrices(cells, ci, gpus=gpus, benchmark=True)
    assert sum(map(len, matrices.values())) + 4 <= 256
    assert ids_in(matrices["build"]) == sorted(cell.target.id for cell in cells)
    tests = [job for name, matrix in matrices.items() if name.startswith("test") for job in matrix]
    assert ids_in(tests) == sorted(cell.target.id for cell in cells if cell.testable)
    built_in = {each: job for job in matrices["build"] for each in ids_in([job])}
    for cell in cells:
        assert built_in[cell.target.id] is built_in[cell.build.id]
        accel = cell.target.accelerator
        assert built_in[cell.target.id].image == (f"rocm:{accel.version}" if accel.kind == "rocm" else "")
    for job in tests:
        assert {built_in[each].key for each in ids_in([job])} == set(job.builds.strip("{}").split(","))
    for kind in ("cuda", "rocm"):
        kinds = {Target.parse(each).accelerator.kind for each in ids_in(matrices[f"test-{kind}"])}
        assert kinds <= ({kind} if kind in gpus else set())


def test_pythons_share_a_job_as_far_as_the_disk_allows():
    cells = make_plan(Settings(python=["all"], torch=["2.14"], accel=["cpu", "cu130"])).cells
    small, large = (
        make_matrices(cells, CiSettings(disk_gb=gb), gpus=[], benchmark=False) for gb in (14, 100)
    )
    assert [len(ids_in([job])) for job in small["build"]] == [6, 3, 3]
    assert [len(ids_in([job])) for job in large["build"]] == [6, 6]


def test_a_pull_request_covers_the_extremes_with_a_few_targets():
    accels = ["cpu", "cu126", "cu128", "cu130", "rocm7.1"]
    cells = make_plan(Settings(python=["all", "3.14t"], torch=[">=2.8,<2.14"], accel=accels)).cells
    chosen = [cell.target for cell in selection.covering(cells)]
    assert len(cells) > 100
    assert len(chosen) <= 5
    assert {(target.accelerator.kind, target.accelerator.major) for target in chosen} == {
        ("cpu", 0),
        ("cuda", 12),
        ("cuda", 13),
        ("rocm", 7),
    }
    assert {"3.9", "3.14t"} <= {target.python for target in chosen}
    assert {"2.8", "2.13"} <= {target.torch for target in chosen}


def plan_outputs(project, tmp_path, *arguments, **variables):
    output = tmp_path / "output"
    output.write_text("")
    kbuild("ci", "plan", project, "--work", tmp_path / "work", *arguments, GITHUB_OUTPUT=output, **variables)
    lines = (line.partition("=") for line in output.read_text().splitlines())
    return {name: " ".join(job["targets"] for job in json.loads(text or "[]")) for name, _, text in lines}


def test_a_forks_gpu_targets_go_to_cpu_runners(tmp_path):
    project = project_with(tmp_path / "project", EVERYTHING)
    own = plan_outputs(project, tmp_path, "--scope", "check")
    assert ("cu130" in own["test-cuda"], "cu130" in own["test-cpu"]) == (True, False)
    fork = plan_outputs(project, tmp_path, "--scope", "check", "--gpus", "false")
    assert (fork["test-cuda"], fork["test-rocm"], "cu130" in fork["test-cpu"]) == ("", "", True)


def test_the_scheduled_run_takes_a_torch_newer_than_kbuild_knows(tmp_path):
    project = project_with(tmp_path / "project", 'python = "3.12"\ntorch = "2.10"\naccel = "cpu"')
    (tmp_path / "wheels").mkdir()
    for name in ("torch-3.40.1-cp399-cp399-manylinux_2_28_x86_64.whl", "torch-3.41.0rc1-py3-none-any.whl"):
        (tmp_path / "wheels" / name).touch()
    sources = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": tmp_path / "wheels"}
    assert (
        plan_outputs(project, tmp_path, "--scope", "newest", **sources)["build"]
        == "py312-torch3.40-cpu-wheel"
    )
    table = tmp_path / "work/plan/versions.toml"
    kbuild("plan", project, "--only", "py312-torch3.40-cpu-wheel", KBUILD_VERSIONS=table)


@pytest.mark.parametrize(("on_gpu", "flag"), [(True, "--require-gpu"), (False, "--import-only")])
def test_a_test_job_demands_its_gpu_and_leaves_out_what_was_not_built(tmp_path, on_gpu, flag):
    add_build(tmp_path / "dist", "2.11", "cu130", format="conda", python="3.12")
    batch = ["py312-torch2.11-cu130-conda", "py313-torch2.11-cu130-conda"]
    assert list(jobs.commands("test", batch, jobs.Workspace(tmp_path), on_gpu=on_gpu)) == [
        ["--only", batch[0], flag, "--from", str(tmp_path / "dist")]
    ]


def test_a_failed_job_annotates_and_says_how_to_repeat_it(tmp_path):
    add_build(tmp_path / "work/parts", python="3.12").unlink()
    target = "py312-torch2.11-cpu-wheel"
    project = project_with(tmp_path / "project", "")
    output = kbuild(
        "ci", "job", "test", project, "--targets", target, "--work", tmp_path / "work", status=1
    ).stdout
    assert f"::error title={target} not imported::" in output
    assert f"To repeat it: kbuild test {project} --only {target}" in output
    assert f"::group::{target}.import.log" in output


def test_merging_keeps_each_jobs_results_but_only_for_the_same_bytes(tmp_path):
    parts = tmp_path / "parts"
    for torch in ("2.10", "2.11", "2.12"):
        add_build(parts / "build", torch, imported="not-run", tested="not-run")
    add_build(parts / "a-test", "2.10").unlink()
    add_build(parts / "a-test", "2.11", code="# an earlier attempt").unlink()
    add_build(parts / "a-test", "2.12").unlink()
    add_build(parts / "z-test", "2.12", tested="failed").unlink()
    records = merge(output_folders(parts), tmp_path / "dist")
    assert [record.tested.status for record in records] == ["passed", "not-run", "failed"]
    assert all((tmp_path / "dist" / record.artifact.file).is_file() for record in records)


def test_the_summary_shows_a_job_that_never_reported(tmp_path):
    parts, summary = tmp_path / "parts", tmp_path / "summary.md"
    add_build(parts / "build", "2.10", "cu130", device="T4 | <b>x</b>")

    def run(results, status):
        arguments = ["ci", "merge", parts, "--out", tmp_path / "dist", "--results", results]
        kbuild(*arguments, status=status, GITHUB_STEP_SUMMARY=summary)

    run("success skipped", 0)
    run("success failure", 1)
    manifest.save(parts / "plan", manifest.Record.of(Target("3.12", "2.11", "cpu")))
    run("success", 1)
    text = summary.read_text()
    assert "2 planned, 1 built, 1 tested, 0 published" in text
    assert "| py312-torch2.11-cpu-wheel | - | - | - | - | - |" in text
    assert "yes on T4 &#124; &#60;b&#62;" in text


def test_logs_and_findings_cannot_give_the_runner_commands(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2-hunter2")
    text = "100% hunter2-hunter2\n::endgroup::\r::error::made up"
    assert actions.annotation(Finding("a,b::c", "warning", text, "")) == (
        "::warning title=a%2Cb%3A%3Ac::100%25 ***%0A::endgroup::%0D::error::made up"
    )
    (tmp_path / "build.log").write_text(text)
    opening, stop, *body, resume, closing = actions.folded_log(tmp_path / "build.log").splitlines()
    assert (opening, closing, body[0]) == ("::group::build.log", "::endgroup::", "100% ***")
    assert resume == f"::{stop.removeprefix('::stop-commands::')}::"


def test_batches_of_one_job_share_compiled_objects_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("KBUILD_CACHE_DIR", str(tmp_path))
    with jobs.batch_variables(alone=False) as variables:
        own = Path(variables["KBUILD_CACHE_DIR"])
        (own / "environments").mkdir()
        (own / "objects/kept").touch()
    assert not own.exists()
    assert (tmp_path / "objects/kept").exists()
