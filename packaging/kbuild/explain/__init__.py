"""Finds the first real cause in a log."""

from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from kbuild.explain.blocks import read_blocks
from kbuild.explain.causes import Causes
from kbuild.explain.report import report
from kbuild.findings import Finding, most_important_first

__all__ = ["explain_log", "explain_stream"]


def explain_log(path: Path, facts: Mapping[str, str] = {}) -> list[Finding]:
    """The causes of failure in a log, the first real one first. A log of success has no error.

    `facts` make the fixes concrete. The useful ones are `project`, `python` (3.12), `python_path`,
    `torch` (2.11.0), `cuda` (torch's: 13.0), `nvcc`, `gpu_arch` (9.0), `gfx` and `jobs`.
    """
    with path.open("rb") as stream:
        return explain_stream(stream, facts)


def explain_stream(stream: BinaryIO, facts: Mapping[str, str] = {}) -> list[Finding]:
    causes = Causes()
    for block in read_blocks(stream):
        causes.scan(block)
    return most_important_first(report(cause, severity, facts) for cause, severity in causes.ranked())
