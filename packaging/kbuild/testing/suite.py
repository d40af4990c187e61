"""Finding a project's own tests, and running them against an installation."""

import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath

import msgspec

from kbuild import cache, process, progress, scripts
from kbuild.errors import KbuildError, UsageError
from kbuild.manifest import Stage
from kbuild.project import declared, staging
from kbuild.project.source import Source, open_source
from kbuild.settings import Settings, is_git_url
from kbuild.testing.installation import Installation
from kbuild.wheel.backend import log_tail

_PYTEST_FOUND_NOTHING = 5


class Suite(msgspec.Struct, frozen=True):
    """Tests, with the whole tree around them, since they read data and sources from it."""

    tree: staging.Tree
    # The folders to give to pytest; none where only a command of the project's own can find tests.
    folders: list[Path]

    def requirements(self, settings: Settings) -> list[str]:
        runner = ["pytest"] if not settings.test_command or "pytest" in settings.test_command else []
        return [*runner, *declared.test_group(self.tree.project), *settings.test_requires]


class _Report(msgspec.Struct):
    origins: dict[str, str]
    gpu: str
    counts: dict[str, int] | None


def _test_folders(project: Path) -> list[Path]:
    return [project / name for name in ("test", "tests") if (project / name).is_dir()]


def find_suite(source: Source | None, settings: Settings, out: Path) -> Suite | None:
    if settings.tests:
        if not is_git_url(settings.tests) and not os.path.exists(settings.tests):
            if source and source.archive_hash:
                return None  # An sdist's settings may name tests that only its repository has.
            raise UsageError(f"There is no folder of tests at {settings.tests}.")
        elsewhere = open_source(settings.tests, offline=settings.offline)
        folders = _test_folders(elsewhere.project)
        if source and elsewhere.project.is_relative_to(source.root):
            return Suite(
                staging.list_tree(source, settings, [out], also=elsewhere.project),
                folders or [elsewhere.project],
            )
        tree = staging.list_tree(elsewhere, Settings(), [out])
        if not folders:  # It is the folder of tests itself, whose own name its imports may use.
            prefix = tree.root.name if tree.root == tree.project else ""
            files = [os.path.join(prefix, name) for name in tree.files]
            tree = staging.Tree(tree.root.parent if prefix else tree.root, tree.project.parent, files)
        return Suite(tree, folders or [elsewhere.project])
    if source and ((folders := _test_folders(source.project)) or settings.test_command):
        return Suite(staging.list_tree(source, settings, [out]), folders)
    return None


def _shadows(suite: Suite, names: Sequence[str]) -> set[PurePath]:
    """The tree's own copies of the installed packages, which would be imported in their place."""
    tests = [folder.relative_to(suite.tree.root) for folder in suite.folders]
    project = suite.tree.project.relative_to(suite.tree.root)
    found: set[PurePath] = set()
    for file in map(PurePath, suite.tree.files):
        if file.name == "__init__.py" and file.parent.name in names:
            found.add(file.parent)
        elif file.suffix == ".py" and file.stem in names and file.parent in (project, project / "src"):
            found.add(file)
    outermost = {path for path in found if found.isdisjoint(path.parents)}
    return {
        path
        for path in outermost
        if not any(path.is_relative_to(folder) or folder.is_relative_to(path) for folder in tests)
    }


@contextmanager
def _staged_without_shadows(suite: Suite, installation: Installation) -> Iterator[Path]:
    shadows = _shadows(suite, installation.top_level_names)
    files = [
        name for name in suite.tree.files if shadows.isdisjoint([PurePath(name), *PurePath(name).parents])
    ]
    with staging.staged(msgspec.structs.replace(suite.tree, files=files), "test") as root:
        for shadow in shadows:
            # Tests that read the package's source by path get the installed one.
            (root / shadow).parent.mkdir(parents=True, exist_ok=True)
            (root / shadow).symlink_to(installation.site / shadow.name)
        # Stops pytest from taking settings from whatever lies above the cache.
        (root.parent / "pytest.ini").touch()
        yield root


def _plant_witness(installation: Installation) -> None:
    shutil.copy(scripts.FOLDER / "kbuild_witness.py", installation.site)
    start_up = "import os; 'KBUILD_WITNESS' in os.environ and __import__('kbuild_witness')\n"
    (installation.site / "kbuild_witness.pth").write_text(start_up)
    # A `pytest` from a lower environment would not see the artifact.
    launcher = Path(installation.environment.prefix, "bin", "pytest")
    launcher.unlink(missing_ok=True)
    launcher.write_text('#!/bin/sh\nexec "$(dirname "$0")/python" -m pytest "$@"\n')
    launcher.chmod(0o755)


def _unittest_counts(tail: str) -> dict[str, int] | None:
    summaries = re.findall(r"^Ran (\d+) tests? in .*\n+(?:OK|FAILED|NO TESTS RAN)(.*)", tail, re.MULTILINE)
    if not summaries:
        return None
    ran, rest = summaries[-1]
    parts = Counter({name.strip(): int(number) for name, number in re.findall(r"([a-z ]+)=(\d+)", rest)})
    counts = {
        "failed": parts["failures"] + parts["errors"],
        "skipped": parts["skipped"],
        "known-failures": parts["expected failures"],
    }
    return {"passed": max(0, int(ran) - sum(counts.values())), **counts}


def _show_progress(line: str) -> None:
    if match := re.search(r"\[\s*(\d+)/(\d+)\]$", line):
        progress.count(int(match[1]), int(match[2]), "tests")


def run_suite(suite: Suite, installation: Installation, settings: Settings, log: Path) -> Stage:
    """The stage's status is "failed" when tests failed; anything that stops them from counting raises."""
    _plant_witness(installation)
    with _staged_without_shadows(suite, installation) as root, cache.scratch("reports") as reports:
        folders = [root / folder.relative_to(suite.tree.root) for folder in suite.folders]
        project = root / suite.tree.project.relative_to(suite.tree.root)
        project.mkdir(parents=True, exist_ok=True)
        command: list[str | Path] = ["/bin/sh", "-c", settings.test_command]
        if not settings.test_command:
            command = [installation.environment.python, "-m", "pytest", "-o", "console_output_style=count"]
            command += [*settings.test_args, *folders]
        # A wheel may hold a stray `tests` package, which the suite's own folder rightly replaces.
        packages = [name for name in installation.top_level_names if name not in ("test", "tests")]
        orders = {
            "packages": packages,
            "reports": str(reports),
            "deselect": settings.deselect,
            "known_failures": settings.known_failures,
        }
        variables = installation.variables | {
            "KBUILD_WITNESS": json.dumps(orders),
            "PYTEST_PLUGINS": "kbuild_witness",
            "PWD": str(project),
        }
        status = process.run(
            command,
            log=log,
            env=variables,
            cwd=project,
            timeout=settings.test_timeout,
            check=False,
            on_line=_show_progress,
        )
        witnessed = [msgspec.json.decode(path.read_bytes(), type=_Report) for path in reports.glob("*.json")]
    for name, origin in (item for report in witnessed for item in report.origins.items()):
        if not Path(origin).is_relative_to(installation.site.resolve()):
            raise KbuildError(
                f"The tests imported {name} from {origin}, not from the installed artifact.", log=log
            )
    return _verdict(status, witnessed, log_tail(log))


def _verdict(status: int, witnessed: list[_Report], tail: str) -> Stage:
    from_pytest = [Counter(report.counts) for report in witnessed if report.counts is not None]
    counts = dict(sum(from_pytest, Counter[str]())) if from_pytest else _unittest_counts(tail)
    stage = Stage(
        status="passed",
        device=next((report.gpu for report in witnessed if report.gpu), "cpu"),
        counts={name: number for name, number in (counts or {}).items() if number},
    )
    if counts is not None and not stage.counts and status in (0, _PYTEST_FOUND_NOTHING):
        stage.status = "none-collected"
    elif stage.counts.keys() == {"skipped"} and status in (0, _PYTEST_FOUND_NOTHING):
        stage.status = "all-skipped"
    elif status or "failed" in stage.counts:
        first = re.search(r"^(FAILED|ERROR|FAIL)[: ].*", tail, re.MULTILINE)
        stage.status, stage.detail = "failed", first[0][:500] if first else f"exit status {status}"
    elif counts is not None and "passed" not in stage.counts:
        stage.status = "all-skipped"
    elif counts is None and not any(report.origins for report in witnessed):
        stage.status, stage.detail = "none-collected", "the test command never imported the artifact"
    return stage
