import io
import os
import tarfile

import pytest
from harness import commit_all, git, snapshot

from kbuild.errors import KbuildError, MachineError, UsageError
from kbuild.project import staging
from kbuild.project.declared import requires_python
from kbuild.project.git import split_url
from kbuild.project.source import open_project
from kbuild.project.switches import switches, without_overruling
from kbuild.secrets import redact
from kbuild.settings import Settings
from kbuild.target import Accel
from kbuild.testing import bundle


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


def files(project, outputs=(), **settings):
    return staging.list_tree(open_project(str(project)), Settings(**settings), outputs).files


def test_a_checkout_stages_what_git_would_track(tmp_path):
    write(tmp_path, "python/setup.py", "csrc/a.cpp", "gone.txt", "vendored.so")
    (tmp_path / ".gitignore").write_text("ignored/\n")
    commit_all(tmp_path)
    (tmp_path / "gone.txt").unlink()
    write(
        tmp_path,
        "new.cpp",
        "ignored/x.h",
        "env/pyvenv.cfg",
        "env/lib/x.py",
        "python/build/x.o",
        "old.so",
        "out/x",
    )
    expected = [".gitignore", "csrc/a.cpp", "new.cpp", "python/setup.py", "vendored.so"]
    assert files(tmp_path / "python", [tmp_path / "out"]) == expected
    chosen = files(
        tmp_path / "python", [tmp_path / "out"], source_include=["../ignored"], source_exclude=["../csrc"]
    )
    assert set(chosen) ^ set(expected) == {"ignored/x.h", "csrc/a.cpp"}


def test_a_tree_without_git_leaves_out_environments_and_earlier_builds(tmp_path):
    project = write(
        tmp_path / "p", "setup.py", "src/build/tool.py", "build/a.txt", ".venv/pyvenv.cfg", "a.egg-info/x"
    )
    write(tmp_path, "shared/a.h", "unrelated/b.h")
    assert files(project) == ["setup.py", "src/build/tool.py"]
    assert files(project, source_include=["../shared"]) == ["p/setup.py", "p/src/build/tool.py", "shared/a.h"]


def test_the_stage_is_a_writable_copy_that_follows_changes(tmp_path):
    project = write(tmp_path / "p", "setup.py", "a.cpp", "keep.cpp")
    (project / "setup.py").chmod(0o444)
    (project / "inside").symlink_to(project / "a.cpp")
    (project / "data").symlink_to(write(tmp_path / "big", "blob"))
    source, stage = open_project(str(project)), tmp_path / "stage"
    staging.synchronise(staging.list_tree(source, Settings()), stage)
    assert os.stat(stage / "setup.py").st_mode & 0o200
    assert (stage / "inside").resolve() == stage / "a.cpp"
    assert (stage / "data").is_symlink()

    untouched, times = (stage / "keep.cpp").stat().st_ino, os.stat(project / "a.cpp")
    write(stage, "build/left.o")
    (stage / "setup.py").write_text("rewritten by the build")
    (project / "a.cpp").write_text("b.cpp")
    os.utime(project / "a.cpp", ns=(times.st_atime_ns, times.st_mtime_ns))
    staging.synchronise(staging.list_tree(source, Settings()), stage)
    assert snapshot(stage) == snapshot(project)
    assert (stage / "keep.cpp").stat().st_ino == untouched


def test_the_stage_has_history_of_its_own(tmp_path):
    commit_all(write(tmp_path, "setup.py"))
    git(tmp_path, "tag", "v1.2")
    source, before = open_project(str(tmp_path)), snapshot(tmp_path)
    with staging.staged_for_build(source, staging.list_tree(source, Settings())) as (root, _):
        assert git(root, "describe", "--tags", "--dirty") == "v1.2"
        assert (root / ".git").is_file()
        git(root, "tag", "made-by-the-build")
    assert snapshot(tmp_path) == before


def test_git_urls_bring_submodules_and_empty_ones_are_reported(tmp_path, monkeypatch):
    for index, (key, value) in enumerate({"protocol.file.allow": "always"}.items()):
        monkeypatch.setenv(f"GIT_CONFIG_KEY_{index}", key)
        monkeypatch.setenv(f"GIT_CONFIG_VALUE_{index}", value)
    monkeypatch.setenv("GIT_CONFIG_COUNT", "1")
    commit_all(write(tmp_path / "library", "library.h"))
    main = write(tmp_path / "main", "python/setup.py")
    commit_all(main)
    git(main, "submodule", "add", "../library", "python/third_party")
    tagged = commit_all(main)
    git(main, "tag", "v1")
    commit_all(write(main, "later.txt"))

    for ref in ("v1", tagged, tagged[:9]):
        source = open_project(f"git+{main.as_uri()}@{ref}#subdirectory=python")
        assert source.commit() == tagged
        assert "python/third_party/library.h" in staging.list_tree(source, Settings()).files
    with pytest.raises(UsageError, match="Cannot get v9"):
        open_project(f"git+{main.as_uri()}@v9")

    git(tmp_path, "clone", "main", "shallow")
    with pytest.raises(KbuildError) as caught:
        files(tmp_path / "shallow" / "python")
    assert caught.value.findings[0].kind == "submodule-missing"


@pytest.mark.parametrize(
    ("spec", "parts"),
    [
        ("git+https://user@host/a/b.git@feature/x", ("https://user@host/a/b.git", "feature/x", "")),
        ("https://host/a.git#subdirectory=py", ("https://host/a.git", "HEAD", "py")),
        ("git@host:a/b.git@v1", ("git@host:a/b.git", "v1", "")),
    ],
)
def test_git_url_spellings(spec, parts):
    assert split_url(spec) == parts


def test_an_archive_cannot_write_outside_its_folder(tmp_path):
    with tarfile.open(tmp_path / "bad.tar.gz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("../escaped"), io.BytesIO())
    with pytest.raises(UsageError, match="Cannot unpack"):
        open_project(str(tmp_path / "bad.tar.gz"))


def test_offline_names_the_source_that_is_missing():
    with pytest.raises(MachineError, match="never-fetched==1"):
        open_project("never-fetched==1", offline=True)


def test_switches_are_read_from_the_script(tmp_path):
    (tmp_path / "setup.py").write_text(
        'a = os.getenv("A_FORCE_BUILD", "FALSE") == "TRUE"\n'
        'b = os.environ.get("FORCE_ONLY_CPU", "0").lower() in ("0", "yes")\n'
        'c = os.getenv("A_CUDA_ARCHS", "80"), os.getenv("FORCE_ONLY_CUDA"), os.getenv("HIP_ARCHITECTURES")\n'
    )
    cpu = switches(tmp_path, Accel("cpu"), [])
    assert (cpu["A_FORCE_BUILD"], cpu["FORCE_ONLY_CPU"], cpu["CUDA_VISIBLE_DEVICES"]) == ("TRUE", "yes", "")
    cuda = switches(tmp_path, Accel("cuda", "13.0"), ["8.0", "9.0+PTX"])
    assert (cuda["FORCE_CUDA"], cuda["A_CUDA_ARCHS"], cuda["TORCH_CUDA_ARCH_LIST"]) == (
        "1",
        "80;90",
        "8.0;9.0+PTX",
    )
    assert "FORCE_ONLY_CPU" not in cuda
    rocm = switches(tmp_path, Accel("rocm", "7.2"), ["gfx942"])
    assert rocm["HIP_ARCHITECTURES"] == rocm["PYTORCH_ROCM_ARCH"] == "gfx942"
    inherited = dict.fromkeys(["FORCE_CUDA", "P_FORCE_NO_CUDA", "BUILD_NO_CUDA", "FORCE_COLOR"], "1")
    assert without_overruling(inherited) == {"FORCE_COLOR": "1"}


def test_the_state_follows_links_and_takes_any_file_name(tmp_path):
    write(tmp_path, "python/setup.py", "csrc/a.cpp")
    (tmp_path / "python" / "csrc").symlink_to("../csrc")
    (tmp_path / "python" / os.fsdecode(b"caf\xe9")).touch()
    tree = staging.list_tree(open_project(str(tmp_path / "python")), Settings())
    before = tree.state()
    assert tree.state() == before
    (tmp_path / "csrc" / "a.cpp").write_text("changed")
    assert tree.state() != before


def test_patterns_in_a_folder_whose_name_looks_like_one(tmp_path):
    project = write(tmp_path / "copy [2]", "setup.py", "private/key")
    assert files(project, source_exclude=["private"]) == ["setup.py"]
    with pytest.raises(UsageError, match="relative"):
        files(project, source_include=["/usr/include"])


def test_a_home_folder_under_git_is_not_the_projects_repository(tmp_path, monkeypatch):
    commit_all(write(tmp_path, ".bashrc"))
    write(tmp_path, ".ssh/key", "project/setup.py")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert files(tmp_path / "project") == ["setup.py"]


def test_a_bundle_holds_no_credentials_and_does_not_outlive_its_source(tmp_path):
    source, out = open_project(str(write(tmp_path, "setup.py", ".env"))), tmp_path / "out"
    bundle.write_bundle(source, Settings(), [], out, None)
    assert os.listdir(out / "bundle" / "source") == ["setup.py"]
    bundle.set_aside_if_stale(source, Settings(), out)
    assert bundle.read_bundle(out)
    write(tmp_path, "tests/test_new.py")
    bundle.set_aside_if_stale(source, Settings(), out)
    assert not bundle.read_bundle(out)


def test_a_label_hides_passwords_and_opens_again(tmp_path):
    assert redact("git+https://me:p@ss@host/a.git@v1") == "git+https://***@host/a.git@v1"
    assert redact("git+ssh://git@host/a.git@v1") == "git+ssh://git@host/a.git@v1"
    commit_all(write(tmp_path / "remote", "setup.py"))
    source = open_project(f"git+{tmp_path.as_uri()}/remote")
    (tmp_path / "remote").rename(tmp_path / "unreachable")
    assert open_project(source.label) == source


def test_only_the_projects_own_python_range_counts(tmp_path):
    (tmp_path / "setup.py").write_text('# python_requires=">=3.13"\nsetup(python_requires=">=3.9")')
    assert requires_python(tmp_path) == ">=3.9"
    docs = '[tool.uv.dependency-groups]\ndocs = { requires-python = ">=3.12" }\n'
    (tmp_path / "pyproject.toml").write_text(docs + '[project]\nrequires-python = ">=3.10"')
    assert requires_python(tmp_path) == ">=3.10"
