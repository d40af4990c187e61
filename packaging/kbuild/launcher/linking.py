"""Links, and compiles again where only the link shows that an object was made the wrong way."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kbuild.launcher import archives, clang, equivalence
from kbuild.launcher.call import Call, Result
from kbuild.launcher.context import Context

_CLANGS_MARK = f"clang version {clang.VERSION}.".encode()
_HIDDEN_KERNEL = re.compile(rb"hidden symbol .* isn't defined|undefined hidden symbol")
# CUDA 12's behaviour, under which one file may launch a kernel template that another instantiates.
_SHARED_STUBS = ("-static-global-template-stub=false", "--device-entity-has-hidden-visibility=false")

Compile = Callable[[Call], Result]
# Static libraries, each with those of clang's objects that it holds, by content.
Archived = dict[Path, dict[bytes, Path]]


class Linker:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._commands: dict[Path, Call] = {}
        self._stood_in: set[Path] = set()

    def remember(self, call: Call) -> None:
        """Note how an object was made."""
        context, output = self._context, call.outputs[0]
        self._commands[output] = call
        self._stood_in.discard(output)
        is_gcc = context.toolchain.host.family == "gcc" and not call.on_gpu
        if is_gcc and output.is_file() and _CLANGS_MARK in output.read_bytes():
            self._stood_in.add(output)
            context.note(f"clang {clang.VERSION} stood in for GCC, with torch's headers precompiled.")

    def _archived(self, link: Call) -> Archived:
        folders = list(map(link.path, link.values("-L")))
        named = [folder / f"lib{name}.a" for name in link.values("-l") for folder in folders]
        named += [link.path(name) for name in link.values("") if name.endswith(".a")]
        objects = {path.read_bytes(): path for path in self._stood_in.copy() if path.is_file()}
        held = {
            archive: {
                content: objects[content] for _, content in archives.members(archive) if content in objects
            }
            for archive in filter(Path.is_file, named)
        }
        return {archive: found for archive, found in held.items() if found}

    def link(self, link: Call, compile: Compile) -> tuple[Result, list[Call]]:
        """The result, and the compiles that had to be repeated for it."""
        context, gpu = self._context, self._context.toolchain.gpu
        result = context.run_plainly(link)
        objects = [self._commands[path] for path in map(link.path, link.values("")) if path in self._commands]
        repeated: list[Call] = []

        def again(calls: list[Call], how: Compile, archived: Archived, note: str) -> Result:
            with ThreadPoolExecutor(context.slots.jobs) as pool:
                if failures := [made for made in pool.map(how, calls) if made.status]:
                    return failures[0]
            for call in calls:
                self.remember(call)
            repeated.extend(calls)
            for archive, held in archived.items():
                archives.replace_members(archive, {old: path.read_bytes() for old, path in held.items()})
                if (indexed := context.run(["ar", "s", str(archive)], link.cwd, link.variables)).status:
                    return indexed
            context.note(note)
            return context.run_plainly(link)

        kernels = [call.adding(*_SHARED_STUBS) for call in objects if call.role == "nvcc"]
        if (
            kernels
            and gpu
            and gpu.accel.major >= 13
            and result.status
            and _HIDDEN_KERNEL.search(result.errors)
        ):
            note = "Let files share kernel templates, as they could before CUDA 13."
            result = again(kernels, compile, {}, note)
        if self._stood_in and (result.status or equivalence.has_unresolved_symbols(link, context)):
            archived = self._archived(link)
            suspects = [call.outputs[0] for call in objects] + [
                path for held in archived.values() for path in held.values()
            ]
            if calls := [self._commands[path] for path in dict.fromkeys(suspects) if path in self._stood_in]:
                note = f"GCC had to compile {link.outputs[0].name} again, since it had unresolved symbols."
                result = again(calls, context.run_plainly, archived, note)
        return result, repeated
