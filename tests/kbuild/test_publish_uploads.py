"""Uploads with the real clients: to a real pypiserver, and to stand-ins for the other hosts."""

import base64
import hashlib
import io
import json
import socket
import subprocess
import sys
import time
import zipfile

import pytest
from published import add_build, publish, running, serving
from stand_in_hosts import TOKEN, AnacondaHost, FlakyLine, github_on_this_machine

from kbuild import manifest
from kbuild.publish.package_index import PackageIndex
from kbuild.publish.packages import collect
from kbuild.settings import Settings

LOGIN = {"TWINE_USERNAME": "team", "TWINE_PASSWORD": TOKEN}
WRONG = "a-wrong-secret-9876543210"


@pytest.fixture
def dist(tmp_path):
    return tmp_path / "dist"


@pytest.fixture(scope="module")
def pypiserver(tmp_path_factory):
    """It is told to overwrite, so that only kbuild stands between an upload and a published file."""
    root = tmp_path_factory.mktemp("pypiserver")
    (root / "packages").mkdir()
    (root / "htpasswd").write_text(
        f"team:{{SHA}}{base64.b64encode(hashlib.sha1(TOKEN.encode()).digest()).decode()}"
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [
        "-i",
        "127.0.0.1",
        "-p",
        str(port),
        "-P",
        root / "htpasswd",
        "--overwrite",
        "--disable-fallback",
    ]
    command = [sys.executable, "-m", "pypiserver", "run", *options, root / "packages"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with socket.socket() as client:
                    if client.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield port, root / "packages"
        finally:
            server.kill()


@pytest.fixture
def index(pypiserver):
    port, packages = pypiserver
    for file in packages.iterdir():
        file.unlink()
    with running(FlakyLine(port)) as line:
        line.url = f"http://127.0.0.1:{line.server_port}/"
        line.holds = lambda: {file.name: file.read_bytes() for file in packages.iterdir()}
        yield line


def contents(*files):
    return {file.name: file.read_bytes() for file in files}


def test_an_index_gets_each_wheel_once_and_keeps_it(dist, index):
    sent = contents(add_build(dist, "2.10"), add_build(dist, "2.11"))
    add_build(dist, format="conda")
    assert "would publish" in publish(dist, "--to", index.url, "--dry-run").stdout
    assert index.posts == 0
    assert "No destination takes the conda packages" in publish(dist, "--to", index.url, **LOGIN).stderr
    assert index.holds() == sent
    assert publish(dist, "--to", index.url, **LOGIN).stdout.count("already there") == 2
    add_build(dist, "2.11", code="# changed")
    assert "different bytes" in publish(dist, "--to", index.url, status=1, **LOGIN).stderr
    assert (index.holds(), index.posts) == (sent, 2)


def test_one_build_can_go_to_an_index_without_its_local_version(dist, index):
    add_build(dist, "2.10")
    add_build(dist, "2.11")
    assert (
        "torch2.10.cpu, torch2.11.cpu"
        in publish(dist, "--to", index.url, "--drop-local", "cpu", status=2).stderr
    )
    arguments = ["--to", index.url, "--drop-local", "torch2.11.cpu"]
    publish(dist, *arguments, **LOGIN)
    assert "already there" in publish(dist, *arguments, **LOGIN).stdout
    [(name, content)] = index.holds().items()
    assert name.startswith("demo_ops-1.0-")
    metadata = zipfile.ZipFile(io.BytesIO(content)).read("demo_ops-1.0.dist-info/METADATA").decode()
    assert {"Version: 1.0", "Requires-Dist: torch==2.11.*"} <= set(metadata.splitlines())
    assert [record.published for record in manifest.read_manifest(dist).targets] == [[], [index.url]]


def test_refused_credentials_are_named_but_not_shown_or_tried_again(dist, index):
    add_build(dist)
    assert "Set TWINE_USERNAME and TWINE_PASSWORD" in publish(dist, "--to", index.url, status=2).stderr
    done = publish(dist, "--to", index.url, status=1, TWINE_USERNAME="team", TWINE_PASSWORD=WRONG)
    assert "refused the credentials" in done.stderr
    assert WRONG not in done.stdout + done.stderr
    assert (index.holds(), index.posts) == ({}, 1)
    assert manifest.read_manifest(dist).targets[0].published == []


def test_a_dropped_connection_resends_only_what_did_not_arrive(dist, index):
    sent = contents(add_build(dist, "2.10"), add_build(dist, "2.11"))
    index.drops = ["reply", "request"]
    publish(dist, "--to", index.url, **LOGIN)
    assert (index.holds(), index.posts) == (sent, 3)


def test_a_run_that_gave_up_resumes(dist, index):
    sent = contents(add_build(dist, "2.10"), add_build(dist, "2.11"))
    index.drops = [None, "request", "request", "request"]
    assert "Run it again" in publish(dist, "--to", index.url, status=3, **LOGIN).stderr
    assert len(index.holds()) == 1
    assert publish(dist, "--to", index.url, **LOGIN).stdout.count("already there") == 1
    assert index.holds() == sent


@pytest.mark.parametrize(
    ("flaw", "allowance"),
    [
        ({"tested": "no-tests"}, "untested"),
        ({"audited": "not-run"}, "untested"),
        ({"accel": "cu130", "device": "cpu"}, "untested"),
        ({"platform": "linux_x86_64"}, "non-manylinux"),
    ],
)
def test_uploads_refuse_what_a_folder_would_label(dist, index, tmp_path, flaw, allowance):
    add_build(dist, **flaw)
    done = publish(dist, "--to", tmp_path / "site", "--to", index.url, status=1, **LOGIN)
    assert f"--allow {allowance}" in done.stderr
    assert not (tmp_path / "site").exists()
    publish(dist, "--to", index.url, "--allow", allowance, "--dry-run")
    assert index.posts == 0


def test_nothing_goes_to_an_index_that_cannot_be_read(dist, tmp_path):
    add_build(dist)
    with serving(tmp_path) as url:
        assert "--index-url" in publish(dist, "--to", url, status=2, **LOGIN).stderr
        done = publish(dist, "--to", url.replace("//", f"//team:{WRONG}@"), status=2)
    assert "from the environment" in done.stderr
    assert WRONG not in done.stderr


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("pypi", "local-version-rejected"),
        ("testpypi", "local-version-rejected"),
        ("http://index.invalid/", "plain-http"),
    ],
)
def test_objections_that_need_no_connection(dist, name, kind):
    add_build(dist)
    packages, _ = collect(dist, [])
    assert [finding.kind for finding in PackageIndex(name, Settings(), dist).objections(packages)] == [kind]


def test_a_conda_host(dist, tmp_path):
    package = add_build(dist, format="conda")
    sent = package.read_bytes()
    with running(AnacondaHost()) as host:
        (tmp_path / "client/data").mkdir(parents=True)
        (tmp_path / "client/data/config.yaml").write_text(f"url: {host.url}\n")

        def run(token=TOKEN, status=0):
            client = {"BINSTAR_CONFIG_DIR": tmp_path / "client", "ANACONDA_API_TOKEN": token}
            done = publish(dist, "--to", "anaconda:team/nightly", status=status, **client)
            assert token not in done.stdout + done.stderr
            return done.stdout + done.stderr

        assert "refused the credentials" in run(WRONG, status=1)
        host.drops = 1
        assert "broke" in run()
        assert "already there" in run()
        add_build(dist, format="conda", code="changed")
        assert "different bytes" in run(status=1)
    [(name, file)] = host.files.items()
    assert (name, file["content"], file["labels"]) == (f"linux-64/{package.name}", sent, ["nightly"])


@pytest.fixture
def github(dist, tmp_path):
    with github_on_this_machine(tmp_path) as host:
        variables = host.variables | {"GITHUB_REF_TYPE": "tag", "GITHUB_REF_NAME": "v1.0"}

        def run(*arguments, token=TOKEN, status=0):
            done = publish(
                dist, "--to", "github-release", *arguments, status=status, GH_TOKEN=token, **variables
            )
            assert token not in done.stdout + done.stderr
            return done.stdout + done.stderr

        host.run = run
        yield host


@pytest.mark.parametrize("digests", [True, False])
def test_a_github_release_is_published_once_it_is_complete(dist, github, digests):
    sent = contents(add_build(dist), add_build(dist, format="conda"))
    github.digests, github.failures = digests, 1
    assert "broke" in github.run()
    assert github.release["draft"] is False
    assert {name: github.assets[name] for name in sent} == sent
    for name, content in sent.items():
        provenance = json.loads(github.assets[f"{name}.provenance.json"])
        assert provenance["artifact"]["sha256"] == hashlib.sha256(content).hexdigest()
    assert github.run().count("already there") == 2
    add_build(dist, code="# changed")
    assert "different bytes" in github.run(status=1)


def test_github_refusals_create_nothing(dist, github):
    add_build(dist)
    assert "refused the credentials" in github.run(token=WRONG, status=1)
    assert "v9" in github.run("--tag", "v9", status=2)
    assert "would publish" in github.run("--dry-run")
    assert github.release is None


def test_a_persons_draft_stays_a_draft(dist, github):
    wheel = add_build(dist)
    github.release = {"tag_name": "v1.0", "draft": True, "body": "Notes in progress"}
    github.run()
    assert wheel.name in github.assets
    assert github.release["draft"] is True


def test_pages_link_to_the_wheels_of_a_release(dist, github):
    wheel = add_build(dist)
    remote = github.repository
    github.run("--to", "github-pages")
    show = ["git", "-C", remote, "show", "gh-pages:whl/cpu/torch2.11/demo-ops/index.html"]
    link = f"https://github.localhost/team/demo/releases/download/v1.0/{wheel.name.replace('+', '%2B')}"
    page = subprocess.check_output(show, text=True)
    assert f"{link}#sha256={hashlib.sha256(wheel.read_bytes()).hexdigest()}" in page
    files = subprocess.check_output(
        ["git", "-C", remote, "ls-tree", "-r", "--name-only", "gh-pages"], text=True
    )
    assert not [file for file in files.split() if file.endswith(".whl")]
