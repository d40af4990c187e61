"""Audit on wheels that others published, against a matching and a mismatched torch, checked by importing."""

import os
import subprocess
import sys

import pytest
from harness import PYTHON
from miniatures import kinds_of

from kbuild.audit import audit_artifact
from kbuild.packages.provision import provision
from kbuild.settings import Settings
from kbuild.target import Target

pytestmark = pytest.mark.full

# Each of these survives a failure to load its native code, so that is asked for by name.
LOADS = {
    "torchvision": "import torchvision; assert torchvision.extension._has_ops()",
    "torchaudio": "import torchaudio._extension as e; assert e._IS_TORCHAUDIO_EXT_AVAILABLE",
    "xformers": "import xformers._cpp_lib as c; assert c._cpp_library_load_exception is None",
}


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


@pytest.fixture(scope="module")
def environments():
    targets = (Target(PYTHON, "2.10", "cu128"), Target(PYTHON, "2.11", "cu130"))
    return {target.torch: provision(target, Settings(torch_index="")) for target in targets}


@pytest.mark.parametrize(
    ("requirement", "matching"),
    [
        ("torchvision==0.25.0", "2.10"),
        ("torchvision==0.26.0", "2.11"),
        ("torchaudio==2.10.0", "2.10"),
        ("torchaudio==2.11.0", "2.11"),
        ("xformers==0.0.32.post2", None),
        ("xformers==0.0.35", "2.10"),
    ],
)
def test_verdicts(requirement, matching, environments, tmp_path):
    pip("download", "--no-deps", "--only-binary=:all:", "-d", tmp_path, requirement)
    (wheel,) = tmp_path.glob("*.whl")
    pip("install", "--no-deps", "--no-compile", "--target", tmp_path / "site", wheel, "pillow")
    for release, environment in environments.items():
        command = [environment.python, "-c", LOADS[requirement.partition("==")[0]]]
        done = subprocess.run(
            command, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, capture_output=True
        )
        errors = kinds_of(audit_artifact(wheel, environment.torch, environment=environment))
        assert bool(errors) == bool(done.returncode), (release, errors, done.stderr[-600:])
        assert release != matching or not errors
