"""Prints the facts of this interpreter and its torch as JSON. Imports torch only if asked to."""

from __future__ import annotations

import importlib.util
import json
import os
import platform
import re
import runpy
import site
import sys
import sysconfig


def describe_torch() -> dict[str, object] | None:
    spec = importlib.util.find_spec("torch")
    if not spec or not spec.origin:
        return None
    root = os.path.dirname(spec.origin)
    facts = runpy.run_path(os.path.join(root, "version.py"))
    return {
        "version": facts["__version__"],
        "root": root,
        "cuda": facts.get("cuda") or "",
        "hip": facts.get("rocm") or facts.get("hip") or "",
    }


def describe_interpreter() -> dict[str, object]:
    torch = describe_torch()
    # Where packages come from: never PYTHONPATH or the user's site, unless torch itself lives there.
    injected = [site.getusersitepackages(), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    hidden = {os.path.abspath(path) for path in injected} - set(site.getsitepackages())
    hidden.discard(os.path.dirname(str(torch["root"])) if torch else "")
    threading = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
    return {
        "python": sys.executable,
        "version": f"{sys.version_info[0]}.{sys.version_info[1]}{threading}",
        "full_version": platform.python_version(),
        "prefix": sys.prefix,
        "base_prefix": sys.base_prefix,
        "include": sysconfig.get_paths()["include"],
        "paths": [path for path in sys.path if os.path.isdir(path) and os.path.abspath(path) not in hidden],
        "torch": torch,
    }


def describe_torch_build() -> dict[str, object]:
    import torch

    with open(os.path.join(os.path.dirname(torch.__file__), "utils", "cpp_extension.py")) as file:
        default_standard = re.search(r"cpp_flag = .*c\+\+(\d+)", file.read())
    arch_flags = getattr(torch._C, "_cuda_getArchFlags", lambda: None)()
    return {
        "cxx11_abi": bool(torch._C._GLIBCXX_USE_CXX11_ABI),
        "cxx_standard": int(default_standard[1]) if default_standard else 20,
        "gpu_archs": (arch_flags or "").split(),
    }


def describe_gpus() -> list[dict[str, str]]:
    import torch

    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [
        {
            "name": gpu.name,
            "arch": gpu.gcnArchName.split(":")[0] if torch.version.hip else f"{gpu.major}.{gpu.minor}",
        }
        for gpu in (found if torch.cuda.is_available() else ())
    ]


if __name__ == "__main__":
    del sys.path[0]
    questions = {"interpreter": describe_interpreter, "build": describe_torch_build, "gpus": describe_gpus}
    # On a line of its own: start-up files and torch may print too.
    print("\n" + json.dumps(questions[sys.argv[1]]()))
