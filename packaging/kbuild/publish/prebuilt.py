"""`kbuild install --index`: finds a published wheel that fits an environment."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.tags import compatible_tags, cpython_tags
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from kbuild import dependencies, progress
from kbuild.audit import audit_artifact
from kbuild.environment import Environment
from kbuild.errors import KbuildError
from kbuild.files import sha256
from kbuild.findings import errors_in
from kbuild.job import dependency_folder
from kbuild.manifest import Artifact, Record
from kbuild.packages import requirements
from kbuild.packages.known import known_modules
from kbuild.pipeline import Pipeline
from kbuild.project import git
from kbuild.project.declared import script_text
from kbuild.project.source import Source, open_project
from kbuild.publish import catalog
from kbuild.publish.pages import index_path
from kbuild.publish.simple import Link, Reader
from kbuild.settings import Settings, is_git_url
from kbuild.target import Accel, Target, minor, numbers
from kbuild.testing.installation import needed_by


class _Index:
    def __init__(self, reader: Reader, environment: Environment, accel: str) -> None:
        self.reader, self.environment = reader, environment
        self.torch = environment.require_torch()
        asked = Accel.parse(accel) if accel else self.torch.accel
        follows_torch = not asked.version and asked.kind == self.torch.accel.kind
        self.target = Target(
            environment.version, minor(self.torch.version), str(self.torch.accel if follows_torch else asked)
        )
        python = numbers(environment.version)
        self._tags = {
            *cpython_tags(python, ["cp" + environment.version.replace(".", "")]),
            *compatible_tags(python),
        }

    def _fits(self, link: Link) -> bool:
        try:
            _, version, _, tags = parse_wheel_filename(link.file_name)
            pythons = SpecifierSet(link.attributes.get("data-requires-python") or "")
        except (InvalidWheelFilename, InvalidSpecifier):
            return False
        # After any label of the project's own: torch2.11.cu130, or on the stable ABI cu130.
        label = re.search(
            rf"(?:^|\.)(?:torch(\d+\.\d+)\.)?{re.escape(self.target.accel)}$", version.local or ""
        )
        return (
            bool(label and label[1] in (None, self.target.torch))
            and not tags.isdisjoint(self._tags)
            and pythons.contains(self.environment.full_version, prereleases=True)
            and "data-yanked" not in link.attributes
        )

    def candidates(self, wanted: Requirement) -> list[Link]:
        """Newest first. URL may be a published folder, or one index."""
        name = canonicalize_name(wanted.name)
        links = self.reader.links(f"{index_path(self.target.accel)}{name}/") or self.reader.links(f"{name}/")
        versions = {link.url: parse_wheel_filename(link.file_name) for link in links if self._fits(link)}
        own = {url: parsed[1] for url, parsed in versions.items() if parsed[0] == name}
        allowed = set(wanted.specifier.filter(own.values()))
        fitting = [link for link in links if own.get(link.url) in allowed]
        return sorted(fitting, key=lambda link: own[link.url], reverse=True)

    def built_from(self, source: Source) -> list[Link]:
        if source.in_git and git.git(source.root, "status", "--porcelain"):
            raise KbuildError("the source has uncommitted changes")
        origin = source.archive_hash or source.commit()
        if not origin:
            raise KbuildError("a folder outside git cannot be matched with a published build")
        listed = catalog.parse_catalog(self.reader.page(catalog.FILE_NAME)[1], self.reader.url).entries
        # One commit may hold several projects.
        scripts = re.sub(r"[-_.]+", "-", script_text(source.project).lower())
        named = set(re.findall(r"""\bname\s*=\s*["']?([a-z0-9-]+)""", scripts))
        same = [entry for entry in listed if entry.origin == origin]
        if source.in_git:
            same = [entry for entry in same if canonicalize_name(entry.name) in named]
        files = {entry.file_name for entry in same}
        names = {entry.name for entry in same}
        found = (link for name in names for link in self.candidates(requirements.parse(f"{name}>=0.dev0")))
        return [link for link in found if link.file_name in files]

    def _objection(self, wheel: Path) -> str:
        declared = map(requirements.parse, dependencies.run_requirements(wheel))
        for each in declared:
            applies = each.name.lower() == "torch" and not each.marker
            if applies and not each.specifier.contains(self.torch.version, prereleases=True):
                return f"it requires {each}"
        gpus = [] if self.target.accel == "cpu" else sorted({gpu.arch for gpu in self.environment.gpus()})
        errors = errors_in(audit_artifact(wheel, self.torch, environment=self.environment, gpu_archs=gpus))
        return errors[0].evidence if errors else ""

    def download_first_usable(self, links: list[Link], folder: Path) -> Path | None:
        folder.mkdir(parents=True, exist_ok=True)
        for link in links:
            wheel = folder / link.file_name
            with progress.step(f"downloading {link.file_name}"):
                self.reader.download(link, wheel)
            if not (objection := self._objection(wheel)):
                return wheel
            progress.note(f"passing over {wheel.name}: {objection}")
            wheel.unlink()
        return None

    def download_extensions(self, wheel: Path, folder: Path) -> None:
        """Those that `wheel` needs, and those that they need, as far as this index has them."""
        seen, pending = {requirements.wheel_name(wheel)}, [wheel]
        while pending:
            for wanted in self._lacking(pending.pop()):
                if (name := canonicalize_name(wanted.name)) in seen:
                    continue
                seen.add(name)
                if found := self.download_first_usable(self.candidates(wanted), folder):
                    pending.append(found)
                elif name in known_modules("extensions").values():
                    raise KbuildError(f"it has no wheel of {wanted}, which {wheel.name} needs")

    def _lacking(self, wheel: Path) -> Iterator[Requirement]:
        needed = needed_by(wheel, self.environment, for_tests=False)
        return map(requirements.parse, requirements.unsatisfied(needed, self.environment))


def _as_requirement(project: str) -> Requirement | None:
    if os.path.exists(os.path.expanduser(project)) or is_git_url(project):
        return None
    try:
        requirement = Requirement(project)
    except InvalidRequirement:
        return None
    return None if requirement.url else requirement


def _check_it_loads(wheel: Path, index: _Index, settings: Settings) -> None:
    name, version = wheel.name.split("-")[:2]
    record = Record.of(index.target)
    size = wheel.stat().st_size
    record.artifact = Artifact(file=wheel.name, name=name, version=version, sha256=sha256(wheel), size=size)
    pipeline = Pipeline(None, settings, wheel.parent, index.environment)
    pipeline.test([record], import_only=True)
    pipeline.raise_first_error()


def find_prebuilt(
    url: str, project: str, settings: Settings, environment: Environment, folder: Path
) -> tuple[Path, Path] | None:
    """A wheel that is known to load, and the folder of the extensions that it needs, both under `folder`.

    Where there is none, it says why, and the caller builds.
    """
    reader = Reader(url)
    index = _Index(reader, environment, settings.accel[0] if settings.accel else "")
    wanted = _as_requirement(project)
    origin = wanted or open_project(project, offline=settings.offline)
    try:
        if settings.debug or settings.gpu_arch or settings.for_target(index.target).variables:
            raise KbuildError("the flags ask for a build of their own")
        if settings.offline and not reader.url.startswith("file:"):
            raise KbuildError("kbuild is offline")
        links = index.candidates(origin) if isinstance(origin, Requirement) else index.built_from(origin)
        if not (wheel := index.download_first_usable(links, folder)):
            raise KbuildError(f"nothing there fits {index.target.id}")
        extensions = dependency_folder(folder, index.target.id)
        index.download_extensions(wheel, extensions)
        _check_it_loads(wheel, index, settings)
    except KbuildError as error:
        progress.note(f"building, with no wheel from {reader.url}: {error}")
        return None
    return wheel, extensions
