"""When an earlier build in the output folder can stand for a new one."""

import os
from pathlib import Path

import msgspec

from kbuild import __version__, manifest
from kbuild.files import fingerprint, sha256
from kbuild.job import Job
from kbuild.manifest import Record
from kbuild.packages import requirements
from kbuild.project import switches

# These choose targets or machines, and have no bearing on what a build makes.
_NOT_INPUTS = (
    "python",
    "torch",
    "accel",
    "format",
    "include",
    "exclude",
    "only",
    "jobs",
    "offline",
    "overrides",
    "publish",
    "ci",
)


def inputs_of(job: Job) -> str:
    """A fingerprint of all that decides the artifact."""
    settings = {
        name: value for name, value in msgspec.structs.asdict(job.settings).items() if name not in _NOT_INPUTS
    }
    variables = switches.inherited(job.source.project, os.environ)
    chosen_by_hand = ("CUDA_HOME", "ROCM_PATH", "TORCH_CUDA_ARCH_LIST", "PYTORCH_ROCM_ARCH")
    variables |= {name: os.environ[name] for name in chosen_by_hand if name in os.environ}
    environment = job.environment and (job.environment.torch, requirements.pins(job.environment))
    source = (job.source.commit(), job.source.tags(), job.source.archive_hash or job.tree.state())
    return fingerprint(__version__, job.target, source, settings, variables, environment, job.pins)


def reusable(out: Path, inputs: str, target_id: str) -> Record | None:
    records = sorted(manifest.read_manifest(out).targets, key=lambda record: record.id != target_id)
    for record in records:
        if (
            record.provenance
            and record.provenance.inputs == inputs
            and record.artifact
            and record.audited.status == "passed"
        ):
            path = out / record.artifact.file
            if path.is_file() and sha256(path) == record.artifact.sha256:
                return record
    return None
