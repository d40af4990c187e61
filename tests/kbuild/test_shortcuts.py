"""A fast build must mean what the plain one means, and a cache may never serve what is stale."""

import os
import shutil
import socket
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import msgspec
import pytest
from launched import Bench, write

from kbuild import cache, process, tools, upkeep
from kbuild.binary import read_binary
from kbuild.launcher.context import Context
from kbuild.settings import Settings
from kbuild.toolchain.host import PORTABLE_GCC, fetched_compiler
from kbuild.toolchain.installed import describe_cuda

TORCH = "#include <torch/extension.h>\n"
BOTH_DIGESTS = (
    'extern "C" int answer() { unsigned single = digest<float>(); return single ^ digest<double>(); }'
)


def answering(expression, before=TORCH):
    return f'{before}extern "C" int answer() {{ return {expression}; }}\n'


@pytest.fixture(autouse=True)
def own_objects(tmp_path, monkeypatch):
    """An empty cache, but for the fetched tools."""
    shared = {section: cache.cache_dir(section) for section in ("tools", "downloads")}
    monkeypatch.setenv("KBUILD_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "cache").mkdir()
    for section, folder in shared.items():
        (tmp_path / "cache" / section).symlink_to(folder)


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path / "first")


@pytest.fixture
def compiles(monkeypatch):
    """The real commands that made objects, which the test may clear."""
    commands, run = [], Context.run

    def recording(self, command, *arguments, **options):
        text = " ".join(command)
        if " -c " in text.removeprefix("sh -c ") and "ccache" not in command[0] and "-dryrun" not in text:
            commands.append(text)
        return run(self, command, *arguments, **options)

    monkeypatch.setattr(Context, "run", recording)
    return commands


def headers():
    return list(cache.cache_dir("headers").glob("*/torch.pch"))


def test_files_share_a_header_whichever_operators_they_use(bench):
    bench.write(
        a_cpp=answering("at::twice(b())", TORCH + "int b();"),
        b_cpp=TORCH + "int b() { return at::thrice(1); }",
    )
    assert bench.answer("-g -fwrapv -fstack-protector-strong -Wdate-time -Wp,-D_FORTIFY_SOURCE=2") == 6
    assert bench.by_clang("a.cpp") and bench.by_clang("b.cpp") and len(headers()) == 1
    assert b".debug_info" not in (bench.source / "library.so").read_bytes()
    assert bench.launcher.made(bench.source / "library.so")


def test_clang_takes_a_fetched_gccs_own_library(bench):
    bench.host = fetched_compiler(PORTABLE_GCC, Settings(), [])
    bench.write(a_cpp=answering("__GLIBC_MINOR__", "#include <cstdlib>\n" + TORCH))
    assert bench.answer("-march=nocona -mtune=haswell -ftree-vectorize -fno-plt -pipe") == 28
    assert bench.by_clang("a.cpp")


def test_a_macro_before_torch_or_in_a_files_flags_takes_effect(bench):
    bench.write(
        a_cpp=answering("at::flavour() * 10 + b()", TORCH + "int b();"),
        b_cpp=f"#undef TORCH_FLAVOUR\n#define TORCH_FLAVOUR 7\n{TORCH}int b() {{ return at::flavour(); }}",
    )
    assert bench.answer() == 17
    assert bench.answer("-DTORCH_FLAVOUR=2") == 27


def test_what_was_trimmed_in_error_comes_back(bench):
    bench.write(a_cpp=answering("torch::beside_nn"))
    assert bench.answer() == 5
    assert "compiled the plain way" in bench.output


def test_a_layer_of_torch_stays_only_for_files_that_name_it(bench):
    bench.write(
        a_cpp=answering("torch::autograd::nodes + b()", TORCH + "int b();"),
        b_cpp=TORCH + "int b() { return 2; }",
    )
    assert bench.answer() == 3 and "plain way" not in bench.output
    assert sorted(b"nodes" in header.with_suffix(".hpp").read_bytes() for header in headers()) == [
        False,
        True,
    ]


def test_a_real_error_is_the_plain_compilers_own(bench):
    bench.write(a_cpp=answering("mistake"))
    bench.run("$CXX $FLAGS -c a.cpp", status=1)
    assert bench.output.startswith("a.cpp") and "kbuild" not in bench.output


@pytest.mark.parametrize("flags", ["-O3", "-O3 -funroll-loops"])
def test_vectorised_sums_round_as_gccs_do(bench, flags):
    code = """
    #include <cstring>
    template <class T> __attribute__((noinline)) T distance(const T* x, long stride, int count) {
        T sum = 0;
        for (int i = 0; i < count; ++i) sum += (x[i * stride] - x[0]) * (x[i * stride] - x[0]);
        return sum;
    }
    template <class T> unsigned digest() {
        T x[600];
        unsigned all = 0, bits;
        for (int i = 0; i < 600; ++i) x[i] = T(i * 7919 % 1013) / (i % 17 + 1);
        for (int count = 0; count < 600; ++count) {
            const T sum = distance(x, count % 2 && count < 300 ? 2 : 1, count);
            std::memcpy(&bits, &sum, sizeof bits);
            all = all * 31 + bits;
        }
        return all;
    }
    """
    bench.write(a_cpp=TORCH + code + BOTH_DIGESTS)
    plain = bench.answer(flags, fast=False)
    assert bench.answer(flags) == plain and bench.by_clang("a.cpp"), bench.output


@pytest.mark.parametrize("flags", ["-O3", "-O2 -msse4.1"])
def test_powers_and_rounding_are_gccs_to_the_bit(bench, flags):
    code = """
    #include <cmath>
    #include <cstring>
    template <class T> unsigned digest() {
        volatile T special[] = {0, -T(0), .5, -.5, 1, -1, 0x1p23 - .5, -0x1p51 - .5, 1e30, -INFINITY};
        unsigned long all = 0, bits = 0;
        for (int i = 0; i < 20000; ++i) {
            const T x = i < 10 ? special[i] : T(i * 7919 % 100003 - 50000) / 3571;
            const T powers[] = {std::pow(x, T(2)), T(pow(x, 2)), std::pow(x, T(-1)), std::pow(x, T(3)),
                                std::pow(T(2), x), std::pow(T(8), x), std::pow(std::abs(x), T(.5))};
            const T whole[] = {std::floor(x), std::ceil(x), std::trunc(x), floorf(x), T(std::pow(1.7, 2.5))};
            for (T y : powers) std::memcpy(&bits, &y, sizeof y), all = all * 31 + bits;
            for (T y : whole) std::memcpy(&bits, &y, sizeof y), all = all * 31 + bits;
        }
        return all ^ all >> 32;
    }
    """
    bench.write(a_cpp=TORCH + code + BOTH_DIGESTS)
    plain = bench.answer(flags, fast=False)
    assert bench.answer(flags) == plain and bench.by_clang("a.cpp"), bench.output


def test_squares_and_rounding_call_no_library(bench):
    before = f"#include <cmath>\n{TORCH}float x = 2.5;\n"
    bench.write(a_cpp=answering("std::floor(std::pow(x, 2.f)) + ceil(pow(x, 2)) + pow(2, 3)", before))
    assert bench.answer() == 21 and bench.by_clang("a.cpp")
    called = read_binary(bench.source / "library.so").undefined
    assert not {"pow", "powf", "floorf", "ceil"} & set(called)


def test_torchs_parallel_region_uses_gccs_runtime(bench):
    body = "int seen[3] = {}; omp_set_num_threads(3); invoke_parallel([&](int id) { seen[id] = 1; });"
    bench.write(a_cpp=f'{TORCH}extern "C" int answer() {{ {body} return seen[0] + seen[1] + seen[2]; }}')
    assert bench.answer("-fopenmp") == 3
    assert bench.by_clang("a.cpp")
    assert not any("kmpc" in name for name in read_binary(bench.source / "library.so").undefined)


@pytest.mark.parametrize(
    ("before", "expression", "flags"),
    [
        (
            "int f() { int n = 0;\n#pragma omp parallel num_threads(2) reduction(+:n)\nn++; return n; }",
            "f()",
            "-fopenmp",
        ),
        ("#ifdef __clang__\nint x = 1;\n#else\nint x = 2;\n#endif\n", "x", ""),
        (
            "int n; int tick() { return ++n; } int first(int a, int) { return a; }",
            "first(tick(), tick())",
            "",
        ),
        ("", "2", "-ffast-math"),
        ("#define GCC (__GNUC__ * 100 + __GNUC_MINOR__)\n", "1 + (GCC > 409)", ""),
        ('__attribute__((noinline, aligned(16), target("fma"))) int f() { return 2; }', "f()", ""),
        ("#include <parallel/algorithm>\n", "2", "-fopenmp"),
    ],
    ids=[
        "its own OpenMP",
        "asks for the compiler",
        "argument order",
        "rounding",
        "version",
        "target",
        "a library's OpenMP",
    ],
)
def test_code_that_could_tell_the_difference_goes_to_gcc(bench, before, expression, flags):
    bench.write(a_cpp=answering(expression, TORCH + before))
    assert bench.answer(flags) == 2
    assert not bench.by_clang("a.cpp") and "a.cpp: no precompiled header" in bench.output


def test_a_file_included_by_its_full_path_is_not_taken_for_the_systems(bench):
    bench.write(
        part_h="int n; int tick() { return ++n; } int first(int a, int) { return a; }",
        a_cpp=answering("first(tick(), tick())", f'{TORCH}#include "{bench.source}/part.h"\n'),
    )
    assert bench.answer() == 2 and "full path" in bench.output


def test_the_linkers_options_in_a_compile_cost_no_shortcut(bench):
    bench.write(a_cpp=answering("at::twice(2)"))
    assert bench.answer("-lm -s -L/usr/local/lib -Wl,-rpath,/opt/lib -fmax-errors=3 -fsigned-char") == 4
    assert bench.by_clang("a.cpp")


def test_modules_share_the_statics_of_a_header(bench):
    shared = """
    inline int& local() { static int value = at::twice(50); return value; }
    template <class T> struct Holder { static inline thread_local T value; virtual ~Holder() {} };
    inline int plain;
    extern "C" int count() {
        delete new Holder<int>;
        int all = ++local();
        return all + ++Holder<int>::value + ++plain;
    }
    """
    bench.write(a_cpp=TORCH + shared, b_cpp=TORCH + shared)
    script = (
        "for n in a b; do $CXX $FLAGS -std=c++17 -c $n.cpp -o $n.cpp.o; $CXX -shared $n.cpp.o -o $n.so; done"
    )
    script += (
        """; python -Sc 'from ctypes import CDLL; print(CDLL("./a.so").count(), CDLL("./b.so").count())'"""
    )
    bench.run(script)
    assert bench.output.split() == ["103", "106"] and bench.by_clang("a.cpp")


def test_a_script_that_imports_torch_still_flushes_what_it_leaves_open(bench):
    write(bench.source, {"torch/__init__.py": "", "make.py": UNTIDY_SCRIPT})
    bench.run("python make.py")
    assert (bench.source / "made.txt").read_text() == "collecting: True"


UNTIDY_SCRIPT = """
import gc, torch
def in_a_cycle_with_the_globals(): pass
out = open("made.txt", "w")
out.write(f"collecting: {gc.isenabled()}")
"""


@pytest.mark.parametrize("archived", [False, True])
def test_a_name_that_the_compilers_spell_differently_is_caught_at_the_link(bench, archived):
    # The tag stands for any difference in mangling.
    declaration = (
        '#ifdef __clang__\n#define TAG [[gnu::abi_tag("other")]]\n#else\n#define TAG\n#endif\nTAG int b();\n'
    )
    write(bench.torch / "include", {"ATen/tagged.h": declaration})
    bench.write(a_cpp=answering("b()", TORCH + "#include <ATen/tagged.h>\n"), b_cpp="int b() { return 9; }")
    through_archive = (
        "mkdir x y; cp b.cpp.o x/same.o; cp a.cpp.o y/same.o; ar qc libparts.a x/same.o y/same.o; "
        "$CXX -shared -Wl,-u,answer -L. -lparts -o library.so"
    )
    assert bench.answer(link=through_archive * archived) == 9
    assert "unresolved" in str(bench.launcher.notes)


def test_the_users_compiler_the_switch_and_debugging_keep_clang_out(bench, compiles):
    bench.write(a_cpp=answering("at::twice(2)"))
    assert bench.answer("-g", fast=False) == 4
    assert not os.listdir(cache.cache_dir("objects")) and " -g " in compiles[0]
    assert bench.answer(debug=True) == 4
    library = (bench.source / "library.so").read_bytes()
    assert b".debug_info" in library and os.fsencode(bench.folder) not in library
    bench.host = msgspec.structs.replace(bench.host, source="user")
    assert bench.answer() == 4
    assert not bench.by_clang("a.cpp") and not headers()


def test_offline_with_no_tools_it_builds_plainly(bench, tmp_path):
    (tmp_path / "cache" / "tools").unlink()
    bench.write(a_cpp=answering("at::twice(2)"))
    assert bench.answer(offline=True) == 4
    assert not bench.by_clang("a.cpp")


def test_another_checkout_and_environment_get_the_same_object(bench, tmp_path, compiles):
    other = Bench(tmp_path / "somewhere" / "else")
    for each in (bench, other):
        each.write(a_cpp=answering("at::twice(sizeof __FILE__)"))
    assert bench.answer() == 2 * len("a.cpp\0")
    compiles.clear()
    other.answer("-DUNUSED")
    assert not compiles and other.launcher.made(other.source / "library.so")
    upkeep.clear(["objects", "headers"])
    other.answer()
    assert (
        compiles and (other.source / "library.so").read_bytes() == (bench.source / "library.so").read_bytes()
    )


def test_pythons_share_the_object_of_a_file_that_does_not_use_python(bench, compiles):
    write(bench.torch / "include", {"torch/csrc/api/include/torch/python.h": "#include <Python.h>\n"})
    before = f"#include <cmath>\n#include <ctime>\n#include <chrono>\n#include <iostream>\n{TORCH}"
    before += "#include <torch/csrc/api/include/torch/python.h>\n"

    def build_for(python, included, expression):
        lines = [*(f"#include <{name}.h>" for name in included.split()), f"int version = {python};\n"]
        write(bench.folder / python, {"Python.h": "\n".join(lines)})
        bench.environment = msgspec.structs.replace(bench.environment, include=str(bench.folder / python))
        bench.write(a_cpp=answering(expression, before))
        compiles.clear()
        return bench.answer(f"-I{bench.folder / python}")

    assert build_for("312", "unistd inttypes math sys/time", "at::twice(2)") == 4 and compiles
    assert build_for("313", "inttypes math unistd", "at::twice(2)") == 4 and not compiles
    assert build_for("313", "inttypes math unistd", "imaxabs(-5)") == 5 and "plain way" not in bench.output


def test_no_hit_is_stale(bench):
    write(bench.source, {"late/value.h": "#define VALUE 1", "early/other.h": ""})
    bench.write(a_cpp=answering("VALUE + at::twice(10) + EXTRA", TORCH + '#include "value.h"\n'))
    folders = "-Iearly -Ilate"
    assert bench.answer(f"{folders} -DEXTRA=0") == 21
    assert bench.answer(f"{folders} -DEXTRA=100") == 121
    write(bench.source, {"late/value.h": "#define VALUE 2"})
    assert bench.answer(f"{folders} -DEXTRA=0") == 22
    write(bench.source, {"early/value.h": "#define VALUE 3"})
    assert bench.answer(f"{folders} -DEXTRA=0") == 23
    operator = bench.torch / "include/ATen/ops/twice.h"
    operator.write_text(operator.read_text().replace("2 *", "4 *"))
    assert bench.answer(f"{folders} -DEXTRA=0") == 43


def test_a_header_that_was_sought_in_vain_is_noticed_once_it_is_installed(bench):
    folder = bench.torch.parent / "library"
    write(folder, {"other.h": ""})
    probe = "#if __has_include(<new.h>)\n#include <new.h>\n#else\nint x = 1;\n#endif\n"
    bench.write(a_cpp=answering("x", TORCH + probe))
    assert bench.answer(f"-I{folder}") == 1
    write(folder, {"new.h": "int x = 2;"})
    assert bench.answer(f"-I{folder}") == 2


def test_a_changed_compiler_or_embedded_file_is_noticed(bench):
    script = bench.folder / "g++"
    real, bench.host = bench.host.cxx, msgspec.structs.replace(bench.host, cxx=str(script), source="user")
    embedding = 'asm(".data; .hidden blob; blob: .incbin \\"blob.bin\\"; .text");'
    embedding += "extern char blob; char b() { return blob; }"
    bench.write(a_cpp=answering("VALUE + b()", "char b();"), b_cpp=embedding)
    for value in (1, 2):
        script.write_text(f'#!/bin/sh\nexec {real} -DVALUE={value} "$@"\n')
        script.chmod(0o755)
        bench.write(blob_bin=chr(10 * value))
        assert bench.answer() == 11 * value


def test_a_file_written_after_its_compile_began_early_is_compiled_again(bench):
    bench.write(a_cpp=answering("1", ""), b_cpp="")
    bench.run(
        f"""KBUILD_REHEARSAL=1 $CXX -c a.cpp; test ! -e a.o
        $CXX -c b.cpp; $CXX -c a.cpp; echo '{answering("2", "")} int main() {{ return answer(); }}' > a.cpp
        $CXX -MMD -MF a.d -c a.cpp; $CXX a.o -o program; ./program""",
        status=2,
    )
    assert str(bench.source / "a.cpp").replace(" ", "\\ ") in (bench.source / "a.d").read_text()


def test_a_damaged_cache_costs_only_time(bench):
    bench.write(a_cpp=answering("at::twice(2)"))
    bench.answer()
    for path in [*headers(), *filter(Path.is_file, cache.cache_dir("objects").rglob("*"))]:
        content = path.read_bytes()
        path.write_bytes(content[: len(content) // 2] + b"\xff" * (len(content) - len(content) // 2))
    assert bench.answer() == 4
    assert bench.by_clang("a.cpp")


def test_machines_share_objects_through_redis(bench, tmp_path, compiles):
    server = tools.conda_prefix(["redis-server"], Settings()) / "bin" / "redis-server"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    remote = {"remote_cache": f"redis://127.0.0.1:{port}|connect-timeout=5000"}
    bench.write(a_cpp=answering("at::twice(2)"))
    command = [server, "--port", str(port), "--bind", "127.0.0.1", "--save", ""]
    with process.spawn(command, cwd=tmp_path, stdout=subprocess.PIPE) as redis:
        assert any("Ready to accept" in line for line in redis.stdout)
        bench.answer(**remote)
        upkeep.clear(["objects", "headers"])
        compiles.clear()
        assert bench.answer(**remote) == 4
        assert not compiles and not headers()
    upkeep.clear(["objects"])
    assert bench.answer(**remote) == 4
    assert compiles


def test_cuda_objects_are_the_same_everywhere_and_kept(bench, tmp_path, cuda_13, compiles):
    other = Bench(tmp_path / "else")
    kernel = "namespace { __global__ void fill(int* x) { *x = 1; } }\nvoid launch() { fill<<<1, 1>>>(0); }\n"

    def build(each, flags=""):
        each.write(k_cu=answering("at::twice(2)", TORCH + kernel))
        script = f'nvcc -I{each.torch}/include -Xcompiler -fPIC -lineinfo {flags} -c "$PWD/k.cu" -o k.o'
        script += "; $CXX -shared k.o -lcudart -o k.so"
        each.run(script, gpu=describe_cuda(Path(cuda_13), "system"), archs=["8.0", "9.0+PTX"])
        assert "plain way" not in each.output
        return (each.source / "k.o").read_bytes()

    first = build(bench)
    assert set(read_binary(bench.source / "k.so").gpu_archs) == {"sm_80", "sm_90", "compute_90"}
    compiles.clear()
    assert build(other, "-DTORCH_EXTENSION_NAME=twin") == first and not compiles
    upkeep.clear(["objects"])
    assert build(other) == first and compiles
    named = "-Xcudafe=--orig_src_path_name=kernels/k.cu"
    assert build(bench, named) == build(other, named)


SETUP = """
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension
flags = {"extra_compile_args": ["-fopenmp", "-O1"], "extra_link_args": ["-fopenmp"]}
setup(
    name="heavy",
    version="1",
    ext_modules=[CppExtension(name, ["binding.cpp", "total.cpp"], **flags) for name in ("heavy", "twin")],
    cmdclass={"build_ext": BuildExtension.with_options(use_ninja=False)},
)
"""
TOTAL = """#include <torch/extension.h>
at::Tensor threads(int64_t count) {
  auto ids = torch::empty({count}, torch::kInt64);
  at::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
    for (auto i = begin; i < end; ++i) ids.data_ptr<int64_t>()[i] = at::get_thread_num();
  });
  return std::get<0>(at::cummax(ids, 0));
}
"""
BINDING = """#include <torch/extension.h>
at::Tensor threads(int64_t count);
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("threads", &threads); }
"""


@pytest.mark.full
def test_real_torch_headers(kbuild, tmp_path):
    write(tmp_path / "heavy", {"setup.py": SETUP, "total.cpp": TOTAL, "binding.cpp": BINDING})
    said = kbuild("build", "heavy", "--env", sys.executable, "--accel", "cpu").stderr
    assert "4/4 files" in said and len(headers()) == 2
    assert "kbuild: " not in next((tmp_path / "dist/logs").glob("*build.log")).read_text()
    with zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "installed")
    code = "import torch, heavy, twin; torch.set_num_threads(2); print(twin.threads(4).tolist())"
    assert process.capture([sys.executable, "-c", code], cwd=tmp_path / "installed").strip() == "[0, 0, 1, 1]"


def test_the_cache_command(kbuild, tmp_path):
    for section in ("tools", "downloads"):
        (tmp_path / "cache" / section).unlink()
    names = ["tools/old", "environments/busy", "environments/new", "headers/one", "objects/a"]
    for age, name in enumerate(reversed(names)):
        write(tmp_path / "cache", {f"{name}/file": "x" * 1_000_000})
        for path in (f"{name}/file", name):
            os.utime(tmp_path / "cache" / path, (0, time.time() - 1000 * age))

    def left():
        return [name for name in names if (tmp_path / "cache" / name).exists()]

    shown = kbuild.json("cache", env={"KBUILD_CACHE_SIZE": "2g"})
    assert (round(shown["sections"]["environments"] / 1e6), shown["limit"]) == (2, 2_000_000_000)
    kbuild("cache", "clear", "objects")
    assert left() == names[:3]
    with cache.locked_folder(tmp_path / "cache/environments/busy"):
        kbuild("cache", "prune", "--max-size", "2.5M")
        assert left() == names[1:3]
        kbuild("cache", "clear", "all")
    assert left() == ["environments/busy"]
    assert "cache-size" in kbuild("cache", "prune", "--max-size", "lots", status=2).stderr
    shutil.rmtree(tmp_path / "cache")
    assert kbuild.json("cache")["size"] == 0
