"""The launcher's duties with or without its shortcuts: proof, repairs, and the toolkit that a build sees."""

import re
import threading
import time
from pathlib import Path

import msgspec
import pytest
from launched import Bench, write

from kbuild import resources
from kbuild.binary import read_binary
from kbuild.launcher.call import Call
from kbuild.launcher.slots import Slots
from kbuild.toolchain.installed import describe_cuda

GIB = resources.GIB
KERNEL = "namespace { __global__ void kernel(int* x) { *x = 1; } }\nvoid launch() { kernel<<<1, 1>>>(0); }\n"


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def test_only_code_compiled_here_counts_as_made(bench):
    bench.write(ours_c="int ours(void) { return 1; }", theirs_c="int theirs(void) { return 2; }")
    launcher = bench.run(
        f"""{bench.host.cc} -fPIC -c theirs.c; {bench.host.cc} -shared theirs.o -o downloaded.so
        gcc -fPIC -c ours.c; ar rc libours.a ours.o
        $CC -shared ours.o theirs.o -o mixed.so; cp mixed.so stripped.so; strip stripped.so
        $CC -shared -L. -Wl,--whole-archive -lours -Wl,--no-whole-archive -o archived.so
        $CC -shared theirs.o ./mixed.so -o relinked.so""",
        fast=False,
    )
    made = {path.stem for path in bench.source.glob("*.so") if launcher.made(path)}
    assert made == {"mixed", "stripped", "archived"}
    assert (launcher.compiled, launcher.compiled_gpu) == (1, 0)
    assert str(bench.folder) not in str(launcher.flags)


def test_questions_keep_the_callers_streams(bench):
    assert bench.run("echo __cplusplus | $CXX -std=c++14 -E -P -xc++ -", fast=False).compiled == 0
    assert bench.output.strip() == "201402L"


def test_an_old_standard_is_raised_unless_the_code_needs_it(bench):
    bench.write(a_cpp='extern "C" int answer() { return __cplusplus; }')
    assert bench.answer("-std=c++14", fast=False) == 201703
    assert "c++17" in bench.launcher.notes[0]
    bench.write(a_cpp='extern "C" int answer() throw(int) { return __cplusplus; }')
    assert bench.answer("-std=c++14", fast=False) == 201402
    assert not bench.launcher.notes


def test_torchs_own_standard_is_tried_when_its_headers_fail(bench):
    write(bench.torch / "include", {"ATen/new.h": "consteval int one() { return 1; }"})
    bench.write(a_cpp='#include <ATen/new.h>\nextern "C" int answer() { return __cplusplus; }')
    assert bench.answer("-std=c++17", fast=False) == 202002


def test_a_missing_standard_header_is_added_but_not_for_a_probe(bench):
    code = 'extern "C" uint32_t answer() { return FLT_MAX > 1; }'
    bench.write(a_cpp=code)
    assert bench.answer(fast=False) == 1
    assert re.findall("<(.*?)>", str(bench.launcher.notes)) == ["cstdint", "cfloat"]
    write(bench.source, {"CMakeFiles/CMakeTmp/probe.cpp": code})
    bench.run("$CXX -c CMakeFiles/CMakeTmp/probe.cpp", status=1, fast=False)


def test_a_killed_compiler_runs_again(bench):
    killed_once = bench.folder / "g++"
    killed_once.write_text(
        f'#!/bin/sh\nmkdir "$0.ran" 2>/dev/null && kill -9 $$\nexec {bench.host.cxx} "$@"\n'
    )
    killed_once.chmod(0o755)
    bench.host = msgspec.structs.replace(bench.host, cxx=str(killed_once))
    bench.write(a_cpp='extern "C" int answer() { return 4; }')
    assert bench.answer(fast=False) == 4


def test_a_cpu_build_sees_no_gpu_compiler_but_keeps_its_neighbours(bench):
    write(bench.folder, {"cuda/bin/nvcc": "#!/bin/sh\n", "cuda/bin/neighbour": "#!/bin/sh\necho here\n"})
    for program in (bench.folder / "cuda/bin").iterdir():
        program.chmod(0o755)
    variables = {"PATH": f"{bench.folder}/cuda/bin:/usr/bin:/bin", "CUDA_HOME": f"{bench.folder}/cuda"}
    bench.run('neighbour; command -v nvcc || echo "none$CUDA_HOME"', variables=variables, fast=False)
    assert bench.output.split() == ["here", "none"]


@pytest.mark.parametrize(
    ("own", "asked", "built"),
    [
        ("", "", {"sm_80"}),
        ("-gencode arch=compute_50,code=sm_50 -gencode=arch=compute_90,code=sm_90", "", {"sm_90"}),
        ("-arch=sm_90 -std=c++14 -std=c++17", "8.0", {"sm_80"}),
    ],
)
def test_architectures(bench, cuda_13, own, asked, built):
    bench.write(k_cu=KERNEL)
    launcher = bench.run(
        f"$CUDA_HOME/bin/nvcc -ccbin $CC -Xcompiler -fPIC {own} -c k.cu -o k.o\n"
        "$CXX -shared k.o -L$CUDA_HOME/lib64 -lcudart -o k.so",
        gpu=describe_cuda(Path(cuda_13), "system"),
        archs=["8.0"],
        gpu_arch=asked,
        fast=False,
    )
    assert set(read_binary(bench.source / "k.so").gpu_archs) == built
    assert launcher.compiled_gpu == 1 and bool(launcher.notes) == bool(own)


def test_a_kernel_template_may_be_instantiated_in_another_file(bench, cuda_13):
    declaration = "template <int> __global__ void kernel()"
    bench.write(
        a_cu=f"{declaration} {{}}\ntemplate __global__ void kernel<1>();",
        b_cu=f"{declaration};\nvoid launch() {{ kernel<1><<<1, 1>>>(); }}",
    )
    launcher = bench.run(
        "for name in a b; do nvcc -Xcompiler -fPIC -c $name.cu -o $name.o; done\n"
        "$CXX -shared a.o b.o -o k.so",
        gpu=describe_cuda(Path(cuda_13), "system"),
        archs=["8.0"],
        fast=False,
    )
    assert launcher.made(bench.source / "k.so") and launcher.compiled == 2
    assert "CUDA 13" in launcher.notes[0]


def test_response_files_and_nvccs_long_options_are_read(tmp_path):
    (tmp_path / "flags").write_text('-I"a b" --std c++14')
    call = Call.parse("nvcc", ["--options-file", "flags", "--compile", "k.cu", "-lineinfo"], tmp_path, {})
    assert call.words() == ["-Ia b", "-std=c++14", "-c", "k.cu", "-lineinfo"]
    assert (call.kind, call.outputs) == ("compile", [tmp_path / "k.o"])


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box",
            "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/box/memory.max": "max",
            "sys/fs/cgroup/pod/cpu.max": "50000 100000",
            "sys/fs/cgroup/pod/memory.max": str(8 * GIB),
            "sys/fs/cgroup/pod/memory.current": str(6 * GIB),
            "sys/fs/cgroup/pod/memory.stat": f"anon 1\ninactive_file {GIB}\n",
        },
        {
            "proc/self/cgroup": "4:cpu,cpuacct:/docker/x\n3:memory:/docker/x",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": str(4 * GIB),
            "sys/fs/cgroup/memory/memory.usage_in_bytes": str(GIB),
        },
    ],
    ids=["version 2", "version 1"],
)
def test_a_containers_limits_bind(tmp_path, files):
    write(tmp_path, files | {"proc/meminfo": "MemTotal: 99999999 kB\nMemAvailable:   88888888 kB\n"})
    assert (resources.cores(tmp_path), resources.free_memory(tmp_path)) == (1, 3 * GIB)


def test_jobs_never_exceed_the_memory_unless_alone():
    slots, running, seen = Slots(jobs=8, memory=10), [], []

    def job(memory):
        with slots.taken(memory):
            running.append(memory)
            seen.append(list(running))
            time.sleep(0.02)
            running.remove(memory)

    threads = [threading.Thread(target=job, args=(memory,)) for memory in (4, 4, 4, 25, 1, 1, 6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(seen) == 7 and all(sum(held) <= 10 or held == [25] for held in seen)
