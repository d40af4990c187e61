"""The package sources that pip is configured with, for uv and for our own look-ups."""

import ast
import hashlib
import logging
import os
import ssl
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from kbuild import process
from kbuild.errors import MachineError
from kbuild.files import replacing
from kbuild.target import numbers

if TYPE_CHECKING:
    import unearth

_DOWNLOAD_ATTEMPTS = 3
MAX_DOWNLOAD_BYTES = 8 << 30


class Indexes(msgspec.Struct, frozen=True):
    index: str = ""
    extra: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    no_index: bool = False
    trusted_hosts: tuple[str, ...] = ()
    cert: str = ""
    proxy: str = ""

    def uv_variables(self) -> dict[str, str]:
        """uv reads none of pip's settings. Variables, unlike flags, keep credentials out of `ps`."""
        translated = {
            "UV_DEFAULT_INDEX": self.index,
            "UV_EXTRA_INDEX_URL": " ".join(self.extra),
            "UV_FIND_LINKS": ",".join(
                # As URLs, since a folder's name may hold the comma that separates them.
                link if "://" in link else Path(link).absolute().as_uri()
                for link in self.find_links
            ),
            "UV_INSECURE_HOST": " ".join(self.trusted_hosts),
            "UV_INDEX_STRATEGY": "unsafe-best-match",  # What pip does.
            "UV_NO_CONFIG": "1",
            "UV_PYTHON_DOWNLOADS": "never",
            "SSL_CERT_FILE": self.cert,
            "ALL_PROXY": self.proxy,
        }
        return {"UV_HTTP_TIMEOUT": "180", **os.environ} | {
            name: text for name, text in translated.items() if text
        }

    def finder(self, python: str = "", *, sdists: bool = False) -> "unearth.PackageFinder":
        """Finds the wheels for one Python, or with `sdists` the source archives for any."""
        import unearth
        from unearth.auth import MultiDomainBasicAuth
        from unearth.fetchers import PyPIClient

        logging.getLogger("unearth").setLevel(logging.CRITICAL)
        urls = [] if self.no_index else [self.index or unearth.PackageFinder().sources[0]["url"], *self.extra]
        client = PyPIClient(
            trusted_hosts=self.trusted_hosts,
            verify=ssl.create_default_context(cafile=self.cert) if self.cert else True,
            proxy=self.proxy or None,
            timeout=180,
            follow_redirects=True,
        )
        client.auth = MultiDomainBasicAuth(prompting=False, index_urls=urls)
        abi = "cp" + python.replace(".", "")
        finder = unearth.PackageFinder(
            client,  # type: ignore[arg-type]
            index_urls=urls,
            find_links=self.find_links,
            target_python=unearth.TargetPython(numbers(python), [abi], "cp") if python else None,
            ignore_compatibility=sdists,
            no_binary=[":all:"] if sdists else [],
            only_binary=[] if sdists else [":all:"],
        )
        if not urls and not self.find_links:
            finder.sources.clear()
        return finder


@cache
def pip_indexes() -> Indexes:
    listed = {}
    for line in process.capture([sys.executable, "-m", "pip", "config", "list"]).splitlines():
        key, _, value = line.partition("=")
        listed[key] = ast.literal_eval(value)

    def option(name: str) -> str:
        values = (listed.get(f"{section}.{name}") for section in (":env:", "install", "global"))
        return next(filter(None, values), "")

    links = [link for link in option("find-links").split() if "://" in link or os.path.exists(link)]
    return Indexes(
        index=option("index-url"),
        extra=tuple(option("extra-index-url").split()),
        find_links=tuple(link if "://" in link else os.path.abspath(link) for link in links),
        no_index=option("no-index").lower() in ("1", "true", "yes", "on"),
        trusted_hosts=tuple(option("trusted-host").split()),
        cert=option("cert"),
        proxy=option("proxy"),
    )


def find(finder: "unearth.PackageFinder", requirement: str) -> Sequence["unearth.Package"]:
    """The matching files, best first."""
    import httpx2

    try:
        return list(finder.find_matches(requirement))
    except httpx2.HTTPError as error:
        raise MachineError(f"Cannot reach the package index for {requirement}: {error}.") from error


def download(finder: "unearth.PackageFinder", link: "unearth.Link", path: Path) -> None:
    """Fetch a file whole, checked against the hash that the index gave."""
    import httpx2

    expected = {name: values[0] for name, values in (link.hash_option or {}).items()}
    for attempts_left in reversed(range(_DOWNLOAD_ATTEMPTS)):
        try:
            with replacing(path) as scratch:
                with finder.session.get_stream(link.normalized) as response, scratch.open("wb") as file:
                    response.raise_for_status()
                    for chunk in response.iter_bytes(1 << 20):
                        if file.write(chunk) + file.tell() > MAX_DOWNLOAD_BYTES:
                            raise MachineError(f"{link.filename} is over {MAX_DOWNLOAD_BYTES >> 30} GiB.")
                for name in expected.keys() & hashlib.algorithms_guaranteed:
                    with scratch.open("rb") as written:
                        if hashlib.file_digest(written, name).hexdigest() != expected[name]:
                            raise httpx2.ReadError(f"its {name} is not the one that the index lists")
            return
        except httpx2.HTTPError as error:
            if not attempts_left:
                raise MachineError(f"Could not download {link.filename}: {error}. Run it again.") from error
