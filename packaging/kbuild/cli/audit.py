"""`kbuild audit`."""

import gc
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import click
import msgspec

from kbuild.cli.findings import show
from kbuild.cli.options import environment_options, json_option, settings_from
from kbuild.environment import inspect_environment
from kbuild.errors import UsageError
from kbuild.findings import Finding, errors_in, most_important_first


def _artifacts(paths: tuple[Path, ...]) -> Iterator[Path]:
    for path in paths:
        patterns = ("*.whl", "*.conda", "*.tar.bz2", "linux-*/*.conda", "conda/*/*.conda")
        found = (
            sorted(file for pattern in patterns for file in path.glob(pattern)) if path.is_dir() else [path]
        )
        if not found:
            raise UsageError(f"{path} holds no wheel or conda package.")
        yield from found


def _gpus(text: str) -> list[str]:
    gpus = [word.removesuffix("+ptx") for word in re.split(r"[;,\s]+", text.lower()) if word]
    for gpu in gpus:
        if not re.fullmatch(r"\d+\.\d[af]?|gfx[0-9a-f]+", gpu):
            raise UsageError(f"Bad GPU architecture {gpu!r}: write 9.0 or gfx942.")
    return gpus


@click.command("audit")
@click.argument("artifacts", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--gpu-arch", "gpus", metavar="LIST", default="", help='GPUs that must run it: "8.0;9.0", gfx942.'
)
@environment_options
@json_option
def command(artifacts: tuple[Path, ...], gpus: str, as_json: bool, **options: Any) -> int:
    """Check wheels and conda packages, or folders of them, with no GPU and without running them.

    Symbols are resolved against the torch of --env, or else against the torch that each package claims.
    """
    gc.disable()  # Nothing here makes cycles, and looking for them takes a tenth of the time.
    settings = settings_from(options, None)
    with ThreadPoolExecutor(1) as pool:
        # For a small wheel, asking the interpreter and importing the checks are most of the time.
        asking = pool.submit(inspect_environment, settings.env) if settings.env else None
        from kbuild.audit import audit_artifact
        from kbuild.audit.claimed import claimed_torch
    environment = asking.result() if asking else None
    torch = environment.require_torch() if environment else partial(claimed_torch, settings=settings)
    paths, gpu_archs = list(_artifacts(artifacts)), _gpus(gpus)
    findings: list[Finding] = []
    for path in paths:
        for found in audit_artifact(path, torch, environment=environment, gpu_archs=gpu_archs):
            named = len(paths) == 1 or found.evidence.startswith(path.name)
            findings.append(
                found if named else msgspec.structs.replace(found, evidence=f"{path.name}: {found.evidence}")
            )
    show(most_important_first(findings), as_json, "No problem found.")
    return 1 if errors_in(findings) else 0
