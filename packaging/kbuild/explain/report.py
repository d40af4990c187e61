"""Makes a finding of a cause, with what the lines around it tell of the user's project and versions."""

import re
from collections.abc import Iterator, Mapping

from kbuild.binary.symbols import demangle, readable, string_abi
from kbuild.catalogue import finding, kinds
from kbuild.explain.causes import FAILED_PACKAGE, Cause, Weight
from kbuild.findings import Finding, Severity
from kbuild.secrets import redact
from kbuild.target import numbers

_MAX_EVIDENCE = 700
_VERSION = r"\d{1,2}\.\d{1,2}(?:\.\d{1,2})?"
# For each, the mention nearest before the cause counts, else the first after it.
_MENTIONS = [
    re.compile(pattern)
    for pattern in (
        r"(?:torch\.__version__ *=|PyTorch [vV]ersion:|[ /'\"](?:py)?torch(?:==|-| )) *"
        r"(?P<torch>[12]\.\d\d?\.\d)(?:\+cu(?P<cuda_major>\d\d)(?P<cuda_minor>\d))?",
        r"satisfied: torch\S* in .{0,300}\((?P<torch>[12]\.\d\d?\.\d)",
        r"(?:[/ ]python|Python )(?P<python>3\.\d\d?)\b",
        rf"used to (?:compile\s+PyTorch \(|build PyTorch: )(?P<cuda>{_VERSION})",
        rf"mismatches the version.{{0,150}}', '(?P<nvcc>{_VERSION})', '(?P<cuda>{_VERSION})'",
        r"MAX_JOBS[= (]{1,2}(?P<jobs>\d{1,4})|ninja.{0,12}-j[', ]{0,4}(?P<ninja_jobs>\d{1,4})",
        r"CUDA capability sm_(?P<sm>\d{2,3})",
        r"(?:GPU arch ?: |Name: +|gcnArchName=')(?P<gfx>gfx[0-9a-f]{3,4})",
    )
]
_INSTALLED = re.compile(
    r"(?:site|dist)-packages[/\\](?!torch[/\\]|pip\b|setuptools|nvidia|_)([A-Za-z]\w{0,80})"
)
_BUILT = re.compile(
    r"(?:Building (?:wheel|editable) for|Collecting|pip-install-\w{8}/) ?([A-Za-z][A-Za-z0-9.-]{0,80})"
)
_SYMBOL = re.compile(r"\b_Z\w+")
_FILE = re.compile(r"([\w./+-]{1,300}\.\w{1,4})[:(]\d")
_HINTS = re.compile(
    r"No module named '(?P<missing_module>\w+)"
    r"|error: (?P<missing_header>[\w./+-]{1,200}): No such file"
    r"|(?P<missing_library>lib[\w+-]{1,80}\.so[.\d]{0,20}): cannot open"
)


def report(cause: Cause, severity: Severity, given: Mapping[str, str]) -> Finding:
    message = _message(cause)
    facts = dict(_mentioned(cause)) | cause.facts | {name: value for name, value in given.items() if value}
    # What the error itself says of versions is what the failing process really saw.
    facts |= {name: value for name, value in cause.facts.items() if name != "project"}
    kind, symbols = cause.kind, _SYMBOL.findall(message)
    if kind == "torch-abi-mismatch" and symbols and (abi := string_abi(symbols[0])) is not None:
        if _string_abi_of(facts.get("torch", ""), facts.get("cuda", "")) != abi:
            kind, facts["abi"] = "cxx11-abi-mismatch", str(abi)
    elif kind == "unknown" and cause.weight == Weight.SUMMARY:
        facts["summary"] = "line"
    elif kind == "unknown" and (hint := _HINTS.search(message)):
        facts |= {name: value for name, value in hint.groupdict().items() if value}
    if file := _FILE.match(message):
        facts["file"] = file[1]
    evidence = [f"line {cause.number}: {_shortened(redact(message))}"]
    evidence += [
        f"that symbol is {_shortened(readable(name))}" for name in symbols[:1] if demangle(name) != name
    ]
    return finding(kind, "\n".join(evidence), severity, **facts)


def _string_abi_of(torch: str, cuda: str) -> int | None:
    """Of PyTorch's own wheels. Those of 2.6 came both ways, the new one with CUDA 12.6."""
    release = numbers(torch)[:2]
    if release == (2, 6):
        return int(numbers(cuda) >= (12, 6)) if cuda else None
    return int(release > (2, 6)) if release else None


def _shortened(text: str) -> str:
    half = _MAX_EVIDENCE // 2
    return text if len(text) <= _MAX_EVIDENCE else f"{text[:half]} ... {text[-half:]}"


def _message(cause: Cause) -> str:
    """The line, with as much of what follows as belongs to it."""
    text, rest = cause.line.text, cause.continuation
    # A symbol that was wrapped is whole once it demangles.
    for count in range(len(rest), 0, -1):
        joined = "".join([text, *rest[:count]])
        symbol = _SYMBOL.search(joined)
        if symbol and symbol.end() > len(joined) - len(rest[count - 1]) and demangle(symbol[0]) != symbol[0]:
            return joined
    if cause.wrapped or text.endswith(":") or text.startswith("CMake Error"):
        return " ".join([text, *rest])
    return text


def _mentioned(cause: Cause) -> Iterator[tuple[str, str]]:
    before, after = cause.before.decode(errors="replace"), cause.after.decode(errors="replace")

    def nearest(pattern: re.Pattern[str]) -> re.Match[str] | None:
        earlier = list(pattern.finditer(before))
        return earlier[-1] if earlier else pattern.search(after)

    for pattern in _MENTIONS:
        found = nearest(pattern)
        facts = {name: value for name, value in found.groupdict().items() if value} if found else {}
        if "cuda_major" in facts:
            yield "cuda", f"{facts['cuda_major']}.{facts['cuda_minor']}"
        if "ninja_jobs" in facts:
            yield "jobs", facts["ninja_jobs"]
        yield from facts.items()
    if cause.kind == "unknown" or not kinds()[cause.kind].after_install:
        if package := FAILED_PACKAGE.search(after) or nearest(_BUILT):
            yield "project", package[1]
    elif "xFormers" in cause.line.text:
        yield "project", "xformers"
    elif module := nearest(_INSTALLED):
        yield "module", module[1]
        yield "project", re.sub(r"(_\d+)?_(cuda|C|ext)$", "", module[1]).replace("_", "-")
