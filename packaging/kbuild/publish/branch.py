"""A published folder kept on a git branch, which is how GitHub Pages remembers earlier releases."""

import os
from collections.abc import Sequence
from pathlib import Path

from kbuild import process, progress
from kbuild.errors import MachineError
from kbuild.findings import Finding
from kbuild.publish import github
from kbuild.publish.destination import State
from kbuild.publish.folder import Folder
from kbuild.publish.packages import Package
from kbuild.settings import Settings

_LARGEST_FILE_ON_GITHUB = 100 << 20
# Run by git's shell, so that the token is in no command line and no file.
_TOKEN_HELPER = '!f() { echo username=x-access-token; echo "password=${GH_TOKEN:-$GITHUB_TOKEN}"; }; f'


class Branch(Folder):
    def __init__(
        self, name: str, settings: Settings, scratch: Path, remote: str, branch: str, subfolder: str
    ) -> None:
        self.clone = scratch / "clone"
        self.clone.mkdir()
        super().__init__(name, settings, self.clone / subfolder)
        self.remote = remote
        self.ref = f"refs/heads/{branch}"

    def _git(self, *arguments: str) -> str:
        options = ["core.autocrlf=false", "core.symlinks=false", "commit.gpgsign=false"]
        options += ["user.name=kbuild", "user.email=kbuild@invalid"]
        if github.token():
            helper = f"credential.{github.server_url()}.helper"
            options += [f"{helper}=", f"{helper}={_TOKEN_HELPER}"]
        # Under a git hook these name the caller's repository.
        located = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
        variables = {name: value for name, value in os.environ.items() if name not in located}
        command = ["git", *(word for option in options for word in ("-c", option)), *arguments]
        try:
            return process.capture(command, cwd=self.clone, env=variables | {"GIT_TERMINAL_PROMPT": "0"})
        except process.CommandError as error:
            advice = "Check the address and the credentials, then run it again."
            raise MachineError(f"Could not update {self.name}. {advice}\n{error}") from error

    def survey(self, packages: Sequence[Package]) -> list[State]:
        self._git("init", "--quiet", "--template=")
        if self._git("ls-remote", "--", self.remote, self.ref):
            self._git("fetch", "--quiet", "--depth=1", "--", self.remote, self.ref)
            self._git("checkout", "--quiet", "--detach", "FETCH_HEAD")
        return super().survey(packages)

    def publish(self, packages: Sequence[Package], states: Sequence[State]) -> None:
        super().publish(packages, states)
        self._git("add", "--all", "--force")
        if self._git("status", "--porcelain"):
            artifact = packages[0].artifact
            self._git(
                "commit", "--quiet", "-m", f"Publish {artifact.name} {artifact.version.partition('+')[0]}"
            )
            # Never forced: if another run got there first, this one fails, and can be repeated.
            self._git("push", "--quiet", "--", self.remote, f"HEAD:{self.ref}")


class GithubPages(Branch):
    def __init__(self, name: str, settings: Settings, scratch: Path, subfolder: str) -> None:
        remote = f"{github.server_url()}/{github.repository(settings)}"
        super().__init__(name, settings, scratch, remote, "gh-pages", subfolder)

    def objections(self, packages: Sequence[Package]) -> list[Finding]:
        fix = "Add github-release to the destinations: the index then links to the release's wheels."
        return [
            Finding("host-limit", "error", f"{package.file_name} is over GitHub's 100 MiB for a file.", fix)
            for package in packages
            if package.artifact.size > _LARGEST_FILE_ON_GITHUB
            and not (self.wheel_url and package.format == "wheel")
        ]

    def publish(self, packages: Sequence[Package], states: Sequence[State]) -> None:
        super().publish(packages, states)
        # A push with a workflow's own token does not start a Pages build.
        if os.environ.get("GITHUB_ACTIONS") == "true":
            builds = f"repos/{github.repository(self.settings)}/pages/builds"
            try:
                github.gh(self.settings, "api", "--method", "POST", builds)
            except process.CommandError as error:
                progress.note(
                    f"pushed, but not served until Settings > Pages names the gh-pages branch ({error})"
                )
