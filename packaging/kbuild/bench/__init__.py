"""Benchmarks. The names here are what a project's `benchmarks/bench_*.py` import.

This module, `authoring` and `worker` also run in the target's interpreter: Python 3.8+, with torch and
the standard library only.
"""

from kbuild.bench.authoring import Case, Decline, benchmark, grid, optional

__all__ = ["Case", "Decline", "benchmark", "grid", "optional"]
