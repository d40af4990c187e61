"""Counts false alarms and missed slowdowns: kbuild's gate, and one on a torch.utils.benchmark median.

python tests/studies/false_alarms.py OUT_FOLDER [TRIALS]

Every timing is made in a fresh process. Raw results are kept in OUT_FOLDER, and a second start goes on
from them. The first quarter of the trials also time a planted slowdown.
"""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from kbuild.bench import benchmark, grid

WORKLOADS = ["tiny", "compute", "memory"]
STEPS = 10
SECONDS = 0.5


def workload(name, steps):
    """A call of `steps` equal steps, so that 11 are 10% slower than 10."""
    import torch

    x = torch.randn({"tiny": 64, "compute": 16_000, "memory": 1_000_000}[name])
    step = torch.erf if name == "compute" else torch.neg

    def call():
        for _ in range(steps):
            result = step(x)
        return result

    return call


@benchmark(grid(name=WORKLOADS, planted=[False, True]))
def study(case, name, planted):
    steps = int(os.environ["PLANTED_STEPS"]) if planted else STEPS
    case.ours("ours", workload(name, steps))
    case.check(lambda actual, _: actual.isfinite().all())


def subject(steps):
    from kbuild.bench.channel import Interpreter
    from kbuild.bench.session import Subject

    variables = os.environ | {"PLANTED_STEPS": str(steps)}
    interpreter = Interpreter(python=sys.executable, variables=variables, on_output=sys.stderr.write)
    return Subject(interpreter=interpreter, files=[Path(__file__).absolute()])


def kbuild_runs(steps, plant):
    """One run for each entry of `steps`; two are interleaved."""
    from kbuild.bench.interleaving import interleave
    from kbuild.bench.session import Options, Session

    subjects = [subject(each) for each in steps]
    options = Options(keywords=[] if plant else ["planted=False"], devices=["cpu"], seconds=SECONDS)
    if len(subjects) == 2:
        interleave(*subjects, options, lambda *_: None)
    else:
        Session(subjects, options).run(lambda *_: None)
    return [each.run for each in subjects]


def plain_medians(plant):
    import torch
    from torch.utils.benchmark import Timer

    def median(call):
        timer = Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads())
        return timer.blocked_autorange(min_run_time=SECONDS).median

    all_steps = [STEPS, 11, 20] if plant else [STEPS]
    return {f"{name} {steps}": median(workload(name, steps)) for steps in all_steps for name in WORKLOADS}


def collect(out, trials):
    import msgspec

    def keep(name, produce):
        if not (out / name).exists():
            start, value = time.monotonic(), produce()
            record = {"seconds": time.monotonic() - start, "load": os.getloadavg()[0], "value": value}
            (out / name).write_bytes(msgspec.json.encode(record))

    out.mkdir(parents=True, exist_ok=True)
    for trial in range(trials + 1):
        plant = 0 < trial <= trials // 4
        plain = [sys.executable, __file__, "--plain", str(int(plant))]
        keep(f"separate-{trial}.json", lambda plant=plant: kbuild_runs([20], plant))
        keep(f"plain-{trial}.json", lambda plain=plain: json.loads(subprocess.check_output(plain)))
        if trial:
            keep(f"interleaved-{trial}.json", lambda plant=plant: kbuild_runs([STEPS, 11], plant))


def tally(out, trials):
    import msgspec

    from kbuild.bench.comparison import compare
    from kbuild.bench.results import Run

    def read(kind, trial):
        return json.loads((out / f"{kind}-{trial}.json").read_text())

    def runs(kind, trial):
        return msgspec.convert(read(kind, trial)["value"], list[Run])

    counts = Counter()
    for trial in range(1, trials + 1):
        (before,) = runs("separate", trial - 1)
        unchanged = [case for case in before.cases if "False" in case.name]
        twins = [msgspec.structs.replace(case, name=case.name.replace("False", "True")) for case in unchanged]
        before.cases = unchanged + twins
        gates = {"interleaved": runs("interleaved", trial), "separate": [before, *runs("separate", trial)]}
        for gate, (old, new) in gates.items():
            slower = [change.case for change in compare([old], [new]).regressions]
            counts[f"kbuild {gate}: false alarms"] += any("False" in case for case in slower)
            for name in WORKLOADS:
                counts[f"kbuild {gate}: caught {name}"] += f"study[name={name},planted=True]" in slower
        old, new = (read("plain", each)["value"] for each in (trial - 1, trial))
        for limit, steps in ((1.05, 11), (1.35, 20)):
            alarm = any(new[f"{name} {STEPS}"] > limit * old[f"{name} {STEPS}"] for name in WORKLOADS)
            counts[f"plain at {limit}: false alarms"] += alarm
            for name in WORKLOADS:
                caught = new.get(f"{name} {steps}", 0) > limit * old[f"{name} {STEPS}"]
                counts[f"plain at {limit}: caught {name}"] += caught
    for label, count in counts.items():
        print(f"{label}: {count} of {trials if 'alarms' in label else trials // 4}")
    for kind in ("interleaved", "separate", "plain"):
        records = [read(kind, trial) for trial in range(trials // 4 + 1, trials + 1)]
        seconds, load = (sum(record[key] for record in records) / len(records) for key in ("seconds", "load"))
        print(f"{kind}: {seconds:.1f} s each without the planted cases, at a load of {load:.1f}")


if __name__ == "__main__":
    if sys.argv[1] == "--plain":
        print(json.dumps(plain_medians(sys.argv[2] == "1")))
    else:
        arguments = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 40
        collect(*arguments)
        tally(*arguments)
