"""Publishing to a folder, and installing from it with the real installers."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import uv
from browser import open_page
from harness import PYTHON, git
from published import (
    add_build,
    contents_and_times,
    publish,
    serving,
    write_conda_package,
    write_wheel,
)

from kbuild import manifest, tools
from kbuild.manifest import Record
from kbuild.publish import folder as folder_module
from kbuild.publish.publishing import deliver, planned
from kbuild.settings import PublishSettings, Settings
from kbuild.target import Target


@pytest.fixture
def dist(tmp_path):
    return tmp_path / "dist"


@pytest.fixture
def site(tmp_path):
    return tmp_path / "site"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A site with builds for two torch releases, beside an index and a channel that stand for torch's."""
    root = tmp_path_factory.mktemp("served")
    for torch in ("2.10", "2.11"):
        add_build(root / "dist", torch)
        add_build(root / "dist", torch, format="conda")
        add_build(root / "dist", torch, "cu130", device="cpu")
    add_build(root / "dist", "2.11", "cu126", python="3.10", platform="linux_x86_64")
    publish(root / "dist", "--to", root / "site", KBUILD_TORCH_INDEX="")
    for torch in ("2.10.0", "2.11.0", "2.12.0"):
        write_wheel(root / "simple" / "torch", "torch", torch)
        write_conda_package(root / "channel", "pytorch", torch, "cpu_0")
    # A newer release elsewhere, which must not be preferred.
    write_wheel(root / "simple" / "demo-ops", "demo-ops", "9.0", requires=["torch>=2.12"])
    index = (
        "import asyncio, sys, rattler.index as i; asyncio.run(i.index_fs(sys.argv[1], write_shards=False))"
    )
    subprocess.run([sys.executable, "-c", index, root / "channel"], check=True)
    requests = []
    with serving(root, requests) as url:
        yield url, requests


def choose(page, **choices):
    for axis, value in choices.items():
        page.locator(f'label:has(input[name="{axis}"][value="{value}"])').click()
    return page.inner_text("#command")


@pytest.fixture(scope="module")
def install_lines(served):
    with open_page(f"{served[0]}/site/") as page:
        return {
            (tool, torch): shlex.split(choose(page, accel="cpu", tool=tool, torch=torch))
            for tool in ("pip", "uv", "conda")
            for torch in ("2.10", "2.11")
        }


def run_installer(command, tmp_path, url):
    """Cut off from the machine's own indexes and settings."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "UV_"))}
    variables = {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_INDEX_URL": f"{url}/simple",
        "PIP_NO_CACHE_DIR": "1",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "UV_NO_CONFIG": "1",
        "UV_DEFAULT_INDEX": f"{url}/simple",
        "UV_CACHE_DIR": str(tmp_path / "uv-cache"),
        "VIRTUAL_ENV": str(tmp_path / "env"),
    }
    subprocess.run(command, env=kept | variables, check=True)


@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_the_front_pages_line_installs_the_build_for_that_torch(served, install_lines, tool, tmp_path):
    url, requests = served
    python = tmp_path / "env" / "bin" / "python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    program = [sys.executable, "-m", "pip", "--python", python] if tool == "pip" else [uv.find_uv_bin()]

    def installed():
        code = "import torch, demo_ops; print(torch.__version__, demo_ops.__version__)"
        return subprocess.check_output([python, "-I", "-c", code], text=True).split()

    for torch in ("2.10", "2.11"):
        run_installer([*program, *install_lines[tool, torch][1:]], tmp_path, url)
        assert installed() == [f"{torch}.0", f"1.0+torch{torch}.cpu"]

    # The index over all torch releases leaves the choice to the resolver, which reads the metadata files.
    requests.clear()
    wanted = ["demo-ops<2", "torch==2.10.*", "--extra-index-url", f"{url}/site/whl/cpu/"]
    run_installer([*program, *(["pip"] if tool == "uv" else []), "install", *wanted], tmp_path, url)
    assert installed() == ["2.10.0", "1.0+torch2.10.cpu"]
    assert not [path for path in requests if "torch2.11" in path and path.endswith(".whl")]


@pytest.mark.parametrize("torch", ["2.10", "2.11"])
def test_micromamba_installs_the_build_for_that_torch(served, install_lines, torch, tmp_path):
    micromamba = tools.conda_prefix(["micromamba"], Settings()) / "bin" / "micromamba"
    line = [
        f"{served[0]}/channel" if word == "conda-forge" else word for word in install_lines["conda", torch]
    ]
    isolated = ["--no-rc", "--no-env", "--override-channels", "--yes", "-r", tmp_path / "root"]
    variables = {"HOME": str(tmp_path), "PATH": os.defpath}
    subprocess.run(
        [micromamba, "create", *isolated, "-p", tmp_path / "env", *line[2:]], env=variables, check=True
    )
    assert (tmp_path / "env/share/demo-ops.txt").read_text() == f"1.0 cpu_pyt{torch.replace('.', '')}_0"
    assert (tmp_path / "env/share/pytorch.txt").read_text() == f"{torch}.0 cpu_0"


def test_the_front_page_offers_only_what_exists_and_shows_labels(served):
    url = f"{served[0]}/site/"
    with open_page(url) as page:
        assert choose(page, tool="pip", python=PYTHON, torch="2.10", accel="cu130") == (
            "pip install demo-ops==1.0+torch2.10.cu130 'torch==2.10.*' "
            f"--extra-index-url {url}whl/cu130/torch2.10/"
        )
        assert page.inner_text("#labels") == "This file is untested on a GPU."
        # cu126 exists only for another Python and torch, so those follow.
        line = choose(page, accel="cu126")
        assert "1.0+torch2.11.cu126" in line
        assert page.is_checked('input[name="python"][value="3.10"]')
        assert page.inner_text("#labels") == "This file is non-manylinux."
        assert "NVIDIA T4" in page.inner_text("#tested")
        page.reload()
        assert page.inner_text("#command") == line
        for link in page.eval_on_selector_all("a", "links => links.map(link => link.href)"):
            assert page.request.get(link).ok, link


def test_text_from_a_manifest_stays_text_on_the_page(dist, site):
    device = "</script><script>document.title='changed'</script> @DATA@"
    add_build(dist, accel="cu130", device=device)
    publish(dist, "--to", site, KBUILD_TORCH_INDEX=None)
    with open_page((site / "index.html").as_uri()) as page:
        assert page.title() == "Install demo-ops"
        assert device in page.inner_text("#tested")
        assert page.inner_text("#command").endswith(f"{Settings().torch_index}/cu130")


def test_a_stable_abi_wheel_is_stored_once_and_listed_for_every_torch_above_its_floor(dist, site):
    wheel = add_build(dist, "2.11", stable_abi="2.10")
    add_build(dist, "2.13", stable_abi="2.10")
    publish(dist, "--to", site)
    assert [path.name for path in site.rglob("*.whl")] == [wheel.name]
    listing = {path.parent.parent.name for path in site.glob("whl/cpu/*/demo-ops/index.html")}
    assert {"torch2.10", "torch2.11", "torch2.13", "torch2.14"} <= listing
    assert "torch2.9" not in listing


def test_a_dry_run_changes_nothing_and_a_second_run_touches_nothing(dist, site):
    add_build(dist)
    add_build(dist, format="conda")
    before = contents_and_times(dist)
    plan = json.loads(publish(dist, "--to", site, "--dry-run", "--json").stdout)
    assert [row["status"] for row in plan["artifacts"]] == ["would publish"] * 2
    assert not site.exists()
    assert contents_and_times(dist) == before

    assert "licence of demo-ops: MIT" in publish(dist, "--to", site).stderr
    assert [record.published for record in manifest.read_manifest(dist).targets] == [[str(site)]] * 2
    first = contents_and_times(site)
    assert publish(dist, "--to", site).stdout.count("already there") == 2
    assert contents_and_times(site) == first


def test_a_published_file_is_never_replaced(dist, site):
    add_build(dist)
    publish(dist, "--to", site)
    first = contents_and_times(site)
    add_build(dist, code="# changed")
    add_build(dist, "2.12")
    assert "with different bytes" in publish(dist, "--to", site, status=1).stderr
    assert contents_and_times(site) == first


def test_earlier_releases_stay_and_better_results_lift_a_label(dist, site, tmp_path):
    page = site / "whl/cpu/torch2.11/demo-ops/index.html"
    add_build(tmp_path / "old", version="0.9")
    publish(tmp_path / "old", "--to", site)
    add_build(dist, tested="all-skipped")
    publish(dist, "--to", site)
    assert "(untested)" in page.read_text()
    add_build(dist)
    publish(dist, "--to", site)
    assert "(untested)" not in page.read_text()
    assert page.read_text().count("<a ") == 2


@pytest.mark.parametrize("stage", ["built", "audited", "imported", "tested"])
def test_a_failure_stops_everything_and_is_never_published(dist, site, stage):
    good = add_build(dist, "2.10")
    add_build(dist, "2.11", **{stage: "failed"})
    assert "torch2.11-cpu-wheel failed" in publish(dist, "--to", site, "--allow", "untested", status=1).stderr
    assert not site.exists()
    publish(dist, "--to", site, "--allow", "incomplete")
    assert [path.name for path in site.rglob("*.whl")] == [good.name]


def test_one_failing_torch_condemns_a_shared_wheel(dist, site):
    add_build(dist, "2.11", stable_abi="2.10")
    add_build(dist, "2.13", stable_abi="2.10", tested="failed")
    publish(dist, "--to", site, "--allow", "incomplete", status=1)
    assert not site.exists()


def test_a_target_that_never_ran_makes_the_matrix_incomplete_but_a_skipped_one_does_not(dist, site):
    add_build(dist)
    record = Record.of(Target("3.12", "2.12", "cpu"))
    manifest.save(dist, record)
    assert "kbuild build --only py312-torch2.12-cpu-wheel" in publish(dist, "--to", site, status=1).stderr
    record.built.status = "skipped"
    manifest.save(dist, record)
    publish(dist, "--to", site)


def test_a_file_that_changed_after_its_tests_is_refused(dist, site):
    wheel = add_build(dist)
    wheel.write_bytes(wheel.read_bytes() + b"\0")
    assert "hash differs" in publish(dist, "--to", site, "--allow", "incomplete", status=1).stderr


def test_somebody_elses_site_is_left_alone(dist, site):
    add_build(dist)
    site.mkdir()
    (site / "index.html").write_text("my docs")
    assert "subfolder" in publish(dist, "--to", site, status=2).stderr
    assert [path.read_text() for path in site.iterdir()] == ["my docs"]


@pytest.mark.parametrize(("text", "said"), [('{"format": 2}', "Upgrade kbuild"), ("{", "damaged")])
def test_a_catalog_that_cannot_be_read_is_not_overwritten(dist, site, text, said):
    add_build(dist)
    site.mkdir()
    (site / "kbuild-index.json").write_text(text)
    assert said in publish(dist, "--to", site, status=2).stderr
    assert (site / "kbuild-index.json").read_text() == text


@pytest.mark.parametrize("destination", ["github-page", "s3://bucket/path", "anaconda", "anaconda:"])
def test_a_mistyped_destination_does_not_become_a_folder(dist, tmp_path, destination):
    add_build(dist)
    assert "is not a destination" in publish(dist, "--to", destination, cwd=tmp_path, status=2).stderr
    assert list(tmp_path.iterdir()) == [dist]


def test_a_run_cut_short_at_any_write_leaves_no_broken_link_and_resumes(dist, tmp_path, monkeypatch):
    add_build(dist, "2.10")
    add_build(dist, "2.11")

    def run(site):
        with planned(dist, Settings(publish=PublishSettings(to=[str(site)]))) as ([delivery], _):
            deliver(dist, delivery)
        return {path.relative_to(site): content for path, (content, _) in contents_and_times(site).items()}

    whole = run(tmp_path / "whole")
    write = folder_module.write_atomically
    for allowed in range(len(whole) - 1):
        site, budget = tmp_path / f"cut-{allowed}", iter(range(allowed))

        def write_until_cut(path, content, budget=budget):
            if next(budget, None) is None:
                raise KeyboardInterrupt
            write(path, content)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(folder_module, "write_atomically", write_until_cut)
            run(site)
        if list(site.glob("whl/**/index.html")):
            assert len(list(site.rglob("*.whl"))) == len(list(site.rglob("*.metadata"))) == 2
        assert run(site) == whole


def test_provenance_names_the_build_and_hides_the_builder(dist, site):
    wheel = add_build(dist)
    with manifest.editing(dist) as document:
        variables = {"HEADERS": f"{Path.home()}/include", "EXTRA": "hunter2-hunter2"}
        document.targets[0].provenance = manifest.Provenance(source=".", commit="abc123", variables=variables)
    publish(dist, "--to", site, SOME_TOKEN="hunter2-hunter2")
    written = json.loads((site / "files/demo-ops" / f"{wheel.name}.provenance.json").read_text())
    assert written["provenance"]["commit"] == "abc123"
    assert written["provenance"]["variables"] == {"HEADERS": "~/include", "EXTRA": "***"}
    assert written["artifact"]["sha256"] == document.targets[0].artifact.sha256


def test_a_branch_keeps_earlier_releases_and_whatever_else_it_holds(dist, tmp_path):
    remote, docs = tmp_path / "remote.git", tmp_path / "docs"
    git(tmp_path, "init", "-q", "--bare", remote)
    git(tmp_path, "init", "-q", docs)
    (docs / "index.html").write_text("my docs")
    (docs / ".gitignore").write_text("*.whl\n")
    git(docs, "add", ".")
    git(docs, "commit", "-qm", "Docs")
    git(docs, "push", "-q", remote, "HEAD:refs/heads/pages")
    destination = f"git+{remote.as_uri()}@pages#subdirectory=wheels"
    for version in ("1.0", "1.1", "1.1"):
        add_build(dist, version=version)
        publish(dist, "--to", destination)
    files = git(remote, "ls-tree", "-r", "--name-only", "pages").split()
    assert len([file for file in files if file.endswith(".whl")]) == 2
    assert {"index.html", "wheels/index.html"} <= set(files)
    assert git(remote, "rev-list", "--count", "pages") == "3"
