"""What one job of a matrix does: the same kbuild commands that a person would type."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import msgspec

from kbuild import cache, manifest, process
from kbuild.ci.merging import merge, output_folders
from kbuild.manifest import Record
from kbuild.target import Target

Task = Literal["build", "test", "bench"]

# The stages whose logs and findings belong to each task.
STAGES_OF = {"build": ("built", "audited"), "test": ("imported", "tested"), "bench": ("benchmarked",)}
# Kept when the disk is cleared between batches.
_COMPILE_CACHE = "objects"


class Workspace(msgspec.Struct, frozen=True):
    """The folders of a job. The workflow's other steps fill and upload them."""

    root: Path

    @property
    def dist(self) -> Path:
        return self.root / "dist"

    @property
    def benchmarks(self) -> Path:
        return self.root / "bench"

    def gather(self, downloaded: str, into: Path) -> list[Record]:
        folders = output_folders(self.root / downloaded)
        return merge(folders, into) if folders else []


def _only(ids: Sequence[str]) -> list[str]:
    return [word for target_id in ids for word in ("--only", target_id)]


def commands(task: Task, batch: Sequence[str], work: Workspace, *, on_gpu: bool) -> Iterator[list[str]]:
    """kbuild's arguments, less the command's name and the project."""
    if task == "build":
        yield [*_only(batch), "--portable", "--out", str(work.dist)]
        return
    # The job that failed to build the others has said so.
    built = {record.id for record in manifest.read_manifest(work.dist).targets if record.artifact}
    ready = [target_id for target_id in batch if target_id in built]
    needs_gpu = [target_id for target_id in ready if Target.parse(target_id).accel != "cpu"]
    source = ["--from", str(work.dist)]
    if task == "test":
        if on_cpu := [target_id for target_id in ready if target_id not in needs_gpu]:
            yield [*_only(on_cpu), *source]
        if needs_gpu:
            yield [*_only(needs_gpu), "--require-gpu" if on_gpu else "--import-only", *source]
        return
    baseline = work.root / "baseline"
    comparable = {record.id for record in work.gather("baseline-parts", baseline) if record.artifact}
    for target_id in ready:
        against = ["--against", str(baseline)] if target_id in comparable else []
        device = ["--device", "cuda" if on_gpu else "cpu"]
        yield ["--only", target_id, *device, *against, *source, "--out", str(work.benchmarks)]


@contextmanager
def batch_variables(*, alone: bool) -> Iterator[dict[str, str]]:
    """A batch that shares its job gets a cache that goes with it, so that the next one has the disk."""
    if alone:
        yield dict(os.environ)
        return
    with cache.scratch("batch") as folder:
        (folder / _COMPILE_CACHE).symlink_to(cache.cache_dir(_COMPILE_CACHE))
        own = {"KBUILD_CACHE_DIR": str(folder), "UV_CACHE_DIR": str(folder / "uv")}
        yield {**os.environ, **own}


def run_kbuild(arguments: Sequence[str], variables: dict[str, str]) -> int:
    # -P, since the working folder is the project's, whose modules must not shadow kbuild's.
    with process.spawn([sys.executable, "-P", "-m", "kbuild", *arguments], env=variables) as child:
        return child.wait()
