"""What a format is given to build one target, and what it hands back."""

from pathlib import Path

import msgspec

from kbuild.environment import Environment, TorchInfo
from kbuild.manifest import Artifact, Provenance
from kbuild.project.source import Source
from kbuild.project.staging import Tree
from kbuild.settings import Settings
from kbuild.target import Target


class Job(msgspec.Struct, frozen=True, kw_only=True):
    source: Source
    tree: Tree
    target: Target
    # With this target's overrides applied.
    settings: Settings
    # The user's own, if the target came from one.
    environment: Environment | None
    # The exact versions of an earlier build, to repeat it.
    pins: dict[str, list[str]]
    out: Path
    log: Path


class Built(msgspec.Struct, frozen=True, kw_only=True):
    artifact: Artifact
    # Less the facts of the source, which the pipeline adds.
    provenance: Provenance
    # To audit against; None where it was not kept.
    torch: TorchInfo | None
    # The requirements that it has at run time, declared or not.
    needs: list[str]


def dependency_folder(out: Path, target_id: str) -> Path:
    """Where the extensions that a target needs are built. Apart, so that no installer mixes targets."""
    return out / "dependencies" / target_id


def fresh_log(out: Path, target_id: str, stage: str) -> Path:
    path = out / "logs" / f"{target_id}.{stage}.log"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("")
    return path
