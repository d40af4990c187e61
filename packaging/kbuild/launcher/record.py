"""What the launcher did: the proof that a native file was compiled here, and facts for the manifest."""

import hashlib
import re
from pathlib import Path

import msgspec

from kbuild.binary.elf import is_elf, open_elf
from kbuild.files import sha256
from kbuild.launcher import archives
from kbuild.launcher.call import Call

_NOTE_HEADER = 16


def build_id(path: Path) -> str:
    """The GNU build id, which outlives strip, patchelf and copying. Empty if the file has none."""
    if not is_elf(path):
        return ""
    with open_elf(path) as elf:
        note = elf.section(".note.gnu.build-id")
        return elf.data[note.start + _NOTE_HEADER : note.end].hex() if note else ""


class Record(msgspec.Struct):
    # Source files, and those of them that went to nvcc or hipcc.
    compiled: int = 0
    compiled_gpu: int = 0
    notes: list[str] = []
    # The distinct flags given to each compiler, without this machine's paths.
    flags: dict[str, list[str]] = {}
    # SHA-256 of each object, and the build id of each library linked from at least one of them.
    identities: set[str] = set()

    def made(self, path: Path) -> bool:
        known = self.identities
        members = (hashlib.sha256(content).hexdigest() for _, content in archives.members(path))
        return build_id(path) in known or sha256(path) in known or not known.isdisjoint(members)

    def _links_our_code(self, call: Call) -> bool:
        folders = call.values("-L")
        names = [*call.values("", "-Xlinker")]
        names += [word for name, _ in call.options if name.startswith("-Wl,") for word in name.split(",")]
        for library in call.values("-l"):
            names += [
                f"{folder}/{library[1:] if library[0] == ':' else f'lib{library}.a'}" for folder in folders
            ]
        # Depending on a shared library of ours does not make a file ours.
        paths = (call.path(name) for name in names if not re.search(r"\.so(\.\d+)*$", name))
        return any(path.is_file() and self.made(path) for path in paths)

    def add_outputs(self, call: Call) -> None:
        if call.sources or self._links_our_code(call):
            for output in filter(Path.is_file, call.outputs):
                self.identities.add((call.kind == "link" and build_id(output)) or sha256(output))

    def add_flags(self, compiler: str, call: Call, machine_paths: list[tuple[str, str]]) -> None:
        files = ("", "-o", "-c", "-I", "-isystem", "-L", "-MD", "-MMD", "-MF", "-MT", "-ccbin")
        known = set(self.flags.get(compiler, []))
        for option in call.without(*files).options:
            flag = " ".join(option.words())
            for folder, name in reversed(machine_paths):
                flag = flag.replace(folder, name)
            if "-prefix-map=" not in flag:
                known.add(re.sub(r"(?<![\w.])/[^\s,:=]+/", ".../", flag))
        self.flags[compiler] = sorted(known)
