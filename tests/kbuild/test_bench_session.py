"""Real workers, on the torch that the tests run with."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import Kbuild

from kbuild.bench import session, store
from kbuild.bench.channel import Interpreter
from kbuild.bench.comparison import compare
from kbuild.bench.interleaving import interleave
from kbuild.bench.results import CaseResult, Device, Run
from kbuild.bench.session import Options, Subject

SAMPLES = Path(__file__).parent / "sample_benchmarks"
SECRET = "hunter2-hunter2"


def bench(path, *flags):
    arguments = ["bench", "--no-build", "--env", sys.executable, path, *flags]
    with Kbuild(None).start(*arguments, env={"SOME_TOKEN": SECRET}) as child:
        stdout, stderr = child.communicate()
    return subprocess.CompletedProcess(child.args, child.returncode, stdout, stderr)


def stored(folder):
    (run,) = store.load(folder)
    return run, {case.title: case for case in run.cases}


def statuses(case):
    assert all(bool(each.samples) == (each.status == "ok") for each in case.backends)
    return {each.backend: each.status for each in case.backends}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    out = tmp_path_factory.mktemp("sound")
    return bench(SAMPLES / "bench_sound.py", "--device", "cpu", "--time", "0.1", "--out", out), out


def test_absent_declining_and_failing_peers_are_shown_and_fail_nothing(sound):
    process, out = sound
    assert process.returncode == 0, process.stderr
    _, cases = stored(out)
    expected = {"mul": "ok", "absent": "missing", "pow": "ok", "transposed": "ok", "numpy": "ok"}
    expected |= {"picky": "declined", "raises": "error"}
    assert statuses(cases["square[n=300,dtype=float32]"]) == expected | {"clone": "ok"}
    for stage in ("backward", "forward+backward"):
        assert statuses(cases[f"square[n=300,dtype=float32] {stage}"]) == expected | {"numpy": "declined"}
    assert cases["square[n=300,dtype=float32] forward+backward"].bytes == 5 * 300 * 4 * 4
    assert (cases["passed_over"].status, cases["passed_over"].detail) == ("declined", "not today")
    assert "not installed" in process.stdout and "only for even sizes" in process.stdout


def test_a_slow_peer_is_called_twice_and_memory_is_measured(sound):
    _, cases = stored(sound[1])
    slow, rough = cases["slow_peer"].backends
    assert len(slow.samples) == 1 and slow.time >= 500_000
    assert len(rough.samples) + rough.disturbed >= 3
    assert cases["scratch"].backends[0].peak_bytes == pytest.approx(64 << 20, rel=0.1)


def test_results_describe_the_machine_and_output_hides_secrets(sound):
    process, out = sound
    run, _ = stored(out)
    assert run.devices["cpu"].copy_bytes_per_s and run.devices["cpu"].threads
    assert {"python", "torch", "kbuild"} <= run.versions.keys()
    assert json.loads((out / "results.json").read_text())["format"] == 1
    assert (out / "report.html").exists() and (out / "report.md").exists()
    assert "printed by a benchmark: ***" in process.stderr and SECRET not in process.stderr
    assert not (SAMPLES / "__pycache__").exists()


def test_each_fault_costs_only_its_own_backend_or_case_and_fails_the_run(tmp_path):
    shutil.copy(SAMPLES / "bench_faulty.py", tmp_path)
    (tmp_path / "bench_a_broken_file.py").write_text("import kbuild.bench, a_module_that_is_absent")
    words = ["ANSWERS", "shared", "accidents", "unchecked", "uninstalled", "mistyped"]
    process = bench(tmp_path, *(f"-k{word}" for word in words), "--time", "0.02", "--out", tmp_path / "out")
    assert process.returncode == 1
    _, cases = stored(tmp_path / "out")
    wrong = dict.fromkeys(["unwritten", "wrong", "wrong shape", "wrong peer"], "wrong")
    assert statuses(cases["answers"]) == {"right": "ok", "bad gradient": "ok", **wrong}
    assert statuses(cases["answers backward"])["bad gradient"] == "wrong"
    assert statuses(cases["shared_buffer"]) == {"peer": "ok", "ours": "wrong"}
    assert statuses(cases["accidents"]) == {"crash": "crashed", "survivor": "ok"}
    assert "nothing to check it against" in cases["unchecked"].backends[0].detail
    assert "'byte'" in cases["mistyped"].detail
    assert "stuck" not in cases and "bench_a_broken_file.py" in cases
    assert all(case.failures() for case in cases.values())


def test_a_hang_is_ended(tmp_path):
    flags = ["-k", "stuck", "--device", "cpu", "--timeout", "10", "--time", "0.02", "--out", tmp_path]
    assert bench(SAMPLES / "bench_faulty.py", *flags).returncode == 1
    assert statuses(stored(tmp_path)[1]["stuck"]) == {"hang": "timeout", "survivor": "ok"}


def test_nothing_to_run_is_a_usage_error(tmp_path):
    process = bench(tmp_path)
    assert process.returncode == 2 and "bench_*.py" in process.stderr
    process = bench(SAMPLES / "bench_sound.py", "-k", "nothing-so-named")
    assert process.returncode == 2 and "nothing-so-named" in process.stderr


def test_builds_take_turns_and_a_difference_is_confirmed_in_fresh_processes(tmp_path, monkeypatch):
    monkeypatch.setattr("kbuild.bench.interleaving.MOST_FURTHER_LOOKS", 1)
    (tmp_path / "bench_turns.py").write_text(
        "import os, time\n"
        "from kbuild.bench import benchmark\n"
        "@benchmark()\n"
        "def turns(case):\n"
        "    log = os.open(os.environ['LOG'], os.O_WRONLY | os.O_APPEND | os.O_CREAT)\n"
        "    def call():\n"
        "        os.write(log, b'%d ' % os.getpid())\n"
        "        return sum(range(int(os.environ['WORK']))) > 0\n"
        "    case.reference(lambda: True)\n"
        "    case.ours('ours', call)\n"
    )

    def subject(work):
        variables = os.environ | {"WORK": str(work), "LOG": str(tmp_path / "log")}
        interpreter = Interpreter(python=sys.executable, variables=variables, on_output=print)
        return Subject(interpreter=interpreter, files=[tmp_path / "bench_turns.py"])

    old, new = subject(100), subject(20_000)
    interleave(old, new, Options(devices=["cpu"], seconds=0.3), lambda *_: None)
    callers = (tmp_path / "log").read_text().split()
    assert len(set(callers)) == 4
    assert sum(map(str.__ne__, callers, callers[1:])) > 10
    assert old.run.session == new.run.session
    assert [change.verdict for change in compare([old.run], [new.run]).changes] == ["slower"]


def test_samples_that_waited_for_a_core_are_recognised(tmp_path):
    (tmp_path / "bench_crowded.py").write_text(
        "import os, subprocess, sys\n"
        "from kbuild.bench import benchmark\n"
        "@benchmark()\n"
        "def crowded(case):\n"
        "    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
        "    subprocess.Popen([sys.executable, '-c', 'while True: pass'])\n"
        "    case.yardstick('loop', lambda: sum(range(3_000_000)))\n"
    )
    interpreter = Interpreter(
        python=sys.executable, variables=os.environ | {"OMP_NUM_THREADS": "1"}, on_output=print
    )
    subject = Subject(interpreter=interpreter, files=[tmp_path / "bench_crowded.py"])
    session.Session([subject], Options(devices=["cpu"], seconds=0.5)).run(lambda *_: None)
    (loop,) = subject.run.cases[0].backends
    assert loop.disturbed and loop.waited > 0.1


def test_throttling_is_judged_by_the_rated_clock_or_else_the_best_seen():
    def throttled(device, *controls):
        cases = [CaseResult(name="a", operator="a", device="d", control_us=each) for each in controls]
        session.mark_throttled(Run(devices={"d": device}, cases=cases))
        return [case.throttled for case in cases]

    assert throttled(Device(name="gpu", rated_control_us=200), 280, 260) == [True, False]
    assert throttled(Device(name="cpu"), 100, 70, 80) == [True, False, False]
