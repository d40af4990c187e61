"""Uploads to a GitHub release, through gh."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote, urlsplit

import msgspec
from packaging.version import InvalidVersion, Version

from kbuild import cache, process, tools
from kbuild.errors import KbuildError, UsageError
from kbuild.files import sha256
from kbuild.findings import Finding
from kbuild.publish.destination import Host, State, state_of
from kbuild.publish.packages import PROVENANCE_SUFFIX, Package
from kbuild.settings import Settings

_LARGEST_ASSET = 2 << 30
_MOST_ASSETS = 1000
# Marks a draft as kbuild's own, to be published once it is complete. A person's draft stays a draft.
_OWN_DRAFT = "<!-- created by kbuild publish -->"


class _Asset(msgspec.Struct, rename="camel"):
    name: str
    state: str
    api_url: str
    digest: str | None = None


class _Release(msgspec.Struct, rename="camel"):
    assets: list[_Asset]
    is_draft: bool
    body: str


def server_url() -> str:
    host = os.environ.get("GH_HOST")
    return f"https://{host}" if host else os.environ.get("GITHUB_SERVER_URL") or "https://github.com"


def token() -> str:
    return os.environ.get("GH_TOKEN") or os.environ.get("GITHUB_TOKEN") or ""


def repository(settings: Settings) -> str:
    name = settings.publish.repository or os.environ.get("GITHUB_REPOSITORY", "")
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise UsageError("Name the GitHub repository: --repository OWNER/NAME.")
    return name


def gh(settings: Settings, *arguments: str | Path) -> str:
    program = shutil.which("gh") or tools.conda_prefix(["gh"], settings) / "bin" / "gh"
    variables = {
        "GH_ENTERPRISE_TOKEN": token(),
        **os.environ,
        "GH_HOST": urlsplit(server_url()).netloc,
        "GH_REPO": repository(settings),
        "GH_PROMPT_DISABLED": "1",
        "GH_NO_UPDATE_NOTIFIER": "1",
        "GH_TELEMETRY": "false",
    }
    return process.capture([program, *arguments], env=variables)


class GithubRelease(Host):
    credentials = "GH_TOKEN, which needs write access to the repository's contents"

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name, settings)
        self.repository = repository(settings)
        on_tag = os.environ.get("GITHUB_REF_TYPE") == "tag"
        self.tag = settings.publish.tag or (os.environ.get("GITHUB_REF_NAME", "") if on_tag else "")
        if not self.tag or self.tag.startswith("-"):
            raise UsageError("Name the release's tag: --tag v1.2.3.")
        self._release: _Release | None = None

    def url_of(self, file_name: str) -> str:
        return f"{server_url()}/{self.repository}/releases/download/{quote(self.tag)}/{quote(file_name)}"

    def objections(self, packages: Sequence[Package]) -> list[Finding]:
        problems = []
        if 2 * len(packages) > _MOST_ASSETS:
            problems.append(
                f"A release holds {_MOST_ASSETS} files, and each package comes with its provenance."
            )
        for package in packages:
            if package.artifact.size >= _LARGEST_ASSET:
                problems.append(f"{package.file_name} is over the 2 GiB that a release's file may have.")
            if not re.fullmatch(r"[\w.+-]+", package.file_name, re.ASCII):
                problems.append(f"GitHub would rename {package.file_name}, and installers go by the name.")
        fix = "Publish to a folder, and serve that from a bucket."
        return super().objections(packages) + [Finding("host-limit", "error", text, fix) for text in problems]

    def explain(self, error: process.CommandError) -> KbuildError:
        if "--verify-tag" in error.output:
            return UsageError(f"{self.repository} has no tag {self.tag}. Push the tag first.")
        if "gh auth login" in error.output and "HTTP" not in error.output:
            return UsageError(f"Set {self.credentials}.")
        return super().explain(error)

    def _gh(self, *arguments: str | Path) -> str:
        try:
            return gh(self.settings, *arguments)
        except process.CommandError as error:
            raise self.explain(error) from error

    def _assets(self) -> dict[str, _Asset]:
        assets = self._release.assets if self._release else []
        return {asset.name: asset for asset in assets if asset.state == "uploaded"}

    def _hash(self, asset: _Asset | None) -> str | None:
        if asset is None:
            return None
        if asset.digest and asset.digest.startswith("sha256:"):
            return asset.digest.removeprefix("sha256:")
        with cache.scratch("release") as folder:
            self._gh("release", "download", self.tag, "--pattern", asset.name, "--output", folder / "asset")
            return sha256(folder / "asset")

    def survey(self, packages: Sequence[Package]) -> list[State]:
        try:
            answer = gh(self.settings, "release", "view", self.tag, "--json", "assets,isDraft,body")
            self._release = msgspec.json.decode(answer, type=_Release)
        except process.CommandError as error:
            if "release not found" not in error.output:
                raise self.explain(error) from error
        assets = self._assets()
        # A package counts as new until its provenance is there too, so that a resumed run sends that.
        states = [state_of(self._hash(assets.get(each.file_name)), each.artifact.sha256) for each in packages]
        return [
            "new" if state == "present" and package.file_name + PROVENANCE_SUFFIX not in assets else state
            for package, state in zip(packages, states, strict=True)
        ]

    def upload(self, packages: Sequence[Package]) -> None:
        names = {package.file_name + suffix for package in packages for suffix in ("", PROVENANCE_SUFFIX)}
        # A broken upload leaves an empty asset that blocks its name.
        for asset in self._release.assets if self._release else []:
            if asset.state != "uploaded" and asset.name in names:
                gh(self.settings, "api", "--method", "DELETE", asset.api_url)
        present = self._assets()
        with cache.scratch("release") as folder:
            for package in packages:
                (folder / package.file_name).symlink_to(package.path.resolve())
                (folder / (package.file_name + PROVENANCE_SUFFIX)).write_text(package.provenance(), "utf-8")
            files = [folder / name for name in sorted(names - present.keys())]
            try:
                gh(self.settings, "release", "upload", self.tag, *files)
            except process.CommandError as error:
                # gh tries again by itself, and then meets what its own first attempt left.
                if "already exists" in error.output or "already_exists" in error.output:
                    raise process.CommandError(str(error)) from error
                raise

    def publish(self, packages: Sequence[Package], states: Sequence[State]) -> None:
        if self._release is None:
            # A draft first, since a repository with immutable releases takes no files after publication.
            options = ["--draft", "--verify-tag", f"--title={self.tag}", f"--notes={_OWN_DRAFT}"]
            early = ["--prerelease"] if _is_prerelease(packages[0].artifact.version) else []
            self._gh("release", "create", self.tag, *options, *early)
            self._release = _Release(assets=[], is_draft=True, body=_OWN_DRAFT)
        super().publish(packages, states)
        if self._release.is_draft and _OWN_DRAFT in self._release.body:
            self._gh("release", "edit", self.tag, "--draft=false")


def _is_prerelease(version: str) -> bool:
    try:
        return Version(version).is_prerelease
    except InvalidVersion:
        return False
