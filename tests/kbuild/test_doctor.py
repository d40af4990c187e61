"""Doctor on real environments, toolkits and projects. Only the GPU driver's tool is a stand-in."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from miniatures import (
    ENVIRONMENT,
    LINK_C10,
    RELEASE,
    TORCH,
    broken_modules,
    compile_cuda,
    compile_library,
    compile_module,
    kinds_of,
    stand_in,
    wheel_files,
)

from kbuild import resources
from kbuild.doctor import check_before_build, examine
from kbuild.environment import inspect_environment
from kbuild.errors import MachineError
from kbuild.settings import Settings


def program(folder, name, script):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


class Clinic:
    """An environment whose torch has the real one's files and says that it is any build we like."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.patch, self.site = folder, monkeypatch, folder / "site"
        self.torch = TORCH
        self.site.mkdir()
        self.gpu()
        monkeypatch.setenv("PATH", f"{folder / 'bin'}:{os.environ['PATH']}")
        monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(folder / "jit"))
        for name in ("LD_LIBRARY_PATH", "MAX_JOBS", "FORCE_CUDA", "CUB_HOME", "CONDA_OVERRIDE_CUDA"):
            monkeypatch.delenv(name, raising=False)

    def gpu(self, arch="", driver="580.65.06"):
        program(self.folder / "bin", "nvidia-smi", f"echo 'Test GPU, {arch}, {driver}'" if arch else "")

    def call_torch(self, **fields):
        self.torch = msgspec.structs.replace(self.torch, **fields)

    def install(self, files, requires=(f"torch=={RELEASE}.*",)):
        write(self.site, wheel_files(files, "1.0", "py3-none-any", requires))

    def examine(self, project=None, environment={}, **variables):  # noqa: B006
        changed = msgspec.structs.replace(
            ENVIRONMENT, torch=self.torch, paths=[str(self.site)], **environment
        )
        with self.patch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, str(value))
            found = examine(changed, write(self.folder / "project", project) if project else None, Settings())
        return {each.kind: each for each in reversed(found) if each.severity != "info"}


@pytest.fixture
def clinic(tmp_path, monkeypatch):
    clinic = Clinic(tmp_path, monkeypatch)
    clinic.call_torch(cuda="")
    return clinic


@pytest.fixture
def cuda_clinic(clinic, cuda_13, monkeypatch):
    clinic.call_torch(cuda="13.0")
    monkeypatch.setenv("CUDA_HOME", cuda_13)
    return clinic


def test_a_sound_environment_has_no_problem(clinic):
    assert clinic.examine() == {}


def test_installed_extensions(clinic, tmp_path):
    for kind, module in broken_modules(tmp_path / "modules").items():
        clinic.install({"fast/_C.so": module})
        found = clinic.examine()
        assert list(found) == ([kind] if kind else [])
        assert all(each.evidence.startswith("fast 1.0: ") for each in found.values())
    (clinic.site / "fast/_C.so").write_bytes(module.read_bytes()[:3000])
    assert list(clinic.examine()) == ["damaged-artifact"]


def test_an_editable_install(clinic, tmp_path):
    compile_module(
        tmp_path / "my src/fast", "namespace at { void gone(); } void f() { at::gone(); }", *LINK_C10
    )
    origin = {"url": (tmp_path / "my src").as_uri(), "dir_info": {"editable": True}}
    clinic.install({"fast-1.0.dist-info/direct_url.json": json.dumps(origin)})
    assert "at::gone()" in clinic.examine()["torch-abi-mismatch"].evidence


def test_installed_gpu_code_against_this_gpu(cuda_clinic, cuda_13, tmp_path):
    codes = ["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=compute_90"]
    library = compile_cuda(cuda_13, tmp_path / "ops.so", *codes, "-Xlinker=--no-as-needed", *LINK_C10)
    cuda_clinic.install({"fast/ops.so": library})
    problems = {"no-kernel-image", "ptx-unsupported-toolchain", "driver-too-old"}
    for arch, driver, expected in [
        ("8.6", "580.65.06", set()),
        ("9.0", "580.65.06", set()),
        ("7.5", "580.65.06", {"no-kernel-image"}),
        ("9.0", "550.54.15", {"ptx-unsupported-toolchain", "driver-too-old"}),
    ]:
        cuda_clinic.gpu(arch, driver)
        found = cuda_clinic.examine()
        assert problems & found.keys() == expected
    assert "CUDA up to 12.4" in found["driver-too-old"].fix
    assert found["driver-too-old"].fix.endswith("/cu124")


def test_torch_without_code_for_this_gpu(cuda_clinic, tmp_path):
    compile_library(tmp_path / "torch/lib/libtorch_python.so", 'const char* archs = "sm_75 sm_80 sm_90";')
    cuda_clinic.call_torch(root=str(tmp_path / "torch"))
    cuda_clinic.gpu("12.0")
    assert "--index-url" in cuda_clinic.examine()["no-kernel-image"].fix


def test_cpu_torch_on_a_gpu_machine_and_a_broken_driver(clinic):
    clinic.gpu("9.0")
    assert list(clinic.examine()) == ["cpu-torch-installed"]
    program(clinic.folder / "bin", "nvidia-smi", "echo 'Driver/library version mismatch'; exit 18")
    assert "version mismatch" in clinic.examine()["driver-missing"].evidence


@pytest.mark.parametrize(
    ("kind", "variables"),
    [
        ("cuda-home-unset", {"CUDA_HOME": ":/usr/local/cuda"}),
        ("unknown-cuda-arch", {"TORCH_CUDA_ARCH_LIST": "8.0,9.0"}),
        ("unsupported-gpu-arch", {"TORCH_CUDA_ARCH_LIST": "5.0;9.0"}),
        ("build-tool-missing", {"CXX": "g++-99"}),
        ("compiler-out-of-memory", {"MAX_JOBS": "100000"}),
    ],
)
def test_variables(cuda_clinic, kind, variables):
    assert kind not in cuda_clinic.examine(TORCH_CUDA_ARCH_LIST="Ampere 9.0+PTX")
    assert kind in cuda_clinic.examine(**variables)


def test_toolkit(cuda_clinic, cuda_13, tmp_path):
    program(tmp_path / "bin", "future-g++", 'exec g++ -U__GNUC__ -D__GNUC__=99 "$@"')
    assert "g++-15" in cuda_clinic.examine(CXX="future-g++")["host-compiler-unsupported"].fix
    write(tmp_path, {"cub/cub/version.cuh": "#define CUB_VERSION 101000\n"})
    assert "CUB 1.10.0" in cuda_clinic.examine(CUB_HOME=tmp_path / "cub")["cub-thrust-clash"].evidence

    (tmp_path / "bare").mkdir()
    (tmp_path / "bare/bin").symlink_to(Path(cuda_13, "bin"))
    if not Path("/usr/include/cuda_runtime.h").exists():
        assert cuda_clinic.examine(CUDA_HOME=tmp_path / "bare").keys() == {
            "cuda-headers-missing",
            "link-library-missing",
        }
    cuda_clinic.call_torch(cuda="12.8")
    assert "nvcc 12.8, and found 13.0" in cuda_clinic.examine()["cuda-version-mismatch"].fix


def test_python_and_numpy(clinic):
    assert list(clinic.examine(environment={"include": "/nowhere"})) == ["python-headers-missing"]
    write(clinic.site, {"numpy-2.1.0.dist-info/METADATA": "Name: numpy\nVersion: 2.1.0\n"})
    assert clinic.examine() == {}
    clinic.call_torch(version="2.2.2")
    assert list(clinic.examine()) == ["numpy-abi"]
    clinic.torch = None
    assert list(clinic.examine()) == ["torch-missing"]
    assert list(clinic.examine(environment={"version": "3.30"})) == ["no-matching-wheel"]


def test_a_lock_is_stale_once_nobody_holds_it(clinic):
    lock = write(clinic.folder, {"jit/py312_cpu/fast/lock": ""}) / "jit/py312_cpu/fast/lock"
    with lock.open():
        assert clinic.examine() == {}
    assert clinic.examine()["stale-jit-lock"].fix.endswith(f"rm {lock}")


def test_older_library_on_the_library_path(clinic, tmp_path):
    own = stand_in(tmp_path / "nvidia/nvjitlink/lib", "libnvJitLink.so.12", "__nvJitLinkAddData_12_4", "new")
    old = stand_in(tmp_path / "old", "libnvJitLink.so.12", "__nvJitLinkAddData_12_1")
    clinic.call_torch(root=str(tmp_path / "torch"))
    assert clinic.examine(LD_LIBRARY_PATH=own.parent) == {}
    found = clinic.examine(LD_LIBRARY_PATH=f"/opt/lib:{old.parent}")
    assert found["cuda-library-shadowed"].fix.endswith("export LD_LIBRARY_PATH=/opt/lib")


@pytest.mark.parametrize(
    ("kind", "files"),
    [
        ("submodule-missing", {".gitmodules": '\ufeff[submodule "glm"]\r\n\tpath = third_party/glm\r\n'}),
        ("pkg-resources-removed", {"setup.py": "from pkg_resources import parse_version"}),
        ("cxx-standard-too-old", {"setup.py": "flags = ['-std=c++14']"}),
        ("cxx11-abi-mismatch", {"setup.py": "flags = ['-D_GLIBCXX_USE_CXX11_ABI=0']"}),
        ("no-matching-wheel", {"setup.py": "setup(python_requires='<3.9')"}),
        ("conda-unsatisfiable", {"recipe/meta.yaml": "requirements:\n  host:\n    - pytorch * cuda*\n"}),
        ("cpu-torch-installed", {"src/a.cu": ""}),
    ],
)
def test_projects(clinic, kind, files):
    assert clinic.examine({"setup.py": "# flags = ['-std=c++14']"}) == {}
    assert list(clinic.examine(files)) == [kind]


def test_a_gpu_project_on_a_machine_without_one(cuda_clinic):
    project = {"setup.py": "if torch.cuda.is_available(): pass", "a.cu": ""}
    traps = {"cpu-only-build", "empty-arch-list"}
    assert traps <= cuda_clinic.examine(project).keys()
    assert traps.isdisjoint(cuda_clinic.examine(project, FORCE_CUDA=1, TORCH_CUDA_ARCH_LIST="9.0"))


def test_checks_before_a_build(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "free_memory", lambda: 8 * resources.GIB)
    (warning,) = (
        each for each in check_before_build(None, Settings(jobs=16), tmp_path) if each.kind != "disk-full"
    )
    assert "MAX_JOBS=3" in warning.fix
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))
    with pytest.raises(MachineError) as refusal:
        check_before_build(None, Settings(), tmp_path / "not/yet")
    assert set(kinds_of(refusal.value.findings)) == {"disk-full"}


def test_command_line_with_a_real_environment(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    site = Path(inspect_environment(tmp_path / "env").paths[-1])
    (site / "torch").symlink_to(TORCH.root)
    module = compile_module(
        tmp_path / "a", "namespace at { void gone(); } void f() { at::gone(); }", *LINK_C10
    )
    write(site, wheel_files({"fast/_C.so": module}, "1.0", "py3-none-any", ["torch"]))
    command = [sys.executable, "-m", "kbuild", "doctor", "--env", tmp_path / "env", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True)
    first = json.loads(done.stdout)["findings"][0]
    assert (done.returncode, first["kind"]) == (3, "torch-abi-mismatch")
    assert f"kbuild install fast --env {tmp_path}/env/bin/python" in first["fix"]
