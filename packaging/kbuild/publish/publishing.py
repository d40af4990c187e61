"""Checks every destination, and only then changes any."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from kbuild import cache, manifest, progress
from kbuild.errors import KbuildError, UsageError, did_you_mean
from kbuild.findings import Finding
from kbuild.publish.anaconda import Anaconda
from kbuild.publish.branch import Branch, GithubPages
from kbuild.publish.destination import Destination, State, conflict
from kbuild.publish.folder import Folder
from kbuild.publish.github import GithubRelease
from kbuild.publish.package_index import PUBLIC_INDEXES, PackageIndex
from kbuild.publish.packages import Package, collect, unpublished_dependencies
from kbuild.settings import Settings

_SPELLINGS = (
    "a folder, github-pages[:FOLDER], github-release, anaconda:OWNER[/LABEL], git+URL@BRANCH, "
    "or the upload URL of a package index"
)
_WORDS = ("github-pages", "github-release", "anaconda", *PUBLIC_INDEXES)
_SUBFOLDER = r"\w[\w.-]*(?:/\w[\w.-]*)*"


class Delivery(msgspec.Struct, frozen=True):
    destination: Destination
    packages: list[Package]
    states: list[State]


def _destination(text: str, settings: Settings, scratch: ExitStack) -> Destination:
    if re.match(r"(git\+)?https?://[^/]*@", text):
        raise UsageError("Take the credentials out of the destination: they are read from the environment.")
    if text in PUBLIC_INDEXES or (re.match(r"https?://", text) and urlsplit(text).hostname):
        return PackageIndex(text, settings, scratch.enter_context(cache.scratch("index")))
    if text == "github-release":
        return GithubRelease(text, settings)
    if match := re.fullmatch(r"anaconda:(\w[\w.-]*)(?:/(\w[\w.-]*))?", text):
        return Anaconda(text, settings, match[1], match[2] or "main")
    if match := re.fullmatch(rf"github-pages(?::({_SUBFOLDER})/?)?", text):
        return GithubPages(text, settings, scratch.enter_context(cache.scratch("pages")), match[1] or "")
    if match := re.fullmatch(rf"git\+(\w+://[^/]*/.+)@(\w[\w./-]*)(?:#subdirectory=({_SUBFOLDER}))?", text):
        folder = scratch.enter_context(cache.scratch("pages"))
        return Branch(text, settings, folder, match[1], match[2], match[3] or "")
    # A slip of the keyboard must not quietly publish to a new folder of that name.
    hint = did_you_mean(text, _WORDS) if len(text) > 3 and "/" not in text and not Path(text).is_dir() else ""
    if hint or not text or re.match(r"[\w+-]+:", text):
        raise UsageError(
            f"{text!r} is not a destination.{hint} Give {_SPELLINGS}. For a folder, write ./NAME."
        )
    return Folder(text, settings, Path(text).expanduser())


def _in_order(destinations: list[Destination]) -> list[Destination]:
    """Indexes go last, so that they never link to a file that has not arrived."""
    release = next((each for each in destinations if isinstance(each, GithubRelease)), None)
    for destination in destinations:
        if release and isinstance(destination, GithubPages):
            destination.wheel_url = release.url_of
    return sorted(destinations, key=lambda destination: isinstance(destination, Folder))


@contextmanager
def planned(folder: Path, settings: Settings) -> Iterator[tuple[list[Delivery], list[Finding]]]:
    """What would go where, with warnings. Raises if any destination would refuse anything."""
    if not settings.publish.to:
        raise UsageError(f"Say where to publish with --to: {_SPELLINGS}.")
    with ExitStack() as scratch:
        destinations = [_destination(text, settings, scratch) for text in dict.fromkeys(settings.publish.to)]
        packages, warnings = collect(folder, settings.publish.allow)
        loads = [
            (destination, load)
            for destination in _in_order(destinations)
            if (load := destination.select(packages))
        ]
        for format in sorted({package.format for package in packages}):
            if not any(format in destination.formats for destination in destinations):
                evidence = f"No destination takes the {format} packages."
                warnings.append(Finding("no-destination", "warning", evidence, "Add another --to."))
        warnings += unpublished_dependencies(folder, packages)
        refusals = [finding for destination, load in loads for finding in destination.objections(load)]
        if refusals or not loads:
            raise KbuildError("Nothing was published.", findings=refusals or warnings)
        deliveries = []
        for destination, load in loads:
            with progress.step(f"checking {destination.name}"):
                states = destination.survey(load)
            deliveries.append(Delivery(destination, load, states))
            compared = zip(load, states, strict=True)
            refusals += [conflict(each, destination.name) for each, state in compared if state == "different"]
        if refusals:
            raise KbuildError("Nothing was published.", findings=refusals)
        yield deliveries, warnings


def deliver(folder: Path, delivery: Delivery) -> None:
    """Publish, and note that in the manifest."""
    name = delivery.destination.name
    with progress.step(f"publishing to {name}"):
        delivery.destination.publish(delivery.packages, delivery.states)
    if not os.access(folder, os.W_OK):
        return
    sent = {record.id: record.artifact for package in delivery.packages for record in package.records}
    with manifest.editing(folder) as document:
        for record in document.targets:
            if record.artifact and record.artifact == sent.get(record.id) and name not in record.published:
                record.published.append(name)
