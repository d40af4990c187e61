"""Reads PEP 503 indexes."""

import base64
import hashlib
import http.client
import shutil
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from html.parser import HTMLParser
from pathlib import Path
from typing import IO
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

import msgspec

from kbuild import __version__
from kbuild.errors import KbuildError, MachineError

_LARGEST_PAGE = 256 << 20
_HASHES = ("sha256", "sha384", "sha512", "sha224", "sha1", "md5")


class NotFoundError(MachineError):
    """The server has no such page."""


class Link(msgspec.Struct, frozen=True, kw_only=True):
    url: str
    file_name: str
    # Both are empty where the page gives no hash.
    algorithm: str
    digest: str
    attributes: dict[str, str | None]


class _Anchors(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[dict[str, str | None]] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a":
            self.found.append(dict(attrs))


def digest_of(stream: IO[bytes], algorithm: str) -> str:
    hasher = hashlib.new(algorithm, usedforsecurity=False)
    while block := stream.read(1 << 20):
        hasher.update(block)
    return hasher.hexdigest()


class Reader:
    """Fetches from an index. The login goes to that index's own origin and to no other."""

    def __init__(self, url: str, login: tuple[str, str] | None = None) -> None:
        parts = urlsplit(url if "://" in url else Path(url).resolve().as_uri())
        if parts.username:
            login = (unquote(parts.username), unquote(parts.password or ""))
        self.url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl().rstrip("/") + "/"
        self._login = login

    @contextmanager
    def open(self, url: str) -> Iterator[http.client.HTTPResponse]:
        url = urljoin(self.url, url)
        if urlsplit(url).scheme not in ("https", "http", urlsplit(self.url).scheme):
            raise KbuildError(f"{self.url} links to {url}, which is not a web address.")
        if url.startswith("file:") and url.endswith("/"):
            url += "index.html"
        headers = {"Accept": "text/html, */*", "Cache-Control": "max-age=0"}
        request = urllib.request.Request(url, headers=headers | {"User-Agent": f"kbuild/{__version__}"})
        if self._login and urlsplit(url)[:2] == urlsplit(self.url)[:2]:
            token = base64.b64encode(":".join(self._login).encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {token}")
        try:
            with urllib.request.urlopen(request, timeout=60) as response:
                yield response
        except urllib.error.HTTPError as error:
            error.close()
            if error.code in (401, 403):
                raise KbuildError(f"{url} refused the credentials (HTTP {error.code}).") from error
            kind = NotFoundError if error.code == 404 else MachineError
            raise kind(f"{url} answered HTTP {error.code}.") from error
        except urllib.error.URLError as error:
            kind = NotFoundError if isinstance(error.reason, FileNotFoundError) else MachineError
            raise kind(f"Cannot read {url}: {error.reason}.") from error
        except (http.client.HTTPException, ConnectionError, TimeoutError) as error:
            raise MachineError(f"The connection to {url} broke: {error}. Run it again.") from error

    def page(self, path: str) -> tuple[str, bytes]:
        """The address that answered, and its content."""
        with self.open(path) as response:
            content = response.read(_LARGEST_PAGE + 1)
            if len(content) > _LARGEST_PAGE:
                raise KbuildError(f"{response.url} is larger than {_LARGEST_PAGE >> 20} MiB.")
            if getattr(response, "length", None):
                raise http.client.IncompleteRead(content)
            return response.url, content

    def links(self, path: str) -> list[Link]:
        """The links of a project's page; none if the index does not have the project."""
        try:
            base, content = self.page(path)
        except NotFoundError:
            return []
        anchors = _Anchors()
        anchors.feed(content.decode(errors="replace"))
        links = []
        for attributes in anchors.found:
            url, fragment = urldefrag(urljoin(base, attributes.get("href") or ""))
            algorithm, _, digest = fragment.partition("=")
            if algorithm not in _HASHES:
                algorithm = digest = ""
            name = unquote(urlsplit(url).path).rpartition("/")[2]
            links.append(
                Link(
                    url=url, file_name=name, algorithm=algorithm, digest=digest.lower(), attributes=attributes
                )
            )
        return links

    def download(self, link: Link, path: Path) -> None:
        with self.open(link.url) as response, path.open("wb") as file:
            shutil.copyfileobj(response, file)
        with path.open("rb") as saved:
            if link.digest and digest_of(saved, link.algorithm) != link.digest:
                raise KbuildError(f"{link.url} does not have the hash that its index lists.")
