"""Loaded into a build's Python through PYTHONPATH, for what no variable can do.

setuptools compiles one extension at a time, and without ninja one file at a time. So before it starts,
a forked copy rehearses its compiles: the launcher notes each command and answers at once. It then
compiles them all side by side, while the real build runs unchanged and collects the results.
"""

from __future__ import annotations

import atexit
import gc
import importlib.machinery
import importlib.util
import os
import sys
import warnings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _rehearse(command: Any, build_extension: Any) -> None:
    import tempfile

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of forking a process that has threads.
        child = os.fork()
        if child:
            os.waitpid(child, 0)
            return
        try:
            os.environ["KBUILD_REHEARSAL"] = "1"
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            command.build_lib = folder
            # ninja resolves relative paths from there, so the commands match only in the real folder. But it
            # would take the objects of an earlier build for the results of these commands.
            if os.path.exists(command.build_temp):
                command.build_temp = folder
            command.compiler.link_shared_object = lambda *arguments, **options: None
            for extension in command.extensions:
                # Cython and SWIG would write into the project.
                if not any(str(source).endswith((".pyx", ".py", ".i")) for source in extension.sources):
                    build_extension(command, extension)
        finally:
            os._exit(0)


def _import_build_ext(execute: Any, module: Any) -> None:
    execute(module)
    base = module.build_ext
    build_extensions = base.build_extensions

    def after_rehearsal(command: Any) -> None:
        # A project's own `build_extension` may change the commands, or do anything else.
        if os.environ.get("KBUILD_SHORTCUTS") and type(command).build_extension is base.build_extension:
            _rehearse(command, base.build_extension)
        sources = [source for extension in command.extensions for source in set(extension.sources)]
        if len(sources) > len(set(sources)):
            command.parallel = None  # Extensions that share a source would write one object file at once.
        build_extensions(command)

    base.build_extensions = after_rehearsal


def _import_cpp_extension(execute: Any, module: Any) -> None:
    """An empty variable keeps torch from finding a toolkit, but scripts compare the result with None."""
    execute(module)
    module.CUDA_HOME = module.CUDA_HOME or None
    module.ROCM_HOME = module.ROCM_HOME or None


def _import_without_collecting(execute: Any, module: Any) -> None:
    """A quarter of the time that torch costs a script goes to seeking garbage among objects that all stay."""
    if not os.environ.get("KBUILD_SHORTCUTS") or not gc.isenabled():
        execute(module)
        return
    gc.disable()
    try:
        execute(module)
        gc.freeze()
        atexit.register(gc.unfreeze)  # Or a file that the script leaves open would never be flushed.
    finally:
        gc.enable()


# Each is given the function that runs a module, and the module.
_IMPORTERS = {
    "setuptools.command.build_ext": _import_build_ext,
    "torch.utils.cpp_extension": _import_cpp_extension,
    "torch": _import_without_collecting,
}


class _PatchingFinder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name in _IMPORTERS else None
        if not spec or not spec.loader:
            return None
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: _IMPORTERS[name](execute, module)
        return spec


def _load_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    spec = importlib.machinery.PathFinder.find_spec(__name__, [path for path in sys.path if path != here])
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _PatchingFinder)
_load_the_hidden_sitecustomize()
