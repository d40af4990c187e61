"""`kbuild install`: the one thing that changes the user's environment."""

import json
from pathlib import Path

import msgspec

from kbuild import cache, process, progress
from kbuild.environment import Environment
from kbuild.errors import MachineError
from kbuild.files import fingerprint
from kbuild.job import dependency_folder
from kbuild.packages import requirements
from kbuild.packages.indexes import Indexes
from kbuild.packages.installing import Supply, install_missing, uv_pip
from kbuild.pipeline import Pipeline
from kbuild.plan import make_plan
from kbuild.project import staging
from kbuild.project.declared import has_gpu_sources
from kbuild.project.source import Source
from kbuild.settings import Settings
from kbuild.testing.installation import needed_by


def _for_this_machine(
    source: Source, settings: Settings, environment: Environment, given: Settings
) -> Settings:
    """The project's matrix gives way to the environment, and its architectures to the GPUs present."""
    has_gpu_code = has_gpu_sources(staging.list_tree(source, settings).files)
    archs = ";".join(sorted({gpu.arch for gpu in environment.gpus()})) if has_gpu_code else ""
    chosen = [{"select": ["*"], "gpu-arch": given.gpu_arch or archs}] if given.gpu_arch or archs else []
    return msgspec.structs.replace(
        settings,
        env=environment.python,
        python=[],
        torch=[],
        accel=given.accel or ([] if has_gpu_code else ["cpu"]),
        portable=given.portable,
        format=["wheel"],
        only=[],
        include=[],
        exclude=[],
        overrides=[*settings.overrides, *chosen],
    )


def build_and_install(
    source: Source, settings: Settings, environment: Environment, given: Settings
) -> list[str]:
    """Returns what was installed, the project last. Nothing is until the wheel is known to load.

    `given` is what the user asked for, without the project's own settings.
    """
    settings = _for_this_machine(source, settings, environment, given)
    # Kept, so that the logs outlive a failure and a second install takes no time.
    out = cache.cache_dir("stages") / f"install-{fingerprint(source.project, environment.python)}"
    pipeline = Pipeline(source, settings, out, environment)
    records = pipeline.build(make_plan(settings, source.project))
    pipeline.test(records, import_only=True)
    pipeline.raise_first_error()
    record = records[0]
    assert record.artifact is not None
    supply = Supply(settings, [dependency_folder(pipeline.out, record.built_by)])
    return install_wheel(pipeline.out / record.artifact.file, environment, supply)


def install_prebuilt(index: str, project: str, settings: Settings, environment: Environment) -> list[str]:
    """Returns what was installed: nothing, if `index` has no wheel that fits."""
    from kbuild.publish.prebuilt import find_prebuilt

    with cache.scratch("prebuilt") as scratch:
        if found := find_prebuilt(index, project, settings, environment, scratch / "wheels"):
            wheel, extensions = found
            return install_wheel(wheel, environment, Supply(settings, [extensions]))
    return []


def install_wheel(wheel: Path, environment: Environment, supply: Supply) -> list[str]:
    name, version = wheel.name.split("-")[:2]
    if old := requirements.distributions(environment).get(requirements.name_of(name)):
        if json.loads(old.read_text("direct_url.json") or "{}").get("dir_info", {}).get("editable"):
            progress.note(f"replacing the editable install of {name} {old.version}")
        elif (old.read_text("INSTALLER") or "").strip() == "conda":
            progress.note(f"replacing {name} {old.version}, which conda installed and still lists")
    with progress.step(f"installing into {environment.prefix}"):
        wanted = [*needed_by(wheel, environment, for_tests=False), *supply.built_pins()]
        added = install_missing(wanted, environment, supply)
        try:
            # By name, or `pip freeze` would list a path into the cache.
            beside = Indexes(find_links=(wheel.parent.resolve().as_uri(),), no_index=True)
            uv_pip("install", ["--no-deps", "--reinstall", f"{name}=={version}"], environment.python, beside)
        except process.CommandError as error:
            raise MachineError(f"Cannot install into {environment.prefix}:\n{error.output}") from error
    return [*added, f"{name}=={version}"]
