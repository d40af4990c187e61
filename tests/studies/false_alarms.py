"""Counts false alarms and missed slowdowns: kbuild's gate, and one on a torch.utils.benchmark median.

python tests/studies/false_alarms.py OUT_FOLDER

Every timing is made in a fresh process. Raw results are kept in OUT_FOLDER, and a second start goes on
from them; with --tally it only counts. Each of the separate runs is set against the three before it.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

from kbuild.bench import benchmark, grid

WORKLOADS = ["tiny", "compute", "memory"]
STEPS = 10
SECONDS = 0.5
COMPARISONS = 40
SEPARATE_RUNS = 16
PLANTED_RUNS = range(1, 11)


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


def collect(out):
    import msgspec

    def keep(name, produce, *arguments):
        if not (out / name).exists():
            start, value = time.monotonic(), produce(*arguments)
            record = {"seconds": time.monotonic() - start, "load": os.getloadavg()[0], "value": value}
            (out / name).write_bytes(msgspec.json.encode(record))

    def plain(plant):
        return json.loads(subprocess.check_output([sys.executable, __file__, "--plain", str(int(plant))]))

    out.mkdir(parents=True, exist_ok=True)
    for trial in range(COMPARISONS):
        keep(f"interleaved-{trial}.json", kbuild_runs, [STEPS, 11], trial % 4 == 3)
        index = trial * SEPARATE_RUNS // COMPARISONS
        keep(f"separate-{index}.json", kbuild_runs, [20], index in PLANTED_RUNS)
        keep(f"plain-{index}.json", plain, index in PLANTED_RUNS)


def tally(out):
    import msgspec

    from kbuild.bench.comparison import compare
    from kbuild.bench.results import Run

    def read(kind):
        files = (out / f"{kind}-{index}.json" for index in range(COMPARISONS))
        records = [json.loads(file.read_text()) for file in files if file.exists()]
        seconds, load = (statistics.median(each[key] for each in records) for key in ("seconds", "load"))
        print(f"{kind}: {len(records)} runs, a median of {seconds:.1f} s each at a load of {load:.1f}")
        return [record["value"] for record in records]

    def pairs(runs):
        """Old, new, and whether new's planted slowdown counts, which it does once."""
        found = [
            (runs[index - back], runs[index], back == 1)
            for back in (1, 2, 3)
            for index in range(back, len(runs))
        ]
        return found[:COMPARISONS]

    outcomes = defaultdict(list)

    def judge(gate, old, new, counts_planted):
        verdicts = {change.case: change.verdict for change in compare([old], [new]).changes}
        unchanged = [verdict for case, verdict in verdicts.items() if "False" in case]
        outcomes[f"{gate}: false alarms"].append("slower" in unchanged)
        for name in WORKLOADS:
            if counts_planted and any(case.name.endswith("True]") for case in new.cases):
                outcomes[f"{gate}: caught {name}"].append(
                    verdicts[f"study[name={name},planted=True]"] == "slower"
                )

    for runs in read("interleaved"):
        judge("kbuild interleaved", *msgspec.convert(runs, list[Run]), True)
    for old, new, counts_planted in pairs([msgspec.convert(run, Run) for (run,) in read("separate")]):
        unchanged = [case for case in old.cases if "False" in case.name]
        twins = [msgspec.structs.replace(case, name=case.name.replace("False", "True")) for case in unchanged]
        judge("kbuild separate", msgspec.structs.replace(old, cases=unchanged + twins), new, counts_planted)
    for old, new, counts_planted in pairs(read("plain")):
        for limit, steps in ((1.05, 11), (1.35, 20)):
            limits = {name: limit * old[f"{name} {STEPS}"] for name in WORKLOADS}
            alarm = any(new[f"{name} {STEPS}"] > limits[name] for name in WORKLOADS)
            outcomes[f"plain at {limit}: false alarms"].append(alarm)
            for name in WORKLOADS:
                if counts_planted and f"{name} {steps}" in new:
                    outcomes[f"plain at {limit}: caught {name}"].append(new[f"{name} {steps}"] > limits[name])
    for label, results in sorted(outcomes.items()):
        print(f"{label}: {sum(results)} of {len(results)}")


if __name__ == "__main__":
    if sys.argv[1] == "--plain":
        print(json.dumps(plain_medians(sys.argv[2] == "1")))
    else:
        if "--tally" not in sys.argv:
            collect(Path(sys.argv[1]))
        tally(Path(sys.argv[1]))
