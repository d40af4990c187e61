"""Whatever stops a run, nothing half-made remains and the next run finishes."""

import contextlib
import hashlib
import http.server
import io
import os
import shlex
import signal
import subprocess
import sys
import tarfile
import threading
import time
from pathlib import Path

import pytest
import torch
from harness import PROJECTS, PYTHON, edit

import kbuild as package
from kbuild.target import minor

CPU = ("--env", sys.executable, "--accel", "cpu")


def wait_for(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def make_it_hang(plain, flag, when="True"):
    """While `flag` is empty, the script starts a child in a group of its own, as ninja does, and waits."""
    flag.touch()
    hang = (
        f"import os, subprocess, sys, torch\nif {when} and not os.path.getsize({str(flag)!r}):\n"
        "    child = subprocess.Popen(['sleep', '900'], process_group=0)\n"
        f"    open({str(flag)!r}, 'w').write(str(child.pid))\n"
        "    child.wait()\n"
    )
    edit(plain / "setup.py", "setup(\n", hang + "setup(\n")


def test_ctrl_c_ends_every_child(kbuild, project, tmp_path):
    make_it_hang(project("plain"), tmp_path / "pid")
    with kbuild.start(
        "build", "plain", *CPU, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as run:
        wait_for((tmp_path / "pid").read_text)
        run.send_signal(signal.SIGINT)
        assert "Traceback" not in run.communicate()[1]
    assert run.returncode == 130
    assert not is_running((tmp_path / "pid").read_text())
    assert {path.name for path in (tmp_path / "dist").iterdir()} == {"logs", "manifest.json"}


def test_a_matrix_resumes_after_kill_9(kbuild, project, tmp_path):
    make_it_hang(project("plain"), tmp_path / "pid", when="not torch.__version__.startswith('2.11')")
    matrix = (
        "build",
        "plain",
        "--python",
        PYTHON,
        "--torch",
        "2.11",
        "--torch",
        minor(torch.__version__),
        "--accel",
        "cpu",
    )
    with kbuild.start(*matrix) as run:
        wait_for((tmp_path / "pid").read_text)
        run.kill()
    wait_for(lambda: not is_running((tmp_path / "pid").read_text()))
    rows = kbuild(*matrix).stdout.splitlines()[1:]
    assert ["reused" in row for row in rows] == [True, False]
    assert len(list(tmp_path.glob("dist/*.whl"))) == 2


def test_two_processes_share_a_new_cache(kbuild, project, tmp_path):
    plain, cache = project("dependent"), {"KBUILD_CACHE_DIR": tmp_path / "cache"}
    runs = [kbuild.start("build", plain, *CPU, "--out", tmp_path / name, env=cache) for name in "ab"]
    for run in runs:
        assert run.communicate()[1] and run.returncode == 0
    first, second = (next(tmp_path.glob(f"{name}/*.whl")).read_bytes() for name in "ab")
    assert first == second


def test_a_full_disk_costs_only_that_run(project, tmp_path):
    private_mounts = ["unshare", "--user", "--map-root-user", "--mount"]
    if subprocess.run([*private_mounts, "true"], check=False).returncode:
        pytest.skip("this kernel does not let a user mount a small disk")
    disk = tmp_path / "disk"
    disk.mkdir()
    dependent = project("dependent")
    # The disk fills once the build is under way, past the check that comes first.
    edit(dependent / "setup.py", "setup(\n", "import os\nos.system(os.environ['FILL'])\nsetup(\n")
    build = shlex.join([sys.executable, "-m", "kbuild", "build", str(dependent), *CPU, "--no-fast"])
    script = f"""
        mount -t tmpfs -o size=4g tmpfs {disk}
        for room in 0 16 48; do
            export FILL='mount -o remount,size=$(($(df -k --output=used {disk} | tail -1) + '$room'))k {disk}'
            {build} --out {disk}/out || echo stopped
            mount -o remount,size=4g {disk}
        done
        FILL=true {build} --out {disk}/out && ls -A {disk}/out
    """
    variables = {
        **os.environ,
        "KBUILD_CACHE_DIR": f"{disk}/cache",
        "PYTHONPATH": str(Path(package.__file__).parents[1]),
    }
    result = subprocess.run(
        [*private_mounts, "sh", "-c", script], env=variables, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    assert "stopped" in result.stdout and "No space left" in result.stderr
    assert "Traceback" not in result.stderr and ".partial" not in result.stdout


@pytest.fixture
def flaky_index():
    """Serves an sdist of `dependent`, cutting it short while `server.drops` lasts."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.add(PROJECTS / "dependent", "dependent-0.1")
    sdist = buffer.getvalue()
    page = f'<a href="/dependent-0.1.tar.gz#sha256={hashlib.sha256(sdist).hexdigest()}">sdist</a>'.encode()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = sdist if self.path.endswith(".gz") else page
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            dropping = body is sdist and server.drops > 0
            server.drops -= dropping
            self.wfile.write(body[:100] if dropping else body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_dropped_download_is_retried_and_never_kept(kbuild, flaky_index, tmp_path):
    url = f"http://reader:hunter2-secret@127.0.0.1:{flaky_index.server_port}/simple"
    sources = {"PIP_INDEX_URL": url, "PIP_CONFIG_FILE": os.devnull, "KBUILD_CACHE_DIR": tmp_path / "cache"}
    flaky_index.drops = 4
    failed = kbuild("build", "dependent==0.1", *CPU, env=sources, status=3)
    assert "Could not download" in failed.stderr and "hunter2" not in failed.stderr
    assert not list(tmp_path.glob("cache/downloads/*"))
    record = kbuild.target("build", "dependent==0.1", *CPU, env=sources)
    assert record["provenance"]["source"] == "dependent==0.1"
