"""Uploads to a package index, through twine."""

import ipaddress
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from packaging.utils import canonicalize_name

from kbuild import cache, process, tools
from kbuild.errors import UsageError
from kbuild.files import sha256
from kbuild.findings import Finding
from kbuild.publish.destination import Host, State, state_of
from kbuild.publish.packages import Package
from kbuild.publish.simple import Link, NotFoundError, Reader, digest_of
from kbuild.settings import Settings
from kbuild.wheel import finishing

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

    def __init__(self, name: str, settings: Settings, scratch: Path) -> None:
        super().__init__(name, settings)
        self._scratch = scratch

    def select(self, packages: Sequence[Package]) -> list[Package]:
        wheels, label = super().select(packages), self.settings.publish.drop_local.removeprefix("+")
        if not label or not wheels:
            return wheels
        locals_ = [wheel.artifact.version.partition("+")[2] for wheel in wheels]
        if label not in locals_:
            raise UsageError(
                f"No wheel has the local version {label}. They have: {', '.join(sorted(set(locals_)))}."
            )
        return [
            self._without_local(wheel) for wheel, local in zip(wheels, locals_, strict=True) if local == label
        ]

    def _without_local(self, package: Package) -> Package:
        folder = self._scratch / f"unpacked-{package.artifact.sha256}"
        finishing.unpack(package.path, folder)
        wheel = finishing.UnpackedWheel(folder)
        wheel.drop_local_version()
        path, version = self._scratch / wheel.file_name(), wheel.version
        wheel.pack(path)
        cache.remove(folder)
        artifact = msgspec.structs.replace(
            package.artifact, file=path.name, version=version, sha256=sha256(path), size=path.stat().st_size
        )
        return Package(path=path, artifact=artifact, records=package.records)

    @cached_property
    def _client(self) -> Path:
        return tools.conda_prefix(["twine>=6.1"], self.settings) / "bin" / "python"

    @cached_property
    def _public_urls(self) -> dict[str, str]:
        answer = process.capture([self._client, "-I", "-c", _ASK_FOR_DEFAULTS])
        return dict(zip(PUBLIC_INDEXES, answer.split(), strict=True))

    @property
    def _url(self) -> str:
        return self._public_urls[self.name] if self.name in PUBLIC_INDEXES else self.name

    def _is_public(self) -> bool:
        if self.name in PUBLIC_INDEXES:
            return True
        host = urlsplit(self.name).hostname or ""
        known = self._public_urls.values() if "pypi" in host else ()
        return any(f".{urlsplit(url).hostname}".endswith(f".{host}") for url in known)

    def objections(self, packages: Sequence[Package]) -> list[Finding]:
        version = packages[0].artifact.version
        if "+" in version and self._is_public():
            evidence = f"{self.name} rejects local versions, such as {version}."
            fix = (
                "The part after + tells the builds apart, so publish them to a folder or a private "
                f"index. One can also go there as the default: --drop-local {version.partition('+')[2]}"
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
        base = self._url.rstrip("/").removesuffix("/legacy")
        if self._is_public():
            base = base.replace("://upload.", "://")
        # Some indexes overwrite without complaint, so nothing is sent to one that cannot be read.
        for path in ("simple", "+simple"):
            reader = Reader(f"{base}/{path}/", login)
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
        options = ["--non-interactive", "--disable-progress-bar", "--repository-url", self._url]
        files = [package.path.resolve() for package in packages]
        user = os.environ.get("TWINE_USERNAME") or "__token__"
        # A wide terminal, since a secret that twine wrapped over two lines would escape redaction.
        variables = {**os.environ, "TWINE_USERNAME": user, "COLUMNS": "10000"}
        process.capture(
            [self._client, "-I", "-m", "twine", "--no-color", "upload", *options, *files], env=variables
        )
