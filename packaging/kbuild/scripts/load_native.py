"""Loads each native file and package of an installed artifact, each in a process of its own.

Twins such as `_ops_cpu` and `_ops_cuda` register the same operators, so they cannot share one.
Forking after `import torch` pays for that import once.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import json
import os
import sys
import traceback


def load(kind: str, name: str, path: str) -> None:
    import torch

    if kind == "package":
        importlib.import_module(name)
    elif kind == "module":
        loader = importlib.machinery.ExtensionFileLoader(name, path)
        spec = importlib.util.spec_from_loader(name, loader)
        assert spec is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(sys.modules[name])
    else:
        torch.ops.load_library(path)  # type: ignore[no-untyped-call]


def loads(kind: str, name: str, path: str) -> bool:
    print(f"loading {name}", flush=True)
    child = os.fork()
    if not child:
        try:
            load(kind, name, path)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    if os.WIFSIGNALED(status):
        print(f"error: loading {name} crashed with signal {os.WTERMSIG(status)}", flush=True)
    return status == 0


if __name__ == "__main__":
    del sys.path[0]
    importlib.import_module("torch")
    with open(sys.argv[1]) as file:
        sys.exit(not all(loads(*item) for item in json.load(file)))
