"""Uploads to a package index, through twine."""

import ipaddress
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

from packaging.utils import canonicalize_name

from kbuild import process, tools
from kbuild.errors import UsageError
from kbuild.findings import Finding
from kbuild.publish.destination import Host, State, state_of
from kbuild.publish.packages import Package
from kbuild.publish.simple import Link, NotFoundError, Reader, digest_of

PUBLIC_INDEXES = ("pypi", "testpypi")
_ASK_FOR_DEFAULTS = "import twine.utils as u; print(u.DEFAULT_REPOSITORY, u.TEST_REPOSITORY)"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class PackageIndex(Host):
    formats = ("wheel",)
    credentials = "TWINE_USERNAME and TWINE_PASSWORD"

    @cached_property
    def _client(self) -> Path:
        return tools.conda_prefix(["twine>=6.1"], self.settings) / "bin" / "python"

    def _is_public(self) -> bool:
        if self.name in PUBLIC_INDEXES:
            return True
        host = urlsplit(self.name).hostname or ""
        if "pypi" not in host:
            return False
        defaults = process.capture([self._client, "-I", "-c", _ASK_FOR_DEFAULTS]).split()
        return any(f".{urlsplit(default).hostname}".endswith(f".{host}") for default in defaults)

    def objections(self, packages: Sequence[Package]) -> list[Finding]:
        if self._is_public():
            evidence = f"{self.name} rejects local versions, such as {packages[0].artifact.version}."
            fix = (
                "The part after + is what tells the builds apart. Publish them to a folder, github-pages, "
                "github-release or a private index, and upload only the sdist there."
            )
            return [Finding("local-version-rejected", "error", evidence, fix)]
        findings = super().objections(packages)
        for url in filter(None, (self.name, self.settings.publish.index_url)):
            parts = urlsplit(url)
            exposed = parts.scheme == "http" and not _is_loopback(parts.hostname or "")
            if exposed and "http" not in self.settings.publish.allow:
                evidence = f"{url} is not encrypted, so the password would travel in the clear."
                findings.append(Finding("plain-http", "error", evidence, "Use https, or `--allow http`."))
        return findings

    @cached_property
    def _reader(self) -> Reader:
        password = os.environ.get("TWINE_PASSWORD")
        login = (os.environ.get("TWINE_USERNAME") or "__token__", password) if password else None
        if self.settings.publish.index_url:
            return Reader(self.settings.publish.index_url, login)
        # Some indexes overwrite without complaint, so nothing is sent to one that cannot be read.
        for path in ("simple", "+simple"):
            reader = Reader(f"{self.name.rstrip('/').removesuffix('/legacy')}/{path}/", login)
            try:
                with reader.open(""):
                    return reader
            except NotFoundError:
                continue
        raise UsageError(
            f"Cannot tell what {self.name} holds. Give the address that pip uses as --index-url."
        )

    def _state(self, package: Package, link: Link | None) -> State:
        if link is None:
            return "new"
        if not link.digest:
            with self._reader.open(link.url) as response:
                return state_of(digest_of(response, "sha256"), package.artifact.sha256)
        with package.path.open("rb") as file:
            return state_of(link.digest, digest_of(file, link.algorithm))

    def survey(self, packages: Sequence[Package]) -> list[State]:
        names = {canonicalize_name(package.artifact.name) for package in packages}
        listed = {link.file_name: link for name in names for link in self._reader.links(f"{name}/")}
        return [self._state(package, listed.get(package.file_name)) for package in packages]

    def upload(self, packages: Sequence[Package]) -> None:
        if not os.environ.get("TWINE_PASSWORD"):
            raise UsageError(f"Set {self.credentials} to upload to {self.name}.")
        options = ["--non-interactive", "--disable-progress-bar", "--repository-url", self.name]
        files = [package.path.resolve() for package in packages]
        user = os.environ.get("TWINE_USERNAME") or "__token__"
        # A wide terminal, since a secret that twine wrapped over two lines would escape redaction.
        variables = {**os.environ, "TWINE_USERNAME": user, "COLUMNS": "10000"}
        process.capture(
            [self._client, "-I", "-m", "twine", "--no-color", "upload", *options, *files], env=variables
        )
