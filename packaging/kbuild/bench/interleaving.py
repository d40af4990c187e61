"""Times two builds in turns, and looks again in fresh processes wherever they seem to differ."""

import dataclasses

from kbuild.bench.comparison import Change, compare, interleaved_margin
from kbuild.bench.results import Run
from kbuild.bench.session import Observer, Options, Session, Subject

# Where memory happens to lie can make one process several percent slower than its twin for as long as it
# lives. No number of samples averages that out; other processes do.
CONFIRMING_LOOKS = 2
# Where noise still leaves the question open.
MOST_FURTHER_LOOKS = 5


def interleave(old: Subject, new: Subject, options: Options, observe: Observer) -> None:
    Session([old, new], options).run(observe)
    for looks in range(MOST_FURTHER_LOOKS):
        changes = compare([old.run], [new.run], options.threshold).changes
        doubtful = {(each.case, each.device) for each in changes if _needs_another_look(each, looks, options)}
        if not doubtful:
            return
        again = [dataclasses.replace(each, run=Run(), time_peers=False) for each in (old, new)]
        Session(again, dataclasses.replace(options, exact_cases=doubtful)).run(observe)
        _pool(old.run, new.run, again[0].run, again[1].run)


def _needs_another_look(change: Change, looks: int, options: Options) -> bool:
    if change.ratio is None:
        return False
    margin = interleaved_margin(options.threshold)
    if change.verdict == "unclear":
        return change.high is None or change.high > margin
    return looks < CONFIRMING_LOOKS and (change.verdict != "same" or change.ratio > margin)


def _pool(*runs: Run) -> None:
    """Add the samples of the last two runs to the first two, keeping old and new in pairs."""
    indexes = [
        {(case.key, each.backend): each for case in run.cases for each in case.timed("ours")} for run in runs
    ]
    for key in set.intersection(*map(set, indexes)):
        old, new, more_old, more_new = (index[key] for index in indexes)
        looks = [(old, new), (more_old, more_new)]
        undisturbed = [look for look in looks if not any(each.waited for each in look)]
        if pairs := [
            pair for was, now in undisturbed for pair in zip(was.samples, now.samples, strict=False)
        ]:
            old.samples, new.samples = map(list, zip(*pairs, strict=True))
            old.waited = new.waited = 0.0
