"""Tiny native modules, sound and broken, that compile in a blink, and packages made of them."""

import base64
import hashlib
import io
import json
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path
from types import MappingProxyType

import zstandard

from kbuild.environment import inspect_environment
from kbuild.target import minor

ENVIRONMENT = inspect_environment(sys.executable)
TORCH = ENVIRONMENT.require_torch()
RELEASE = minor(TORCH.version)
PYTHON_TAG = "cp" + ENVIRONMENT.version.replace(".", "")
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
LINK_C10 = [f"-L{TORCH.root}/lib", "-lc10"]
LINK_TORCH = [*LINK_C10, "-ltorch_cpu"]
# Declared by hand, since torch's headers take seconds to parse.
CALLS_C10 = "namespace c10 { struct GradMode { static bool is_enabled(); }; }"
SOUND = CALLS_C10 + "bool use() { return c10::GradMode::is_enabled(); }"
MODULE = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C"};
PyMODINIT_FUNC PyInit__C(void) { return PyModuleDef_Init(&definition); }
"""


def compile_library(path, source, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-xnone", "-o", path, "-Wl,--no-as-needed", *flags]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def compile_module(folder, source=SOUND, *flags):
    """Modules in neighbouring folders share one compile of Python.h."""
    hook = folder.parent / "module.o"
    if not hook.exists():
        hook.parent.mkdir(parents=True, exist_ok=True)
        command = ["gcc", "-c", "-fPIC", "-xc", "-", f"-I{ENVIRONMENT.include}", "-o", hook]
        subprocess.run(command, input=MODULE, text=True, check=True)
    return compile_library(folder / "_C.so", source, hook, *flags)


def stand_in(folder, soname, function, version=""):
    """A library to link against that will be absent, or another one, when the module is loaded."""
    flags = [f"-Wl,-soname,{soname}"]
    if version:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "versions").write_text(f"{version} {{ global: {function}; }};")
        flags.append(f"-Wl,--version-script={folder / 'versions'}")
    return compile_library(folder / soname, f'extern "C" void {function}() {{}}', "-nostdlib", *flags)


def calling(function):
    return f'extern "C" void {function}(); void call() {{ {function}(); }}'


def broken_modules(root):
    """For each kind, a module that fails to import in that way. Under "", one that imports."""
    other_abi = """#include <string>
        namespace c10::detail { void torchCheckFail(const char*, const char*, unsigned, const std::string&); }
        void use(const std::string& text) { c10::detail::torchCheckFail("", "", 0, text); }"""
    other_half = "libc10_hip.so" if TORCH.cuda else "libc10_cuda.so"

    def linked_to(soname, version=""):
        library = stand_in(root / "stand-ins" / soname, soname, "from_elsewhere", version)
        return [calling("from_elsewhere"), library]

    recipes = {
        "": [SOUND],
        "torch-abi-mismatch": [
            "namespace c10 { void removedLongAgo(int); } void f() { c10::removedLongAgo(1); }"
        ],
        "cxx11-abi-mismatch": [other_abi, "-D_GLIBCXX_USE_CXX11_ABI=0"],
        "cpu-torch-installed": linked_to(other_half),
        "cuda-runtime-missing": linked_to("libcudart.so.9.2"),
        "glibc-too-old": linked_to("libm.so.6", "GLIBC_2.99"),
        "libstdcxx-too-old": linked_to("libstdc++.so.6", "GLIBCXX_3.4.99"),
        "library-missing": linked_to("libpartition.so.5"),
        "undefined-symbol": ["void launch(float*); void f() { launch(nullptr); }"],
    }
    return {
        kind: compile_module(root / (kind or "sound"), *recipe, *LINK_C10) for kind, recipe in recipes.items()
    }


def import_each(modules):
    """The traceback of importing each module after torch, or "" where that works."""
    script = """if True:
        import importlib.util, json, sys, traceback, torch
        def attempt(path):
            try:
                importlib.util.module_from_spec(importlib.util.spec_from_file_location("_C", path))
            except ImportError:
                return traceback.format_exc()
            return ""
        print(json.dumps([attempt(path) for path in sys.argv[1:]]))"""
    answer = subprocess.check_output([sys.executable, "-c", script, *modules.values()], text=True)
    return dict(zip(modules, json.loads(answer.splitlines()[-1]), strict=True))


def _bytes(content):
    return (
        content.read_bytes()
        if isinstance(content, Path)
        else content.encode()
        if isinstance(content, str)
        else content
    )


def wheel_files(files, version, tag, requires):
    info = f"fast-{version}.dist-info"
    requirements = "".join(f"Requires-Dist: {text}\n" for text in requires)
    contents = {name: _bytes(content) for name, content in files.items()}
    contents.setdefault(
        f"{info}/METADATA", f"Metadata-Version: 2.1\nName: fast\nVersion: {version}\n{requirements}".encode()
    )
    contents[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n".encode()
    rows = [
        f"{name},sha256={base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip('=')},{len(data)}\n"
        for name, data in contents.items()
    ]
    return contents | {f"{info}/RECORD": "".join([*rows, f"{info}/RECORD,,\n"]).encode()}


def make_wheel(
    folder,
    files,
    *,
    version="1.0",
    tag=f"{PYTHON_TAG}-{PYTHON_TAG}-linux_x86_64",
    requires=(f"torch=={RELEASE}.*",),
    then=MappingProxyType({}),
):
    """`then` changes files after RECORD is written; None removes one."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"fast-{version}-{tag}.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in (wheel_files(files, version, tag, requires) | then).items():
            if content is not None:
                archive.writestr(name, content)
    return path


def _tar(files, extra=(), mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
        for member in extra:
            tar.addfile(member)
    return buffer.getvalue()


def make_conda(
    folder,
    files,
    *,
    build="cpu_0",
    depends=(f"pytorch {RELEASE}.*",),
    suffix=".conda",
    extra=(),
    then=MappingProxyType({}),
):
    contents = {name: _bytes(content) for name, content in files.items()}
    index = {"name": "fast", "version": "1.0", "build": build, "subdir": "linux-64", "depends": list(depends)}
    paths = [{"_path": name, "sha256": hashlib.sha256(data).hexdigest()} for name, data in contents.items()]
    info = {
        "info/index.json": json.dumps(index).encode(),
        "info/paths.json": json.dumps({"paths": paths}).encode(),
    }
    info |= {name: data for name, data in then.items() if name in info}
    contents |= {name: data for name, data in then.items() if name not in info}
    path = folder / f"fast-1.0-{build}{suffix}"
    if suffix == ".tar.bz2":
        path.write_bytes(_tar(info | contents, extra, "w:bz2"))
        return path
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("metadata.json", '{"conda_pkg_format_version": 2}')
        archive.writestr(f"info-{path.stem}.tar.zst", zstandard.compress(_tar(info)))
        archive.writestr(f"pkg-{path.stem}.tar.zst", zstandard.compress(_tar(contents, extra)))
    return path


def compile_cuda(home, path, *flags):
    source = path.with_suffix(".cu")
    source.write_text(
        "__global__ void fill(float* x) { *x = 1; }\nvoid run(float* x) { fill<<<1, 1>>>(x); }\n"
    )
    command = [f"{home}/bin/nvcc", "-shared", "-Xcompiler=-fPIC", f"-L{home}/lib", source, "-o", path, *flags]
    subprocess.run(command, check=True)
    return path


def kinds_of(findings, *severities):
    return [finding.kind for finding in findings if finding.severity in (severities or ("error",))]
