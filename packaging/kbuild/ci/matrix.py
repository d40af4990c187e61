"""Groups targets into jobs that share work, fit a runner's disk and stay within GitHub's limit."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from math import ceil

import msgspec

from kbuild.findings import Finding
from kbuild.plan import Cell
from kbuild.settings import CiSettings
from kbuild.target import AccelKind, Target, minor

# GitHub's 256, less room for the jobs that are in no matrix.
MOST_JOBS = 250

# Rough gigabytes: what targets with the same torch and accelerator share (toolkit, GPU libraries),
# and what each adds (a Python and its torch).
_DISK = {
    ("wheel", "cpu"): (1.5, 1.0),
    ("wheel", "cuda"): (6.5, 1.5),
    ("wheel", "rocm"): (1.5, 15.0),
    ("conda", "cpu"): (3.0, 1.0),
    ("conda", "cuda"): (11.0, 2.0),
    ("conda", "rocm"): (11.0, 2.0),
}


class MatrixJob(msgspec.Struct, frozen=True, kw_only=True):
    # Unique in the run; names the job's artifacts.
    key: str
    title: str
    # Batches, apart by spaces, of ids, apart by commas. Each batch fits the disk.
    targets: str
    # Jobs with the same value compile the same objects.
    cache: str
    image: str = ""
    # A pattern for the artifacts of the jobs that built its targets.
    builds: str = ""


class _Batch(msgspec.Struct):
    # The targets whose environments take up the disk.
    environments: list[Target]
    cells: list[Cell]


def _family(target: Target) -> str:
    return f"torch{minor(target.torch)}-{target.accel}-{target.format}"


def _room(target: Target, settings: CiSettings) -> int:
    shared, each = _DISK[target.format, target.accelerator.kind]
    return min(settings.targets_per_job, int((settings.disk_gb - shared) / each))


def _split(items: Sequence[Target], most: int) -> list[list[Target]]:
    """Parts of nearly equal size, so that no job is left with most of the work."""
    parts = ceil(len(items) / max(most, 1))
    return [
        list(items[part * len(items) // parts : (part + 1) * len(items) // parts]) for part in range(parts)
    ]


def _batches(
    cells: Iterable[Cell], environment: Callable[[Cell], Target], settings: CiSettings
) -> list[_Batch]:
    families: dict[str, dict[Target, list[Cell]]] = defaultdict(lambda: defaultdict(list))
    for cell in cells:
        families[_family(environment(cell))][environment(cell)].append(cell)
    return [
        _Batch(part, [cell for target in part for cell in family[target]])
        for family in families.values()
        for part in _split(list(family), _room(next(iter(family)), settings))
    ]


def _image(target: Target, settings: CiSettings) -> str:
    accel = target.accelerator
    return settings.rocm_image.replace("{version}", accel.version) if accel.kind == "rocm" else ""


def _title(batches: list[_Batch]) -> str:
    targets = [target for batch in batches for target in batch.environments]
    if len(batches) > 1:
        return f"{targets[0].id} and {len(targets) - 1} more"
    return f"{','.join(target.id.partition('-')[0] for target in targets)}-{_family(targets[0])}"


def disk_warnings(cells: Sequence[Cell], settings: CiSettings) -> list[Finding]:
    tight = sorted(
        {f"{cell.target.accel} {cell.target.format}" for cell in cells if _room(cell.target, settings) < 1}
    )
    evidence = f"One target may need more than the runners' {settings.disk_gb} GB: {', '.join(tight)}."
    fix = "If such a job runs out of space, use larger runners, and set ci.disk-gb to what they have."
    return [Finding("runner-disk", "warning", evidence, fix)] if tight else []


def make_matrices(
    cells: Sequence[Cell], settings: CiSettings, *, gpus: Iterable[AccelKind], benchmark: bool
) -> dict[str, list[MatrixJob]]:
    """The jobs of each matrix: `build`, `baseline`, and `test-KIND` and `bench-KIND` for each kind of runner.

    A GPU target whose kind is not among `gpus` goes to a CPU runner, which only loads it.
    """
    runners = {"cpu", *gpus}
    testable = [cell for cell in cells if cell.testable]
    work = {"build": _batches(cells, lambda cell: cell.build, settings)}
    timed = []
    kinds: tuple[AccelKind, ...] = ("cpu", "cuda", "rocm")
    for kind in kinds:
        own = [cell for cell in testable if cell.target.accelerator.kind == kind and kind in runners]
        guests = [cell for cell in testable if kind == "cpu" and cell.target.accelerator.kind not in runners]
        work[f"test-{kind}"] = _batches(own + guests, lambda cell: cell.target, settings)
        one = [cell for cell in own if benchmark and cell.target.format == "wheel"][-1:]
        work[f"bench-{kind}"] = _batches(one, lambda cell: cell.target, settings)
        timed += one
    work["baseline"] = _batches(timed, lambda cell: cell.build, settings)

    # Batches share a job only past the limit, and never across containers.
    lanes: dict[tuple[str, str], list[_Batch]] = defaultdict(list)
    for name, batches in work.items():
        for batch in batches:
            lanes[
                name, _image(batch.environments[0], settings) if name in ("build", "baseline") else ""
            ].append(batch)
    each = next(n for n in count(1) if sum(ceil(len(batches) / n) for batches in lanes.values()) <= MOST_JOBS)

    matrices: dict[str, list[MatrixJob]] = {name: [] for name in work}
    built_in: dict[Cell, str] = {}
    for (name, image), batches in lanes.items():
        for start in range(0, len(batches), each):
            share = batches[start : start + each]
            key = f"{name}-{len(matrices[name]) + 1}"
            served = [cell for batch in share for cell in batch.cells]
            if name == "build":
                built_in |= dict.fromkeys(served, key)
            sources = sorted({built_in[cell] for cell in served}) if "-" in name else []
            job = MatrixJob(
                key=key,
                title=_title(share),
                targets=" ".join(",".join(cell.target.id for cell in batch.cells) for batch in share),
                cache=_family(share[0].environments[0]),
                image=image,
                builds="{" + ",".join(sources) + "}" if len(sources) > 1 else "".join(sources),
            )
            matrices[name].append(job)
    return matrices
