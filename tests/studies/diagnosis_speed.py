"""Times explain, doctor and audit through the command line, for the figures in docs/diagnosing.md.

python tests/studies/diagnosis_speed.py explain [--megabytes 1000] [--shapes plain]
python tests/studies/diagnosis_speed.py doctor PYTHON [PROJECT]
python tests/studies/diagnosis_speed.py audit PYTHON WHEEL... (auditwheel and torch-abi-audit on PATH)
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

KBUILD = [sys.executable, "-m", "kbuild"]
COMMAND = (
    "[{n}/900] /usr/local/cuda/bin/nvcc -I/env/lib/python3.12/site-packages/torch/include -c /src/op{n}.cu "
)
COMMAND += "-o /build/op{n}.o -Werror=return-type -gencode=arch=compute_90,code=sm_90 -std=c++17\n"
WARNING = """In file included from /env/include/c10/util/Exception.h:{n}, from /src/op{n}.cpp:2:
/src/op{n}.cpp:{n}:9: warning: 'at::DeprecatedTypeProperties& type() const' is deprecated [-Wdeprecated]
  {n} |   TORCH_CHECK(x.type().is_cuda(), "error: Not compiled with GPU support");
      |   ^~~~~~~~~~~
fatal: not a git repository (or any of the parent directories): .git
"""
SHAPES = {
    "plain": COMMAND + "copying src/module{n}.py -> build/lib/module{n}.py\n",
    "warnings": COMMAND + WARNING,
    "ci-colour": "".join(
        f"2026-03-01T10:11:12.{{n}}Z \x1b[01m\x1b[K{line}\x1b[m\x1b[K\r\n"
        for line in (COMMAND + WARNING).splitlines()
    ),
    "errors": '/src/op{n}.cu({n}): error: identifier "name{n}" is undefined\n',
    "many-builds": (COMMAND + WARNING) * 5 + "ValueError: no {n}\nSuccessfully built op{n}\n",
}


def measured(command):
    """Seconds and peak MB."""
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    usage = os.wait4(child.pid, 0)[2]
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def best(command, runs):
    return min(measured(command) for _ in range(runs))


def explain(arguments, folder):
    rng = random.Random(0)
    for name in arguments.shapes or SHAPES:
        with (log := folder / "log").open("w", newline="") as file:
            count = 3_000_000 // len(SHAPES[name])
            piece = "".join(SHAPES[name].format(n=rng.randrange(10**6)) for _ in range(count))
            while file.tell() < arguments.megabytes * 10**6:
                file.write(piece)
            file.write("c++: fatal error: Killed signal terminated program cc1plus\n")
        print("{:12} {:5.2f} s {:4.0f} MB".format(name, *best([*KBUILD, "explain", log], arguments.runs)))


def doctor(arguments, folder):
    print("{:.2f} s {:.0f} MB".format(*best([*KBUILD, "doctor", "--env", *arguments.paths], arguments.runs)))


def audit(arguments, folder):
    python, *wheels = arguments.paths
    for wheel in wheels:
        # torch-abi-audit reads only unpacked files, and unpacking them is not counted.
        with zipfile.ZipFile(wheel) as archive:
            unpacked = folder / Path(wheel).stem
            libraries = [
                archive.extract(name, unpacked) for name in archive.namelist() if name.endswith(".so")
            ]
        commands = (
            [*KBUILD, "audit", wheel, "--env", python],
            ["auditwheel", "show", wheel],
            ["torch-abi-audit", *libraries],
        )
        ours, first, second = (best(command, arguments.runs)[0] for command in commands)
        times = f"{ours:.2f} s against {first:.2f} + {second:.2f} s"
        print(f"{'-'.join(Path(wheel).name.split('-')[:2]):24} {times}: {(first + second) / ours:.1f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("what", choices=["explain", "doctor", "audit"])
    parser.add_argument("paths", nargs="*")
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--shapes", nargs="*", choices=SHAPES)
    parser.add_argument("--runs", type=int, default=3)
    parsed = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        {"explain": explain, "doctor": doctor, "audit": audit}[parsed.what](parsed, Path(scratch))
