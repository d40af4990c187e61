"""Output folders to publish, made without a compiler, and a web server for the result."""

import hashlib
import io
import json
import os
import tarfile
import threading
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from harness import PYTHON, Kbuild

from kbuild import manifest
from kbuild.manifest import Artifact, Provenance, Record, Stage
from kbuild.target import Target

PLATFORM = "manylinux_2_28_x86_64"


def write_wheel(folder, name, version, *, tag="py3-none-any", requires=(), code=""):
    module = name.replace("-", "_")
    path = folder / f"{module}-{version}-{tag}.whl"
    info = f"{module}-{version}.dist-info"
    headers = [f"Name: {name}", f"Version: {version}", "Requires-Python: >=3.9"]
    headers += [f"Requires-Dist: {requirement}" for requirement in requires]
    members = {
        f"{module}/__init__.py": f"__version__ = {version!r}\n{code}",
        f"{info}/METADATA": "\n".join(["Metadata-Version: 2.1", *headers, ""]),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n",
    }
    members[f"{info}/RECORD"] = "".join(f"{member},,\n" for member in [*members, f"{info}/RECORD"])
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for member, text in members.items():
            archive.writestr(zipfile.ZipInfo(member), text)
    return path


def write_conda_package(folder, name, version, build, *, depends=(), code=""):
    path = folder / "linux-64" / f"{name}-{version}-{build}.tar.bz2"
    index = {"name": name, "version": version, "build": build, "build_number": 0, "depends": list(depends)}
    members = {
        "info/index.json": json.dumps(index | {"subdir": "linux-64", "platform": "linux", "arch": "x86_64"}),
        "info/about.json": json.dumps({"summary": "A package for tests"}),
        "info/files": f"share/{name}.txt\n",
        f"share/{name}.txt": f"{version} {build}{code}",
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:bz2") as archive:
        for member, text in members.items():
            header = tarfile.TarInfo(member)
            header.size = len(text)
            archive.addfile(header, io.BytesIO(text.encode()))
    return path


def add_build(
    dist,
    torch="2.11",
    accel="cpu",
    *,
    name="demo-ops",
    version="1.0",
    format="wheel",
    python=PYTHON,
    platform=PLATFORM,
    stable_abi="",
    code="",
    **stages,
):
    """Add an artifact that passed everything, except where `stages` gives another status."""
    target = Target(python, torch, accel, format)
    cpython = "cp" + python.replace(".", "")
    if format == "conda":
        build = f"{accel}_pyt{torch.replace('.', '')}_0"
        path = write_conda_package(
            dist / "conda", name, version, build, depends=[f"pytorch {torch}.*"], code=code
        )
    else:
        version += f"+{accel}" if stable_abi else f"+torch{torch}.{accel}"
        tag = f"cp310-abi3-{platform}" if stable_abi else f"{cpython}-{cpython}-{platform}"
        requires = [f"torch>={stable_abi}" if stable_abi else f"torch=={torch}.*"]
        path = write_wheel(dist, name, version, tag=tag, requires=requires, code=code)
    record = Record.of(target)
    record.artifact = Artifact(
        file=str(path.relative_to(dist)),
        name=name,
        version=version,
        sha256=hashlib.sha256(path.read_bytes()).hexdigest(),
        size=path.stat().st_size,
        license="MIT",
        stable_abi=stable_abi,
    )
    record.provenance = Provenance(source=".", commit="c0ffee" * 6, toolchain={"cxx": "gcc 12"})
    device = stages.pop("device", "cpu" if accel == "cpu" else "NVIDIA T4")
    for stage in ("built", "audited", "imported", "tested"):
        setattr(record, stage, Stage(status=stages.get(stage, "passed"), device=device))
    manifest.save(dist, record)
    return path


def kbuild(*arguments, status=0, cwd=None, **variables):
    """Run the command line, with none of the caller's credentials or CI variables."""
    prefixes = ("GH_", "GITHUB_", "TWINE_", "ANACONDA_", "BINSTAR_")
    dropped = {name: None for name in os.environ if name.startswith(prefixes)}
    return Kbuild(cwd)(*arguments, status=status, env=dropped | variables)


def publish(dist, *arguments, **options):
    return kbuild("publish", dist, "--project", dist, *arguments, **options)


@contextmanager
def running(server):
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def serving(folder, requests=None):
    """The address of a static web server on loopback. `requests` collects the paths asked for."""

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            if requests is not None:
                requests.append(self.path)

    with running(ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder))) as server:
        yield f"http://127.0.0.1:{server.server_port}"


def contents_and_times(folder):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()
    }
