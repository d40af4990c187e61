"""Local stand-ins for the remote actions, for act. Run as a script, it is the action that it is given."""

import json
import os
import shutil
import sys
from fnmatch import fnmatchcase
from pathlib import Path

INPUTS = {
    "upload": ["name", "path", "overwrite"],
    "download": ["pattern", "path"],
    "cache": ["path", "key", "restore-keys"],
    "uv": ["enable-cache", "tool-dir", "tool-bin-dir"],
}


def write_action(kind, folder):
    step = {
        "shell": "bash",
        "env": {
            f"GIVEN_{name.upper().replace('-', '_')}": f"${{{{ inputs.{name} }}}}" for name in INPUTS[kind]
        },
        "run": f"'{sys.executable}' '{__file__}' {kind}",
    }
    inputs = {name: {"description": name} for name in INPUTS[kind]}
    action = {
        "name": kind,
        "description": kind,
        "inputs": inputs,
        "runs": {"using": "composite", "steps": [step]},
    }
    folder.mkdir(parents=True)
    (folder / "action.yml").write_text(json.dumps(action))


def upload(store):
    """Paths are kept relative to what they have in common, and hidden files are left out."""
    roots = [Path(line) for line in os.environ["GIVEN_PATH"].split("\n") if line]
    common = Path(os.path.commonpath(roots))
    common = common.parent if common.is_file() else common
    for file in (file for root in roots for file in (root, *root.rglob("*")) if file.is_file()):
        relative = file.relative_to(common)
        if not any(part.startswith(".") for part in relative.parts):
            copy = store / os.environ["GIVEN_NAME"] / relative
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


def download(store):
    """Each artifact gets a folder, unless it is the only one."""
    start, _, choices = os.environ["GIVEN_PATTERN"].rstrip("}").partition("{")
    patterns = [start + choice for choice in choices.split(",")]
    found = [each for each in store.iterdir() if any(fnmatchcase(each.name, pattern) for pattern in patterns)]
    for artifact in found:
        shutil.copytree(artifact, Path(os.environ["GIVEN_PATH"], artifact.name if len(found) > 1 else ""))


def cache(store):
    """A miss."""


def uv(store):
    with open(os.environ["GITHUB_ENV"], "a") as file:
        print(f"UV_TOOL_DIR={os.environ['GIVEN_TOOL_DIR']}", file=file)
        print(f"UV_TOOL_BIN_DIR={os.environ['GIVEN_TOOL_BIN_DIR']}", file=file)
    with open(os.environ["GITHUB_PATH"], "a") as file:
        print(os.path.dirname(sys.executable), os.environ["GIVEN_TOOL_BIN_DIR"], sep="\n", file=file)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(os.environ["ARTIFACT_STORE"]))
