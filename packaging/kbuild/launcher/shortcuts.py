"""Gets one file's object the quickest safe way: from the cache, from work begun early, or by compiling."""

import hashlib
import os
import re
import shutil
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kbuild.errors import KbuildError
from kbuild.files import fingerprint, write_atomically
from kbuild.launcher import clang, equivalence, nvcc, trim
from kbuild.launcher.call import Call, Result
from kbuild.launcher.context import Context
from kbuild.launcher.probes import finds_new_header
from kbuild.launcher.store import Compiled, Store, dependency_rule
from kbuild.launcher.unit import Unit, digest, joined, text_of
from kbuild.launcher.view import Portable, ShortcutError, laid_out, make_portable
from kbuild.launcher.workshop import OBJECT, Workshop, identity, macros, own_code

# With fewer C++ files, a precompiled header and the download of clang do not pay back.
_FEWEST_FOR_CLANG = 3
# Files in hand beyond one a core, so that the cores have other work while a header is being made.
_LOOKAHEAD = 16
# Linux's CLOCK_REALTIME_COARSE, which Python does not name.
_FILE_CLOCK = 5
_HEADER_NAME = re.compile(r"\.(h|hh|hpp|hxx|cuh|inc|inl|ipp|tcc|tpp|txx|hcc|def)$", re.IGNORECASE)
_VARIABLES = re.compile(
    r"SOURCE_DATE_EPOCH|GCC_EXEC_PREFIX|COMPILER_PATH|CCC_OVERRIDE_OPTIONS|HIPCC_\w+|HIP_\w+"
)


class Shortcuts:
    def __init__(self, context: Context, toolkit_dirs: list[Path]) -> None:
        self._context = context
        self._toolkit_dirs = toolkit_dirs
        self._store = Store(context)
        self._early = ThreadPoolExecutor(context.slots.jobs + _LOOKAHEAD)
        self._listings: dict[tuple[str, int], tuple[list[str], list[str]]] = {}
        self._explanations: dict[Path, bytes] = {}
        # None when the build system does not say.
        self.cxx_files: int | None = None

    def close(self) -> None:
        self._early.shutdown(cancel_futures=True)

    def begin(self, calls: Iterable[Call]) -> None:
        """Start on compiles that the build will ask for, those for the GPU first: they take longest."""
        for call in sorted(calls, key=lambda call: not call.on_gpu):
            self._early.submit(self._obtain, call)

    def compile(self, call: Call) -> Result:
        """Write what the call would. If no shortcut works it runs as it is, and reports its own errors."""
        obtained = self._obtain(call)
        result = self._deliver(call, *obtained) if obtained else self._context.run_plainly(call)
        why = self._explanations.pop(call.path(call.sources[0]).resolve(), b"")
        return result if result.status else result._replace(output=why + result.output)

    @staticmethod
    def _deliver(call: Call, portable: Portable, compiled: Compiled) -> Result:
        output = call.outputs[0]
        write_atomically(output, compiled.object)
        if call.has("-MD", "-MMD"):
            target = call.last("-MT") or (call.last("-MQ") or call.last("-o") or output.name).replace(
                " ", "\\ "
            )
            files = list(map(portable.real_path, compiled.files))
            rule = dependency_rule(target, files)
            write_atomically(call.path(call.last("-MF") or str(output.with_suffix(".d"))), rule)
        return Result(0, errors=compiled.warnings)

    def _obtain(self, call: Call) -> tuple[Portable, Compiled] | None:
        try:
            portable = make_portable(call, self._context, self._toolkit_dirs)
            if not portable:
                return None
            key = self._key(portable)
            started, compiled = self._context.once(key, lambda: self._make(key, portable))
            if compiled and not self._unchanged(portable, compiled, started):
                started, compiled = self._make(key, portable)
        except (ShortcutError, KbuildError, OSError) as error:  # A full or damaged cache costs only time.
            self._explain(call.path(call.sources[0]), "compiled the plain way", error)
            return None
        return (portable, compiled) if compiled else None

    @staticmethod
    def _unchanged(portable: Portable, compiled: Compiled, since: int) -> bool:
        """A build script may write a source or a header after we have read it."""
        own = (file for file in compiled.files if file.startswith(("source/", "build/", "extra")))
        try:
            return all(os.stat(portable.real_path(file)).st_ctime_ns < since for file in own)
        except FileNotFoundError:
            return False

    def _headers_below(self, folder: str, name: str) -> list[str]:
        """A new header may hide an old one of the same name, with no change to any file that was read."""
        try:
            state = (folder, os.stat(folder).st_mtime_ns)
            if state not in self._listings:
                entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
                self._listings[state] = (
                    sorted(entry.name for entry in entries if _HEADER_NAME.search(entry.name)),
                    sorted(entry.name for entry in entries if entry.is_dir(follow_symlinks=False)),
                )
        except OSError:
            return []
        headers, folders = self._listings[state]
        below = (self._headers_below(f"{folder}/{child}", f"{name}/{child}") for child in folders)
        return [*(f"{name}/{header}" for header in headers), *(path for paths in below for path in paths)]

    def _host_of(self, call: Call) -> str:
        named = call.last("-ccbin")
        return shutil.which(f"{named}/g++" if os.path.isdir(named) else named) or self._context.gpu_host.cxx

    def _compiler_facts(self, portable: Portable) -> object:
        context, call = self._context, portable.call
        own = identity(context, context.program(call.role))
        if call.on_gpu:
            return own, identity(context, self._host_of(call))
        return own, macros(context, portable.code_flags)

    def _key(self, portable: Portable) -> str:
        """All that decides the object, except for the content of files, which the store checks."""
        call = portable.call
        changing = [name for name in portable.links if name.startswith(("source", "build", "extra"))]
        return fingerprint(
            (own_code(), self._compiler_facts(portable), self._may_use_clang(portable)),
            (call.without("-ccbin").words(), portable.source, portable.language),
            [self._headers_below(str(portable.links[name]), name) for name in changing],
            {name: value for name, value in call.variables.items() if _VARIABLES.fullmatch(name)},
        )

    def _make(self, key: str, portable: Portable) -> tuple[int, Compiled | None]:
        """When the work began, by the clock that stamps files, and its result."""
        started = time.clock_gettime_ns(_FILE_CLOCK)
        with laid_out(portable, self._context) as here:
            compiled = self._store.get(key, here.call.cwd)
            if compiled and not finds_new_header(here, compiled.files):
                return started, compiled
            try:
                compiled = self._compile(Workshop(self._context, self._store, here))
            except ShortcutError as error:
                self._explain(portable.real_source, "compiled the plain way", error)
                return started, None
            if self._unchanged(portable, compiled, started):
                self._store.put(key, here.call.cwd, compiled)
            return started, compiled

    def _explain(self, source: Path, what: str, why: Exception | str) -> None:
        self._explanations[source.resolve()] = os.fsencode(f"kbuild: {source.name}: {what}: {why}\n")

    def _may_use_clang(self, portable: Portable) -> bool:
        context, call = self._context, portable.call
        if portable.language != "c++" or call.on_gpu or context.settings.debug:
            return False
        if self.cxx_files is not None and self.cxx_files < _FEWEST_FOR_CLANG:
            return False
        with_torch = any("/torch/include" in folder for folder in call.values("-I", "-isystem"))
        if not with_torch or any(macro.startswith("TORCH_TARGET_VERSION") for macro in call.values("-D")):
            return False
        host, flags = context.toolchain.host, portable.code_flags
        if host.family == "clang" or host.source == "user":
            return host.family == "clang"
        if reason := equivalence.objection_to_flags(flags, macros(context, flags)):
            self._explain(portable.real_source, "no precompiled header", reason)
        return not reason

    def _compile(self, shop: Workshop) -> Compiled:
        context, portable = self._context, shop.portable
        if portable.call.role == "nvcc" and portable.language == "cu" and not context.settings.debug:
            return nvcc.compile_cuda(shop, self._host_of(portable.call))
        if portable.call.role == "nvcc":
            raise ShortcutError("only nvcc's CUDA files are understood")
        command = [context.program(portable.call.role), *portable.call.without("-c").words()]
        unit = None
        if self._may_use_clang(portable):
            own = context.toolchain.host.family == "clang"
            compiler = context.program("cxx") if own else clang.fetched(context, download=False)
            if not compiler and trim.is_heavy((unit := shop.preprocess(command)).pieces):
                compiler = clang.fetched(context, download=True)
            try:
                if compiler:
                    return clang.compile_with_header(shop, compiler)
            except ShortcutError as error:
                self._explain(portable.real_source, "no precompiled header", error)
        return self._compile_with_own(shop, command, unit or shop.preprocess(command))

    def _compile_with_own(self, shop: Workshop, command: list[str], unit: Unit) -> Compiled:
        context, portable = self._context, shop.portable
        whole = portable.language != "c++" or portable.call.on_gpu or context.settings.debug
        pieces = unit.pieces if whole else trim.trimmed(unit.pieces)
        text = joined(pieces)

        def build() -> bytes:
            if whole:
                arguments = [*command[1:], f"-fdebug-prefix-map={shop.folder}=.", portable.source]
                # By default it is a hash of the file's full path.
                arguments += [f"-cuid={fingerprint(content, portable.source)}"] * portable.call.on_gpu
            else:
                (shop.folder / "unit.ii").write_bytes(text)
                arguments = [*portable.code_flags, f"-frandom-seed={portable.source}", "unit.ii"]
            urgency = len(text_of(unit.pieces, "project")) + len(text)
            return shop.run(
                [command[0], *arguments, "-c", "-o", OBJECT],
                memory=context.memory_for(portable.call),
                urgency=urgency,
            )

        # Debug information holds the lines of every header.
        code = hashlib.sha256(text).hexdigest() if context.settings.debug else digest(pieces)
        content = (self._compiler_facts(portable), portable.language, portable.code_flags, code)
        return shop.by_content(content, list(unit.files), build)
