"""Adds the toolchain's flags to a project's command, and repairs what a maintainer would fix by a flag."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kbuild.files import fingerprint
from kbuild.launcher.archs import with_archs
from kbuild.launcher.call import Call, Option
from kbuild.launcher.context import Context
from kbuild.launcher.wrappers import Wrappers
from kbuild.target import numbers

_DRAFTS = {"98": 0, "0x": 11, "1y": 14, "1z": 17, "2a": 20, "2b": 23, "2c": 26}
_UNDECLARED = re.compile(
    r"error.*(not declared|not been declared|not name a type|not a member|is undefined|no member"
    r"|no type named|unknown type name|undeclared identifier|no template named|not name a template).*"
)
# Names that older standard libraries and toolkits brought in through other headers.
_HEADERS = {
    "cstdint": r"u?int(8|16|32|64|ptr|max)_t|U?INT(8|16|32|64)_M(AX|IN)",
    "cfloat": r"(FLT|DBL)_(MAX|MIN|EPSILON)",
    "climits": r"(U?INT|U?L?LONG)_M(AX|IN)|CHAR_BIT",
    "cstring": r"mem(cpy|set|cmp|move)|str(len|cmp)",
    "cstdio": r"f?printf|snprintf|stderr",
    "cassert": r"assert",
    "limits": r"numeric_limits",
    "stdexcept": r"(runtime|logic)_error|invalid_argument|out_of_range",
    "optional": r"optional|nullopt",
    "memory": r"(unique|shared)_ptr|make_(unique|shared)",
}


def _standard(value: str) -> int:
    year = value.rpartition("+")[2]
    return int(year) if year.isdigit() and year not in _DRAFTS else _DRAFTS.get(year, 99)


def _oldest_standard(torch: Path) -> int:
    """What torch's headers insist on. It can be older than what torch compiles with, and is quicker."""
    header = torch / "include" / "ATen" / "ATen.h"
    demands = re.findall(r"__cplusplus < 20(\d\d)", header.read_text()) if header.is_file() else []
    return max(map(int, demands), default=17)


class Repairs:
    def __init__(self, context: Context, wrappers: Wrappers) -> None:
        self._context = context
        self._wrappers = wrappers
        self._oldest_standard = _oldest_standard(context.torch_root) if context.torch_root else 0

    def prepare(self, call: Call) -> Call:
        context = self._context
        call = replace(call, variables=self._wrappers.real_variables(call.variables))
        if call.role == "nvcc":
            variables = dict(call.variables)
            first, last = (
                shlex.split(variables.pop(f"NVCC_{end}_FLAGS", "")) for end in ("PREPEND", "APPEND")
            )
            call = replace(call, variables=variables).starting_with(*first).adding(*last)
        call = self._with_toolchain(call)
        if context.settings.debug and call.sources:
            call = call.without("-g0").adding("-g")
        elif context.settings.fast and not call.is_probe:
            # Python's own flags ask for it on everyone's behalf, and it takes a quarter of the time.
            call = call.keeping(lambda option: not re.fullmatch(r"-g(gdb|dwarf-)?\d?", option.name))
        if call.on_gpu and call.values(""):
            call = with_archs(call, context)
        if call.role == "nvcc" and call.has("-std"):
            call = call.without("-std").adding(f"-std={call.last('-std')}")
        if call.kind == "link" and not call.has("-dlink", "-lib", "-r"):
            call = call.adding("-Xlinker", "--build-id=sha1")
        if call.kind != "question" and call.sources and not call.is_probe:
            maps = (f"-ffile-prefix-map={folder}={name}" for folder, name in self.machine_paths(call))
            call = call.adding(*call.for_host(*maps))
            if call.role == "nvcc" and call.has("-c", "-dc") and call.has("-o"):
                # Its temporary files' names end up in the object, and by default hold its process id.
                call = self._with_steady_names(call.adding("--objdir-as-tempdir"))
        return call

    def machine_paths(self, call: Call) -> list[tuple[str, str]]:
        """Folders of this machine and the names that stand for them, the outermost first."""
        context = self._context
        names = {Path(context.environment.include): "python"}
        names |= dict.fromkeys(self._wrappers.include_dirs, "toolkit")
        if context.torch_root:
            names[context.torch_root.parent] = "site-packages"
        if not call.cwd.is_relative_to(context.source) and call.cwd != Path("/"):
            names[call.cwd] = "build"
        names |= {context.source: ".", context.work: "kbuild"}
        return sorted(((str(folder), name) for folder, name in names.items()), key=lambda pair: len(pair[0]))

    def _with_steady_names(self, call: Call) -> Call:
        """nvcc names what is local to a file after the file's absolute path and its own process id."""
        gpu = self._context.toolchain.gpu
        # Separate compilation links by these names, so there nvcc's own guarantee of uniqueness stays.
        if not gpu or len(call.sources) != 1 or call.has("-dc") or call.last("-rdc") == "true":
            return call
        # Extensions that share a file may share its object.
        macros = [macro for macro in call.values("-D") if not macro.startswith("TORCH_EXTENSION_NAME=")]
        identity = " ".join([os.path.normpath(call.cwd / call.sources[0]), *macros])
        for folder, name in reversed(self.machine_paths(call)):
            identity = identity.replace(folder, name)
        seed = f"unit-{fingerprint(identity)}"
        call = call.adding("-Xcudafe", f"--orig_src_path_name={seed}")
        has_own_seed = any("frandom-seed" in option.name for option in call.options)
        if numbers(gpu.accel.version) >= (12, 9) and not has_own_seed:
            call = call.adding(f"-frandom-seed={seed}")
        return call

    def _with_toolchain(self, call: Call) -> Call:
        context, wrappers = self._context, self._wrappers
        host = context.gpu_host if call.role == "nvcc" else context.toolchain.host
        gpu = context.toolchain.gpu
        if call.role == "nvcc":
            named = shutil.which(call.last("-ccbin"), path=f"{wrappers.bin}:{call.variables['PATH']}")
            if not call.has("-ccbin") or Path(named or call.last("-ccbin")).is_relative_to(wrappers.bin):
                call = call.without("-ccbin").adding("-ccbin", host.cxx)
        if not call.values(""):
            return call
        if call.role == "hipcc":
            assert gpu
            if "hipcc" not in os.path.basename(gpu.compiler):
                call = self._as_hipcc_would(call, gpu.home)
        else:
            first = [*host.flags, *(host.link_flags if call.kind == "link" else [])]
            call = call.starting_with(*call.for_host(*first))
        if gpu and call.sources:
            # The view is new in each build, and the folders behind it are not.
            view = str(wrappers.toolkit / "include")
            call = call.keeping(lambda option: option not in (Option("-I", view), Option("-isystem", view)))
            call = call.adding(*(word for path in wrappers.include_dirs for word in ("-isystem", str(path))))
        if gpu and call.kind == "link":
            call = call.adding(
                *(f"-L{path}" for path in [*wrappers.library_dirs, wrappers.toolkit / "lib64"])
            )
        return call

    @staticmethod
    def _as_hipcc_would(call: Call, home: str) -> Call:
        if call.sources and not any(option.name.startswith("--rocm-path") for option in call.options):
            call = call.starting_with(f"--rocm-path={home}")
        if call.kind == "link":
            return call.adding("-lamdhip64")
        if call.sources and not call.has("-x"):
            optimised = any(option.name.startswith("-O") for option in call.options)
            call = call.starting_with("-x", "hip", *([] if optimised else ["-O3"]))
        return call

    @staticmethod
    def _with_standard(call: Call, year: int) -> tuple[Call, str]:
        own = call.last("-std")
        raised = f"{'gnu' if own.startswith('gnu') else 'c'}++{year}"
        note = f"Compiled with -std={raised}, as torch needs, in place of the project's {own or 'default'}."
        return call.without("-std").adding(f"-std={raised}"), note

    def first_attempt(self, call: Call) -> tuple[Call, str]:
        """The command to try first, and what to tell the user if it works."""
        torch, own = self._context.torch_root, call.last("-std")
        too_old = "++" in own and _standard(own) < self._oldest_standard and call.language != "c"
        if not (torch and too_old and call.sources) or call.is_probe:
            return call, ""
        uses_torch = any(call.path(folder).is_relative_to(torch) for folder in call.values("-I", "-isystem"))
        # The stable headers make no demand of their own.
        stable = any(macro.startswith("TORCH_TARGET_VERSION") for macro in call.values("-D"))
        return self._with_standard(call, self._oldest_standard) if uses_torch and not stable else (call, "")

    def after_failure(self, call: Call, errors: str) -> Iterator[tuple[Call, str]]:
        """Commands that may get past these errors, each with its note."""
        if call.is_probe or not any(
            call.path(name).is_relative_to(self._context.source) for name in call.sources
        ):
            return
        torch = self._context.torch_root
        if torch and call.language != "c" and re.search(rf"{re.escape(str(torch))}/.*error", errors):
            torchs_own = self._context.environment.torch_build().cxx_standard
            if _standard(call.last("-std") or "c++17") < torchs_own:
                yield self._with_standard(call, torchs_own)
        undeclared = "\n".join(match[0] for match in _UNDECLARED.finditer(errors))
        for header, names in _HEADERS.items():
            missing = re.search(rf"\b({names})\b", undeclared) and header not in call.values("-include")
            if missing and call.language != "c":
                yield call.adding("-include", header), f"Included <{header}>, which the source omits."
