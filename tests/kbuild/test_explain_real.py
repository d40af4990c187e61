"""Explain on the real output of compilers, linkers, loaders, installers and torch, made to fail."""

import io
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from miniatures import (
    ENVIRONMENT,
    LINK_C10,
    SOUND,
    TORCH,
    broken_modules,
    calling,
    compile_library,
    compile_module,
    import_each,
    make_wheel,
    stand_in,
)

from kbuild.explain import explain_stream

CXX = ["g++", "-fdiagnostics-color=always", "-fsyntax-only", "-Wfatal-errors", "-xc++", "-"]
PIP = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check"]
UV = [sys.executable, "-m", "uv", "--no-config", "--no-cache"]


def output(command, source="", cwd=None, succeeds=False, **variables):
    done = subprocess.run(
        command,
        input=source.encode(),
        cwd=cwd,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert (done.returncode == 0) == succeeds, done.stdout
    return done.stdout


def assert_explained(log, kind):
    log = log.encode() if isinstance(log, str) else log
    found = explain_stream(io.BytesIO(log))
    assert [(each.kind, each.severity) for each in found[:1]] == [(kind, "error")], log.decode()[-3000:]
    return found[0]


def test_imports_after_torch(tmp_path):
    modules = broken_modules(tmp_path)
    modules["python-abi-mismatch"] = compile_module(tmp_path / "python", calling("_PyFrame_RemovedLongAgo"))
    tracebacks = import_each(modules)
    assert tracebacks.pop("") == ""
    if TORCH.cuda:
        assert "libc10_hip" in tracebacks["cpu-torch-installed"]
    for kind, traceback in tracebacks.items():
        assert_explained(traceback, "unknown" if kind in ("library-missing", "undefined-symbol") else kind)


def test_import_before_torch(tmp_path):
    compile_module(tmp_path / "fast", SOUND, *LINK_C10)
    assert_explained(output([sys.executable, "-c", "import fast._C"], cwd=tmp_path), "torch-libs-not-loaded")


def test_source_tree_without_its_binary(tmp_path):
    (tmp_path / "fast").mkdir()
    (tmp_path / "fast/__init__.py").write_text("from . import _C")
    found = assert_explained(
        output([sys.executable, "-c", "import fast"], cwd=tmp_path), "extension-not-built"
    )
    assert "kbuild install fast" in found.fix
    assert_explained(output([sys.executable, "-IS", "-c", "import torch"]), "torch-missing")


def test_older_library_on_the_library_path(tmp_path):
    new = stand_in(tmp_path / "new", "libnvJitLink.so.12", "__nvJitLinkAddData_12_4")
    stand_in(tmp_path / "old", "libnvJitLink.so.12", "__nvJitLinkAddData_12_1")
    flags = [new, f"-Wl,--enable-new-dtags,-rpath,{new.parent}"]
    user = compile_library(tmp_path / "libcusparse.so.12", calling("__nvJitLinkAddData_12_4"), *flags)
    load = [sys.executable, "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", user]
    output(load, succeeds=True)
    assert_explained(output(load, LD_LIBRARY_PATH=str(tmp_path / "old")), "cuda-library-shadowed")


@pytest.mark.parametrize(
    ("kind", "source", "flags"),
    [
        ("python-headers-missing", "#include <Python.h>", []),
        ("cuda-headers-missing", "#include <cusparse.h>", ["-nostdinc", "-I."]),
        ("submodule-missing", "#include <glm/glm.hpp>", ["-nostdinc", "-I."]),
        ("removed-torch-api", "#include <THC/THC.h>", [f"-I{TORCH.root}/include"]),
        ("removed-torch-api", 'void f() { AT_CHECK(true, "no"); }', []),
        ("missing-std-include", "uint32_t count;", []),
        ("missing-std-include", "float f() { return FLT_MAX; }", []),
        ("cxx-standard-too-old", "#include <ATen/ATen.h>", ["-std=c++14", f"-I{TORCH.root}/include"]),
        ("unknown", "int f() { return 1 }", []),
    ],
)
@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
def test_compiler(kind, source, flags, locale):
    assert_explained(output([*CXX, *flags], source, LC_ALL=locale), kind)


def test_linker_and_disk(tmp_path):
    link = ["g++", "-shared", "-xc++", "-", "-o", tmp_path / "a.so", "-lcusparseLt_static"]
    assert_explained(output(link), "link-library-missing")
    assert_explained(output(["g++", "-S", "-xc++", "-", "-o", "/dev/full"], "int x;"), "disk-full")


def test_compiler_killed_under_ninja(tmp_path):
    # The kernel ends a process that is out of memory with SIGKILL, as this wrapper does.
    (tmp_path / "a.cpp").write_text("")
    rule = "rule cxx\n  command = g++ -wrapper 'sh,-c,kill -9 $$$$' -c $in -o $out\nbuild a.o: cxx a.cpp\n"
    (tmp_path / "build.ninja").write_text(rule)
    assert_explained(output([sys.executable, "-m", "ninja", "-v"], cwd=tmp_path), "compiler-out-of-memory")


def test_nvcc(tmp_path, cuda_13):
    nvcc = f"{cuda_13}/bin/nvcc"

    def compile_file(name, source, *flags, succeeds=False):
        (tmp_path / name).write_text(source)
        return output([nvcc, "-Xcompiler=-fPIC", "-c", name, *flags], cwd=tmp_path, succeeds=succeeds)

    found = assert_explained(compile_file("a.cu", "", "-arch=sm_50"), "unsupported-gpu-arch")
    assert "dropped sm_50" in found.fix
    found = assert_explained(
        compile_file("a.cu", "", "-Xcompiler=-U__GNUC__,-D__GNUC__=99"), "host-compiler-unsupported"
    )
    assert "g++-15" in found.fix

    (tmp_path / "other/cub").mkdir(parents=True)
    (tmp_path / "other/cub/version.cuh").write_text("#define CUB_VERSION 101000\n")
    clash = compile_file("a.cu", "#include <thrust/system/cuda/config.h>", "-Iother")
    assert_explained(clash, "cub-thrust-clash")

    declared = "template <class T> __global__ void fill(T* x)"
    compile_file("a.cu", declared + " { *x = 1; }\ntemplate __global__ void fill(float*);", succeeds=True)
    compile_file("b.cu", declared + ";\nvoid run(float* x) { fill<<<1, 1>>>(x); }", succeeds=True)
    assert_explained(output(["g++", "-shared", "a.o", "b.o"], cwd=tmp_path), "cuda13-hidden-visibility")


def test_torchs_own_build_checks(tmp_path, cuda_13):
    script = """if True:
        import json, os, signal, sys, traceback, torch
        from torch.utils import cpp_extension as build, file_baton
        def without_toolkit():
            build.CUDA_HOME = None
            build.CUDAExtension("fast", ["a.cu"])
        def with_other_toolkit():
            build.CUDA_HOME, torch.version.cuda = sys.argv[1], "12.6"
            build._check_cuda_version("g++", torch.torch_version.TorchVersion("12.0"))
        def with_archs(text):
            os.environ["TORCH_CUDA_ARCH_LIST"] = text
            build._get_cuda_arch_flags()
        def without_ninja():
            os.environ["PATH"] = "/nowhere"
            build.verify_ninja_availability()
        def behind_a_lock():
            open("lock", "w").close()
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            file_baton.FileBaton("lock", wait_seconds=10).wait()
        attempts = {
            "cuda-home-unset": without_toolkit,
            "empty-arch-list": lambda: with_archs(""),
            "unknown-cuda-arch": lambda: with_archs("8.0,9.0"),
            "cuda-version-mismatch": with_other_toolkit,
            "build-tool-missing": without_ninja,
            "stale-jit-lock": behind_a_lock,
        }
        tracebacks = dict.fromkeys(attempts, "")
        for kind, attempt in attempts.items():
            try:
                attempt()
            except BaseException:
                tracebacks[kind] = traceback.format_exc()
        print(json.dumps(tracebacks))"""
    answer = output(
        [sys.executable, "-c", script, cuda_13], cwd=tmp_path, succeeds=True, CUDA_VISIBLE_DEVICES=""
    )
    found = {kind: assert_explained(log, kind) for kind, log in json.loads(answer.splitlines()[-1]).items()}
    assert "nvcc 12.6, and found 13.0" in found["cuda-version-mismatch"].fix


def backend(folder, code):
    (folder / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "hooks"\nbackend-path = ["."]\n'
    )
    (folder / "hooks.py").write_text(code)
    return folder


@pytest.mark.parametrize(
    "install",
    [
        [*PIP, "wheel", "--no-index"],
        [*UV, "pip", "install", "--no-index", "--target", "out", "-p", sys.executable],
    ],
    ids=["pip", "uv"],
)
def test_installers(install, tmp_path):
    for kind, module in (("build-isolation-no-torch", "torch"), ("pkg-resources-removed", "pkg_resources")):
        project = backend(
            tmp_path, f"def get_requires_for_build_wheel(config_settings):\n    import {module}\n"
        )
        assert_explained(output([*install, project], cwd=tmp_path), kind)
    assert_explained(output([*install, "fast==1.0"], cwd=tmp_path), "no-matching-wheel")
    assert_explained(
        output([*install, make_wheel(tmp_path, {}, tag="cp36-cp36m-linux_x86_64")], cwd=tmp_path),
        "no-matching-wheel",
    )


def test_a_noisy_build_that_succeeds(tmp_path):
    wheel = make_wheel(tmp_path / "made", {}, requires=[])
    project = backend(
        tmp_path,
        f"""import shutil, subprocess
def build_wheel(folder, config_settings=None, metadata_directory=None):
    subprocess.run(["git", "--git-dir=nowhere", "describe"])
    subprocess.run("echo '#include <cudnn_probe.h>' | g++ -fsyntax-only -xc++ -", shell=True)
    shutil.copy({str(wheel)!r}, folder)
    return {wheel.name!r}
""",
    )
    log = output(
        [*PIP, "wheel", "-v", "--no-index", "--no-build-isolation", project], cwd=tmp_path, succeeds=True
    )
    assert b"fatal error" in log
    assert explain_stream(io.BytesIO(log)) == []


def test_index_that_does_not_answer(tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        index = f"http://127.0.0.1:{unheard.getsockname()[1]}/simple"
        command = [*PIP, "download", "--retries", "1", "--index-url", index, "fast"]
        log = output(command, cwd=tmp_path, PIP_CONFIG_FILE=os.devnull, no_proxy="127.0.0.1")
    assert_explained(log, "network-unreachable")


def test_conda_solver_without_a_gpu(tmp_path):
    record = {"name": "fast", "version": "1.0", "build": "0", "build_number": 0, "depends": ["__cuda"]}
    (tmp_path / "noarch").mkdir()
    (tmp_path / "noarch/repodata.json").write_text(json.dumps({"packages": {"fast-1.0-0.tar.bz2": record}}))
    script = """if True:
        import asyncio, rattler, sys
        gateway = rattler.Gateway(cache_dir=sys.argv[1] + "/cache")
        asyncio.run(rattler.solve([sys.argv[1]], ["fast"], gateway, platforms=["noarch"]))"""
    assert_explained(output([sys.executable, "-c", script, tmp_path]), "conda-unsatisfiable")


def test_a_failed_kbuild_build_explains_itself(tmp_path):
    folder = tmp_path / "old"
    folder.mkdir()
    (folder / "ops.cpp").write_text("#include <THC/THC.h>\n")
    (folder / "setup.py").write_text(
        "from setuptools import *\nsetup(name='old', ext_modules=[Extension('old', ['ops.cpp'])])\n"
    )
    done = subprocess.run(
        [sys.executable, "-m", "kbuild", "build", folder, "--env", sys.executable, "--accel", "cpu"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "[removed-torch-api]" in done.stdout + done.stderr


@pytest.mark.full
def test_old_dispatch_macro_with_torchs_headers():
    source = """#include <ATen/Dispatch.h>
        #include <ATen/core/Tensor.h>
        void f(at::Tensor x) { AT_DISPATCH_FLOATING_TYPES(x.type(), "f", [] {}); }"""
    log = output([*CXX, "-std=c++20", f"-I{TORCH.root}/include", f"-I{ENVIRONMENT.include}"], source)
    assert "scalar_type()" in assert_explained(log, "removed-torch-api").fix


@pytest.mark.full
def test_hip_compiler(rocm_root):
    hip = [Path(rocm_root, "llvm/bin/clang++"), "-xhip", f"--rocm-path={rocm_root}", "--offload-arch=gfx942"]
    hip += ["-fsyntax-only", "-DHIP_ENABLE_WARP_SYNC_BUILTINS", "-"]
    assert_explained(output(hip, "#include <cuda_runtime_api.h>"), "hipify-gap")
    shuffle = "#include <hip/hip_runtime.h>\n__device__ int f() { return __shfl_down_sync(~0u, 1, 1); }"
    assert_explained(output(hip, shuffle), "rocm-warp-mask")
