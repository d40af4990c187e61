"""Explain on written logs: every kind, in the forms in which logs reach people."""

import gzip
import io
import json
import subprocess
import sys
import textwrap
import tomllib
import tracemalloc
from pathlib import Path

import pytest

from kbuild.catalogue import kinds
from kbuild.explain import blocks, explain_stream

WRITTEN = tomllib.loads(Path(__file__).with_name("written_logs.toml").read_text("utf-8"))
NOISE = """\
fatal: not a git repository (or any of the parent directories): .git
No CUDA runtime is found, using CUDA_HOME='/usr/local/cuda'
cpp_extension.py:416: UserWarning: The detected CUDA version (12.4) has a minor version mismatch with torch
cpp_extension.py:426: UserWarning: There are no g++ version bounds defined for CUDA version 12.4
cpp_extension.py:380: UserWarning: Error checking compiler version for cl: [WinError 2] file not found
cpp_extension.py:499: UserWarning: Attempted to use ninja as the backend but we could not find ninja.
[1/2] c++ -Werror=format-security -I/cuda/include -c /src/error.cpp -o error.o
/src/a.cpp:3:9: warning: 'at::DeprecatedTypeProperties& type() const' is deprecated: use ScalarType
    3 |   TORCH_CHECK(x.type().is_cuda(), "error: Not compiled with GPU support");
      |   ^~~~~~
In file included from /cuda/include/cusparse.h:59,
-- Performing Test HAVE_FLAG - Failed
"""
WRAPPERS = """\
ninja: build stopped: subcommand failed.
subprocess.CalledProcessError: Command '['ninja', '-v']' returned non-zero exit status 1.
RuntimeError: Error compiling objects for extension
error: subprocess-exited-with-error
ERROR: Failed building wheel for fast-ops
"""
SYNTAX_ERROR = "/src/ops.cpp:14:3: error: expected ';' before 'return'\n"


def explain(log, **facts):
    return explain_stream(io.BytesIO(log.encode() if isinstance(log, str) else log), facts)


def errors(log):
    return [finding.kind for finding in explain(log) if finding.severity == "error"]


def prefixed(prefix, text):
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


def wrapped(text, width):
    lines = (textwrap.wrap(line, width, break_long_words=False) for line in text.splitlines())
    return prefixed("      ", "\n".join(part for parts in lines for part in parts))


def cut(text, width):
    return "\n".join(line[i : i + width] for line in text.splitlines() for i in range(0, len(line), width))


FORMS = {
    "plain": lambda text: text,
    "crlf and bom": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "utf-16": lambda text: text.encode("utf-16") if text.isascii() else text,
    "from a web page": lambda text: text.replace(" ", "\N{NO-BREAK SPACE}"),
    "colour": lambda text: prefixed("\x1b[1m", text.replace("rror:", "rror\x1b[m\x1b[K:")),
    "actions": lambda text: prefixed("2026-03-01T10:11:12.1234567Z   ", text),
    "gh": lambda text: prefixed("build (3.12)\tRun pip\t2026-03-01T10:11:12.1234567Z ", text),
    "rank": lambda text: prefixed("[rank3]: ", text),
    "worker": lambda text: prefixed("(Worker_TP0 pid=412) ", text),
    "compose": lambda text: prefixed("trainer-1  | ", text),
    "interleaved": lambda text: "".join(
        f"#7 1.25 {line}\n#9 0.50 Get:4 libfoo\n" for line in text.splitlines()
    ),
    "word wrap": lambda text: wrapped(text, 72),
    "cut at 80": lambda text: cut(text, 80),
    "cut and prefixed": lambda text: prefixed("#12 88.10 ", cut(text, 100)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_kind_in_every_form(form):
    wrong = []
    for kind, logs in WRITTEN.items():
        for log in logs:
            found = explain(FORMS[form](f"{log}\n" + WRAPPERS * (kind != "torch-missing")))
            if (found[0].kind, found[0].severity) != (kind, "error"):
                wrong.append((kind, log, found[0].kind, found[0].evidence))
    assert not wrong


def test_every_kind_that_explain_catches_has_a_log():
    assert set(WRITTEN) == {name for name, kind in kinds().items() if "explain" in kind.caught}


@pytest.mark.parametrize("form", FORMS)
def test_noise_is_no_error(form):
    assert errors(FORMS[form](NOISE + "Successfully built fast-ops\n")) == []
    (found,) = explain(FORMS[form](NOISE + SYNTAX_ERROR + WRAPPERS))
    assert found.kind == "unknown"
    assert "expected ';'" in found.evidence


def test_noise_alone_is_no_error():
    assert explain(NOISE) == explain("") == []


def test_an_error_that_the_build_tolerated_is_forgiven():
    probe = "probe.c:1:10: fatal error: cudnn.h: No such file or directory\n"
    probe += "error: command 'gcc' failed with exit code 1\n"
    assert errors(probe + "Successfully built fast-ops\n") == []


def test_another_success_does_not_hide_a_failure():
    assert errors(SYNTAX_ERROR + WRAPPERS + "Successfully installed numpy-2.1.0\n") == ["unknown"]
    assert errors("Successfully installed fast-ops-1.0\nRuntimeError: Numpy is not available\n") == [
        "numpy-abi"
    ]
    assert errors("RuntimeError: Numpy is not available\nCollecting six\nSuccessfully installed six-1.0\n")
    assert errors(f"#7 1.0 {SYNTAX_ERROR}#8 2.0 Successfully installed six-1.0\n") == ["unknown"]


def test_a_retry_that_succeeds_clears_the_failure():
    assert errors(SYNTAX_ERROR + WRAPPERS + "Successfully installed fast_ops-1.0\n") == []


def test_causes_come_in_the_order_of_the_log():
    header = "a.cpp:1:1: fatal error: Python.h: No such file or directory\n"
    assert errors(header + "Killed\n" + SYNTAX_ERROR) == ["python-headers-missing", "compiler-out-of-memory"]
    assert errors(SYNTAX_ERROR + header) == ["unknown", "python-headers-missing"]


def test_a_tolerated_import_error_is_a_warning():
    warning = "image.py:13: UserWarning: Failed to load: undefined symbol: _ZN3c104cuda9SetDeviceEi\n"
    found = explain(warning + "KeyError: 'lr'\n")
    assert [(f.kind, f.severity) for f in found] == [("unknown", "error"), ("torch-abi-mismatch", "warning")]


def test_a_log_of_wrappers_asks_for_more():
    (found,) = explain(WRAPPERS)
    assert found.kind == "unknown"
    assert "install -v fast-ops" in found.fix


@pytest.mark.parametrize("form", ["plain", "cut at 80"])
def test_symbols_are_demangled(form):
    (found,) = explain(FORMS[form](WRITTEN["cxx11-abi-mismatch"][1]))
    assert "c10::Error::Error(c10::SourceLocation, std::string)" in found.evidence
    assert "kbuild install fast" in found.fix


@pytest.mark.parametrize(
    ("kind", "advice"),
    [
        ("cuda-version-mismatch", "torch needs nvcc 12.1, and found 11.8"),
        ("host-compiler-unsupported", "CXX=g++-12"),
        ("driver-too-old", "CUDA up to 11.4"),
        ("unsupported-gpu-arch", "sm_120 needs nvcc 12.8"),
        ("no-matching-wheel", "Python 3.8, 3.9, 3.10, 3.11"),
        ("cuda-headers-missing", "libcusparse-dev"),
        ("missing-std-include", "#include <cstdint> to /src/impl.h"),
        ("cxx-standard-too-old", "-std=c++20"),
    ],
)
def test_fixes_use_what_the_log_says(kind, advice):
    assert advice in explain(WRITTEN[kind][0])[0].fix


def test_given_facts_are_used_and_quoted():
    (found,) = explain("Killed\n", jobs="16")
    assert "MAX_JOBS=8" in found.fix
    (found,) = explain(WRITTEN["glibc-too-old"][0], project="my $(dir)")
    assert "kbuild install 'my $(dir)'" in found.fix


def test_a_name_from_a_log_cannot_become_an_option():
    (found,) = explain("ERROR: No matching distribution found for --pre\n")
    assert "--pre" not in found.fix


def test_credentials_stay_out_of_the_evidence():
    (found,) = explain("OSError: cannot read https://me:hunter2@example.invalid/simple\n")
    assert "hunter2" not in found.evidence


def test_a_cause_is_found_wherever_blocks_divide(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(blocks, "MARGIN_BYTES", 1024)
    for count in range(180, 330, 3):
        (found,) = explain("copying a -> b\r\n" * count + WRITTEN["empty-arch-list"][0] + "\nmore" * 2000)
        assert (found.kind, found.evidence.split(":")[0]) == ("empty-arch-list", f"line {count + 3}")


def test_a_cause_after_a_flood_and_after_an_endless_line():
    assert errors("ERROR: retrying\n" * 5000 + "Killed\n") == ["compiler-out-of-memory"]
    assert errors("x" * 5_000_000 + " RuntimeError: Numpy is not available") == ["numpy-abi"]


def test_memory_does_not_grow_with_the_log():
    log = io.BytesIO(NOISE.encode() * 60_000 + SYNTAX_ERROR.encode() * 100_000)
    tracemalloc.start()
    (found,) = explain_stream(log)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.evidence.startswith(f"line {NOISE.count(chr(10)) * 60_000 + 1}:")
    assert peak < 20e6 < log.tell() / 2


def test_command_line():
    def run(*arguments, log):
        command = [sys.executable, "-m", "kbuild", "explain", *arguments]
        return subprocess.run(command, input=log, capture_output=True)

    answer = run("-", "--json", log=b"\xff\xfe\nKilled\n")
    assert answer.returncode == 0
    assert set(json.loads(answer.stdout)["findings"][0]) == {"kind", "severity", "evidence", "fix"}
    assert b"No error" in run("-", log=b"").stdout
    assert run("no-such.log", log=b"").returncode == 2
    packed = run("-", log=gzip.compress(b"Killed"))
    assert (packed.returncode, b"gzip" in packed.stderr) == (2, True)
