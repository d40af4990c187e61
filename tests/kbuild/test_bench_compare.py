import json
import math
import random

import pytest
from click.testing import CliRunner
from stored_runs import case, run

from kbuild.bench import stats, store
from kbuild.bench.comparison import compare
from kbuild.bench.results import CaseResult
from kbuild.cli import cli


def verdict(old, new, *, interleaved=False, threshold=None):
    sessions = ("one", "one" if interleaved else "two")
    (change,) = compare([run(old, session=sessions[0])], [run(new, session=sessions[1])], threshold).changes
    return change.verdict


@pytest.mark.parametrize(
    ("time", "interleaved", "separate_cpu", "separate_gpu"),
    [
        (100.5, "same", "same", "same"),
        (108, "slower", "same", "same"),
        (120, "slower", "unclear", "slower"),
        (200, "slower", "slower", "slower"),
        (80, "faster", "unclear", "faster"),
        (50, "faster", "faster", "faster"),
    ],
)
def test_what_counts_as_a_change_depends_on_how_it_was_timed(time, interleaved, separate_cpu, separate_gpu):
    assert verdict(case("a", 100), case("a", time), interleaved=True) == interleaved
    assert verdict(case("a", 100), case("a", time)) == separate_cpu
    assert verdict(case("a", 100, device="cuda"), case("a", time, device="cuda")) == separate_gpu


def test_noise_is_unclear_rather_than_an_alarm():
    pairs = [
        (case("a", 100, noise=0.3, seed=seed), case("a", 100, noise=0.3, seed=-seed))
        for seed in range(1, 201)
    ]
    verdicts = [verdict(*pair, interleaved=True) for pair in pairs]
    assert verdicts.count("slower") <= 1 and verdicts.count("unclear") >= 195


def test_a_slower_or_busier_machine_is_not_blamed_on_the_code():
    assert verdict(case("a", 100), case("a", 180, best_control_us=126)) == "unclear"
    assert verdict(case("a", 100), case("a", 400, best_control_us=126)) == "slower"
    assert verdict(case("a", 180, best_control_us=126), case("a", 100)) == "unclear"
    starved = case("a", 300)
    starved.backends[0].waited = 0.65
    assert verdict(case("a", 100), starved) == "unclear"
    starved = case("a", 3000)
    starved.backends[0].waited = 0.9
    assert verdict(case("a", 100), starved) == "unclear"
    interrupted = case("a", 700, count=1)
    interrupted.backends[0].disturbed = 8
    assert verdict(case("a", 100), interrupted) == "unclear"


@pytest.mark.parametrize("interleaved", [False, True])
def test_one_sample_decides_only_a_large_change(interleaved):
    assert verdict(case("a", 100), case("a", 150, count=1), interleaved=interleaved) == "unclear"
    assert verdict(case("a", 100), case("a", 200, count=1), interleaved=interleaved) == "slower"


def test_unlucky_processes_and_few_pairs_raise_no_alarm():
    unlucky = case("a", 100, count=60)
    unlucky.backends[0].samples[20:] = [107.0] * 40
    assert verdict(case("a", 100, count=60), unlucky, interleaved=True) == "same"
    assert verdict(case("a", 100, count=4), case("a", 108, count=4), interleaved=True) == "unclear"


def test_a_slowdown_shows_in_the_quiet_rounds_of_a_busy_machine():
    old, new = case("a", 100, count=60), case("a", 110, count=60)
    old.backends[0].samples[15:] = [250.0, 180.0, 130.0] * 15
    new.backends[0].samples[15:] = [140.0, 190.0, 260.0] * 15
    assert verdict(old, new, interleaved=True) == "slower"


def test_a_changed_workload_is_not_a_changed_speed():
    assert verdict(case("a", 100, bytes=1e6), case("a", 200, bytes=2e6)) == "unclear"


@pytest.fixture
def kbuild_compare(tmp_path):
    def invoke(old, new, *flags):
        store.save(tmp_path / "old", old)
        store.save(tmp_path / "new", new)
        arguments = ["compare", str(tmp_path / "old" / "results.json"), str(tmp_path / "new"), *flags]
        result = CliRunner().invoke(cli, arguments, standalone_mode=False, catch_exceptions=False)
        return result.return_value, result.stdout

    return invoke


def test_only_a_regression_exits_1(kbuild_compare):
    old = [run(case("a", 100, 100))]
    status, text = kbuild_compare(old, [run(case("a", 250, 100))])
    assert status == 1 and "SLOWER" in text
    assert kbuild_compare(old, [run(case("a", 100, 900))])[0] == 0
    assert kbuild_compare(old, [run(case("a", 120, 100))])[0] == 0
    status, text = kbuild_compare(old, [run(case("a", 120, 100))], "--threshold", "15", "--markdown")
    assert status == 1 and "| SLOWER | a |" in text


def test_different_hardware_gives_no_verdict_and_other_software_is_named(kbuild_compare):
    new = run(case("a", 500), hardware="Other CPU", versions={"torch": "2.13.0"})
    status, text = kbuild_compare([run(case("a", 100))], [new])
    assert status == 0
    assert "Different hardware: Some CPU, then Other CPU." in text and "1 unclear" in text
    assert "torch changed from 2.11.0 to 2.13.0" in text
    assert "%" not in text


def test_cases_and_targets_that_vanish_appear_or_break_are_reported(kbuild_compare):
    wrong, declined = case("wrong", 1), case("declined", 1)
    for each in (wrong, declined):
        each.backends[0].samples, each.backends[0].status = [], each.name
    crashed = CaseResult(name="crashed", operator="o", device="cpu", status="crashed")
    old = [
        run(*(case(name, 10) for name in ("gone", "wrong", "declined", "crashed"))),
        run(case("x", 1), target="t"),
    ]
    status, text = kbuild_compare(old, [run(wrong, declined, crashed, case("added", 10))], "--json")
    assert status == 1
    assert {change["case"]: change["verdict"] for change in json.loads(text)["changes"]} == {
        "gone": "vanished",
        "declined": "vanished",
        "x": "vanished",
        "wrong": "broken",
        "crashed": "broken",
        "added": "new",
    }
    assert verdict(wrong, wrong) == "unclear"


@pytest.mark.parametrize("count", [6, 12, 60])
def test_the_interval_holds_the_true_median_of_skewed_noise(count):
    generator = random.Random(count)
    estimates = [stats.median([generator.expovariate(1) for _ in range(count)]) for _ in range(2000)]
    assert 0.94 < sum(each.low <= math.log(2) <= each.high for each in estimates) / 2000 < 0.99
