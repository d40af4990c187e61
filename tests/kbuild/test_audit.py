"""Audit on miniature packages, whose verdicts are checked by importing them."""

import json
import subprocess
import sys

import pytest
from miniatures import (
    ENVIRONMENT,
    LINK_C10,
    LINK_TORCH,
    PYTHON_TAG,
    RELEASE,
    SOUND,
    SUFFIX,
    TORCH,
    broken_modules,
    calling,
    compile_cuda,
    compile_module,
    import_each,
    kinds_of,
    make_conda,
    make_wheel,
    stand_in,
)

from kbuild.audit import audit_artifact
from kbuild.audit.abi import shim_releases
from kbuild.audit.gpu import runs_on
from kbuild.audit.package import Package

ABI3 = "cp310-abi3-linux_x86_64"


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    return broken_modules(tmp_path_factory.mktemp("modules"))


@pytest.fixture
def audit(tmp_path):
    def run(files, *, environment=ENVIRONMENT, torch=TORCH, gpu_archs=(), **wheel):
        files = files if isinstance(files, dict) else {"fast/_C.so": files}
        return audit_artifact(
            make_wheel(tmp_path, files, **wheel), torch, environment=environment, gpu_archs=gpu_archs
        )

    return run


def test_the_verdict_is_that_of_importing(modules, audit, tmp_path):
    # It uses libtorch_cpu without linking it.
    unlinked = "namespace at { int get_num_threads(); } int f() { return at::get_num_threads(); }"
    cases = modules | {"unlinked": compile_module(tmp_path / "unlinked", unlinked, *LINK_C10)}
    expected = {"unlinked": "undefined-symbol"} | (
        {"cpu-torch-installed": "torch-abi-mismatch"} if TORCH.cuda else {}
    )
    for kind, traceback in import_each(cases).items():
        assert bool(traceback) == bool(kind)
        assert kinds_of(audit(cases[kind]), "error", "warning") == (
            [expected.get(kind, kind)] if kind else []
        )


def test_symbols_are_demangled_and_fixes_name_the_versions(modules, audit):
    found = audit(modules["torch-abi-mismatch"], requires=["torch==2.4.1+cu121"])[0]
    assert "c10::removedLongAgo(int)" in found.evidence
    assert "'torch==2.4.*'" in found.fix
    assert f"kbuild install fast --env {ENVIRONMENT.python}" in found.fix


def test_another_torch_whose_symbols_resolve_is_a_warning(modules, audit):
    found = audit(modules[""], version="1.0+torch2.4.cpu", requires=["torch==2.4.*"])
    assert (kinds_of(found), kinds_of(found, "warning")) == ([], ["torch-abi-mismatch"])


def test_without_a_torch_it_says_what_it_did_not_check(modules, audit):
    found = audit(modules["torch-abi-mismatch"], torch=None, environment=None)
    assert kinds_of(found, "error", "warning") == ["not-checked"]


def test_an_optional_plug_in_is_no_error(modules, audit):
    found = audit({"fast/_C.so": modules[""], "fast/plugins/codec6.so": modules["library-missing"]})
    assert (kinds_of(found), kinds_of(found, "warning")) == ([], ["library-missing"])


def test_one_broken_library_among_several(modules, audit):
    sound, broken = modules[""], modules["glibc-too-old"]
    assert kinds_of(audit({"fast/_sum.so": sound, "fast/_max.so": broken})) == ["glibc-too-old"]
    assert kinds_of(audit({"fast/codec5.so": sound, "fast/codec6.so": broken})) == []


def test_a_shipped_library_must_be_reachable(tmp_path, audit):
    helper = stand_in(tmp_path, "libhelper.so", "help")
    lost = compile_module(tmp_path / "lost", calling("help"), helper)
    found = compile_module(tmp_path / "found", calling("help"), helper, "-Wl,-rpath,$ORIGIN/../fast.libs")
    shipped = {"fast.libs/libhelper.so": helper}
    assert kinds_of(audit(shipped | {"fast/_C.so": lost})) == ["library-missing"]
    assert kinds_of(audit(shipped | {"fast/_C.so": found})) == []
    assert kinds_of(audit(shipped | {"fast/_C.so": lost, "fast/__init__.py": "ctypes.CDLL(helper)"})) == []


def test_stable_abi(modules, audit, tmp_path):
    stable = {"version": "1.0+cpu", "tag": ABI3, "requires": ["torch>=2.10"]}
    keeps = compile_module(tmp_path / "keeps", calling("torch_call_dispatcher"), *LINK_TORCH)
    found = audit(keeps, **stable)
    assert kinds_of(found, "error", "warning") == []
    assert "stable-abi" in kinds_of(found, "info")
    assert kinds_of(audit(modules[""], **stable)) == ["stable-abi-violation"]

    assert shim_releases(TORCH)["torch_dtype_float8_e8m0fnu"] == "2.11"
    newer = compile_module(tmp_path / "newer", calling("torch_dtype_float8_e8m0fnu"), *LINK_TORCH)
    found = audit(newer, **stable)
    assert kinds_of(found) == ["stable-abi-violation"]
    assert "torch>=2.11" in found[0].fix


@pytest.mark.parametrize("requires", [[], ["torch"], ["torch>=1.13"], ["torch==2.4.*; extra == 'old'"]])
def test_a_loose_requirement_is_a_warning(modules, audit, requires):
    assert kinds_of(audit(modules[""], requires=requires), "error", "warning") == ["torch-unpinned"]


@pytest.mark.parametrize(
    ("function", "errors"), [("PyLong_FromLong", 0), ("_PyObject_GetDictPtr", 1), ("PyType_GetName", 1)]
)
def test_abi3(tmp_path, audit, function, errors):
    module = compile_module(tmp_path / "abi3", calling(function))
    assert kinds_of(audit(module, tag=ABI3)) == ["abi3-violation"] * errors


@pytest.mark.parametrize(
    ("name", "tag"),
    [
        ("_C.so", "py3-none-any"),
        ("_C.so", f"{PYTHON_TAG}-{PYTHON_TAG}-linux_aarch64"),
        (f"_C{SUFFIX}", ABI3),
        (f"_C{SUFFIX}", "cp38-cp38-linux_x86_64"),
    ],
)
def test_untrue_tags(modules, audit, name, tag):
    assert kinds_of(audit({f"fast/{name}": modules[""]}, tag=tag, environment=None)) == ["wrong-tag"]


@pytest.mark.parametrize("kind", ["glibc-too-old", "libstdcxx-too-old"])
def test_manylinux_tags_are_held_to_their_baseline(modules, audit, kind):
    assert kinds_of(audit(modules[kind], environment=None)) == []
    assert kinds_of(audit(modules[kind], environment=None, tag="py3-none-manylinux_2_28_x86_64")) == [kind]


def test_a_wheel_for_another_python(modules, audit):
    (found,) = (each for each in audit(modules[""], tag="cp38-cp38-linux_x86_64") if each.severity == "error")
    assert (found.kind, f"Python {ENVIRONMENT.version}" in found.evidence) == ("no-matching-wheel", True)


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({"fast/a.py": "changed"}, "bad-record"),
        ({"fast/added.py": ""}, "bad-record"),
        ({"fast/a.py": None}, "bad-record"),
        ({"fast-1.0.dist-info/RECORD": None}, "bad-record"),
        ({"fast-1.0.dist-info/METADATA": None}, "bad-metadata"),
        ({"other-1.0.dist-info/METADATA": ""}, "bad-metadata"),
    ],
)
def test_tampering(audit, change, kind):
    assert kinds_of(audit({"fast/a.py": "x = 1"}, then=change)) == [kind]


def test_metadata(audit):
    def with_metadata(text):
        return kinds_of(audit({"fast-1.0.dist-info/METADATA": text}))

    assert with_metadata("\ufeffName: Fast\r\nVersion: 1.0.0\r\n\r\nName: other") == []
    assert with_metadata("Name: fast\nVersion: 1.1\n") == ["bad-metadata"]
    assert with_metadata("Name: fast\nVersion: 1.0\nRequires-Dist: torch >>> 2\n") == ["bad-metadata"]


def test_layout(modules, audit, tmp_path):
    def problems(files, **wheel):
        return kinds_of(audit(files, **wheel), "error", "warning")

    assert problems(compile_module(tmp_path / "a", SOUND, *LINK_C10, "-Wl,-rpath,/home/me/lib")) == [
        "bad-rpath"
    ]
    assert problems({"fast/_C.so": modules[""], "fast/__init__.py": "import os\nfrom . import _C"}) == [
        "torch-libs-not-loaded"
    ]
    assert problems({"fast/_C.so": modules[""], "fast/__init__.py": "import torch\nfrom . import _C"}) == []
    assert problems({"fast/__init__.py": "import torch\nfrom . import _C"}) == ["extension-not-built"]
    assert problems({"fast/__init__.py": "from torch import _C"}) == []
    assert problems({"fast.libs/libc10-0badc0de.so": stand_in(tmp_path, "libc10.so", "f")}) == [
        "vendored-runtime"
    ]


def test_is_a_cuda_build_really_one(modules, audit, tmp_path):
    assert kinds_of(audit(modules[""], version=f"1.0+torch{RELEASE}.cu130")) == ["cpu-only-build"]
    refusing = compile_module(tmp_path / "a", 'const char* why() { return "Not compiled with GPU support"; }')
    assert kinds_of(audit(refusing), "error", "warning") == ["cpu-only-build"]
    assert kinds_of(audit(refusing, version="1.0+cpu"), "error", "warning") == []


def test_gpu_targets(tmp_path, audit, cuda_13):
    codes = ["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=compute_90"]
    library = compile_cuda(cuda_13, tmp_path / "ops.so", *codes)
    # As a stable-ABI build is audited: against whichever torch it was compiled with.
    wheel = {"version": "1.0+cu130", "tag": ABI3, "requires": ["torch>=2.10"], "environment": None}
    found = audit(library, **wheel)
    assert kinds_of(found, "error", "warning") == []
    (described,) = (each.evidence for each in found if each.kind == "gpu-code")
    assert "Machine code: sm_80. PTX: compute_90." in described
    assert "8.9 (L4, L40, RTX 40), with driver 580" in described
    assert "through PTX on 9.0" in described
    found = audit(library, gpu_archs=["7.5", "8.6", "12.0", "gfx942"], **wheel)
    assert kinds_of(found, "error", "warning") == [
        "no-kernel-image",
        "rocm-no-binary",
        "ptx-unsupported-toolchain",
    ]


@pytest.mark.parametrize(
    ("target", "runs", "does_not"),
    [
        ("sm_80", "8.9", "9.0"),
        ("sm_86", "8.6", "8.0"),
        ("sm_90a", "9.0", "10.0"),
        ("sm_100f", "10.3", "12.0"),
        ("compute_90", "12.0", "8.9"),
        ("compute_90a", "9.0", "12.0"),
        ("gfx90a", "gfx90a", "gfx908"),
        ("gfx11-generic", "gfx1101", "gfx1030"),
    ],
)
def test_which_gpus_run_a_target(target, runs, does_not):
    assert (runs_on([target], runs), runs_on([target], does_not)) == (True, False)


@pytest.mark.parametrize(
    ("label", "accel", "release"),
    [
        ("torch2.11.cu130", "cu130", "2.11"),
        ("pt24cu121", "cu121", "2.4"),
        ("cu.12.8.torch.2.10", "cu128", "2.10"),
        ("cu12torch2.8cxx11abitrue", "cu12", "2.8"),
        ("py312_cu121_pyt241", "cu121", "2.4"),
        ("cuda129_py312_0", "cu129", ""),
        ("rocm7.14", "rocm7.14", ""),
        ("pt210cpu", "cpu", "2.10"),
        ("g1a2b3c", "None", ""),
    ],
)
def test_labels_of_other_builders(label, accel, release):
    package = Package(name="fast", version="1", format="wheel", binaries={}, label=label)
    assert (str(package.accel), package.labelled_release) == (accel, release)


@pytest.mark.parametrize("suffix", [".conda", ".tar.bz2"])
def test_conda_packages(modules, tmp_path, suffix):
    name = "lib/python3.12/site-packages/fast/_C.so"

    def problems(module, **package):
        return kinds_of(
            audit_artifact(make_conda(tmp_path, {name: module}, suffix=suffix, **package), TORCH),
            "error",
            "warning",
        )

    assert problems(modules[""]) == []
    assert problems(modules["torch-abi-mismatch"]) == ["torch-abi-mismatch"]
    assert problems(modules[""], depends=["python"]) == ["conda-overlinking", "torch-unpinned"]
    assert problems(modules[""], build="cuda129_h1234abc_0") == ["cpu-only-build"]
    assert problems(modules[""], then={name: modules[""].read_bytes() + b"\0"}) == ["bad-record"]
    pinned = [f"pytorch >={RELEASE}.0,<{RELEASE}.99a0", "__glibc >=2.28,<3.0.a0"]
    assert problems(modules["glibc-too-old"], depends=pinned) == ["glibc-too-old"]
    assert problems(modules["libstdcxx-too-old"], depends=pinned) == []


def test_command_line(modules, tmp_path):
    def run(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "kbuild", "audit", *arguments], capture_output=True, text=True
        )

    good = make_wheel(tmp_path / "good", {"fast/_C.so": modules[""]})
    bad = make_wheel(tmp_path / "bad", {"fast/_C.so": modules["torch-abi-mismatch"]}, version="2.0")
    assert run(good.parent, "--env", sys.executable).returncode == 0
    # With no --env it takes the active torch, which is the one that both claim.
    done = run(good, bad, "--json", "--offline")
    first = json.loads(done.stdout)["findings"][0]
    assert (done.returncode, first["kind"], first["evidence"].split(":")[0]) == (
        1,
        "torch-abi-mismatch",
        bad.name,
    )
    assert run(modules[""]).returncode == run(tmp_path / "absent.whl").returncode == 2
