"""What each way of compiling a file needs: its view, the cache, and facts about compilers."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from kbuild.files import fingerprint, sha256
from kbuild.launcher.context import Context
from kbuild.launcher.store import Compiled, Store
from kbuild.launcher.unit import Unit, parse_unit
from kbuild.launcher.view import OWN_LINKS, Portable, ShortcutError
from kbuild.resources import GIB

OBJECT = "object.o"


@dataclass(frozen=True)
class Workshop:
    context: Context
    store: Store
    portable: Portable

    @property
    def folder(self) -> Path:
        return self.portable.call.cwd

    def run(self, command: Sequence[str], *, memory: int = GIB // 4, urgency: float = Context.BRIEF) -> bytes:
        """Returns the warnings."""
        variables = self.portable.call.variables
        result = self.context.run(command, self.folder, variables, memory=memory, urgency=urgency)
        if result.status:
            # Less the word itself, which would read as this build's failure to someone searching the log.
            complaint = re.search(r"error\b[^:\n]*: *(.*)", os.fsdecode(result.errors))
            raise ShortcutError(complaint[1][:200] if complaint else f"status {result.status}")
        return result.output + result.errors

    def read_unit(self, name: str) -> Unit:
        unit = parse_unit((self.folder / name).read_bytes(), self.portable.source)
        (self.folder / name).unlink()
        roots = tuple(f"{root}/" for name, root in self.portable.links.items() if name in OWN_LINKS)
        if found := next((file for file in unit.files if file.startswith(roots)), None):
            # It would pass for one of the system's headers, whose code no check reads.
            raise ShortcutError(f"{Path(found).name} is included by its full path")
        own = [file for file, owner in unit.files.items() if owner == "project"]
        # Both take in a file that no line marker names.
        if any(re.search(rb"\.incbin|#\s*embed\b", (self.folder / file).read_bytes()) for file in own):
            raise ShortcutError("the source embeds a file")
        return unit

    def preprocess(self, command: Sequence[str]) -> Unit:
        self.run([*command, "-E", self.portable.source, "-o", "unit.txt"])
        return self.read_unit("unit.txt")

    def by_content(self, content: object, files: list[str], build: Callable[[], bytes]) -> Compiled:
        """The object for this content, whichever extension, Python or checkout compiled it first.

        `build` writes OBJECT and returns the warnings.
        """
        key = fingerprint(own_code(), content, self.portable.source)

        def get_or_build() -> Compiled:
            if kept := self.store.get(key, self.folder):
                return kept
            warnings = build()
            compiled = Compiled((self.folder / OBJECT).read_bytes(), warnings, [])
            self.store.put(key, self.folder, compiled)
            return compiled

        return self.context.once(key, get_or_build)._replace(files=files)


@cache
def own_code() -> str:
    """Part of every key, so that no object outlives a change to the way in which it is made."""
    return fingerprint([sha256(path) for path in sorted(Path(__file__).parent.glob("*.py"))])


def identity(context: Context, program: str) -> str:
    """Tells compilers apart, but not one compiler installed in two places."""

    def ask() -> str:
        path = Path(program).resolve()
        with path.open("rb") as file:
            is_script = file.read(2) == b"#!"
        return fingerprint(
            context.ask([program, "--version"]), sha256(path) if is_script else path.stat().st_size
        )

    return context.once(("identity", program), ask)


def macros(context: Context, flags: Sequence[str]) -> dict[str, str]:
    """What the C++ compiler predefines under these flags, which shows its defaults too."""
    answer = context.ask([context.program("cxx"), *flags, "-w", "-dM", "-E", "-xc++", os.devnull])
    return dict(re.findall(r"#define (\w+) (.*)", answer))
