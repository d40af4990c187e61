"""`kbuild install --index`, with a wheel that kbuild compiled and published."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from harness import PROJECTS, Kbuild, commit_all, edit
from published import add_build, publish, serving

from kbuild.environment import inspect_environment
from kbuild.publish.prebuilt import find_prebuilt
from kbuild.settings import Settings
from kbuild.target import minor

CPU = Settings(accel=["cpu"])


@pytest.fixture(scope="module")
def here():
    return inspect_environment(sys.executable)


@pytest.fixture(scope="module")
def root(tmp_path_factory, here):
    """`plain`, published among newer wheels that do not fit."""
    root = tmp_path_factory.mktemp("prebuilt")
    commit_all(shutil.copytree(PROJECTS / "plain", root / "plain"))
    Kbuild(root)("build", "plain", "--env", sys.executable, "--accel", "cpu")
    publish(root / "dist", "--to", root / "site")
    torch, others = minor(here.torch.version), root / "others"
    add_build(others, "2.1", name="plain", version="2.0")
    add_build(others, torch, "cu118", name="plain", version="2.0")
    add_build(others, torch, name="plain", version="2.0", python="3.8")
    add_build(others, torch, name="plain", version="2.0", platform="manylinux_2_99_x86_64")
    add_build(others, "2.2", name="plain", version="3.0", stable_abi="2.99")
    publish(others, "--to", root / "site")
    return root


@pytest.fixture
def user(tmp_path):
    """An environment that sees the tests' torch."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "user"], check=True)
    [site] = tmp_path.glob("user/lib/*/site-packages")
    (site / "torch.pth").write_text(sysconfig.get_path("purelib"))
    return tmp_path / "user/bin/python"


def test_a_matching_wheel_is_installed_with_no_source_and_no_compiler(kbuild, root, user):
    with serving(root / "site") as url:
        arguments = ["plain", "--index", url, "--env", user, "--accel", "cpu"]
        done = kbuild("install", *arguments, env={"PIP_NO_INDEX": "1", "CXX": "false"})
    assert "Installed plain==1.0+torch" in done.stdout
    assert "passing over plain-3.0+cpu" in done.stderr
    subprocess.run([user, "-I", "-c", "import torch, plain._C"], check=True)


def test_a_changed_source_is_built_instead(kbuild, root, user, tmp_path):
    changed = Path(shutil.copytree(root / "plain", tmp_path / "changed"))
    edit(changed / "setup.py", 'version="1.0"', 'version="1.5"')
    done = kbuild("install", changed, "--index", root / "site", "--env", user, "--accel", "cpu")
    assert "uncommitted changes" in done.stderr
    assert "Installed plain==1.5+torch" in done.stdout


def test_a_checkout_gets_only_the_wheel_of_its_commit(root, here, tmp_path):
    checkout = Path(shutil.copytree(root / "plain", tmp_path / "checkout"))
    wheel, _ = find_prebuilt(str(root / "site"), str(checkout), CPU, here, tmp_path / "first")
    assert wheel.read_bytes() == (root / "dist" / wheel.name).read_bytes()
    (checkout / "NEWS").touch()
    commit_all(checkout)
    assert find_prebuilt(str(root / "site"), str(checkout), CPU, here, tmp_path / "second") is None


def test_nothing_is_taken_that_does_not_fit_or_is_not_what_the_index_lists(root, here, tmp_path):
    def find(url, requirement="plain<2", settings=CPU):
        return find_prebuilt(url, requirement, settings, here, tmp_path / "wheels")

    site = Path(shutil.copytree(root / "site", tmp_path / "site"))
    with serving(site) as url:
        assert find(url, "plain>1.0") is None
        assert find(url, "another") is None
        assert find(url, settings=Settings(accel=["cpu"], debug=True)) is None
        [wheel] = site.glob("files/plain/plain-1.0*.whl")
        wheel.write_bytes(wheel.read_bytes() + b"\0")
        assert find(url) is None
