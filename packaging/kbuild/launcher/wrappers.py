"""The programs and the view of the GPU toolkit that a build sees in place of the real ones."""

import os
import platform
import shlex
import sys
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

from kbuild import scripts
from kbuild.launcher.call import Role
from kbuild.launcher.context import Context

_GPU_COMPILERS = ("nvcc", "hipcc")
_CUDA_HOMES = ("CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT", "CUDA_TOOLKIT_ROOT_DIR")
_ROCM_HOMES = ("ROCM_PATH", "ROCM_HOME")


def _link_children(folders: Iterable[Path], into: Path, skip: Iterable[str] = ()) -> None:
    """Make `into` show what the folders hold. The first to have a name wins."""
    into.mkdir(parents=True, exist_ok=True)
    taken = {*skip, *os.listdir(into)}
    for folder in filter(Path.is_dir, folders):
        for name in set(os.listdir(folder)) - taken:
            (into / name).symlink_to(folder / name)
            taken.add(name)


def _without_gpu_compilers(folder: str, scratch: Path) -> str:
    if not any(os.path.exists(os.path.join(folder, name)) for name in _GPU_COMPILERS):
        return folder
    stand_in = scratch / os.path.abspath(folder).strip("/")
    _link_children([Path(folder).absolute()], stand_in, skip=_GPU_COMPILERS)
    # Through a link from another folder, a virtual environment's Python would lose its packages.
    for python in stand_in.glob("python*"):
        target = shlex.quote(os.path.abspath(os.path.join(folder, python.name)))
        python.unlink()
        python.write_text(f'#!/bin/sh\nexec {target} "$@"\n')
        python.chmod(0o755)
    return str(stand_in)


def path_without_gpu_compilers(variables: Mapping[str, str], scratch: Path) -> list[str]:
    """The folders of PATH. One that holds nvcc or hipcc gives way to a folder of links in `scratch`."""
    folders = variables.get("PATH", os.defpath).split(os.pathsep)
    return [_without_gpu_compilers(folder, scratch) for folder in folders]


class Wrappers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._gpu = context.toolchain.gpu
        self.bin = context.work / "bin"
        self.toolkit = context.work / "toolkit"
        c, cxx = ("clang", "clang++") if context.toolchain.host.family == "clang" else ("gcc", "g++")
        self._cc, self._cxx = self._write(self.bin / c, "cc"), self._write(self.bin / cxx, "cxx")
        self._write(self.bin / "cc", "cc")
        self._write(self.bin / "c++", "cxx")
        if self._gpu:
            self._lay_out_toolkit(Path(self._gpu.home))

    @property
    def _gpu_role(self) -> Role:
        return "nvcc" if self._gpu and self._gpu.accel.kind == "cuda" else "hipcc"

    def _write(self, path: Path, role: Role) -> str:
        client = [sys.executable, "-I", "-S", scripts.FOLDER / "launcher_client.py", self._context.work, role]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, client))} "$@"\n')
        path.chmod(0o755)
        return str(path)

    def _toolkit_folders(self, names: list[str], extra: list[str]) -> list[Path]:
        if not self._gpu:
            return []
        home = Path(self._gpu.home)
        # conda keeps CUDA under targets/, and other packages' files in the prefix's own folders.
        split = home / "targets" / f"{platform.machine()}-linux"
        own = [(split if (split / "include").is_dir() else home) / name for name in names]
        return list(dict.fromkeys(path.resolve() for path in [*own, *map(Path, extra)] if path.is_dir()))

    @cached_property
    def include_dirs(self) -> list[Path]:
        folders = self._toolkit_folders(["include"], self._gpu.include_dirs if self._gpu else [])
        # Naming the compiler's own folder again would break its `#include_next`.
        return [folder for folder in folders if folder != Path("/usr/include")]

    @cached_property
    def library_dirs(self) -> list[Path]:
        return self._toolkit_folders(["lib64", "lib"], self._gpu.library_dirs if self._gpu else [])

    def _lay_out_toolkit(self, home: Path) -> None:
        self._write(self.toolkit / "bin" / self._gpu_role, self._gpu_role)
        _link_children([home / "bin"], self.toolkit / "bin")
        _link_children([*self.include_dirs, home / "include"], self.toolkit / "include")
        libraries = self.toolkit / "lib64"
        _link_children(self.library_dirs, libraries)
        # NVIDIA's wheels have only the versioned names, which `-lcudart` does not find.
        for library in sorted(libraries.glob("lib*.so.*")):
            plain = libraries / f"{library.name.partition('.so.')[0]}.so"
            if not plain.is_symlink() and library.name.startswith(("libcu", "libnv", "libamdhip")):
                plain.symlink_to(library.name)
        (self.toolkit / "lib").symlink_to("lib64")
        _link_children([home], self.toolkit, skip=["targets"])

    def variables(self, base: Mapping[str, str]) -> dict[str, str]:
        path = path_without_gpu_compilers(base, self._context.work / "path")
        variables = {"CC": self._cc, "CXX": self._cxx}
        if not self._gpu:
            # Empty, unlike unset, stops torch from looking in the usual places.
            variables |= dict.fromkeys([*_CUDA_HOMES, *_ROCM_HOMES, "CUDACXX", "HIPCXX"], "")
        else:
            compiler = str(self.toolkit / "bin" / self._gpu_role)
            # Last, because a conda toolkit's folder also holds programs that must not win.
            path.append(str(self.toolkit / "bin"))
            if self._gpu_role == "nvcc":
                variables |= dict.fromkeys(_CUDA_HOMES, str(self.toolkit)) | {"CUDACXX": compiler}
            else:
                # CMake refuses a HIP compiler that is called hipcc.
                clang = self._write(self._context.work / "hip" / "clang++", "hipcc")
                variables |= dict.fromkeys(_ROCM_HOMES, str(self.toolkit)) | {"HIPCXX": clang}
            if "PYTORCH_NVCC" in base:
                variables["PYTORCH_NVCC"] = compiler
            searched = [str(self.toolkit / "lib64"), base.get("CMAKE_LIBRARY_PATH", "")]
            variables["CMAKE_LIBRARY_PATH"] = os.pathsep.join(filter(None, searched))
        return variables | {"PATH": os.pathsep.join([str(self.bin), *path])}

    def real_variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        """For the real compilers, which must not come back through the wrappers."""
        ours = (str(self.bin), str(self.toolkit / "bin"))
        path = [
            folder for folder in variables.get("PATH", os.defpath).split(os.pathsep) if folder not in ours
        ]
        home = self._gpu.home if self._gpu else ""
        real = {name: home if value == str(self.toolkit) else value for name, value in variables.items()}
        return real | {"PATH": os.pathsep.join(path)}
