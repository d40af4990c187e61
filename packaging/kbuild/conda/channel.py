"""What the channels offer, and the local channel in an output folder."""

import asyncio
import re
from pathlib import Path

from kbuild import cache, tools
from kbuild.conda import contract
from kbuild.errors import MachineError
from kbuild.secrets import redact
from kbuild.settings import Settings
from kbuild.target import Accel, Target, minor

# Under the output folder.
LOCAL_CHANNEL = "conda"


def shipped_targets(settings: Settings) -> set[Target]:
    if target := contract.requested_target():
        # Its workflow names the one combination, and its channels are asked only when it builds.
        return {Target(target.python, minor(target.torch), target.accel, "conda")}
    query = tools.gateway(offline=settings.offline).query(
        settings.channels, tools.SUBDIRS, ["pytorch"], recursive=False
    )
    try:
        records = [record for found in asyncio.run(query) for record in found]
    except Exception as error:  # rattler's network errors share no base class.
        raise MachineError(
            redact(f"Cannot read the channels ({', '.join(settings.channels)}): {error}")
        ) from error
    targets = set()
    for record in records:
        # conda-forge writes cuda129_mkl_py313_h..., and the pytorch channel py3.12_cuda12.1_cudnn9...
        build = str(record.build)
        python, cuda = re.search(r"py(3)\.?(\d+)", build), re.search(r"cuda(\d\d)\.?(\d)", build)
        if (
            python
            and (cuda or "cpu" in build)
            and not any(re.search(r"_cp\d+t$", need) for need in record.depends)
        ):
            accel = Accel("cuda", f"{cuda[1]}.{cuda[2]}") if cuda else Accel("cpu")
            targets.add(Target(f"{python[1]}.{python[2]}", minor(str(record.version)), str(accel), "conda"))
    return targets


def index(channel: Path) -> None:
    from rattler.index import index_fs

    with cache.locked_folder(channel):
        for subdir in tools.SUBDIRS:
            (channel / subdir).mkdir(exist_ok=True)
        # Forced, since a rebuilt package keeps its file name.
        asyncio.run(index_fs(channel, write_zst=False, write_shards=False, force=True))


def existing_channels(*folders: Path) -> list[str]:
    return [
        (folder / LOCAL_CHANNEL).resolve().as_uri()
        for folder in folders
        if (folder / LOCAL_CHANNEL / "noarch").is_dir()
    ]
