"""A compile as it would read on any machine.

It runs in a folder of links (`source`, `site-packages`, `python`, `toolkit0`...), so no path of this
machine reaches the compiler. Cache keys and objects are then the same for every checkout and Python.
"""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from kbuild.launcher.call import Call, Option
from kbuild.launcher.context import Context

# The links that lead to the project's own files.
OWN_LINKS = ("source", "build")
_FOLDERS = ("-I", "-isystem", "-iquote", "-idirafter")
_FILES = ("-include", "-imacros")
_PREPROCESSOR = (*_FOLDERS, *_FILES, "-D", "-U")
_BOOKKEEPING = ("", "-o", "-MD", "-MMD", "-MP", "-MF", "-MT", "-MQ", "-t", "--objdir-as-tempdir", "-pipe")
_FOR_THE_LINKER = re.compile(r"-[lLs]|-Wl,.*|-Xlinker")
# Options that read or write files of their own, or whose meaning the text of the command does not fix.
_UNKNOWABLE = re.compile(
    r"/|@|profile|coverage|plugin|specs|save-temps|split-dwarf|dump|keep|time|stack-usage|modules|-pch|"
    r"opt-info|optimization-record|-Wa,-a|-Wp,|-Xclang|-Xpreprocessor|-M|^-P$|^-CC?$|^-v$|^-odir"
)
_HARMLESS = re.compile(
    r"(-Xcompiler )?(--(sysroot|rocm-path)[= ]/.*|-W[\w=+-]+|-Wp,-[DU]\w+(=\w+)?)"
    r"|-Xcudafe --orig_src_path_name=[\w./-]+"  # Only a name, from which kernels' names are made.
)
_LANGUAGES = ("c", "c++", "cu", "hip")
_SEARCH_VARIABLES = {"c": "C_INCLUDE_PATH", "other": "CPLUS_INCLUDE_PATH"}


class ShortcutError(Exception):
    """This way of compiling a file did not work, which says nothing yet about the file."""


@dataclass(frozen=True)
class Portable:
    """One source file, and the options to compile it, with no output named."""

    call: Call
    source: str
    language: str
    links: dict[str, Path]

    @property
    def code_flags(self) -> list[str]:
        """The options that still matter once the file is preprocessed."""
        return self.call.without(*_PREPROCESSOR, "-x", "-c").words()

    @property
    def search_flags(self) -> list[str]:
        return self.call.keeping(lambda option: option.name in _PREPROCESSOR).words()

    @property
    def search_folders(self) -> list[str]:
        return self.call.values(*_FOLDERS)

    @property
    def real_source(self) -> Path:
        return Path(self.real_path(self.source))

    def own_files(self, files: Iterable[str]) -> list[Path]:
        """Where the project's own among these files really are."""
        return [Path(self.real_path(file)) for file in files if file.partition("/")[0] in OWN_LINKS]

    def real_path(self, file: str) -> str:
        """As text, since a file that includes torch has thousands of these."""
        link, _, rest = file.partition("/")
        return f"{self.links[link]}/{rest}" if link in self.links else file


def _is_unknowable(call: Call, option: Option) -> bool:
    text = " ".join(option.words())
    if option.name in (*_PREPROCESSOR, "-ccbin") or _HARMLESS.fullmatch(text):
        return False
    # Only a C++ compile asks its compiler what `native` means on this machine.
    return bool(_UNKNOWABLE.search(text)) or ("native" in text and call.on_gpu)


def make_portable(call: Call, context: Context, toolkit_dirs: list[Path]) -> Portable | None:
    """None for a command that does not compile one C, C++ or GPU file to one object."""
    one_object = call.has("-c", "-dc") and not call.has("-S") and len(call.values("")) == 1
    if not one_object or call.is_probe or call.language not in _LANGUAGES:
        return None
    flags = call.without(*_BOOKKEEPING).keeping(lambda option: "-prefix-map=" not in option.words()[-1])
    flags = flags.keeping(lambda option: not _FOR_THE_LINKER.fullmatch(option.name))
    for option in flags.options:
        if _is_unknowable(call, option):
            raise ShortcutError(f"the effect of {' '.join(option.words())} cannot be cached")
    links = {f"toolkit{index}": folder for index, folder in enumerate(toolkit_dirs)}
    links |= {"source": context.source, "python": Path(context.environment.include).resolve()}
    if context.torch_root:
        links["site-packages"] = context.torch_root.parent.resolve()
    if not call.cwd.is_relative_to(context.source) and call.cwd.is_relative_to(context.work.parent):
        links["build"] = call.cwd
    extras = 0

    def folder_name(folder: Path) -> str:
        nonlocal extras
        folder = folder.resolve()
        holders = [name for name, root in links.items() if folder.is_relative_to(root)]
        if not holders:
            holders, extras = [f"extra{extras}"], extras + 1
            links[holders[0]] = folder
        name = max(holders, key=lambda name: len(links[name].parts))
        return str(name / folder.relative_to(links[name]))

    def file_name(name: str) -> str:
        return f"{folder_name((call.cwd / name).parent)}/{Path(name).name}"

    variables = dict(call.variables)
    searched = list(flags.options)
    language_path = _SEARCH_VARIABLES["c" if call.language == "c" else "other"]
    for name, variable in (("-I", "CPATH"), ("-isystem", language_path)):
        if folders := variables.pop(variable, ""):
            searched += [Option(name, folder or ".") for folder in folders.split(os.pathsep)]
    options = []
    for option in searched:
        path = call.cwd / (option.value or "")
        if option.name in _FOLDERS:
            if call.role == "nvcc" and "," in (option.value or ""):
                raise ShortcutError("one option names several folders")
            options += [Option(option.name, folder_name(path))] if path.is_dir() else []
        elif option.name in _FILES and path.is_file():
            options.append(Option(option.name, file_name(option.value or "")))
        else:
            options.append(option)
    portable = replace(call, options=tuple(options), variables=variables)
    portable = portable.adding(*call.for_host("-ffile-prefix-map=source/="))
    return Portable(portable, file_name(call.sources[0]), call.language, links)


@contextmanager
def laid_out(portable: Portable, context: Context) -> Iterator[Portable]:
    """The same compile, with a fresh folder of links as its working folder."""
    with tempfile.TemporaryDirectory(prefix="view-", dir=context.work, ignore_cleanup_errors=True) as folder:
        for name, target in portable.links.items():
            Path(folder, name).symlink_to(target)
        variables = {**portable.call.variables, "PWD": folder}
        yield replace(portable, call=replace(portable.call, cwd=Path(folder), variables=variables))
