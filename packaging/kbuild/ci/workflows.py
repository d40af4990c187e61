"""Renders the workflow files from a project's settings."""

import importlib.metadata
import json
import os
import re
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from kbuild.errors import UsageError
from kbuild.files import write_atomically
from kbuild.findings import Finding
from kbuild.secrets import redact
from kbuild.settings import CiSettings, Settings

MARK = "# Written by `kbuild ci github`."
FILE_NAMES = {"check": "kbuild-check.yml", "release": "kbuild-release.yml", "newest": "kbuild-newest.yml"}
DEFAULT_DESTINATION = "github-pages"

# Each commit is the one that its tag names in the action's own repository.
ACTIONS = {
    "checkout": "actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1",
    "upload": "actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0",
    "download": "actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1",
    "cache": "actions/cache@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5",
    "uv": "astral-sh/setup-uv@20cfd1bf945f4377ade1205e4dbc17946fc9a30d # v10.0.1",
}

_LABEL = r"\w[\w.:/=+-]*"
_CRON_FIELD = r"[\w*/,-]+"
# A setting's pattern, and what to say of a value that does not fit it.
_SHAPES = {
    "cpu_runner": (_LABEL, "a runner's label"),
    "cuda_runner": (_LABEL, "a runner's label"),
    "rocm_runner": (_LABEL, "a runner's label"),
    "secrets": (r"(?!(?i:GITHUB_))[A-Za-z_]\w*", "the name of a secret"),
    "branches": (r"[^\s~^:]+", "a pattern for branches"),
    "tags": (r"[^\s~^:]+", "a pattern for tags"),
    "schedule": (rf"|{_CRON_FIELD}( {_CRON_FIELD}){{4}}", 'a cron schedule such as "17 4 * * 1"'),
}


def _validate(ci: CiSettings) -> None:
    for name, (pattern, meaning) in _SHAPES.items():
        values = getattr(ci, name)
        for value in [values] if isinstance(values, str) else values:
            if not re.fullmatch(pattern, value, re.ASCII):
                raise UsageError(f"{value!r} in ci.{name.replace('_', '-')} is not {meaning}.")
    if not ci.cpu_runner:
        raise UsageError("ci.cpu-runner needs a label.")
    if ci.install and _is_bare_name(ci.install):
        raise UsageError(
            f"ci.install is {ci.install!r}, which a public index would answer with whoever owns that name. "
            "Give a git URL, a wheel's URL, or a path in the repository that starts with ./"
        )


def _is_bare_name(source: str) -> bool:
    try:
        return not source.endswith((".whl", ".tar.gz")) and not Requirement(source).url
    except InvalidRequirement:
        return False


def own_source() -> str:
    """Where this kbuild was installed from, if a runner could get it there too."""
    try:
        origin = json.loads(importlib.metadata.distribution("kbuild").read_text("direct_url.json") or "{}")
    except importlib.metadata.PackageNotFoundError:
        return ""
    url: str = origin.get("url", "")
    if not url.startswith("https://") or redact(url) != url or "?" in url:
        return ""
    if "vcs_info" in origin:
        return f"{origin['vcs_info']['vcs']}+{url}@{origin['vcs_info']['commit_id']}"
    digest = origin.get("archive_info", {}).get("hashes", {}).get("sha256")
    return f"{url}#sha256={digest}" if digest else url


def _text(value: str | list[str]) -> str:
    """A YAML value that the runner takes literally."""
    written = json.dumps(value, ensure_ascii=False)
    if "${{" in written or re.search(r"[\x7f-\x9f\u2028\u2029\ud800-\udfff]", written):
        raise UsageError(f"{value!r} cannot go into a workflow, which would not take it as plain text.")
    if re.search(r"https?://[^/\s@]+@", written):
        raise UsageError("A setting holds a URL with credentials, and workflows are public. Use ci.secrets.")
    return written


def _destinations(settings: Settings) -> list[str]:
    return settings.publish.to or [DEFAULT_DESTINATION]


def _publish_secrets(destinations: list[str]) -> list[str]:
    secrets = []
    if any(re.match(r"https?://|(test)?pypi$", each) for each in destinations):
        secrets += ["TWINE_USERNAME", "TWINE_PASSWORD"]
    if any(each.startswith("anaconda:") for each in destinations):
        secrets.append("ANACONDA_API_TOKEN")
    return secrets


def render(project: str, config: str, settings: Settings) -> dict[str, str]:
    """Each file's name and text. `project` and `config` are as seen from the repository's root."""
    import jinja2

    ci = settings.ci
    _validate(ci)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        # GitHub's expressions have Jinja's usual braces.
        variable_start_string="<<",
        variable_end_string=">>",
        block_start_string="<%",
        block_end_string="%>",
        comment_start_string="<#",
        comment_end_string="#>",
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["text"] = _text
    destinations = _destinations(settings)
    values = {
        "mark": MARK,
        "actions": ACTIONS,
        "ci": ci,
        "project": project,
        "config": config,
        "source": ci.install or own_source(),
        "hosted": CiSettings().cpu_runner,
        "gpu_runners": {
            kind: labels for kind, labels in (("cuda", ci.cuda_runner), ("rocm", ci.rocm_runner)) if labels
        },
        "default_destination": "" if settings.publish.to else DEFAULT_DESTINATION,
        "writes_repository": any(each.startswith(("github-", "git+")) for each in destinations),
        "builds_pages": any(each.startswith("github-pages") for each in destinations),
        "allows_incomplete": "incomplete" in settings.publish.allow,
        "publish_secrets": _publish_secrets(destinations),
    }
    wanted = {"check": True, "release": bool(ci.tags), "newest": bool(ci.schedule)}
    template = environment.get_template("workflow.yml.jinja")
    return {name: template.render(values, scope=scope) for scope, name in FILE_NAMES.items() if wanted[scope]}


def advice(settings: Settings) -> list[Finding]:
    """What would otherwise come to light only at the end of a long run."""
    ci, found = settings.ci, []

    def warn(evidence: str, fix: str) -> None:
        found.append(Finding("ci-setting", "warning", evidence, fix))

    if not ci.install and not own_source():
        warn(
            "The workflows do not know where to get kbuild, and will stop unless told.",
            "Set ci.install to kbuild's git URL and commit, or the repository variable KBUILD_SOURCE.",
        )
    accels = " ".join(settings.accel).lower()
    if not accels:
        warn("The settings name no accelerators, so only the newest CUDA is built.", "Run `kbuild init`.")
    uploads = any(
        re.match(r"github-release|https?:|anaconda:|(test)?pypi$", to) for to in _destinations(settings)
    )
    refused = uploads and "untested" not in settings.publish.allow
    for kind, wanted, runner in (
        ("cuda", "cu" in accels or not accels, ci.cuda_runner),
        ("rocm", "rocm" in accels, ci.rocm_runner),
    ):
        if wanted and not runner:
            fate = "and uploads will refuse them" if refused else "and are published as untested"
            warn(
                f"With no GPU runner, {kind} builds are loaded but not tested, {fate}.",
                f"Set ci.{kind}-runner.",
            )
    if "rocm" in accels and not ci.rocm_image:
        warn("ROCm builds need ROCm on the CPU runner.", "Install it there, or set ci.rocm-image.")
    if re.search(r"\bcuda\b(?!\d)", accels):
        warn("Plain `cuda` means the toolkit found, and hosted runners have none.", "Name a version: cu130.")
    return found


def _read(path: Path) -> str | None:
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else None


def stale(files: dict[str, str], folder: Path) -> list[Path]:
    """The files that differ, and those of kbuild's that are no longer wanted."""
    found = {name: _read(folder / name) for name in FILE_NAMES.values()}
    return [
        folder / name
        for name, text in found.items()
        if text != files.get(name) and (name in files or (text or "").startswith(MARK))
    ]


def write(files: dict[str, str], folder: Path) -> list[Path]:
    """Returns what changed."""
    changed = stale(files, folder)
    for path in changed:
        if os.path.lexists(path) and not (_read(path) or "").startswith(MARK):
            raise UsageError(f"{path} was not written by kbuild. Rename it, then run this again.")
    for path in changed:
        if path.name in files:
            write_atomically(path, files[path.name])
        else:
            path.unlink()
    return changed
