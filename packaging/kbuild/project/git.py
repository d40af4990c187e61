"""The few things that kbuild asks of git. None of them writes to the user's repository."""

import os
import re
import shutil
from pathlib import Path

from kbuild import cache, process, progress
from kbuild.errors import MachineError, UsageError
from kbuild.files import fingerprint
from kbuild.secrets import redact


def git(folder: Path, *arguments: str | Path) -> str:
    # Inside a git hook, the inherited GIT_DIR and GIT_INDEX_FILE would point at the user's repository.
    local = re.compile(r"GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|OBJECT_DIRECTORY|PREFIX)$")
    variables = {name: value for name, value in os.environ.items() if not local.match(name)}
    variables |= {"GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0"}
    return process.capture(["git", "-C", folder, *arguments], env=variables)


def repository_of(folder: Path) -> Path | None:
    """The work tree that holds `folder`, unless git ignores it, as it may an unpacked archive."""
    if not shutil.which("git"):
        return None
    try:
        if not git(folder, "ls-files", "--cached", "--others", "--exclude-standard", "--directory"):
            return None
        top = Path(git(folder, "rev-parse", "--show-toplevel").rstrip("\n"))
        # A home folder under git is a repository of dotfiles, whose untracked files are all that one owns.
        return None if top != folder and top == Path(os.path.expanduser("~")).resolve() else top
    except process.CommandError as error:
        if "dubious ownership" in error.output:
            raise UsageError(error.output) from error
        return None


def head(repository: Path) -> str:
    """The commit checked out, or nothing in a repository that has none yet."""
    return git(repository, "rev-list", "--max-count=1", "--ignore-missing", "HEAD").strip()


def list_files(repository: Path, *selection: str) -> list[str]:
    return [name for name in git(repository, "ls-files", "-z", *selection).split("\0") if name]


def submodules(repository: Path) -> list[str]:
    entries = list_files(repository, "--stage")
    return [entry.partition("\t")[2] for entry in entries if entry.startswith("160000")]


def split_url(spec: str) -> tuple[str, str, str]:
    """`git+URL@REF#subdirectory=DIR`, as pip spells it, to its three parts."""
    address, _, fragment = spec.removeprefix("git+").partition("#")
    subdirectory = dict(part.partition("=")[::2] for part in fragment.split("&")).get("subdirectory", "")
    # The first `@` may belong to the user name; a ref's comes after the path has begun.
    match = re.fullmatch(r"(\w+://[^/]*/[^@]*|[\w.-]+@[\w.-]+:[^@]*)(?:@(.+))?", address)
    if not match or (match[2] or "").startswith("-"):
        raise UsageError(f"{redact(spec)!r} is not a git URL such as git+https://host/repo.git@v1.0.")
    return match[1], match[2] or "HEAD", subdirectory


def checkout(url: str, ref: str, *, offline: bool) -> Path:
    """A cached checkout, with submodules, of the commit that `ref` names now."""
    key = fingerprint(redact(url))
    # A manifest names a commit, and its URL has lost any credentials that fetching again would need.
    known = cache.cache_dir("sources") / f"git-{key}-{ref[:16]}"
    if re.fullmatch(r"[0-9a-f]{40}", ref) and cache.is_complete(known):
        cache.mark_used(known)
        return known / "tree"
    mirror = cache.cache_dir("sources") / f"mirror-{key}"
    local_ref = f"refs/kbuild/{fingerprint(ref)}"
    with cache.locked_folder(mirror):
        git(mirror, "init", "--quiet", "--bare")
        for stale in (*mirror.glob("*.lock"), *mirror.glob("refs/**/*.lock")):
            stale.unlink()  # We hold the folder, so the git that made it was killed.
        try:
            if not offline or url.startswith("file:"):
                with progress.step(f"fetching {redact(url)}"):
                    _fetch(mirror, url, ref, local_ref)
            commit = git(mirror, "rev-parse", "--verify", f"{local_ref}^{{commit}}").strip()
        except process.CommandError as error:
            if offline:
                raise MachineError(f"Offline, and {redact(url)} at {ref} is not in the cache.") from error
            raise UsageError(f"Cannot get {ref} of {redact(url)}: {error.output}") from error

        def fill(folder: Path) -> None:
            tree = folder / "tree"
            git(folder, "clone", "--quiet", "--no-checkout", mirror, tree)
            git(tree, "fetch", "--quiet", "origin", local_ref)
            git(tree, "checkout", "--quiet", "--detach", commit)
            if submodules(tree):
                # Relative submodule addresses resolve against the origin.
                git(tree, "remote", "set-url", "origin", url)
                git(tree, "submodule", "update", "--quiet", "--init", "--recursive")
            git(tree, "remote", "remove", "origin")

        return cache.entry("sources", f"git-{key}-{commit[:16]}", fill) / "tree"


def _fetch(mirror: Path, url: str, ref: str, local_ref: str) -> None:
    # With history and tags, which projects that take their version from git need.
    fetch = ("fetch", "--quiet", "--force", "--no-write-fetch-head", "--tags", "--", url)
    if re.fullmatch(r"[0-9a-f]{7,39}", ref):
        git(mirror, *fetch, "refs/heads/*:refs/remotes/all/*")  # Servers do not expand short hashes.
        git(mirror, "update-ref", local_ref, ref)
    else:
        git(mirror, *fetch, f"{ref}:{local_ref}")


def lend_history(repository: Path, stage: Path, git_dir: Path) -> None:
    """Give a staged copy a repository of its own at the same commit, for version numbers.

    Its `.git` is a file, since scripts that see a folder there go on to update submodules.
    """
    cache.remove(git_dir)
    if not (commit := head(repository)):
        return
    git(repository, "clone", "--quiet", "--bare", "--shared", "--template=", ".", git_dir)
    (stage / ".git").write_text(f"gitdir: {git_dir}\n")
    git(git_dir, "config", "core.bare", "false")
    git(stage, "read-tree", commit)
    for path in submodules(repository):
        git(stage, "config", f"submodule.{path}.update", "none")
