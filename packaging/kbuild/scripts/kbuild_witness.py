"""Runs inside a project's test processes, and leaves a report for kbuild from each.

It says where the project's packages were imported from, whether a GPU was used and, as a pytest
plugin, how the tests ended. It also applies the `deselect` and `known-failures` settings.

PYTEST_DONT_REWRITE: it is imported before pytest, whose warning of that a project may treat as an error.
"""

from __future__ import annotations

import atexit
import json
import os
import sys
from fnmatch import fnmatchcase
from typing import Any

_ORDERS = json.loads(os.environ["KBUILD_WITNESS"])
_counts: dict[str, int] = {}
_ran_pytest = False


def _write_report() -> None:
    modules = {name: sys.modules.get(name) for name in _ORDERS["packages"]}
    origins = {name: getattr(module, "__file__", None) for name, module in modules.items()}
    cuda: Any = sys.modules.get("torch.cuda")
    used_gpu = cuda and cuda.is_initialized() and cuda.max_memory_reserved()
    report = {
        "origins": {name: os.path.realpath(path) for name, path in origins.items() if path},
        "gpu": cuda.get_device_name() if used_gpu else "",
        "counts": _counts if _ran_pytest else None,
    }
    path = os.path.join(_ORDERS["reports"], f"{os.getpid()}-{os.urandom(4).hex()}")
    with open(path, "w") as file:
        json.dump(report, file)
    os.rename(path, path + ".json")


atexit.register(_write_report)


def _listed(item: Any, patterns: list[str]) -> bool:
    """A pattern is a test's id or a tail of it, with `*`; a file, class or function covers all in it."""
    for pattern in patterns:
        literal = pattern.replace("[", "[[]")
        for start in ("", "*/", "*::"):
            if any(fnmatchcase(item.nodeid, start + literal + end) for end in ("", "::*", "[[]*", "/*")):
                return True
    return False


def pytest_collection_modifyitems(config: Any, items: list[Any]) -> None:
    import pytest

    dropped = [item for item in items if _listed(item, _ORDERS["deselect"])]
    if dropped:
        config.hook.pytest_deselected(items=dropped)
        items[:] = [item for item in items if not _listed(item, _ORDERS["deselect"])]
    for item in items:
        if _listed(item, _ORDERS["known_failures"]):
            item.add_marker(pytest.mark.xfail(reason="a known failure", strict=False))


def pytest_unconfigure(config: Any) -> None:
    global _ran_pytest
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    # Under xdist the controller has every worker's results.
    if reporter and not hasattr(config, "workerinput"):
        _ran_pytest = True
        names = {"error": "failed", "xpassed": "passed", "xfailed": "known-failures"}
        for outcome in ("passed", "failed", "skipped", *names):
            name = names.get(outcome, outcome)
            _counts[name] = _counts.get(name, 0) + len(reporter.stats.get(outcome, ()))
