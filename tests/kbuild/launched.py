"""Runs shell commands through a real launcher, against a stand-in for torch that compiles in a moment."""

import itertools
import shutil
import subprocess
import sys
from functools import cache

import msgspec

from kbuild.environment import Environment, TorchBuild, inspect_environment
from kbuild.launcher import launching
from kbuild.settings import Settings
from kbuild.toolchain.host import system_compilers
from kbuild.toolchain.model import Toolchain

# Enough text to count as one of torch's heavy headers.
BULK = "".join(f'static_assert(sizeof("{"x" * 4000}") > {line}, "");\n' for line in range(300))
HEADERS = {
    "torch/extension.h": """
#pragma once
#include <ATen/bulk.h>
#include <ATen/ParallelOpenMP.h>
#include <ATen/ops/twice.h>
#include <ATen/ops/thrice.h>
#include <torch/csrc/api/include/torch/nn/module.h>
#include <torch/csrc/autograd/custom_function.h>
#ifndef TORCH_FLAVOUR
#define TORCH_FLAVOUR 1
#endif
namespace at { static inline int flavour() { return TORCH_FLAVOUR; } }
""",
    "ATen/bulk.h": BULK,
    "ATen/ops/twice.h": "namespace at {\ninline int twice(int x) {\n    return 2 * x;\n}\n}\n",
    "ATen/ops/thrice.h": "namespace at {\ninline int thrice(int x) {\n    return 3 * x;\n}\n}\n",
    "torch/csrc/api/include/torch/nn/module.h": "namespace torch { constexpr int beside_nn = 5; }\n",
    "torch/csrc/autograd/custom_function.h": "namespace torch::autograd { inline int nodes = 1; }\n",
    "ATen/ParallelOpenMP.h": """
#ifdef _OPENMP
#include <omp.h>
template <typename F> void invoke_parallel(const F& f) {
#pragma omp parallel
  {
    f(omp_get_thread_num());
  }
}
#endif
""",
}


class WithStandIn(Environment, frozen=True):
    def torch_build(self):
        return TorchBuild(cxx11_abi=True, cxx_standard=20, gpu_archs=[])


@cache
def _machine():
    return inspect_environment(sys.executable), next(system_compilers())


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


class Bench:
    """A source tree, a torch and a compiler."""

    def __init__(self, folder):
        self.folder, self.source = folder, folder / "source tree"
        self.torch = folder / "site" / "torch"
        self.source.mkdir(parents=True)
        write(self.torch / "include", HEADERS)
        environment, self.host = _machine()
        torch = msgspec.structs.replace(environment.torch, root=str(self.torch))
        self.environment = WithStandIn(**msgspec.structs.asdict(environment) | {"torch": torch})
        self._numbers = itertools.count()

    def write(self, **files):
        write(self.source, {".".join(name.rsplit("_", 1)): text for name, text in files.items()})

    def run(self, script, *, status=0, gpu=None, archs=(), variables=(), **settings):
        """`$FLAGS` compiles against torch. Returns the launcher; the output is in `self.output`."""
        toolchain = Toolchain(host=self.host, gpu=gpu, archs=list(archs))
        work = self.folder / f"work{next(self._numbers)}" / "launcher"
        with launching(
            toolchain, self.environment, Settings(**settings), source=self.source, work=work
        ) as launcher:
            given = (
                self.environment.variables()
                | {"FLAGS": f"-I{self.torch}/include -fPIC -O1"}
                | dict(variables)
            )
            done = subprocess.run(
                ["bash", "-ec", script],
                cwd=self.source,
                env=given | launcher.variables(given),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        self.output = done.stdout
        assert done.returncode == status, self.output
        return launcher

    def answer(self, flags="", link="", **options):
        """Builds all C++ files into a library, and returns what its `answer` does."""
        each = f'for file in *.cpp; do $CXX $FLAGS {flags} -c "$PWD/$file" -o $file.o; done'
        link = link or f"$CXX {flags} -shared *.cpp.o -o library.so"
        self.launcher = self.run(f"{each}; {link}", **options)
        copy = shutil.copy(self.source / "library.so", self.folder / f"loaded{next(self._numbers)}.so")
        # In another process: loading a -ffast-math library changes this one's floating point for good.
        call = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).answer())"
        return int(subprocess.check_output([sys.executable, "-I", "-S", "-c", call, copy]))

    def by_clang(self, name):
        return b"clang version" in (self.source / f"{name}.o").read_bytes()
